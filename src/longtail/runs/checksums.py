"""CRC-32s of a weight file, in pieces, so that changing some rows changes few of them.

A file is a series of sections: its header, and then each array. Pieces are counted from their
section's start, so arrays that are written in turns need no second pass.
"""

import hashlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

PIECE_BYTES = 4 << 20  # part of the stored format


@dataclass(frozen=True)
class Section:
    bytes: int
    crc32: str
    """Eight hex digits for each piece."""


class SectionSummer:
    """Takes a section's bytes in order, cut anywhere."""

    def __init__(self) -> None:
        self._bytes = 0
        self._sums: list[int] = []

    def add(self, data: memoryview) -> None:
        while data:
            filled = self._bytes % PIECE_BYTES
            part, data = data[: PIECE_BYTES - filled], data[PIECE_BYTES - filled :]
            self._sums.append(zlib.crc32(part, self._sums.pop() if filled else 0))
            self._bytes += len(part)

    def section(self) -> Section:
        return Section(self._bytes, "".join(f"{crc:08x}" for crc in self._sums))


def bytes_in(sections: Sequence[Section]) -> int:
    return sum(section.bytes for section in sections)


def content_digest(sections: Sequence[Section]) -> str:
    """Of a file's arrays, in whatever order it has them, and not of its header."""
    arrays = sorted(f"{own.bytes}:{own.crc32}" for own in sections[1:])
    return hashlib.sha256(" ".join(arrays).encode()).hexdigest()[:32]


def mismatch(path: Path, sections: Sequence[Section]) -> str | None:
    """How the file differs from what was written. It is read, as mapping would fill memory."""
    if (size := path.stat().st_size) != bytes_in(sections):
        return f"it has {size:,} bytes, not {bytes_in(sections):,}"
    with path.open("rb") as file:
        for section in sections:
            for number, start in enumerate(range(0, section.bytes, PIECE_BYTES)):
                first, piece = file.tell(), file.read(min(PIECE_BYTES, section.bytes - start))
                if f"{zlib.crc32(piece):08x}" != section.crc32[8 * number : 8 * number + 8]:
                    return f"bytes {first:,} to {file.tell():,} do not match their checksum"
    return None
