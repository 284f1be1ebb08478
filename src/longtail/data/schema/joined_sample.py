"""The first rows as a file that was joined beforehand would show them, for inferring roles."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pyarrow as pa

from longtail.core.errors import InputError
from longtail.data.formats import names
from longtail.data.formats.arrays import concatenated, is_time, plain
from longtail.data.formats.cells import MISSING_ID
from longtail.data.formats.files import no_rows
from longtail.data.formats.raw import RawRows, Source
from longtail.data.formats.slicing import sliced
from longtail.data.schema.columns import Join, Schema
from longtail.data.schema.ids import IdReader
from longtail.data.schema.joined import key_ids
from longtail.data.schema.refining import is_binary
from longtail.data.schema.roles import INDEX_NAME
from longtail.data.schema.sample import SAMPLE_BYTES, Sample
from longtail.data.schema.side_files import SideFiles

_FEWEST_ROWS = 1000  # however wide they are


@dataclass(frozen=True)
class Matches:
    rows: int
    unmatched: int
    keys: int  # that the others have


def joined_sample(
    sample: Sample, sides: Sequence[SideFiles]
) -> tuple[Sample, tuple[Join, ...], dict[str, Matches]]:
    """Only the sample's `block` gets the joined columns."""
    joins: tuple[Join, ...] = ()
    matches = {}
    for side in sides:
        sample, join, found = _joined(sample, side, joins)
        joins, matches[join.name] = (*joins, join), found
    return sample, joins, matches


def check_log_columns(schema: Schema, order_by: str | None) -> None:
    """What a row is to be fitted to, and when it happened, are its own."""
    roles = ({order_by: "order"} if order_by else {}) | schema.target_roles
    for join in schema.joins:
        if kind := schema.target_roles.get(join.key):
            raise InputError(f"{join.key!r} is the {kind}, so it cannot be a key. Join on another.")
        if brought := next((name for name in join.columns if name in roles), None):
            raise InputError(
                f"The {roles[brought]} {brought!r} is a column of {join.name!r}. It must be in the "
                "files that are trained on: give that file first, and --join the other."
            )


def _joined(
    sample: Sample, side: SideFiles, earlier: Sequence[Join]
) -> tuple[Sample, Join, Matches]:
    join = _join_of(sample.block, side, earlier)
    blocks = filter(len, side.blocks(join, join.columns))
    if (first := next(blocks, None)) is None:
        raise no_rows([side.path])
    both = [plain(own.columns[join.key]) for own in (sample.block, first)]
    if any(is_time(own.type) for own in both):
        join = replace(join, key_kind="time")
    elif any(map(is_binary, both)):
        join = replace(join, key_kind="bytes")
    row_bytes = _row_bytes(sample.block) + _row_bytes(first)
    sample = _shortened(sample, max(int(SAMPLE_BYTES / row_bytes), _FEWEST_ROWS))

    keys = key_ids(sample.block, join, IdReader(is_legacy=False))[0]
    wanted, owners = np.unique(keys, return_inverse=True)
    rows, met = np.full(len(wanted), -1), 0  # each wanted key's, among those that are kept
    kept = {name: [plain(first.columns[name])[:0]] for name in join.columns}
    decimals: Mapping[str, str | None] = {}
    for block in chain([first], blocks):
        ids = key_ids(block, join, IdReader(is_legacy=False))[0]
        places = wanted.searchsorted(ids).clip(max=len(wanted) - 1)
        found = np.flatnonzero((wanted[places] == ids) & (rows[places] < 0) & (ids != MISSING_ID))
        rows[places[found]], met = met + np.arange(len(found)), met + len(found)
        for name in join.columns if len(found) else ():
            kept[name].append(_takable(block.columns[name]).take(found))
        decimals = decimals or {n: own for n, own in block.decimals.items() if n != join.key}
        if met >= np.count_nonzero(wanted != MISSING_ID):
            break
    chosen = pa.array(rows[owners], mask=rows[owners] < 0)
    columns = {name: _takable(concatenated(own)).take(chosen) for name, own in kept.items()}
    block = replace(
        sample.block,
        columns={**sample.block.columns, **columns},
        decimals={**sample.block.decimals, **decimals},
    )
    return replace(sample, block=block), join, Matches(len(chosen), chosen.null_count, met)


def _join_of(log: RawRows, side: SideFiles, earlier: Sequence[Join]) -> Join:
    source, have = side.first_source(), list(log.columns)
    left = names.find(side.left or _shared_column(log, side, source), have, log.origin)
    right = names.find(side.right or left, source.names, source.origin)
    stored = [own for own in source.names if own != right and not re.fullmatch(INDEX_NAME, own)]
    taken = set(map(names.key, have))
    columns = [f"{left}.{own}" if names.key(own) in taken else own for own in stored]
    if clashes := [own for own in columns if names.key(own) in taken or columns.count(own) > 1]:
        raise InputError(
            f"{source.origin} would bring the column {names.quoted(clashes[0])} a second time. "
            "Join each file once on each key, or rename that column."
        )
    name = names.distinct([*(own.name for own in earlier), f"{side.name}:{left}"])[-1]
    return Join(name, left, right, tuple(columns), tuple(stored))


def _shared_column(log: RawRows, side: SideFiles, source: Source) -> str:
    held = set(map(names.key, source.names))
    shared = [n for n in log.columns if names.key(n) in held and not re.fullmatch(INDEX_NAME, n)]
    if len(shared) > 1:
        raise InputError(
            f"{log.origin} and {source.origin} both have {names.listing(shared)}. Name the one to "
            f"join on, as in --join {side.path}:{shared[0]}."
        )
    if not shared:
        raise InputError(
            f"{log.origin} has none of the columns of {source.origin}, which are "
            f"{names.listing(source.names)}. Name the key in each, as in --join "
            f"{side.path}:LEFT=RIGHT."
        )
    return shared[0]


def _takable(cells: pa.Array) -> pa.Array:
    """Arrow cannot take from views."""
    kinds = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return cells.cast(kinds[cells.type]) if cells.type in kinds else cells


def _row_bytes(block: RawRows) -> float:
    return float(sum(cells.nbytes for cells in block.columns.values()) / max(len(block), 1))


def _shortened(sample: Sample, rows: int) -> Sample:
    if len(sample.block) <= rows:
        return sample
    starts = np.cumsum([0, *map(len, sample.blocks)]).tolist()
    pairs = zip(sample.blocks, starts, strict=False)
    blocks = [sliced(block, 0, rows - start) for block, start in pairs if start < rows]
    return replace(sample, blocks=blocks, block=sliced(sample.block, 0, rows), whole=False)
