"""A table's rows on their way between holdings and files, a bounded number at a time."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from longtail.checkpoint import files, snapshots
from longtail.checkpoint.files import File
from longtail.checkpoint.manifest import SAFETENSORS, Chunk, Manifest, Part, SavedTable, parts_of
from longtail.checkpoint.matching import Transfer
from longtail.core.errors import StorageError
from longtail.core.layout import RowLayout
from longtail.core.storage import SSD
from longtail.core.table import Uniform
from longtail.embeddings.holdings import Disk, Holding
from longtail.stores.backing import engine_named
from longtail.stores.records import from_records
from longtail.stores.slab import Rows

CHUNK_BYTES = 32 << 20
# Rows pass through RocksDB as Python objects, which cost more than a narrow row does.
_SSD_ROWS = 1 << 16
_IDS = "ids"


def _rows_at_once(layout: RowLayout, from_ssd: bool = False) -> int:
    rows = max(1, CHUNK_BYTES // (layout.row_bytes + 8))
    return min(rows, _SSD_ROWS) if from_ssd else rows


class PartWriter:
    """Writes one rank's holdings into a generation."""

    def __init__(self, generation: Path, rank: int, link: bool) -> None:
        self._generation, self._rank, self._link = generation, rank, link
        self._numbers = itertools.count()
        self._snapshots: dict[Disk, str] = {}
        self.databases: dict[str, Sequence[File]] = {}

    def write(self, holding: Holding) -> Part:
        block = holding.part, holding.parts, holding.first_column, holding.layout.dim
        if (disk := holding.disk) is not None:
            if disk not in self._snapshots:
                name = self._snapshots[disk] = f"{disk.engine}-{self._rank}-{len(self._snapshots)}"
                with holding.lock:
                    self.databases[name] = snapshots.write(
                        disk, self._generation / name, self._link
                    )
            prefix = int(holding.disk_prefix)
            return Part(*block, disk.engine, database=self._snapshots[disk], prefix=prefix)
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


class PartReader:
    """Reads the parts of a generation that a rank's holdings need."""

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
            for part, _ in _needed(table.saved, table.holdings):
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
                holding.disk_prefix: sum(len(ids) for ids, _ in self._rows(table, part))
                for table, part, holding in members
            }

    def stream(self) -> None:
        adopted = set()
        for name, members in self._adopted.items():
            _, _, holding = members[0]
            assert holding.disk is not None
            with holding.lock:
                listed, counts = self._databases[name], self._row_counts[name]
                snapshots.adopt(holding.disk, self._generation / name, listed, counts, self._link)
            adopted |= {holding for _, _, holding in members}
        # All are emptied first, or an engine would spend time on rows that are about to go.
        for table in self._tables:
            origin = table.saved.seed, Uniform(*table.saved.init)
            for holding in table.holdings:
                holding.restart(*origin, table.step, keeps_rows=holding in adopted)
        for table in self._tables:
            others = [holding for holding in table.holdings if holding not in adopted]
            for part, takers in _needed(table.saved, others):
                for ids, rows in self._rows(table.saved, part):
                    for holding in takers:
                        _place(holding, part, ids, {name: rows[name] for name in table.fields})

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


_Members = list[tuple[SavedTable, Part, Holding]]


def _adoptable(manifest: Manifest, tables: Sequence[Transfer]) -> dict[str, _Members]:
    """The databases that hold just what one of this rank's SSD folders should, byte for byte."""
    matches: dict[tuple[Disk, str], _Members] = defaultdict(list)
    for table in tables:
        for holding, part in itertools.product(table.holdings, table.saved.parts):
            if (
                part.database is not None
                and (holding.part, holding.parts) == (part.part, part.parts)
                and holding.first_column == part.first_column
                and (disk := holding.disk) is not None
                and (disk.engine, holding.disk_prefix) == (part.encoding, part.prefix)
                and holding.layout == table.saved.layout(part)
                and len(table.fields) == len(holding.layout.fields)
            ):
                matches[disk, part.database].append((table.saved, part, holding))
    sizes = Counter(part.database for part in parts_of(manifest.modules))
    return {
        name: members
        for (disk, name), members in matches.items()
        if len(members) == len(disk.prefixes) == sizes[name]
    }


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
