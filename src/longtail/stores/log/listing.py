"""The file that lists a log's segments, and says which of their rows are live. See docs/ssd.md."""

import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from longtail.core.disk import replacing, sync
from longtail.stores.log.segment import Damaged, Segment

NAME, SUFFIX = "SEGMENTS", ".seg"


class Listing(NamedTuple):
    sequence: int
    segments: Iterator[Segment]
    """Each is opened in its turn. Their bitmaps are as they were written."""


def path_of(folder: Path, number: int) -> Path:
    return folder / f"{number:08}{SUFFIX}"


def write(folder: Path, sequence: int, segments: Iterable[Segment]) -> None:
    """The segments are sealed."""
    ordered = sorted(segments, key=lambda segment: segment.number)
    header = {
        "sequence": sequence,
        "segments": [
            {"number": segment.number, "rows": segment.rows, "crc32": segment.keys_crc32}
            for segment in ordered
        ],
    }
    bitmaps = (segment.bitmap[: -(-segment.rows // 8)].data for segment in ordered)
    content = b"".join([json.dumps(header).encode(), b"\n", *bitmaps])
    with replacing(folder / NAME, f"{NAME}.draft") as file:
        file.write(content + zlib.crc32(content).to_bytes(4, "little"))
    sync(folder)


def read(folder: Path) -> Listing:
    content = (folder / NAME).read_bytes()
    text, newline, _ = content.partition(b"\n")
    if not newline or zlib.crc32(content[:-4]).to_bytes(4, "little") != content[-4:]:
        raise Damaged(folder / NAME)
    header = json.loads(text)
    return Listing(header["sequence"], _opened(folder, header["segments"], content, len(text) + 1))


def _opened(
    folder: Path, entries: list[dict[str, int]], content: bytes, offset: int
) -> Iterator[Segment]:
    for entry in entries:
        segment = Segment.open_sealed(path_of(folder, int(entry["number"])))
        if (segment.rows, segment.keys_crc32) != (entry["rows"], entry["crc32"]):
            raise Damaged(segment.path, f"is not the segment that {NAME} was written for")
        size = -(-segment.rows // 8)
        segment.bitmap[:size] = np.frombuffer(content, np.uint8, size, offset)
        offset += size
        yield segment
