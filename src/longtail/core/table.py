"""The description of one embedding table."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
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


@dataclass(frozen=True)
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
    _: KW_ONLY
    rows: int | None = None
    features: Mapping[str, Pooling] = None  # type: ignore[assignment]
    dtype: torch.dtype = torch.float32
    storage: Storage | None = None
    rule: RuleLike | None = None
    init: Uniform = DEFAULT_INIT
    trainable: bool = True
    track_usage: bool = False
    admit_after: int = 1

    def __post_init__(self) -> None:
        where = f"Table {self.name!r}"
        if self.features is None and isinstance(self.name, str):
            vars(self).update(features={self.name: "sum"})

        def require(setting: str, holds: bool, wanted: str) -> None:
            settings.require(holds, where, setting, getattr(self, setting), wanted)

        grows, features, rule = self.rows is None, self.features, self.rule
        require("name", isinstance(self.name, str) and self.name != "", "some text")
        is_dim = is_count(self.dim) and self.dim <= MAX_DIM
        require("dim", is_dim, f"an integer from 1 to {MAX_DIM:,}")
        wanted = "a positive int64, or leave it out for a table that grows"
        require("rows", grows or is_count(self.rows), wanted)
        require(
            "features",
            isinstance(features, Mapping)
            and len(features) > 0
            and all(isinstance(feature, str) for feature in features),
            "a dict from each feature's name to 'sum', 'mean', 'max' or None",
        )
        for feature, pooling in features.items():
            is_known = pooling in ("sum", "mean", "max", None)
            wanted = "'sum', 'mean', 'max', or None for a sequence"
            settings.require(is_known, where, f"the pooling of {feature!r}", pooling, wanted)
        require("dtype", self.dtype in WEIGHT_DTYPES, "torch.float32, bfloat16 or float16")
        wanted = "longtail.SSD(...), longtail.HostMemory(...) or None"
        require("storage", isinstance(self.storage, Storage | None), wanted)
        is_rule = rule is None or (isinstance(rule, RuleLike) and not isinstance(rule, type))
        require("rule", is_rule, "a rule such as longtail.rules.SGD(lr=0.1)")
        require("init", isinstance(self.init, Uniform), "longtail.Uniform(low, high)")
        fits = max(-self.init.low, self.init.high) <= torch.finfo(self.dtype).max
        require("init", fits, f"a range that {self.dtype} can hold")
        require("trainable", isinstance(self.trainable, bool), "True or False")
        require(
            "track_usage",
            self.track_usage is False or (self.track_usage is True and grows),
            "False, or True for a table without `rows`",
        )
        require(
            "admit_after",
            is_count(self.admit_after) and (grows or self.admit_after == 1),
            "1, or a larger integer for a table without `rows`",
        )
        vars(self).update(
            dim=int(self.dim),
            rows=None if self.rows is None else int(self.rows),
            features=dict(features),
            admit_after=int(self.admit_after),
        )

    def __hash__(self) -> int:
        return hash((self.name, self.dim, self.rows))
