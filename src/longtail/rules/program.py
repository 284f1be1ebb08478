"""Turns a rule into a list of instructions that any backend can compile."""

import copy
import itertools
from typing import NamedTuple

from longtail.core.errors import InputError
from longtail.core.layout import LAST_STEP, USES, WEIGHT
from longtail.rules.rule import LAG, PAID, Row, Rule, settings_of
from longtail.rules.values import Level, Value, as_value, if_positive, row_norm

MAX_STATE_FIELDS = 4
# A table's other entries in a state dict.
_RESERVED_NAMES = (WEIGHT, USES.name, LAST_STEP.name, "ids", "step", "generator", "init")


class Instruction(NamedTuple):
    op: str
    args: tuple[int, ...]
    """Positions of earlier instructions."""
    number: float
    """A constant's value, or which setting or field is read."""
    level: int
    stage: int
    """How many sums over the row, one after another, come before this value."""


class Program(NamedTuple):
    """Elementwise stages, separated by sums over the row.

    A kernel may fuse the stages, or stop at each sum so that column shards can add theirs up.
    """

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]
    """The instruction that gives each field's new value, the weights first."""
    stochastic_rounding: bool

    @property
    def sums(self) -> list[int]:
        """The positions of the sums over the row."""
        return [at for at, instruction in enumerate(self.instructions) if instruction.op == "sum"]

    def sums_of_stage(self, stage: int) -> list[int]:
        """Which of `sums` are taken in a stage, from 1."""
        return [nth for nth, at in enumerate(self.sums) if self.instructions[at].stage == stage]

    @property
    def stages(self) -> int:
        return max(instruction.stage for instruction in self.instructions)


def trace(rule: Rule, track_usage: bool = False) -> Program:
    """Records what `rule.update` does. The result does not depend on the rule's numbers.

    With `track_usage` the row has two more fields: `USES` and `LAST_STEP`.
    """
    name, fields = type(rule).__name__, rule.all_fields()
    names = [field.name for field in fields]
    usable = {name for name in names if name.isidentifier() and name not in _RESERVED_NAMES}
    if len(usable) < len(names) or len(names) > MAX_STATE_FIELDS:
        raise InputError(
            f"{name} has the state fields {names}; give at most {MAX_STATE_FIELDS}, named by "
            f"distinct identifiers other than {', '.join(_RESERVED_NAMES)}. A prior and an "
            "average take one each."
        )
    levels = [Level.ELEMENT, *(Level.ROW if field.per_row else Level.ELEMENT for field in fields)]
    weight, *state = (Value("field", level, number=index) for index, level in enumerate(levels))
    row = Row(
        weight=weight,
        state=dict(zip(names, state, strict=True)),
        grad=Value("grad", Level.ELEMENT),
        step=Value("step", Level.TABLE),
    )
    symbolic = _with_symbolic_settings(rule)
    _record(symbolic, row)
    if symbolic.max_norm is not None:
        norm = row_norm(row.weight)
        row.weight *= if_positive(norm - symbolic.max_norm, symbolic.max_norm / norm, 1)
    if symbolic.average_power is not None:
        row.state[LAG.name] += (row.weight - weight) * (row.step - 1) ** (
            symbolic.average_power + 1
        )
    if set(row.state) != set(names):
        raise InputError(f"{name} sets the state {list(row.state)}, but fields() gives {names}.")
    results = [as_value(value) for value in (row.weight, *(row.state[key] for key in names))]
    for key, result, level in zip((WEIGHT, *names), results, levels, strict=True):
        if result.level > level:
            raise InputError(
                f"{name} gives the per-row field {key!r} a value for each column; "
                "reduce it with row_mean or row_sum."
            )
    if track_usage:
        # "next_count" adds one to a count, as core/counts.py stores it or as a plain number.
        counts = Value("field", Level.ROW, number=len(results)), row.step - 1
        results += [Value("next_count", count.level, (count,)) for count in counts]
    return _linearize(results, rule.stochastic_rounding)


def _record(rule: Rule, row: Row) -> None:
    """Runs the update, and refuses one after which a table would silently never learn."""
    name, before = type(rule).__name__, [row.weight, *row.state.values()]
    try:
        returned = _update(rule, row)
        after = [as_value(value) for value in (row.weight, *row.state.values())]
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{name}.update failed ({type(error).__name__}: {error}). It runs on stand-ins, not "
            "tensors: use only row.weight, row.grad, row.step, the row.state that fields() names, "
            "numbers, and the functions of longtail.rules, such as sqrt and row_mean."
        ) from error
    if returned is not None or list(map(id, after)) == list(map(id, before)):
        fault = "changes nothing" if returned is None else "returns a value, which would be ignored"
        raise InputError(f"{name}.update {fault}; assign to row.weight and to row.state[...].")


def _update(rule: Rule, row: Row) -> object:
    if rule.prior_precision is None:
        return rule.update(row)
    assert rule.prior_steps is not None
    paid, row.state[PAID.name] = row.state[PAID.name], row.step
    share = if_positive(paid, (row.step - paid) / rule.prior_steps, 1)
    rule.update_under_prior(row, rule.prior_precision * share)
    return None


def _with_symbolic_settings(rule: Rule) -> Rule:
    positions = itertools.count()

    def stand_in() -> Value:
        return Value("setting", Level.TABLE, number=next(positions))

    symbolic = copy.copy(rule)
    for name, value in settings_of(rule).items():
        if isinstance(value, tuple):
            vars(symbolic)[name] = tuple(stand_in() for _ in value)
        else:
            vars(symbolic)[name] = stand_in()
    return symbolic


def _linearize(results: list[Value], stochastic_rounding: bool) -> Program:
    positions: dict[Instruction, int] = {}
    placed: dict[int, tuple[int, int]] = {}

    def place(value: Value) -> tuple[int, int]:
        """Returns the position and the stage of the instruction that computes `value`."""
        if id(value) not in placed:
            args = [place(arg) for arg in value.args]
            stage = max((stage for _, stage in args), default=0) + (value.op == "sum")
            instruction = Instruction(
                value.op, tuple(at for at, _ in args), value.number, int(value.level), stage
            )
            placed[id(value)] = positions.setdefault(instruction, len(positions)), stage
        return placed[id(value)]

    outputs = tuple(place(result)[0] for result in results)
    return Program(tuple(positions), outputs, stochastic_rounding)
