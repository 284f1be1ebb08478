"""How much memory each kind of store takes. The stores and the planner both count by this."""

from longtail.core.layout import RowLayout

ID_BYTES = 8
CELL_BYTES = 16
# What a cache knows of each slot: its table, its flags, and how often and when it was used.
CACHE_SLOT_BYTES = 8
_SMALLEST_INDEX_BITS = 6

# RocksDB's use of host memory. A folder has its buffers however many tables share it and however
# small they are, since each write of a row takes new room in them.
SSD_WRITE_BUFFERS, SSD_WRITE_BUFFER_BYTES = 3, 64 << 20
SSD_FOLDER_BYTES = SSD_WRITE_BUFFERS * SSD_WRITE_BUFFER_BYTES
SSD_INDEX_BYTES_PER_ROW = 3


def index_bits(rows: int) -> int:
    """An index has `2**bits` cells, and is at most five eighths full."""
    return max(_SMALLEST_INDEX_BITS, (rows * 8 // 5).bit_length())


def fixed_bytes(layout: RowLayout, rows: int) -> int:
    return rows * layout.row_bytes


def growing_bytes(layout: RowLayout, rows: int) -> int:
    return rows * (layout.row_bytes + ID_BYTES) + (CELL_BYTES << index_bits(rows))


def cache_bytes(layout: RowLayout, rows: int) -> int:
    return growing_bytes(layout, rows) + rows * CACHE_SLOT_BYTES
