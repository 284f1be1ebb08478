"""Rows under ascending ids, a piece at a time, so that a file of them may be larger than RAM.

They are a dict of arrays: `ids`, arrays with a row for each id, and jagged ones. Row `i` of a
jagged array `a` is `a[a_offsets[i] : a_offsets[i + 1]]`.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np

KeyedRows = dict[str, np.ndarray]
OFFSETS = "_offsets"
NO_IDS = np.empty(0, np.int64)


def jagged_in(rows: Mapping[str, object]) -> list[str]:
    return [key for key in rows if key + OFFSETS in rows]


def plain_in(rows: Mapping[str, object]) -> list[str]:
    return [key for key in rows if key + OFFSETS not in rows and not key.endswith(OFFSETS)]


def layout(rows: KeyedRows) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
    """What rows must have in common to lie in one file."""
    return {key: (array.dtype, array.shape[1:]) for key, array in rows.items() if key != "ids"}


def line_up(rows: KeyedRows, count: int) -> bool:
    """Whether each array has `count` rows."""
    wanted = dict.fromkeys(plain_in(rows), (count,))
    wanted |= {key + OFFSETS: (count + 1,) for key in jagged_in(rows)}
    ids = rows.get("ids", NO_IDS)
    is_known = len(wanted) + len(jagged_in(rows)) == len(rows) and ids.dtype == np.int64
    return is_known and ids.ndim == 1 and all(rows[k].shape[:1] == n for k, n in wanted.items())


def cut(rows: KeyedRows, start: int, stop: int) -> KeyedRows:
    part = {key: rows[key][start:stop] for key in plain_in(rows)}
    for key in jagged_in(rows):
        ends = rows[key + OFFSETS][start : stop + 1]
        part[key], part[key + OFFSETS] = rows[key][ends[0] : ends[-1]], ends - ends[0]
    return part


def take(rows: KeyedRows, places: np.ndarray) -> KeyedRows:
    part = {key: rows[key].take(places, 0) for key in plain_in(rows)}
    for key in jagged_in(rows):
        ends = rows[key + OFFSETS]
        offsets, lengths = np.zeros(len(places) + 1, ends.dtype), ends[places + 1] - ends[places]
        np.cumsum(lengths, out=offsets[1:])
        shifts = np.repeat(ends[places] - offsets[:-1], lengths)
        part[key], part[key + OFFSETS] = rows[key][shifts + np.arange(len(shifts))], offsets
    return part


def find(ids: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places in `ids` of those of `wanted` that it has, and which those are."""
    if not len(ids):
        return NO_IDS, np.zeros(len(wanted), bool)
    places = ids.searchsorted(wanted)
    is_found = ids.take(places, mode="clip") == wanted
    return places[is_found], is_found


def overlaid(lower: KeyedRows, upper: KeyedRows, removed: np.ndarray) -> KeyedRows:
    """The rows of `upper`, and those of `lower` that it neither replaces nor has `removed`."""
    if not len(ids := lower["ids"]):
        return upper
    removed = removed[removed.searchsorted(ids[0]) : removed.searchsorted(ids[-1], "right")]
    if not len(removed) and not len(upper["ids"]):
        return lower
    stays = np.ones(len(ids), bool)
    stays[find(ids, removed)[0]] = stays[find(ids, upper["ids"])[0]] = False
    kept, added = np.flatnonzero(stays), len(ids) + np.arange(len(upper["ids"]))
    both = {key: np.concatenate([lower[key], upper[key]]) for key in lower}
    for key in jagged_in(lower):
        ends = lower[key + OFFSETS]
        both[key + OFFSETS] = np.concatenate([ends[:-1], ends[-1] + upper[key + OFFSETS]])
    return take(both, np.insert(kept, ids[kept].searchsorted(upper["ids"]), added))


def changes(old: KeyedRows, new: KeyedRows) -> tuple[KeyedRows, np.ndarray]:
    """The rows that are new or differ in any bit, and the ids that have gone."""
    if np.array_equal(old["ids"], new["ids"]):
        return take(new, np.flatnonzero(_differ(old, new))), NO_IDS
    places, is_old = find(old["ids"], new["ids"])
    shared, is_changed = np.flatnonzero(is_old), ~is_old
    is_changed[shared] = _differ(take(old, places), take(new, shared))
    return take(new, np.flatnonzero(is_changed)), np.delete(old["ids"], places)


def _differ(old: KeyedRows, new: KeyedRows) -> np.ndarray:
    differs = np.zeros(len(new["ids"]), bool)
    for key in plain_in(new):
        differs[_unequal(old[key], new[key])] = True
    for key in jagged_in(new):
        differs |= np.diff(old[key + OFFSETS]) != np.diff(new[key + OFFSETS])
        alike = np.flatnonzero(~differs)
        ours, theirs = (
            take({k: own[k] for k in (key, key + OFFSETS)}, alike) for own in (old, new)
        )
        owners = ours[key + OFFSETS].searchsorted(_unequal(ours[key], theirs[key]), "right") - 1
        differs[alike[owners]] = True
    return differs


def _unequal(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Rows' places, with repeats. Bits are compared, as NaN is a missing number and -0 is not 0."""
    bits = f"u{new.itemsize}"
    return np.flatnonzero(old.view(bits) != new.view(bits)) // max(math.prod(new.shape[1:]), 1)


def in_step(*streams: Iterator[KeyedRows]) -> Iterator[list[KeyedRows]]:
    """The streams' pieces, cut at the same ids. Each stream gives one at least, as this does."""
    heads = [next(stream) for stream in streams]
    while True:
        for at, stream in enumerate(streams):
            while not len(heads[at]["ids"]) and (piece := next(stream, None)):
                heads[at] = piece
        lasts = [head["ids"][-1] for head in heads if len(head["ids"])]
        stops = [int(head["ids"].searchsorted(min(lasts, default=0), "right")) for head in heads]
        yield [cut(head, 0, stop) for head, stop in zip(heads, stops, strict=True)]
        if not lasts:
            return
        heads = [cut(head, stop, len(head["ids"])) for head, stop in zip(heads, stops, strict=True)]
