"""The description of one embedding table."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Literal, Protocol, runtime_checkable

import torch

from longtail.core import settings
from longtail.core.errors import InputError
from longtail.core.layout import WEIGHT_DTYPES, Field
from longtail.core.settings import is_count
from longtail.core.storage import Storage

Pooling = Literal["sum", "mean", "max"] | None

# Kernels keep one row's sum on a thread's stack.
MAX_DIM = 65_536


@runtime_checkable
class RuleLike(Protocol):
    """All that a table needs to know of an update rule; `longtail.rules.Rule` is the real one."""

    def fields(self) -> tuple[Field, ...]: ...


@dataclass(frozen=True)
class Uniform:
    """First values drawn evenly from `low` to `high`. `Uniform(0, 0)` gives zeros."""

    low: float
    high: float

    def __post_init__(self) -> None:
        numbers = all(isinstance(bound, Real) for bound in (self.low, self.high))
        if not (numbers and self.low <= self.high and math.isfinite(self.high - self.low)):
            raise InputError(
                f"Uniform({self.low!r}, {self.high!r}) is no range: "
                "give two finite numbers, the lower first."
            )


DEFAULT_INIT = Uniform(-0.01, 0.01)


@dataclass(frozen=True, init=False)
class Table:
    """An embedding table of `dim` columns.

    Args:
        rows: The table takes ids from 0 to `rows - 1`. Without it, the table takes any int64 id
            and grows as it learns.
        features: Maps each feature that reads this table to `"sum"`, `"mean"`, `"max"`, or `None`
            for a sequence, which gives one row an id. The default is `{name: "sum"}`.
        dtype: How weights are stored: float32, bfloat16 or float16.
        storage: `SSD` or `HostMemory`. `None` keeps all rows in the module's device's memory.
        rule: Overrides the module's update rule.
        init: The range of first values.
        trainable: `False` freezes the table, which then holds weights only.
        track_usage: Keeps each row's number of updates and the step of its last, for `prune`.
        admit_after: An id without a row gets one with chance `1 / admit_after` in each step that
            uses it. Until then it gives zeros and learns nothing.
    """

    name: str
    dim: int
    rows: int | None
    features: Mapping[str, Pooling]
    dtype: torch.dtype
    storage: Storage | None
    rule: RuleLike | None
    init: Uniform
    trainable: bool
    track_usage: bool
    admit_after: int = 1

    def __init__(
        self,
        name: str,
        dim: int,
        *,
        rows: int | None = None,
        features: Mapping[str, Pooling] | None = None,
        dtype: torch.dtype = torch.float32,
        storage: Storage | None = None,
        rule: RuleLike | None = None,
        init: Uniform = DEFAULT_INIT,
        trainable: bool = True,
        track_usage: bool = False,
        admit_after: int = 1,
    ) -> None:
        def require(holds: bool, setting: str, value: object, wanted: str) -> None:
            settings.require(holds, f"Table {name!r}", setting, value, wanted)

        require(isinstance(name, str) and name != "", "name", name, "some text")
        require(is_count(dim) and dim <= MAX_DIM, "dim", dim, f"an integer from 1 to {MAX_DIM:,}")
        wanted = "a positive int64, or leave it out for a table that grows"
        require(rows is None or is_count(rows), "rows", rows, wanted)
        features = {name: "sum"} if features is None else features
        require(
            isinstance(features, Mapping)
            and len(features) > 0
            and all(isinstance(feature, str) for feature in features),
            "features",
            features,
            "a dict from each feature's name to 'sum', 'mean', 'max' or None",
        )
        for feature, pooling in features.items():
            require(
                pooling in ("sum", "mean", "max", None),
                f"the pooling of {feature!r}",
                pooling,
                "'sum', 'mean', 'max', or None for a sequence",
            )
        require(dtype in WEIGHT_DTYPES, "dtype", dtype, "torch.float32, bfloat16 or float16")
        require(
            isinstance(storage, Storage | None),
            "storage",
            storage,
            "longtail.SSD(...), longtail.HostMemory(...) or None",
        )
        require(
            rule is None or (isinstance(rule, RuleLike) and not isinstance(rule, type)),
            "rule",
            rule,
            "a rule such as longtail.rules.SGD(lr=0.1)",
        )
        require(isinstance(init, Uniform), "init", init, "longtail.Uniform(low, high)")
        require(
            max(-init.low, init.high) <= torch.finfo(dtype).max,
            "init",
            init,
            f"a range that {dtype} can hold",
        )
        require(isinstance(trainable, bool), "trainable", trainable, "True or False")
        require(
            track_usage is False or (track_usage is True and rows is None),
            "track_usage",
            track_usage,
            "False, or True for a table without `rows`",
        )
        require(
            is_count(admit_after) and (rows is None or admit_after == 1),
            "admit_after",
            admit_after,
            "1, or a larger integer for a table without `rows`",
        )
        vars(self).update(
            name=name,
            dim=int(dim),
            rows=None if rows is None else int(rows),
            features=dict(features),
            dtype=dtype,
            storage=storage,
            rule=rule,
            init=init,
            trainable=trainable,
            track_usage=track_usage,
            admit_after=int(admit_after),
        )

    def __hash__(self) -> int:
        return hash((self.name, self.dim, self.rows))
