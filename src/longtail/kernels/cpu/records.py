"""The records that kernels read, and the walk over a feature's bags."""

from typing import Any, NamedTuple

from longtail.kernels.catalog import ENTRY
from longtail.kernels.cpu.compiling import helper
from longtail.kernels.cpu.pointers import int64_record, int64s, record_reader
from longtail.kernels.interface import KernelBatch
from longtail.kernels.memory import address_of
from longtail.kernels.routing import ROUTE, SEQUENCE

# The addresses of one batch's arrays, or 0 for those that it lacks.
BATCH_FIELDS = (
    *("routes", "first_routes", "batch_size", "id_count"),
    *("offsets", "slots", "weights", "packed"),
)
BATCH = int64_record(*BATCH_FIELDS)

batch_at = record_reader(BATCH)
entry_at = record_reader(ENTRY)
route_at = record_reader(ROUTE)


def batch_fields(batch: KernelBatch, packed: int) -> dict[str, int]:
    return {
        "routes": batch.routing.address,
        "first_routes": batch.routing.first_routes_address,
        "batch_size": batch.routing.batch_size,
        "id_count": batch.slots.numel(),
        "offsets": batch.offsets.data_ptr(),
        "slots": batch.slots.data_ptr(),
        "weights": address_of(batch.weights),
        "packed": packed,
    }


class FeatureBags(NamedTuple):
    """One feature's ids, a bag for each row of its output. A sequence has bags of one."""

    offsets: Any
    first: int
    is_sequence: bool


@helper
def bags_of(batch: Any, route: Any) -> FeatureBags:
    offsets = int64s(batch.offsets + 8 * route.position * batch.batch_size)
    return FeatureBags(offsets, offsets[0], route.pooling == SEQUENCE)


@helper
def bag_start(bags: FeatureBags, bag: int) -> Any:
    return bags.first + bag if bags.is_sequence else bags.offsets[bag]


@helper
def origin_of(entry: Any) -> Any:
    """What the generator needs of a table, as `vectors.RowOrigin` lists it."""
    return entry.key, entry.id_factor, entry.first_column, entry.init_low, entry.init_spacing
