"""Kernels that give rows their first values."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longtail.kernels.catalog import Catalog
from longtail.kernels.cpu.compiling import compile_kernel, token_for
from longtail.kernels.cpu.pointers import call, int64_record, int64s, record_reader, take_next
from longtail.kernels.cpu.records import entry_at, origin_of
from longtail.kernels.cpu.row_ops import RowShape, add_first_row, clear, new_total, store_row
from longtail.kernels.interface import NEW_ROWS

JOB = int64_record("next_task", "new_rows", "run_count", "spans_a_run", "kernels", "entries", "ids")
job_at = record_reader(JOB)
new_rows_at = record_reader(NEW_ROWS)

ONE = np.float32(1)


def create_rows(address: int) -> None:
    job = job_at(address, 0)
    spans = job.spans_a_run
    while True:
        task = take_next(address)
        if task >= job.run_count * spans:
            return
        run = new_rows_at(job.new_rows, task // spans)
        begin, end = run.count * (task % spans) // spans, run.count * (task % spans + 1) // spans
        entry, slot = entry_at(job.entries, run.table), run.slot + begin
        ids = job.ids + 8 * (run.position + begin) if job.ids else 0
        if ids:
            for at in range(end - begin):
                int64s(entry.ids)[slot + at] = int64s(ids)[at]
        kernel = int64s(job.kernels)[run.table]
        call(kernel, (job.entries, run.table, entry.planes[0], slot, end - begin, ids))


@functools.cache
def fill_kernel(table: RowShape) -> Any:
    row, row_bytes = token_for(table), table.size

    def fill(entries: int, index: int, plane: int, slot: int, count: int, ids: int) -> None:
        origin, total = origin_of(entry_at(entries, index)), new_total(row)
        for at in range(count):
            clear(row, total)
            add_first_row(row, total, origin, int64s(ids)[at] if ids else slot + at, ONE)
            store_row(row, plane + (slot + at) * row_bytes, total, ONE)

    return compile_kernel(fill, row)


def first_values(catalog: Catalog, table: int, ids: Tensor) -> Tensor:
    """The weights that `ids` would be created with, on the host, wherever the table lies."""
    ids = ids.to("cpu", torch.int64).contiguous()
    shape = RowShape(catalog.tables[table].dim, catalog.tables[table].dtype)
    rows = torch.empty(len(ids), shape.dim, dtype=shape.dtype, device=ids.device)
    entries = catalog.entries.ctypes.data
    fill_kernel(shape).ctypes(entries, table, rows.data_ptr(), 0, len(ids), ids.data_ptr())
    return rows
