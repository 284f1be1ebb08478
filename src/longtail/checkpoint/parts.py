"""A table's rows on their way between shards and files, a bounded number at a time."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from longtail.checkpoint import files, snapshots
from longtail.checkpoint.files import File
from longtail.checkpoint.manifest import (
    SAFETENSORS,
    Manifest,
    Part,
    SavedChunk,
    SavedTable,
    parts_of,
)
from longtail.checkpoint.matching import Transfer
from longtail.core.errors import StorageError
from longtail.core.layout import RowLayout
from longtail.core.storage import SSD
from longtail.core.table import Uniform
from longtail.embeddings.shards import LocalShard
from longtail.stores.backing import engine_named
from longtail.stores.records import from_records
from longtail.stores.slab import Rows
from longtail.stores.ssd import SsdStore

CHUNK_BYTES = 32 << 20
# Rows pass through RocksDB as Python objects, which cost more than a narrow row does.
_SSD_ROWS = 1 << 16
_IDS = "ids"


def _rows_at_once(layout: RowLayout, from_ssd: bool = False) -> int:
    rows = max(1, CHUNK_BYTES // (layout.row_bytes + 8))
    return min(rows, _SSD_ROWS) if from_ssd else rows


class PartWriter:
    """Writes one rank's shards into a generation."""

    def __init__(self, generation: Path, rank: int, link: bool) -> None:
        self._generation, self._rank, self._link = generation, rank, link
        self._numbers = itertools.count()
        self._snapshots: dict[SsdStore, str] = {}
        self.databases: dict[str, Sequence[File]] = {}

    def write(self, shard: LocalShard) -> Part:
        block = shard.part, shard.parts, shard.first_column, shard.layout.dim
        if (disk := shard.disk) is not None:
            if disk not in self._snapshots:
                name = self._snapshots[disk] = f"{disk.engine}-{self._rank}-{len(self._snapshots)}"
                with shard.lock:
                    self.databases[name] = snapshots.write(
                        disk, self._generation / name, self._link
                    )
            prefix = int(shard.disk_prefix)
            return Part(*block, disk.engine, database=self._snapshots[disk], prefix=prefix)
        count = _rows_at_once(shard.layout, isinstance(shard.table.storage, SSD))
        with files.syncing_behind() as sync:
            chunks = [
                self._chunk(shard, ids.cpu(), rows, sync)
                for ids, rows in shard.scan(count)
                if len(ids)
            ]
        return Part(*block, SAFETENSORS, chunks)

    def _chunk(self, shard: LocalShard, ids: Tensor, rows: Rows, sync: files.Sync) -> SavedChunk:
        is_run = shard.table.rows is not None and bool((ids.diff() == shard.parts).all())
        path = self._generation / f"rows-{self._rank}-{next(self._numbers)}.safetensors"
        file = files.write_tensors(path, rows if is_run else {_IDS: ids, **rows}, sync)
        return SavedChunk(file, len(ids), int(ids[0]) if is_run else None)


class PartReader:
    """Reads the parts of a generation that a rank's shards need."""

    def __init__(
        self, generation: Path, manifest: Manifest, tables: Sequence[Transfer], link: bool
    ) -> None:
        self._generation, self._databases, self._link = generation, manifest.databases, link
        self._tables, self._adopted = tables, _adoptable(manifest, tables)
        self._row_counts: dict[str, dict[int, int]] = {}

    def verify(self) -> None:
        """Reads everything that `stream` will, so that damage is found before a row changes."""
        verified = set()
        for table in self._tables:
            for part, _ in _needed(table.saved, table.shards):
                for chunk in part.chunks:
                    files.verify(self._generation, chunk.file)
                if part.database is None:
                    for _ in self._rows(table.saved, part):
                        pass  # A chunk is only mapped.
                elif part.database not in verified:
                    folder = self._generation / part.database
                    snapshots.verify(folder, self._databases[part.database], part.encoding)
                    next(self._rows(table.saved, part), None)  # It opens.
                    verified.add(part.database)
        for name, members in self._adopted.items():
            counts = snapshots.row_counts(self._generation / name, self._databases[name])
            self._row_counts[name] = counts or {
                shard.disk_prefix: sum(len(ids) for ids, _ in self._rows(table, part))
                for table, part, shard in members
            }

    def stream(self) -> None:
        adopted = set()
        for name, members in self._adopted.items():
            _, _, shard = members[0]
            assert shard.disk is not None
            with shard.lock:
                listed, counts = self._databases[name], self._row_counts[name]
                snapshots.adopt(shard.disk, self._generation / name, listed, counts, self._link)
            adopted |= {shard for _, _, shard in members}
        # All are emptied first, or an engine would spend time on rows that are about to go.
        for table in self._tables:
            origin = table.saved.seed, Uniform(*table.saved.init)
            for shard in table.shards:
                shard.restart(*origin, table.step, keeps_rows=shard in adopted)
        for table in self._tables:
            others = [shard for shard in table.shards if shard not in adopted]
            for part, takers in _needed(table.saved, others):
                for ids, rows in self._rows(table.saved, part):
                    for shard in takers:
                        _place(shard, part, ids, {name: rows[name] for name in table.fields})

    def _rows(self, table: SavedTable, part: Part) -> Iterator[tuple[Tensor, Rows]]:
        return (self._chunk_rows if part.encoding == SAFETENSORS else self._ssd_rows)(table, part)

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

    def _ssd_rows(self, table: SavedTable, part: Part) -> Iterator[tuple[Tensor, Rows]]:
        assert part.database is not None
        assert part.prefix is not None
        folder, layout = self._generation / part.database, table.layout(part)
        shape = layout.record_offsets[-1], _rows_at_once(layout, from_ssd=True)
        try:
            for ids, records in engine_named(part.encoding).scan_snapshot(
                folder, part.prefix, *shape
            ):
                ids = ids if table.rows is None else ids * part.parts + part.part
                yield torch.from_numpy(ids), from_records(layout, records)
        except StorageError as error:
            # That error's advice is for a live table.
            cause = str(error.__cause__ or "its rows have another width")
            if cause.startswith(("IO error", "[Errno")):
                raise OSError(cause) from error
            raise files.damaged(folder, f"cannot give table {table.name!r} ({cause})") from error


