"""How much memory each kind of store takes. The stores and the planner both count by this."""

from typing import NamedTuple

from longtail.core.layout import RowLayout

ID_BYTES = 8
CELL_BYTES = 16
# What a cache knows of each slot: its table, its flags, and how often and when it was used.
CACHE_SLOT_BYTES = 8
_SMALLEST_INDEX_BITS = 6

ROCKSDB_BUFFERS, ROCKSDB_BUFFER_BYTES = 3, 64 << 20


class EngineFootprint(NamedTuple):
    """An SSD engine's use of host memory."""

    folder_bytes: int
    """Write buffers, which a folder has however many tables share it and however small they are."""
    index_bytes_per_row: int


ENGINE_FOOTPRINTS = {
    "rocksdb": EngineFootprint(ROCKSDB_BUFFERS * ROCKSDB_BUFFER_BYTES, 3),
    "log": EngineFootprint(32 << 20, 20),
}

# What the log stores beside each record: its checksum and its key.
LOG_ROW_OVERHEAD = 14


def log_bytes(rows: int, record_bytes: int) -> int:
    """The size beyond which a log is cleaned, for live rows with that many bytes of records.

    Very narrow rows are allowed more, or cleaning would do little but move live ones.
    """
    return max(record_bytes * 15 // 8, (record_bytes + rows * LOG_ROW_OVERHEAD) * 4 // 3)


def index_bits(rows: int) -> int:
    """An index has `2**bits` cells, and is at most five eighths full."""
    return max(_SMALLEST_INDEX_BITS, (rows * 8 // 5).bit_length())


def fixed_bytes(layout: RowLayout, rows: int) -> int:
    return rows * layout.row_bytes


def growing_bytes(layout: RowLayout, rows: int) -> int:
    return rows * (layout.row_bytes + ID_BYTES) + (CELL_BYTES << index_bits(rows))


def cache_bytes(layout: RowLayout, rows: int) -> int:
    return growing_bytes(layout, rows) + rows * CACHE_SLOT_BYTES
