"""The base of all update rules."""

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass

from longtail.core.errors import InputError
from longtail.core.layout import STATE_DTYPES, Field
from longtail.core.settings import is_number, require
from longtail.rules.values import Value

Setting = float | tuple[float, ...]

# Anything smaller is zero in float32, and a row with no gradient would divide by it.
SMALLEST_EPS = 1e-37

PAID = Field("prior_paid", per_row=True)
"""The step up to which a row has paid for the prior."""
LAG = Field("average_lag")
"""The row less its average, times `t ** (power + 1)`. It stays the same while the row does."""


@dataclass(slots=True)
class Row:
    """One row during an update. A rule assigns to `weight` and to the entries of `state`."""

    weight: Value
    state: dict[str, Value]
    grad: Value
    """Summed over all of the row's occurrences in the step."""
    step: Value
    """The table's optimizer steps, counted from 1."""


@dataclass(frozen=True)
class Rule(ABC):
    """How a row learns from its gradient. Only rows in a step's batches change.

    Args:
        lr: The learning rate.
        weight_decay: `λ` in each rule's equation.
        max_norm: An updated row is scaled down to at most this norm.
        prior_precision: Of a Gaussian prior on each row, against the loss of `prior_steps` steps,
            such as an epoch. A row pays all of it at its first use, and at each later one the
            share of the steps since its last. So common and rare rows pay the same.
        average_power: Keeps each row's average over the steps, for `averaged()`. Step `t` weighs
            about `t` to this power, so 0 weighs all alike.
        stochastic_rounding: Rounds bfloat16 and float16 fields up or down at random, in
            proportion. Under round-to-nearest a change of less than half their spacing is lost.
    """

    lr: float
    _: KW_ONLY
    weight_decay: float = 0.0
    max_norm: float | None = None
    stochastic_rounding: bool = True
    prior_precision: float | None = None
    prior_steps: float | None = None
    average_power: float | None = None

    def fields(self) -> tuple[Field, ...]:
        """The state that each row carries. It starts at zero."""
        return ()

    @abstractmethod
    def update(self, row: Row) -> None:
        """Gives `row` its new weight and state."""

    def update_under_prior(self, row: Row, precision: Value) -> None:
        """As `update`, with `precision * ‖w‖² / 2` added to the loss."""
        row.grad += precision * row.weight
        self.update(row)

    def all_fields(self) -> tuple[Field, ...]:
        """With those that `prior_precision` and `average_power` need."""
        added = (PAID, self.prior_precision), (LAG, self.average_power)
        return *self.fields(), *(field for field, setting in added if setting is not None)

    def check(self) -> None:
        """Checks the settings that a subclass adds, with `require`."""
        return None

    def require(self, name: str, holds: bool, wanted: str) -> None:
        require(holds, type(self).__name__, name, getattr(self, name), wanted)

    def __post_init__(self) -> None:
        for setting in dataclasses.fields(self):
            name, value = setting.name, getattr(self, setting.name)
            if isinstance(value, list):
                value = vars(self)[name] = tuple(value)
            if isinstance(setting.default, bool):
                self.require(name, isinstance(value, bool), "True or False")
            elif isinstance(setting.default, tuple) and is_setting(setting.default):
                count = len(setting.default)
                fits = isinstance(value, tuple) and len(value) == count and is_setting(value)
                self.require(name, fits, f"{count} finite numbers")
            elif name == "lr" or is_setting(setting.default):
                self.require(name, is_number(value), "a finite number")
        self.require("lr", self.lr >= 0, "zero or more")
        self.require("weight_decay", self.weight_decay >= 0, "zero or more")
        self.require(
            "max_norm",
            self.max_norm is None or (is_number(self.max_norm) and self.max_norm > 0),
            "a positive number, or None for no limit",
        )
        fits = self.prior_precision is None or (
            is_number(self.prior_precision) and self.prior_precision >= 0
        )
        self.require("prior_precision", fits, "zero or more, or None for no prior")
        fits = is_number(steps := self.prior_steps) and steps is not None and steps >= 1
        wanted = "None with no prior, and else the steps that it stands against, such as an epoch's"
        self.require("prior_steps", steps is None if self.prior_precision is None else fits, wanted)
        # A higher power of a late step would not fit a float32.
        fits = self.average_power is None or (
            is_number(self.average_power) and 0 <= self.average_power <= 3
        )
        self.require("average_power", fits, "a number from 0 to 3, or None for no average")
        fields = self.fields()
        if not (isinstance(fields, tuple | list) and all(isinstance(f, Field) for f in fields)):
            raise InputError(
                f"{type(self).__name__}: fields() gives {fields!r}; give a tuple such as "
                "(Field('square'),)."
            )
        for field in fields:
            if field.dtype not in STATE_DTYPES:
                raise InputError(
                    f"{type(self).__name__}: {field.name}_dtype is {field.dtype!r}; give "
                    "torch.float32 or torch.bfloat16 (float16 is too narrow in range for state)."
                )
        self.check()


def is_setting(value: object) -> bool:
    return all(map(is_number, value)) if isinstance(value, tuple) else is_number(value)


def settings_of(rule: Rule) -> dict[str, Setting]:
    """The rule's numbers, `lr` first. They can change between steps with no new kernel."""
    values = {field.name: getattr(rule, field.name) for field in dataclasses.fields(rule)}
    return {
        name: tuple(map(float, value)) if isinstance(value, tuple) else float(value)
        for name, value in values.items()
        if is_setting(value)
    }


def flat_settings(rule: Rule) -> list[float]:
    """The rule's numbers in the order in which its program refers to them."""
    flat: list[float] = []
    for value in settings_of(rule).values():
        flat.extend(value if isinstance(value, tuple) else [value])
    return flat
