"""Makes a column of each field of a struct, named as in `user.age`."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from longtail.core.errors import InputError
from longtail.data.formats import names
from longtail.data.formats.reading import MAX_COLUMNS

Route = tuple[str, ...]  # a stored column, and the fields that lead down from it


def routes(schema: pa.Schema, origin: str, with_structs: bool = False) -> dict[str, Route]:
    """Each column's. `with_structs` offers whole structs too, which an output may keep."""
    if len(set(schema.names)) < len(schema):
        raise InputError(f"{origin} has two columns of one name. Rename one.")
    own = names.distinct(schema.names)
    found: dict[str, Route] = {}
    taken = set(own)
    for name, field in zip(own, schema, strict=True):
        if with_structs:
            found[name] = (field.name,)
        for fields in _leaves(field.type):
            if (full := ".".join((name, *fields))) not in taken or not fields:
                found[full] = (field.name, *fields)
    check_width(len(found), origin)
    return found


def check_width(columns: int, origin: str) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(
            f"{origin} has more than the limit of {MAX_COLUMNS:,} columns. "
            "Put many ids in one column, as a list."
        )


def _leaves(kind: pa.DataType) -> Iterator[Route]:
    if not pa.types.is_struct(kind):
        yield ()
        return
    for field in kind:
        yield from ((field.name, *rest) for rest in _leaves(field.type))


def column_at(batch: pa.RecordBatch, route: Route) -> pa.Array:
    cells = batch.column(route[0])
    for name in route[1:]:
        cells = pc.struct_field(cells, [cells.type.get_field_index(name)])
    return cells
