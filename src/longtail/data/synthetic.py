"""A seeded click log whose true click rates are known."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_FACTORS = 4
_DEVICES = np.array(["phone", "desktop", "tablet", "tv"])


def click_log(rows: int, seed: int) -> tuple[pa.Table, NDArray[np.float64]]:
    """The log, and the true logit of each row: no model can rank better than those do.

    Users and items have a long tail, and each has a bias and a taste vector.
    """
    rng = np.random.default_rng(seed)
    logits = np.full(rows, -1.2)
    tastes, ids = [], []
    for count in (max(rows // 100, 10), max(rows // 200, 10)):
        popularity = 1 / (np.arange(count) + 10.0)
        drawn = rng.choice(count, rows, p=popularity / popularity.sum())
        logits += rng.normal(0, 0.8, count)[drawn]
        tastes.append(rng.normal(0, 0.7, (count, _FACTORS))[drawn])
        ids.append(rng.integers(0, 2**63, count)[drawn])
    device = rng.choice(len(_DEVICES), rows, p=[0.55, 0.3, 0.1, 0.05])
    price = rng.lognormal(3, 0.8, rows).round(2)
    logits += (tastes[0] * tastes[1]).sum(axis=1) - 0.25 * device - 0.5 * (np.log1p(price) - 3)
    clicks = rng.random(rows) < 1 / (1 + np.exp(-logits))
    columns = {"user_id": ids[0], "item_id": ids[1], "device": _DEVICES[device], "price": price}
    return pa.table(columns | {"click": clicks.astype(np.int8)}), logits
