"""What has changed between two models. A delta is a folder like an export, with fewer files."""

import tempfile
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np

from longtail.core.errors import InputError
from longtail.data.formats.names import quoted
from longtail.runs import keyed_rows
from longtail.runs.checksums import content_digest
from longtail.runs.keyed_rows import OFFSETS, KeyedRows, layout
from longtail.runs.layers import REMOVED, Layer
from longtail.runs.run import Run
from longtail.runs.stored import StoredFile
from longtail.runs.weights import PATCH, WeightFile, bytes_of

WHOLE = "whole."  # starts the name of an array that a patch has for every row

_SAMPLED_ROWS = 1000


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
        with ExitStack() as stack:
            compare = self._table_patch if new.is_table else _data_patch
            patch, digest = compare(old, new, _Spool(stack, self.folder))
            whole = new.whole(self.dtype)
            if old and old.digest == digest:
                self.kept[new.name] = digest
            elif patch and sum(own.nbytes for own in patch.values()) < bytes_of(whole.shapes):
                yield replace(WeightFile.of(new.name + PATCH, patch), merged_digest=digest)
            else:
                yield whole

    def _table_patch(
        self, old: StoredFile | None, new: StoredFile, spool: "_Spool"
    ) -> tuple[KeyedRows | None, str]:
        """Its arrays, and the digest of what it gives, from one pass over both tables."""
        if old is None or not self._are_alike(old, new):
            self.changed_rows += new.layers.length()
            return None, content_digest(new.whole(self.dtype).checksums())
        pieces = (new.as_dtype(own, self.dtype) for own in new.layers.pieces())
        compared = new.file_of(new.shapes(self.dtype), spool.passing(old.layers.pieces(), pieces))
        digest, patch = content_digest(compared.checksums()), spool.mapped()
        self.changed_rows += len(patch["ids"])
        self.removed_rows += len(patch[REMOVED])
        return patch, digest

    def _are_alike(self, old: StoredFile, new: StoredFile) -> bool:
        sizes = [own.length() if own.is_fixed else None for own in (old.layers, new.layers)]
        none = new.as_dtype(keyed_rows.cut(new.layers.arrays, 0, 0), self.dtype)
        return sizes[0] == sizes[1] and layout(none) == layout(old.layers.arrays)


def _data_patch(
    old: StoredFile | None, new: StoredFile, spool: "_Spool"
) -> tuple[KeyedRows | None, str]:
    """For joined rows, users and items."""
    if not (old and old.has_rows and new.has_rows) or old.digest == new.digest:
        return None, new.digest
    before, after = old.layers.arrays, new.layers.arrays
    whole = [] if new.is_join else _mostly_changed(old.layers, new.layers)
    before, after = (
        {k: own[k] for k in after if k in own and k not in whole} for own in (before, after)
    )
    if layout(before) != layout(after):
        return None, new.digest
    deque(spool.passing(Layer.of(before).pieces(), Layer.of(after).pieces()), 0)
    patch = spool.mapped() | {WHOLE + key: new.arrays[key] for key in whole}
    # A join also has a row of no key, which a patch cannot change.
    file = rebuilt(old, patch)
    return patch if file and content_digest(file.checksums()) == new.digest else None, new.digest


def _mostly_changed(old: Layer, new: Layer) -> list[str]:
    """By a sample. As popularity fades each day, it would bring every item's whole row with it."""
    before = old.read(new.arrays["ids"][:: 1 + new.own_rows // _SAMPLED_ROWS])
    after = new.read(before["ids"])

    def has_changed(key: str) -> bool:
        ours, theirs = ({k: own[k] for k in ("ids", key) if k in own} for own in (before, after))
        if layout(ours) != layout(theirs):
            return True
        return 2 * len(keyed_rows.changes(ours, theirs)[0]["ids"]) > len(ours["ids"])

    return list(filter(has_changed, keyed_rows.plain_in(after)))


def rebuilt(old: StoredFile, patch: KeyedRows) -> WeightFile | None:
    """The joined rows, users or items that a delta's patch gives, if it fits."""
    rows = {key: own for key, own in patch.items() if not key.startswith(WHOLE)}
    top = Layer.of(rows, Layer.of({k: own for k, own in old.layers.arrays.items() if k in rows}))
    if not ("ids" in rows and top.is_patch()):
        return None
    whole = {key.removeprefix(WHOLE): own for key, own in patch.items() if key not in rows}
    keyed, others = old.file_of(top.shapes(), top.pieces()), WeightFile.of(old.name, whole)
    return WeightFile(old.name, keyed.shapes | others.shapes, chain(keyed.pieces, others.pieces))


class _Spool:
    """A patch's arrays, as they grow, in files with no names."""

    def __init__(self, stack: ExitStack, folder: Path) -> None:
        self._files: dict[str, IO[bytes]] = defaultdict(
            lambda: stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        )
        self._lasts: KeyedRows = {}
        self._lengths: Counter[str] = Counter()

    def passing(self, old: Iterator[KeyedRows], new: Iterator[KeyedRows]) -> Iterator[KeyedRows]:
        """The `new` rows, and meanwhile it takes those that differ."""
        for before, after in keyed_rows.in_step(old, new):
            self._add(*keyed_rows.changes(before, after))
            yield after

    def _add(self, rows: KeyedRows, removed: np.ndarray) -> None:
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
