"""One file of a saved model, through its patch: to read, and to carry into the next model.

    table = StoredFile(run, weights, run.tables[name].file)     # as `open_run` gives them
    for rows in table.pieces(): ...     # all rows, ascending, in float32, a few MB at a time
    rows = table.read(ids)              # those of some ascending, distinct ids, and no others
    table.layers.length()               # how many there are
    writer.commit(new_run, [dense, *table.updated(changed, removed), ...], extras)

Rows are a dict of arrays: `ids` (in a fixed table, the rows' places), `weight`, and any companion,
such as DeepFM's `linear`. `changed` is such a dict, with the new rows too, and its arrays may be
mapped. `removed` has ascending ids that are not among those. `updated` links the old file, and
writes one patch of these changes and all earlier ones. So its time follows those, until they pass
an eighth of the table and it writes the table whole. `linked()` carries a file over as it is.

Only a table keeps a patch. Joined rows, users and items are written whole when they change.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from longtail.runs.checksums import Section, content_digest
from longtail.runs.keyed_rows import NO_IDS, KeyedRows, cut, find
from longtail.runs.layers import REMOVED, Layer, as_arrays
from longtail.runs.quantizing import DTYPES, converted, value_bits
from longtail.runs.run import DENSE, Run
from longtail.runs.side_layout import keyed_side_rows, side_file
from longtail.runs.verifying import check_file
from longtail.runs.weights import (
    PATCH,
    LinkedFile,
    Shapes,
    WeightFile,
    bytes_of,
    checksums_of,
    damaged,
    map_weights,
    weight_path,
)

# Each update rewrites the patch, and a merge the table. With a hundredth of the rows changing each
# time, their sum is least near this share.
LARGEST_PATCH = 1 / 8


class StoredFile:
    def __init__(self, run: Run, weights: Path, name: str) -> None:
        self._run, self._weights, self.name = run, weights, name
        self._names = [name, name + PATCH] if name in run.patches else [name]
        self.arrays, *patches = (map_weights(weights, own) for own in self._names)
        self.patch = patches[0] if patches else None
        self.is_table, self.is_join = name in run.table_files, name in run.join_files

    @cached_property
    def layers(self) -> Layer:
        if self._layers is None:
            raise damaged(weight_path(self._weights, self._names[-1]), "it does not fit its model")
        return self._layers

    @property
    def has_rows(self) -> bool:
        """Whether a patch can describe a change to it."""
        return self._layers is not None

    @cached_property
    def _layers(self) -> Layer | None:
        needed = "weight" if self.is_table else "keys" if self.is_join else "ids"
        if self.name == DENSE or needed not in self.arrays:
            return None
        base = Layer.of(keyed_side_rows(self.arrays) if self.is_join else self.arrays)
        top = base if self.patch is None else Layer.of(self.patch, base)
        return top if base.is_sound() and top.is_sound() else None

    @cached_property
    def dim(self) -> int:
        """Of a table's vectors."""
        weight = self.layers.arrays["weight"]
        dim = self._run.dims.get(self.name, 0) if value_bits(weight) == 4 else weight.shape[-1]
        if weight.shape[1:] != ((dim + 1) // 2 if value_bits(weight) == 4 else dim,):
            raise damaged(weight_path(self._weights, self.name), "it does not fit its model")
        return dim

    def pieces(self) -> Iterator[KeyedRows]:
        return (self.as_dtype(own, "float32") for own in self.layers.pieces() if len(own["ids"]))

    def read(self, ids: np.ndarray) -> KeyedRows:
        return self.as_dtype(self.layers.read(ids), "float32")

    def as_dtype(self, rows: KeyedRows, dtype: str) -> KeyedRows:
        return converted(rows, self.dim, dtype) if self.is_table else rows

    def check(self) -> None:
        """Before its rows are written again, or the new checksums would vouch for damage."""
        for name in self._names:
            check_file(self._run, self._weights, name)

    @cached_property
    def digest(self) -> str:
        """Of the whole file. It is read if run.json does not tell."""
        if known := self._run.digests[self.name]:
            return known
        is_whole = self.patch is None
        return content_digest(self._checksums if is_whole else self.whole().checksums())

    @cached_property
    def _checksums(self) -> tuple[Section, ...]:
        return self._run.checksums.get(self.name) or checksums_of(self._weights, self.name)

    def linked(self) -> list[LinkedFile]:
        files = [LinkedFile(self.name, weight_path(self._weights, self.name), self._checksums)]
        if self.patch is not None:
            run, name = self._run, self.name + PATCH
            sums = run.checksums.get(name) or checksums_of(self._weights, name)
            path = weight_path(self._weights, name)
            files.append(LinkedFile(name, path, sums, run.digests[self.name]))
        return files

    def whole(self, dtype: str | None = None) -> WeightFile:
        """With its patch merged, and if it is a table, in `dtype`."""
        if not self.is_table and self.patch is None:
            return WeightFile.of(self.name, self.arrays)
        dtype = dtype or self._run.dtype
        pieces = (self.as_dtype(own, dtype) for own in self.layers.pieces())
        return self.file_of(self.shapes(dtype), pieces)

    def shapes(self, dtype: str, layers: Layer | None = None) -> Shapes:
        """Of its keyed rows, or those of other `layers`, with a table's vectors in `dtype`."""
        shapes = (layers or self.layers).shapes()
        if not self.is_table:
            return shapes
        count = shapes["weight"][1][0]
        none = self.as_dtype(cut(self.layers.arrays, 0, 0), dtype)
        keys = sorted(key for key in none if key != "ids" or key in shapes)
        return {key: (none[key].dtype, (count, *none[key].shape[1:])) for key in keys}

    def file_of(self, shapes: Shapes, pieces: Iterable[KeyedRows]) -> WeightFile:
        """A file like this one, of other keyed rows."""
        if self.is_join:
            return side_file(self.name, self.arrays, shapes, pieces)
        return WeightFile(self.name, shapes, as_arrays(pieces, shapes))

    def updated(
        self, changed: KeyedRows, removed: np.ndarray = NO_IDS, digest: str | None = None
    ) -> list[WeightFile | LinkedFile]:
        """A table's files in the next model. Its vectors take the dtype that `changed` has.

        `digest` is that of the result, if it is known.
        """
        top = Layer.of(changed | {REMOVED: removed}, self.layers)
        if changed["weight"].dtype != self.arrays["weight"].dtype:
            return [self._converted_and_updated(top)]
        if not top.is_patch():
            raise ValueError(f"the changed rows are out of order, or do not fit {self.name}")
        if not top.own_bytes:
            return [*self.linked()]
        if patch := self._patch_with(top):
            return [self.linked()[0], replace(patch, merged_digest=digest)]
        self.check()
        return [self.file_of(top.shapes(), top.pieces())]

    def _patch_with(self, top: Layer) -> WeightFile | None:
        """The old patch and `top` as one, unless that is too large."""
        merged = replace(top, below=None)
        if self.patch is not None:
            check_file(self._run, self._weights, self.name + PATCH)
            old = replace(self.layers, below=None)
            removed = old.removed[~find(top.arrays["ids"], old.removed)[1]]
            merged = Layer(top.arrays, np.union1d(removed, top.removed), old)
        shapes = merged.shapes() | {REMOVED: (NO_IDS.dtype, merged.removed.shape)}
        if bytes_of(shapes) > LARGEST_PATCH * sum(array.nbytes for array in self.arrays.values()):
            return None
        pieces = chain([(REMOVED, merged.removed)], as_arrays(merged.pieces(), shapes))
        return WeightFile(self.name + PATCH, shapes, pieces)

    def _converted_and_updated(self, top: Layer) -> WeightFile:
        self.check()
        dtype = next(name for name, own in DTYPES.items() if own == top.arrays["weight"].dtype)
        lower = (self.as_dtype(own, dtype) for own in self.layers.pieces())
        return self.file_of(self.shapes(dtype, top), top.laid_over(lower))
