"""The label column to targets. No value becomes a negative just by being unknown."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longtail.core.errors import InputError
from longtail.data.block import Block, Fault
from longtail.data.cells import MISSING_WORDS
from longtail.data.convert import cell_fault, readable, text_of, to_numbers
from longtail.data.names import listing, quoted
from longtail.data.schema import Label

MAX_CLASSES = 100
CHOICES = (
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
    """Reads labels. While `learning`, classes that it meets become the label's negatives."""

    def __init__(self, label: Label, *, learning: bool) -> None:
        self.label, self._learning = label, learning
        self._zero: str | None = None  # whichever of 0 and -1 came first

    def read(self, block: Block) -> tuple[NDArray[np.float32], list[Fault]]:
        label = self.label
        if label.task == "binary" and label.threshold is None:
            return self._classes(block)
        values, fault = to_numbers(block, label.name, label.unit, _FOR_CLASSES)
        unusable = cell_fault(block, label.name, ~(np.abs(values) < 1e30), "is no usable label.")
        targets = values.clip(-1e30, 1e30) if label.threshold is None else values >= label.threshold
        return targets.astype(np.float32), [fault, unusable]

    def _classes(self, block: Block) -> tuple[NDArray[np.float32], list[Fault]]:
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

    def _judge(self, block: Block, value: str) -> bool | str:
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
            return False if value == self._zero else f"makes a third class. {CHOICES}"
        return value == "1" or "is not one of 0/1, -1/1, true/false or yes/no." + (
            f" {CHOICES}" if self._learning else ""
        )

    def _too_many(self, block: Block) -> InputError:
        return InputError(
            f"{block.origin}: the label {self.label.name!r} has more than {MAX_CLASSES} classes. "
            "Make labels from numbers with --threshold, or use --task regression."
        )
