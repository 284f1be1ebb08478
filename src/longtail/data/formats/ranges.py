"""Cuts a text file into ranges of whole records, which can be read in any order."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from longtail.data.formats.decoding import is_seekable, read_text
from longtail.data.formats.location import DataFile
from longtail.data.formats.records import Records
from longtail.data.formats.split import MAX_QUOTED, record_start, split_stream

_SEARCHED_BYTES = 1 << 16  # for a record's start, from where a cut is wanted


@dataclass(frozen=True)
class _Cuts:
    """Each is looked for when it is first needed, so that cutting a file does not read it."""

    file: DataFile
    encoding: str | None
    separator: str | None  # None where every line is a record, whatever its quotes
    count: int  # of ranges
    size: int
    found: dict[int, int | None] = field(default_factory=dict)

    def find(self, index: int) -> int | None:
        """Where a range starts. If no place is sure, the range before it takes its rows."""
        if index in (0, self.count):
            return self.size if index else 0
        if index not in self.found:
            wanted, reach = self.size * index // self.count, self.size // self.count
            reach = min(reach, _SEARCHED_BYTES)
            with self.file.open() as stream:
                stream.seek(wanted)
                if self.separator is None:
                    at = stream.read(reach).find(b"\n") + 1 or None
                else:
                    at = record_start(stream.read(reach + MAX_QUOTED + 2), self.separator, reach)
            self.found[index] = None if at is None else wanted + at
        return self.found[index]


@dataclass(frozen=True)
class TextRange:
    _cuts: _Cuts
    _index: int

    @property
    def size(self) -> int:
        return self._cuts.size // self._cuts.count

    @property
    def is_first(self) -> bool:
        return self._index == 0

    def is_last(self) -> bool:
        return self._span()[1] == self._cuts.size

    def chunks(self) -> Iterator[tuple[bytes, float]]:
        cuts = self._cuts
        return read_text(cuts.file, cuts.encoding, self._span() if cuts.count > 1 else None)

    def records(self, tabs_as_spaces: bool = False) -> Iterator[tuple[Records, float]]:
        """Their lines are counted from the range's start."""
        cuts, chunks = self._cuts, self.chunks()
        assert cuts.separator is not None
        if tabs_as_spaces:
            chunks = ((chunk.replace(b"\t", b" "), share) for chunk, share in chunks)
        return split_stream(chunks, cuts.separator, str(cuts.file), self.lines_before)

    def lines_before(self) -> int:
        """Slow, as it reads all that comes before."""
        lines, last = 0, b""
        if self.is_first:
            return 0
        for chunk, _ in read_text(self._cuts.file, "latin-1", (0, self._span()[0])):
            lines += chunk.count(b"\n") + chunk.count(b"\r") - (last + chunk).count(b"\r\n")
            last = chunk[-1:]
        return lines

    def _span(self) -> tuple[int, int]:
        if (start := self._cuts.find(self._index)) is None:
            return 0, 0
        later = map(self._cuts.find, range(self._index + 1, self._cuts.count + 1))
        return start, next(end for end in later if end is not None)


def text_ranges(
    file: DataFile, encoding: str | None, separator: str | None, size: int | None
) -> list[TextRange]:
    """The whole file as one, without a `size` or if it can only be read from its start."""
    stored = file.size
    count = stored // size if size and stored >= 2 * size else 1
    cuts = _Cuts(file, encoding, separator, count, stored)
    # Lone CRs, or lines too long, would leave most cuts unplaced.
    if count > 1 and not (
        (separator or "").isascii() and is_seekable(file, encoding) and cuts.find(1)
    ):
        cuts = _Cuts(file, encoding, separator, 1, stored)
    return [TextRange(cuts, index) for index in range(cuts.count)]
