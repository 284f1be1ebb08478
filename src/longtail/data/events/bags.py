"""Operations on all of some bags at once."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from longtail.data.formats.raw import Mask
from longtail.data.schema.rows import Bags, Int64s

EVENTS_AT_ONCE = 1 << 22


def groups(offsets: np.ndarray, size: int | None = None) -> Iterator[slice]:
    """Consecutive bags that have about `size` values together."""
    cuts = offsets.searchsorted(np.arange(offsets[0], offsets[-1], size or EVENTS_AT_ONCE)[1:])
    return (slice(*own) for own in pairwise(np.unique([0, *cuts, len(offsets) - 1]).tolist()))


def offsets_of(lengths: np.ndarray) -> Int64s:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def spans(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Bags:
    indexes, offsets = ranges(starts, stops)
    return Bags(values[indexes], offsets)


def ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[Int64s, Int64s]:
    """The numbers from each start up to its stop, and their offsets."""
    offsets = offsets_of(stops - starts)
    return np.repeat(starts - offsets[:-1], stops - starts) + np.arange(offsets[-1]), offsets


def owners(bags: Bags) -> Int64s:
    """Each value's bag."""
    return np.repeat(np.arange(len(bags.offsets) - 1), np.diff(bags.offsets))


def chosen(bags: Bags, mask: Mask) -> Bags:
    return Bags(bags.values[mask], offsets_of(mask)[bags.offsets])


def followed_by(first: Bags, second: Bags) -> Bags:
    order = np.concatenate([owners(first), owners(second)]).argsort(kind="stable")
    values = np.concatenate([first.values, second.values])[order]
    return Bags(values, first.offsets + second.offsets)


def distinct(bags: Bags) -> Bags:
    """Each bag's values once, ascending."""
    own = owners(bags)
    values = bags.values[np.lexsort((bags.values, own))]
    is_new = np.ones(len(values), np.bool_)
    is_new[1:] = (values[1:] != values[:-1]) | (own[1:] != own[:-1])
    return chosen(Bags(values, bags.offsets), is_new)


def are_in(bags: Bags, others: Bags) -> Mask:
    """Whether each value is also in the same bag of `others`."""
    values, codes = np.unique(np.concatenate([bags.values, others.values]), return_inverse=True)
    keys = np.concatenate([owners(bags), owners(others)]) * len(values) + codes
    return np.isin(keys[: len(bags.values)], keys[len(bags.values) :])
