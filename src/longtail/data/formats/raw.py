"""A block of rows as they were read, and what is done about the bad ones."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail.core.errors import InputError

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Fault:
    """The rows that have one thing wrong with them, and the words for it given a row."""

    rows: Mask
    describe: Callable[[int], str]
    column: str | None = None


@dataclass(frozen=True)
class RawRows:
    origin: str
    columns: Mapping[str, pa.Array]
    places: NDArray[np.int64]  # each row's line or row number, from 1
    unit: str = "row"
    share: float = 1.0  # of the input, read so far
    faults: Sequence[Fault] = ()
    # By column, where it is not a point. `None` means that 1,234 could be read either way.
    decimals: Mapping[str, str | None] = field(default_factory=dict)
    # Where reading began inside a text file, the lines before are counted only for a message.
    places_before: Callable[[], int] = int
    totals: int | None = None  # the place of a totals row that was left out
    # Gives its file's first block, if no reader has seen that one before this.
    first_block: "Callable[[], RawRows | None] | None" = None

    def __len__(self) -> int:
        return len(self.places)

    def describe(self, fault: Fault, row: int) -> str:
        column = "" if fault.column is None else f", column {fault.column!r}"
        return f"{self.locate(self.places[row])}{column}: {fault.describe(row)}"

    def locate(self, place: int) -> str:
        return f"{self.origin}, {self.unit} {self.places_before() + place}"


class Fragment(NamedTuple):
    """A piece of a file that can be read without the rest."""

    size: int  # in the file
    blocks: Callable[[], Iterator[RawRows]]


class Source(Protocol):
    origin: str
    names: tuple[str, ...]  # none, if the file is empty
    has_header: bool
    description: str

    def fragments(self, columns: Mapping[str, str], size: int | None = None) -> list[Fragment]:
        """All rows, in order: as one, or cut about every `size` bytes where that can be done.

        `columns` maps each name wanted to the source's name for it.
        """


def are_nearly_all(unmatched: int, rows: int) -> bool:
    """A few rows prove nothing."""
    return rows >= 20 and unmatched >= 0.9 * rows


def unmatched_note(join: str, unmatched: int, rows: int) -> str:
    note = f"{unmatched:,} of {rows:,} rows have no match in {join!r}, and get missing values."
    if are_nearly_all(unmatched, rows):
        return f"Warning: {note} Check that both files spell the key alike: 007 is not 7."
    return note


@dataclass
class BadRows:
    """Stops at the first bad row or, with `skip`, counts them all."""

    skip: bool = False
    count: int = 0
    examples: list[str] = field(default_factory=list)
    totals: list[str] = field(default_factory=list)  # where the first totals rows were left out
    rounded: Counter[str] = field(default_factory=Counter)  # ids read as missing, by column
    most_examples: int = 3
    # By join, the good rows that it was asked for, and those that it had no match for:
    joined: Counter[str] = field(default_factory=Counter)
    unmatched: Counter[str] = field(default_factory=Counter)

    def settle(self, block: RawRows, faults: Sequence[Fault]) -> Mask:
        """The rows of `block` that are good."""
        bad = np.zeros(len(block), np.bool_)
        for fault in faults:
            bad |= fault.rows
        for row in np.flatnonzero(bad)[: self.most_examples - len(self.examples)]:
            message = block.describe(next(fault for fault in faults if fault.rows[row]), int(row))
            if not self.skip:
                raise InputError(f"{message} To leave out such rows, use --skip-bad-rows.")
            self.examples.append(message)
        self.count += int(bad.sum())
        if block.totals is not None and len(self.totals) < self.most_examples:
            self.totals.append(block.locate(block.totals))
        return ~bad

    def uncounted(self) -> "BadRows":
        """With the same examples, so that it adds none beyond the most."""
        return BadRows(self.skip, 0, [*self.examples], [*self.totals])

    def add(self, later: "BadRows") -> None:
        self.count += later.count
        for ours, theirs in ((self.examples, later.examples), (self.totals, later.totals)):
            ours[:] = list(dict.fromkeys(ours + theirs))[: self.most_examples]
        self.rounded.update(later.rounded)
        self.joined.update(later.joined)
        self.unmatched.update(later.unmatched)

    def count_matches(self, join: str, matched: Mask) -> None:
        self.joined[join] += len(matched)
        self.unmatched[join] += len(matched) - int(np.count_nonzero(matched))

    def report(self) -> dict[str, object]:
        unmatched = {"unmatched_rows": dict(self.unmatched)} if self.joined else {}
        return {"bad_rows": self.count, **unmatched}

    def notes(self) -> list[str]:
        """What a user should be told once the reading is done."""
        notes = [f"Left out a totals row: {place}." for place in self.totals]
        notes += [
            f"Warning: column {name!r} has {count:,} ids that a spreadsheet rounded, as in "
            "1.23E+12. They are read as missing. To keep them, save the column as text."
            for name, count in self.rounded.items()
        ]
        notes += [
            unmatched_note(join, count, self.joined[join])
            for join, count in self.unmatched.items()
            if count
        ]
        if self.count:
            notes.append(f"Bad rows skipped: {self.count:,}. The first:")
        return notes + [f"  {example}" for example in self.examples]
