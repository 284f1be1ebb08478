"""A table's rows on their way between holdings and files, a bounded number at a time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from longtail.checkpoint import files
from longtail.checkpoint.files import File
from longtail.checkpoint.manifest import ROCKSDB, SAFETENSORS, Chunk, Manifest, Part, SavedTable
from longtail.core.errors import StorageError
from longtail.core.layout import RowLayout
from longtail.core.storage import SSD
from longtail.embeddings.holdings import Holding
from longtail.stores import disk
from longtail.stores.slab import Rows

CHUNK_BYTES = 32 << 20
# Rows pass through RocksDB as Python objects, which cost more than a narrow row does.
_ROCKSDB_ROWS = 1 << 16
_IDS = "ids"


def _rows_at_once(layout: RowLayout, from_rocksdb: bool = False) -> int:
    rows = max(1, CHUNK_BYTES // (layout.row_bytes + 8))
    return min(rows, _ROCKSDB_ROWS) if from_rocksdb else rows


class PartWriter:
    """Writes one rank's holdings into a generation."""

    def __init__(self, generation: Path, rank: int) -> None:
        self._generation, self._rank = generation, rank
        self._numbers = itertools.count()
        self._snapshots: dict[int, str] = {}
        self.databases: dict[str, Sequence[File]] = {}

    def write(self, holding: Holding) -> Part:
        block = holding.part, holding.parts, holding.first_column, holding.layout.dim
        if holding.disk is not None:
            prefix = int(holding.disk_prefix)
            return Part(*block, ROCKSDB, database=self._snapshot(holding), prefix=prefix)
        count = _rows_at_once(holding.layout, isinstance(holding.table.storage, SSD))
        with files.syncing_behind() as sync:
            chunks = [
                self._chunk(holding, ids.cpu(), rows, sync)
                for ids, rows in holding.scan(count)
                if len(ids)
            ]
        return Part(*block, SAFETENSORS, chunks)

    def _chunk(self, holding: Holding, ids: Tensor, rows: Rows, sync: files.Sync) -> Chunk:
        is_run = holding.table.rows is not None and bool((ids.diff() == holding.parts).all())
        path = self._generation / f"rows-{self._rank}-{next(self._numbers)}.safetensors"
        file = files.write_tensors(path, rows if is_run else {_IDS: ids, **rows}, sync)
        return Chunk(file, len(ids), int(ids[0]) if is_run else None)

    def _snapshot(self, holding: Holding) -> str:
        assert holding.disk is not None
        if id(holding.disk) not in self._snapshots:
            folder = self._generation / f"rocksdb-{self._rank}-{len(self._snapshots)}"
            holding.disk.snapshot(folder)
            self.databases[folder.name] = [
                files.adopt(path, has_own_checksums=path.suffix == ".sst")
                for path in sorted(folder.iterdir())
            ]
            disk.sync(folder)
            self._snapshots[id(holding.disk)] = folder.name
        return self._snapshots[id(holding.disk)]


class PartReader:
    """Reads the parts of a generation that a rank's holdings need."""

    def __init__(self, generation: Path, manifest: Manifest) -> None:
        self._generation = generation
        self._unverified = dict(manifest.databases)

    def verify(self, table: SavedTable, holdings: Sequence[Holding]) -> None:
        """Reads everything that `stream` will, so that damage is found before a row changes."""
        for part, _ in _needed(table, holdings):
            for chunk in part.chunks:
                files.verify(self._generation, chunk.file)
            if part.database is not None:
                for file in self._unverified.pop(part.database, ()):
                    files.verify(self._generation / part.database, file)
            for _ in self._rows(table, part):
                pass  # A chunk is only mapped. RocksDB checks each block as it reads it.

    def stream(self, table: SavedTable, holdings: Sequence[Holding], fields: Sequence[str]) -> None:
        for part, takers in _needed(table, holdings):
            for ids, rows in self._rows(table, part):
                for holding in takers:
                    _place(holding, part, ids, {name: rows[name] for name in fields})

    def _rows(self, table: SavedTable, part: Part) -> Iterator[tuple[Tensor, Rows]]:
        return (self._snapshot_rows if part.encoding == ROCKSDB else self._chunk_rows)(table, part)

    def _chunk_rows(self, table: SavedTable, part: Part) -> Iterator[tuple[Tensor, Rows]]:
        layout = table.layout(part)
        for chunk in part.chunks:
            path = self._generation / chunk.file.name
            rows = files.read_tensors(path)
            if chunk.first_id is not None:
                rows[_IDS] = chunk.first_id + part.parts * torch.arange(chunk.rows, device="cpu")
            expected = {f.name: (f.dtype, layout.shape(f, chunk.rows)) for f in layout.fields}
            expected[_IDS] = torch.int64, (chunk.rows,)
            if {name: (plane.dtype, plane.shape) for name, plane in rows.items()} != expected:
                raise files.damaged(path, "does not hold what the manifest says")
            yield rows.pop(_IDS), rows

    def _snapshot_rows(self, table: SavedTable, part: Part) -> Iterator[tuple[Tensor, Rows]]:
        from longtail.stores.rocks import scan_snapshot  # Only those who use RocksDB load it.

        assert part.database is not None
        assert part.prefix is not None
        folder, layout = self._generation / part.database, table.layout(part)
        count = _rows_at_once(layout, from_rocksdb=True)
        try:
            for ids, rows in scan_snapshot(folder, part.prefix, layout, count):
                yield ids if table.rows is None else ids * part.parts + part.part, rows
        except StorageError as error:
            # That error's advice is for a live table.
            cause = str(error.__cause__ or "its rows have another width")
            if cause.startswith("IO error"):
                raise OSError(cause) from error
            raise files.damaged(folder, f"cannot give table {table.name!r} ({cause})") from error


def _shared_columns(holding: Holding, part: Part) -> range:
    stop = min(holding.first_column + holding.layout.dim, part.first_column + part.columns)
    return range(max(holding.first_column, part.first_column), stop)


def _needed(table: SavedTable, holdings: Sequence[Holding]) -> Iterator[tuple[Part, list[Holding]]]:
    """Each part that may have something for `holdings`, and those that it is for."""

    def may_share_ids(holding: Holding, part: Part) -> bool:
        # Both take the id, or its hash, modulo their number of parts.
        return (holding.part - part.part) % math.gcd(holding.parts, part.parts) == 0

    for part in table.parts:
        if takers := [h for h in holdings if _shared_columns(h, part) and may_share_ids(h, part)]:
            yield part, takers


def _place(holding: Holding, part: Part, ids: Tensor, rows: Rows) -> None:
    """Writes what a holding owns of these rows of a part."""
    if holding.parts > 1 and not (owned := holding.owns(ids).cpu()).all():
        ids, rows = ids[owned], {name: plane[owned] for name, plane in rows.items()}
    shared = _shared_columns(holding, part)
    source = slice(shared.start - part.first_column, shared.stop - part.first_column)
    target = slice(shared.start - holding.first_column, shared.stop - holding.first_column)
    dtypes = {field.name: field.dtype for field in holding.layout.fields}
    # The holding's rows may be far wider than the part's.
    count = _rows_at_once(holding.layout)
    for span in (slice(start, start + count) for start in range(0, len(ids), count)):
        new = {
            name: (plane[span] if plane.ndim == 1 else plane[span, source]).to(dtypes[name])
            for name, plane in rows.items()
        }
        if len(shared) < holding.layout.dim:
            whole = holding.read(ids[span])
            for name, plane in new.items():
                (whole[name] if plane.ndim == 1 else whole[name][:, target]).copy_(plane)
            new = whole
        holding.write(ids[span], new)
