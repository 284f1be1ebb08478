"""The label column to targets. No value becomes a negative just by being unknown."""

import re
from dataclasses import replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longtail.core.errors import InputError
from longtail.data.formats.arrays import readable
from longtail.data.formats.cells import MISSING, MISSING_WORDS, parse_ids
from longtail.data.formats.names import listing, quoted
from longtail.data.formats.raw import Fault, RawRows
from longtail.data.formats.units import unit_of
from longtail.data.schema.columns import Label
from longtail.data.schema.convert import cell_fault, text_of, to_numbers

MAX_CLASSES = 100
_CHOICES = (
    "Name the positive class with --positive, make labels from numbers with --threshold, "
    "or use --task regression."
)

_FOR_CLASSES = "For named classes, use --positive."
_USUAL = dict.fromkeys(("true", "t", "yes", "y"), "1") | dict.fromkeys(
    ("false", "f", "no", "n"), "0"
)


def canonical(value: str) -> str:
    """One spelling for `1`, `+1` and `1.0`, and for any letter case."""
    value = value.strip().casefold()
    if re.fullmatch(r"[-+]?\d{1,15}([.,]\d*)?(e[-+]?\d\d?)?", value):
        return f"{float(value.replace(',', '.')) + 0.0:.15g}"
    return value


class LabelReader:
    """Reads a label as numbers. It may learn more of the label while it is `learning`."""

    def __init__(self, label: Label, *, learning: bool) -> None:
        self.label, self._learning = label, learning

    @classmethod
    def settled(cls, label: Label, sample: RawRows) -> Label:
        """The label with what the first rows show of it."""
        return replace(label, unit=unit_of(text_of(sample, label.name)))

    def read(self, block: RawRows) -> tuple[NDArray[np.float32], list[Fault]]:
        name = self.label.name
        values, fault = to_numbers(block, name, self.label.unit, _FOR_CLASSES)
        unusable = cell_fault(block, name, ~(np.abs(values) < 1e30), "is no usable label.")
        return self._targets(values).astype(np.float32), [fault, unusable]

    def check_training(self, weight: float, total: float) -> None:
        """Refuses training rows of this weight and total of targets, if they can teach nothing."""

    def learn_from(self, other: Self) -> None:
        """Takes up what another has learnt from other rows."""

    def _targets(self, values: NDArray[np.float64]) -> np.ndarray:
        return values.clip(-1e30, 1e30)


class TwoClasses(LabelReader):
    """Numbers from the label's threshold on are positive."""

    def classes(self, sample: RawRows) -> np.ndarray:
        """NaN where the label is bad."""
        targets, faults = self.read(sample)
        return np.where(np.any([fault.rows for fault in faults], axis=0), np.nan, targets)

    def check_training(self, weight: float, total: float) -> None:
        if total / weight in (0, 1):
            label, remedy = self.label, "Check --label, and give rows of both classes."
            if label.threshold is not None:
                remedy = f"Choose another --threshold than {label.threshold:g}."
            elif label.positive is not None and not total:
                remedy = f"Give --positive one of {listing(label.negatives)}."
            kind = "positive" if total else "negative"
            raise InputError(f"Every training label in {label.name!r} is {kind}. {remedy}")

    def _targets(self, values: NDArray[np.float64]) -> np.ndarray:
        assert self.label.threshold is not None
        return values >= self.label.threshold


class NamedClasses(TwoClasses):
    """While `learning`, classes that it meets become the label's negatives."""

    _zero: str | None = None  # whichever of 0 and -1 came first

    @classmethod
    def settled(cls, label: Label, sample: RawRows) -> Label:
        text, classes = text_of(sample, label.name), cls(label, learning=True).classes(sample)
        unknown = np.isnan(classes) & (parse_ids(text)[1] != MISSING)
        # So many are no stray rows, and skipping them would train on the wrong task.
        if label.positive is None and unknown.mean() > 0.02 and unknown.sum() > 1:
            values = listing(readable(pc.unique(text)), 8)
            raise InputError(f"The label {label.name!r} holds {values}. {_CHOICES}")
        return label

    def read(self, block: RawRows) -> tuple[NDArray[np.float32], list[Fault]]:
        name, cells = self.label.name, block.columns[self.label.name]
        if not pa.types.is_integer(cells.type):  # of integers, only the distinct ones need text
            cells = text_of(block, name)
        encoded = pc.dictionary_encode(cells, null_encoding="encode")
        if len(encoded.dictionary) > 10 * MAX_CLASSES:
            raise self._too_many(block)
        values = readable(text_of(block, name, encoded.dictionary).fill_null(""))
        verdicts = [self._judge(block, canonical(value)) for value in values]
        codes = encoded.indices.to_numpy()
        bad = np.array([isinstance(verdict, str) for verdict in verdicts], np.bool_)[codes]
        targets = np.array([verdict is True for verdict in verdicts], np.float32)[codes]

        def describe(row: int) -> str:
            return f"the label {quoted(values[codes[row]])} {verdicts[codes[row]]}"

        return targets, [Fault(bad, describe, name)]

    def learn_from(self, other: Self) -> None:
        negatives = tuple(dict.fromkeys([*self.label.negatives, *other.label.negatives]))
        if len(negatives) > MAX_CLASSES:
            raise InputError(f"The {self._excess}")
        self.label, self._zero = replace(self.label, negatives=negatives), self._zero or other._zero
        if other._zero not in (None, self._zero):
            raise InputError(
                f"The label {self.label.name!r} holds both 0 and -1, which makes a third class. "
                f"{_CHOICES}"
            )

    def _judge(self, block: RawRows, value: str) -> bool | str:
        """Whether `value` is positive, or what is wrong with it."""
        label = self.label
        if label.positive is not None:
            positive = canonical(label.positive)
            if _USUAL.get(value, value) == _USUAL.get(positive, positive):
                return True
            if value in label.negatives:
                return False
        # "none" is a fair name for a class.
        if value in MISSING_WORDS and (label.positive is None or value != "none"):
            return "is missing."
        if label.positive is None:
            return self._judge_usual(_USUAL.get(value, value))
        if not self._learning or value.strip(".'\"") == positive.strip(".'\""):
            known = listing([label.positive, *label.negatives])
            return f"is unknown: the training labels are {known}. Spell it as one of them."
        if len(label.negatives) == MAX_CLASSES:
            raise self._too_many(block)
        self.label = replace(label, negatives=(*label.negatives, value))
        return False

    def _judge_usual(self, value: str) -> bool | str:
        if value in ("0", "-1"):
            self._zero = self._zero or value
            return False if value == self._zero else f"makes a third class. {_CHOICES}"
        return value == "1" or "is not one of 0/1, -1/1, true/false or yes/no." + (
            f" {_CHOICES}" if self._learning else ""
        )

    def _too_many(self, block: RawRows) -> InputError:
        return InputError(f"{block.origin}: the {self._excess}")

    @property
    def _excess(self) -> str:
        return (
            f"label {self.label.name!r} has more than {MAX_CLASSES} classes. "
            "Make labels from numbers with --threshold, or use --task regression."
        )
