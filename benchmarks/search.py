"""Exact top 10 beside faiss's flat index, and what the approximate index finds of it.

python benchmarks/search.py [--items 100000] [--large 1000000]

Vectors lie on the unit sphere: in clusters of unequal sizes within a few dozen directions, as
trained ones do, or with `--even` spread evenly, which no index can make use of.
"""

import argparse
import time

import faiss
import numpy as np
from hardware import processor

from longtail.data.schema.rows import Bags
from longtail.serving.approximate import ApproximateIndex
from longtail.serving.search import search

K, SEEN = 10, 20


def vectors(count, dim, seed, is_even):
    shared, rng = np.random.default_rng(0), np.random.default_rng(seed)
    rows = rng.standard_normal((count, dim), np.float32)
    if not is_even:
        sizes, centres = 1 / (np.arange(2000) + 20), shared.standard_normal((2000, dim), np.float32)
        rows += centres[rng.choice(2000, count, p=sizes / sizes.sum())]
        rows *= (1 + np.arange(dim, dtype=np.float32) / 16) ** -1
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def seen(users, items):
    places = np.sort(np.random.default_rng(3).integers(items, size=(users, SEEN)))
    return Bags(places.ravel(), np.arange(users + 1) * SEEN)


def timed(work):
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def in_pieces(find, users, excluded):
    """As `recommend` calls it."""
    starts = range(0, len(users), 4096)
    own = (
        (users[at : at + 4096], excluded._replace(offsets=excluded.offsets[at:])) for at in starts
    )
    return np.concatenate([find(*piece).places for piece in own])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {
        "users": 100_000,
        "items": 100_000,
        "large": 1_000_000,
        "dim": 64,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--even", action="store_true")
    given = parser.parse_args()
    print(processor())
    users = vectors(given.users, given.dim, 1, given.even)

    def exactly(queries, excluded):
        return search(queries, items, K, excluded)

    items, excluded = vectors(given.items, given.dim, 2, given.even), seen(given.users, given.items)
    (flat := faiss.IndexFlatIP(given.dim)).add(items)
    exactly(users[:10], excluded)
    _, ours = timed(lambda: in_pieces(exactly, users, excluded))
    _, theirs = timed(lambda: flat.search(users, K))
    print(f"Exact, {given.users:,} by {given.items:,}: {ours:.1f} s, and faiss {theirs:.1f} s")

    items, excluded = vectors(given.large, given.dim, 2, given.even), seen(given.users, given.large)
    sample, some = (users[-512:], seen(512, given.large)), users[: len(users) // 10]
    index, building = timed(lambda: ApproximateIndex(items, lambda: sample))
    _, tuning = timed(lambda: index.search(users[:10], K, excluded))
    found, ours = timed(lambda: in_pieces(lambda q, own: index.search(q, K, own), some, excluded))
    exact, slow = timed(lambda: in_pieces(exactly, some, excluded))
    share = (found[:, :, None] == exact[:, None, :]).any(2).mean()
    print(
        f"Approximate, {len(some):,} by {given.large:,}: {share:.1%} of the exact lists in "
        f"{ours:.1f} s, against {slow:.1f} s. The index took {building + tuning:.1f} s."
    )


if __name__ == "__main__":
    main()
