"""A sampled softmax's losses and gradients, with the logits kept in cache.

The logits of `WIDTH` queries are one panel, with a row for each candidate. A first pass takes a
panel at a time, up to its queries' gradient. A second takes some candidates at a time, through all
the panels. So each sum has one writer, and the same order on any number of threads.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from longtail.kernels.cpu import threads
from longtail.kernels.cpu.compiling import compiled
from longtail.kernels.cpu.panels import ROW_BYTES, ROWS, WIDTH, add_product, exponentiate
from longtail.kernels.cpu.pointers import (
    float32s,
    int64_record,
    int64s,
    on_stack,
    prefetch,
    record_reader,
    take_next,
)
from longtail.kernels.cpu.vectors import CACHE_LINE
from longtail.kernels.memory import CPU, Recycler

JOB = int64_record(
    *("next_task", "query_count", "candidate_count", "dim", "padded_dim", "keeps_own"),
    "queries",  # in the first pass [panels, padded_dim, WIDTH], and then rows times their factors
    *("candidates", "corrections", "owners", "own", "own_offsets", "wanted", "wanted_offsets"),
    *("logits", "losses", "factors", "queries_grad", "candidates_grad", "wanted_grad"),
)
job_at = record_reader(JOB)

_NEVER = np.float32(-1e30)
_CHUNK = 64  # candidates, whose rows of a panel fit the first level of cache
_LOGITS_AT_ONCE = 1 << 22
_logits = Recycler(CPU)


def losses_and_gradients(
    queries: Tensor,
    candidates: Tensor,
    corrections: Tensor,
    wanted: tuple[Tensor, Tensor],
    owners: Tensor,
    own: tuple[Tensor, Tensor],
    keeps_own: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each query's loss, and the gradients of the queries, the candidates and the wanted logits.

    Pairs are values and offsets. Query `q` has the targets whose logits are bag `q` of `wanted`.
    They are among the distinct candidates of bag `owners[q]` of `own`. Those take no correction,
    or unless it `keeps_own` no part beside the target. Nothing here checks a range or a dtype.
    """
    (count, dim), real = queries.shape, len(candidates)
    queries = functional.pad(queries, (0, -dim % WIDTH, 0, -count % WIDTH)).contiguous()
    candidates = functional.pad(candidates, (0, -dim % WIDTH, 0, -real % ROWS)).contiguous()
    corrections = functional.pad(corrections, (0, -real % ROWS), value=float(_NEVER))
    losses, factors = queries.new_zeros(2, len(queries))
    wanted_grad = torch.empty_like(wanted[0])
    queries_grad, candidates_grad = torch.empty_like(queries), torch.zeros_like(candidates)
    size = max(_LOGITS_AT_ONCE // len(candidates) // WIDTH, torch.get_num_threads()) * WIDTH
    logits = _logits.empty((min(size, len(queries)), len(candidates)), torch.float32)
    team = threads.thread_count(logits.numel())
    for start in range(0, count, size):
        part = slice(start, start + size)
        panels = queries[part].view(-1, WIDTH, queries.shape[1]).mT.contiguous()
        panels_grad = torch.zeros_like(panels)
        arrays = {
            "queries": panels,
            "candidates": candidates,
            "corrections": corrections,
            "wanted": wanted[0],
            "wanted_offsets": wanted[1][start:],
            "owners": owners[part],
            "own": own[0],
            "own_offsets": own[1],
            "logits": logits,
            "losses": losses[part],
            "factors": factors[part],
            "queries_grad": panels_grad,
            "candidates_grad": candidates_grad,
            "wanted_grad": wanted_grad,
        }
        job = threads.Job(
            JOB,
            query_count=min(size, count - start),
            candidate_count=len(candidates),
            dim=dim,
            padded_dim=queries.shape[1],
            keeps_own=keeps_own,
            **{name: array.data_ptr() for name, array in arrays.items()},
        )
        threads.run(compiled(_by_queries), job, team)
        torch.mul(panels_grad.mT.flatten(0, 1), factors[part, None], out=queries_grad[part])
        scaled = queries[part] * factors[part, None]
        job["next_task"], job["queries"] = 0, scaled.data_ptr()
        threads.run(compiled(_by_candidates), job, team)
    return losses[:count], queries_grad[:count, :dim], candidates_grad[:real, :dim], wanted_grad


def _by_queries(address: int) -> None:
    job, tops, totals = job_at(address, 0), on_stack(ROW_BYTES), on_stack(ROW_BYTES)
    count, stride, corrections = job.candidate_count, 4 * job.padded_dim, float32s(job.corrections)
    while True:
        first = take_next(address) * WIDTH
        if first >= job.query_count:
            return
        panel, queries = job.logits + 4 * first * count, job.queries + first * stride
        for row in range(0, count, ROWS):
            vectors = job.candidates + row * stride, stride, 4
            sums = panel + row * ROW_BYTES, ROW_BYTES
            add_product(sums, vectors, (queries, ROW_BYTES), job.dim, True)

        logits, offsets = float32s(panel), int64s(job.own_offsets)
        lanes = min(WIDTH, job.query_count - first)
        for lane in range(lanes):
            owner = int64s(job.owners)[first + lane]
            for at in range(offsets[owner], offsets[owner + 1]):
                own = int64s(job.own)[at]
                plain = logits[own * WIDTH + lane] - corrections[own]
                logits[own * WIDTH + lane] = plain if job.keeps_own else _NEVER
        exponentiate(panel, job.corrections, count, tops, totals)
        offsets = int64s(job.wanted_offsets)
        for lane in range(lanes):
            total, loss, weight = float32s(totals)[lane], 0.0, 0.0
            for at in range(offsets[first + lane], offsets[first + lane + 1]):
                gap = np.float64(float32s(tops)[lane] + np.log(total) - float32s(job.wanted)[at])
                whole = gap if job.keeps_own else max(gap, 0) + np.log1p(np.exp(-abs(gap)))
                pull = np.exp(gap - whole)
                float32s(job.wanted_grad)[at], loss, weight = -pull, loss + whole, weight + pull
            float32s(job.losses)[first + lane] = loss
            float32s(job.factors)[first + lane] = weight / total

        for row in range(0, count, _CHUNK):
            chunk = panel + row * ROW_BYTES, ROW_BYTES
            for column in range(0, job.dim, ROWS):
                vectors = job.candidates + row * stride + 4 * column, 4, stride
                sums = job.queries_grad + first * stride + column * ROW_BYTES, ROW_BYTES
                add_product(sums, vectors, chunk, min(_CHUNK, count - row), False)


def _by_candidates(address: int) -> None:
    job = job_at(address, 0)
    count, stride = job.candidate_count, 4 * job.padded_dim
    while True:
        begin = take_next(address) * _CHUNK
        if begin >= count:
            return
        for first in range(0, job.query_count, WIDTH):
            lanes = min(WIDTH, job.query_count - first)
            for column in range(0, stride, ROW_BYTES):
                queries = job.queries + first * stride + column, stride
                for row in range(begin, min(begin + _CHUNK, count), ROWS):
                    logits = job.logits + 4 * first * count + row * ROW_BYTES, ROW_BYTES, 4
                    sums = job.candidates_grad + row * stride + column, stride
                    for line in range(0, ROWS * ROW_BYTES, CACHE_LINE):
                        prefetch(logits[0] + count * ROW_BYTES + line)  # in the next panel
                    add_product(sums, logits, queries, lanes, False)