_Members = list[tuple[SavedTable, Part, LocalShard]]


def _adoptable(manifest: Manifest, tables: Sequence[Transfer]) -> dict[str, _Members]:
    """The databases that hold just what one of this rank's SSD folders should, byte for byte."""
    matches: dict[tuple[SsdStore, str], _Members] = defaultdict(list)
    for table in tables:
        for shard, part in itertools.product(table.shards, table.saved.parts):
            if (
                part.database is not None
                and (shard.part, shard.parts) == (part.part, part.parts)
                and shard.first_column == part.first_column
                and (disk := shard.disk) is not None
                and (disk.engine, shard.disk_prefix) == (part.encoding, part.prefix)
                and shard.layout == table.saved.layout(part)
                and len(table.fields) == len(shard.layout.fields)
            ):
                matches[disk, part.database].append((table.saved, part, shard))
    sizes = Counter(part.database for part in parts_of(manifest.modules))
    return {
        name: members
        for (disk, name), members in matches.items()
        if len(members) == len(disk.prefixes) == sizes[name]
    }


def _shared_columns(shard: LocalShard, part: Part) -> range:
    stop = min(shard.first_column + shard.layout.dim, part.first_column + part.columns)
    return range(max(shard.first_column, part.first_column), stop)


def _needed(
    table: SavedTable, shards: Sequence[LocalShard]
) -> Iterator[tuple[Part, list[LocalShard]]]:
    """Each part that may have something for `shards`, and those that it is for."""

    def may_share_ids(shard: LocalShard, part: Part) -> bool:
        # Both take the id, or its hash, modulo their number of parts.
        return (shard.part - part.part) % math.gcd(shard.parts, part.parts) == 0

    for part in table.parts:
        if takers := [h for h in shards if _shared_columns(h, part) and may_share_ids(h, part)]:
            yield part, takers


def _place(shard: LocalShard, part: Part, ids: Tensor, rows: Rows) -> None:
    """Writes what a shard owns of these rows of a part."""
    if shard.parts > 1 and not (owned := shard.owns(ids).cpu()).all():
        ids, rows = ids[owned], {name: plane[owned] for name, plane in rows.items()}
    shared = _shared_columns(shard, part)
    source = slice(shared.start - part.first_column, shared.stop - part.first_column)
    target = slice(shared.start - shard.first_column, shared.stop - shard.first_column)
    dtypes = {field.name: field.dtype for field in shard.layout.fields}
    # The shard's rows may be far wider than the part's.
    count = _rows_at_once(shard.layout)
    for span in (slice(start, start + count) for start in range(0, len(ids), count)):
        new = {
            name: (plane[span] if plane.ndim == 1 else plane[span, source]).to(dtypes[name])
            for name, plane in rows.items()
        }
        if len(shared) < shard.layout.dim:
            whole = shard.read(ids[span])
            for name, plane in new.items():
                (whole[name] if plane.ndim == 1 else whole[name][:, target]).copy_(plane)
            new = whole
        shard.write(ids[span], new)
