"""What has changed between two models. A delta is a folder like an export, with fewer files."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

import numpy as np

from longtail.core.errors import InputError
from longtail.data.formats.names import quoted
from longtail.runs import keyed_rows
from longtail.runs.checksums import content_digest
from longtail.runs.keyed_rows import OFFSETS, KeyedRows
from longtail.runs.layers import REMOVED, Layer
from longtail.runs.run import Run
from longtail.runs.stored import StoredFile
from longtail.runs.weights import PATCH, WeightFile, bytes_of


def require_kinship(run: Run, base: Run, source: Path, since: Path) -> None:
    """Any model could be sent as a delta of whole files, but that is more likely a mistake."""
    ours, theirs = map(_traits, (run, base))
    if differing := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        raise InputError(
            f"{source} differs from {since} in {', '.join(differing[:5])}, so it is no later state "
            "of that model. Export it whole: --overwrite replaces an export in one step."
        )


def _traits(run: Run) -> dict[str, object]:
    design, schema = run.design, run.schema
    roles = {own.name: str(own.role) for own in schema.columns}
    roles |= {own.name: "label" for own in schema.labels}
    columns = {f"column {quoted(name)}": own for name, own in roles.items() if own != "ignored"}
    return {"--model": design.name, "--dim": design.dim, "--buckets": design.buckets, **columns}


@dataclass
class DeltaMaker:
    """Gives a delta's files, and meanwhile counts what they hold."""

    dtype: str
    folder: Path  # for the changed rows, until their number is known
    kept: dict[str, str] = field(default_factory=dict)
    changed_rows: int = 0
    removed_rows: int = 0

    def files(self, old: StoredFile | None, new: StoredFile) -> Iterator[WeightFile]:
        """Nothing if it is unchanged, and else a patch or the whole file, whichever is smaller."""
        if old is None or not self._are_alike(old, new):
            digest = content_digest(new.whole(self.dtype).checksums())
            if old and old.digest == digest:
                self.kept[new.name] = digest
                return
            self.changed_rows += new.layers.length() if new.is_table else 0
            yield new.whole(self.dtype)
            return
        with ExitStack() as stack:
            patch, digest = self._patch(old, new, _Spool(stack, self.folder))
            top = Layer.of(patch, old.layers)
            if new.is_table:
                self.changed_rows += top.own_rows
                self.removed_rows += len(top.removed)
            size = bytes_of(new.shapes(self.dtype))
            if digest == old.digest:
                self.kept[new.name] = digest
            elif top.own_bytes < size and (new.is_table or _rebuilds(old, top, digest)):
                yield replace(WeightFile.of(new.name + PATCH, patch), merged_digest=digest)
            else:
                yield new.whole(self.dtype)

    def _are_alike(self, old: StoredFile, new: StoredFile) -> bool:
        if not (old.has_rows and new.has_rows and old.layers.is_fixed == new.layers.is_fixed):
            return False
        if old.layers.is_fixed and old.layers.length() != new.layers.length():
            return False
        none = new.as_dtype(keyed_rows.cut(new.layers.arrays, 0, 0), self.dtype)
        return keyed_rows.layout(none) == keyed_rows.layout(old.layers.arrays)

    def _patch(self, old: StoredFile, new: StoredFile, spool: "_Spool") -> tuple[KeyedRows, str]:
        """Its arrays, and the digest of what it gives, from one pass over both files."""

        def compared() -> Iterator[KeyedRows]:
            pieces = (new.as_dtype(own, self.dtype) for own in new.layers.pieces())
            for before, after in keyed_rows.in_step(old.layers.pieces(), pieces):
                spool.add(*keyed_rows.changes(before, after))
                yield after

        digest = content_digest(new.file_of(new.shapes(self.dtype), compared()).checksums())
        return spool.mapped(), digest if new.is_table else new.digest


def _rebuilds(old: StoredFile, top: Layer, digest: str) -> bool:
    """A join also has a row of no key, which a patch cannot change."""
    return content_digest(old.file_of(top.shapes(), top.pieces()).checksums()) == digest


class _Spool:
    """A patch's arrays, as they grow, in files with no names."""

    def __init__(self, stack: ExitStack, folder: Path) -> None:
        self._files: dict[str, IO[bytes]] = defaultdict(
            lambda: stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        )
        self._lasts: KeyedRows = {}
        self._lengths: Counter[str] = Counter()

    def add(self, rows: KeyedRows, removed: np.ndarray) -> None:
        rows = rows | {REMOVED: removed}
        for key in keyed_rows.jagged_in(rows) if self._lasts else ():
            rows[key + OFFSETS] = rows[key + OFFSETS][1:] + self._lengths[key]
        for key, array in rows.items():
            self._files[key].write(array.tobytes())
            self._lengths[key] += len(array)
        self._lasts = rows

    def mapped(self) -> KeyedRows:
        arrays: KeyedRows = {}
        for key, last in self._lasts.items():
            file, shape = self._files[key], (self._lengths[key], *last.shape[1:])
            file.flush()
            if file.tell():
                arrays[key] = np.memmap(file, last.dtype, "r", shape=shape)
            else:  # which cannot be mapped
                arrays[key] = np.empty(shape, last.dtype)
        return arrays
