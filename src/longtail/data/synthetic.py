"""A seeded click log whose true click rates are known, and a seeded log of events."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_FACTORS, _EVENTS_A_USER = 4, 10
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


def event_log(rows: int, seed: int) -> pa.Table:
    """Users who go from an item to one of the next few on its shelf, or now and then elsewhere."""
    rng = np.random.default_rng(seed)
    users, items = rows // _EVENTS_A_USER, max(rows // 30, 100)
    popularity = 1 / (np.arange(items) + 30.0)
    places = rng.choice(items, (_EVENTS_A_USER, users), p=popularity / popularity.sum())
    for step in range(1, _EVENTS_A_USER):
        onward = (places[step - 1] + rng.geometric(0.2, users)) % items
        places[step] = np.where(rng.random(users) < 0.7, onward, places[step])
    steps, owners = np.indices(places.shape).reshape(2, -1)
    names = np.char.add("sku-", rng.permutation(items).astype(str))
    return pa.table({"user_id": owners, "item_id": names[places.ravel()], "step": steps})
