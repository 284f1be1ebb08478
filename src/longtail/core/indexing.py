"""Gathers and sums by an index that repeats, with the same bits in every run.

On a GPU, `index_add` and the gradient of `index_select` add by atomics, in any order. `index_put`
and the gradient of `rows[places]` sort first. On the CPU it is the other way round.
"""

from torch import Tensor


def rows_at(rows: Tensor, places: Tensor) -> Tensor:
    return rows.index_select(0, places) if rows.is_cpu else rows[places]


def added_at(sums: Tensor, places: Tensor, rows: Tensor) -> Tensor:
    if sums.is_cpu:
        return sums.index_add(0, places, rows)
    return sums.index_put((places,), rows, accumulate=True)
