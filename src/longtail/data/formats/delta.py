"""Which files make up a Delta table now. Its folder also keeps those of earlier versions."""

from dataclasses import dataclass
from urllib.parse import unquote

import pyarrow as pa

from longtail.core.errors import InputError

# Under these, a Parquet file's rows and names are the table's.
_HARMLESS = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "typeWidening", "variantType"}


@dataclass(frozen=True)
class LiveFile:
    written: int
    constants: dict[str, pa.Scalar]  # its partition, and nulls for columns that were added since


def live_files(address: str, options: dict[str, str]) -> dict[str, LiveFile]:
    """By their paths within the table."""
    try:
        import deltalake
    except ImportError as error:
        raise InputError(
            f"{address} is a Delta table. To read it, run: pip install 'longtail[delta]'"
        ) from error
    try:
        table = deltalake.DeltaTable(address, storage_options=options)
        features, metadata = set(table.protocol().reader_features or ()), table.metadata()
        features.discard("columnMapping")
        if metadata.configuration.get("delta.columnMapping.mode", "none").lower() != "none":
            features.add("columnMapping")
        if unread := sorted(features - _HARMLESS):
            raise InputError(
                f"{address} is a Delta table with {' and '.join(unread)}, which longtail does not "
                "read. Export the table as Parquet."
            )
        schema = pa.schema(table.schema().to_arrow())
        added = pa.table(table.get_add_actions(flatten=True))
    except (deltalake.exceptions.DeltaError, OSError) as error:
        raise InputError(
            f"The log of the Delta table {address} cannot be read ({error}). Copy the table "
            "again, or export it as Parquet."
        ) from error
    flat = schema.empty_table()
    while any(map(pa.types.is_struct, flat.schema.types)):
        flat = flat.flatten()
    nulls = {field.name: pa.scalar(None, field.type) for field in flat.schema}
    partitions = {name: added[f"partition.{name}"] for name in metadata.partition_columns}
    return {
        unquote(path): LiveFile(
            added["modification_time"][at].as_py(),
            nulls | {name: values[at] for name, values in partitions.items()},
        )
        for at, path in enumerate(added["path"].to_pylist())
    }
