"""The floor under any kernel: a bare C loop that gathers a batch's rows and scatters to them.

It checks nothing, keeps no optimizer state, and is told beforehand which rows are distinct. It
needs a C compiler with OpenMP.
"""

import collections
import ctypes
import functools
import itertools
import mmap
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

SOURCE = r"""
#include <stdint.h>
enum { AHEAD = DIM > 64 ? 16 : DIM > 16 ? 32 : 64 };

static inline void prefetch(const float *row) {
    for (int at = 0; at < DIM; at += 16) __builtin_prefetch(row + at, 0, LOCALITY);
    if (DIM % 16) __builtin_prefetch(row + DIM - 1, 0, LOCALITY);
}

void gather(const float *table, const int64_t *ids, const int64_t *offsets, int64_t bags,
            float *output, int threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t bag = 0; bag < bags; bag++) {
        float sum[DIM] = {0};
        for (int64_t at = offsets[bag]; at < offsets[bag + 1]; at++) {
            prefetch(table + ids[at + AHEAD] * DIM);
            const float *row = table + ids[at] * DIM;
#pragma omp simd
            for (int column = 0; column < DIM; column++) sum[column] += row[column];
        }
        for (int column = 0; column < DIM; column++) output[bag * DIM + column] = sum[column];
    }
}

void scatter(float *table, const int64_t *rows, const int64_t *sources, int64_t distinct,
             const float *grad, int threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t at = 0; at < distinct; at++) {
        prefetch(table + rows[at + AHEAD] * DIM);
        float *row = table + rows[at] * DIM;
        const float *own = grad + sources[at] * DIM;
#pragma omp simd
        for (int column = 0; column < DIM; column++) row[column] -= 0.01f * own[column];
    }
}
"""
_MOST_AHEAD = 64
# Whether prefetching into the second level of cache or the first is faster depends on the cores.
_LOCALITIES = (2, 3)


@functools.cache
def _compiled(dim, locality):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "floor.so")
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        flags += [f"-DDIM={dim}", f"-DLOCALITY={locality}"]
        command = [os.environ.get("CC", "cc"), *flags, "-x", "c", "-", "-o", library]
        subprocess.run(command, input=SOURCE, text=True, check=True)
        loops = ctypes.CDLL(library)
    loops.gather.argtypes = loops.scatter.argtypes = [ctypes.c_int64] * 5 + [ctypes.c_int]
    return loops


def _on_huge_pages(rows, dim):
    memory = mmap.mmap(-1, 4 * rows * dim, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.float32).fill_(0.5)


class Floor:
    def __init__(self, shape, batches):
        count = shape.batch * shape.bag
        bags = count if shape.sequences else shape.batch
        self._arrays, self._calls = [], collections.defaultdict(lambda: ([], []))
        for index, dim in enumerate(shape.dims):
            table, output, grad = (_on_huge_pages(rows, dim) for rows in (shape.rows, bags, bags))
            for batch in batches:
                ids = batch.values[index * count : (index + 1) * count].numpy()
                offsets = batch.offsets[index * shape.batch :][: bags + 1].numpy() - index * count
                offsets = np.arange(count + 1) if shape.sequences else offsets
                # In the order of the batch, so that the gradient is read straight through.
                firsts = np.sort(np.unique(ids, return_index=True)[1])
                sources = offsets.searchsorted(firsts, side="right") - 1
                ids, rows = (np.pad(own, (0, _MOST_AHEAD)) for own in (ids, ids[firsts]))
                for locality in _LOCALITIES:
                    (reads, writes), loops = (
                        self._calls[locality, id(batch)],
                        _compiled(dim, locality),
                    )
                    reads.append(self._call(loops.gather, table, ids, offsets, bags, output))
                    writes.append(
                        self._call(loops.scatter, table, rows, sources, len(firsts), grad)
                    )

    def variants(self, name="floor"):
        return {f"{name} {own}": functools.partial(self._train, own) for own in _LOCALITIES}

    def _call(self, loop, *given):
        self._arrays.append(given)
        numbers = (own if isinstance(own, int) else np.asarray(own).ctypes.data for own in given)
        return functools.partial(loop, *numbers)

    def _train(self, locality, ids, _):
        """Every table is read before any is written, as in training."""
        for call in itertools.chain(*self._calls[locality, id(ids)]):
            call(torch.get_num_threads())
