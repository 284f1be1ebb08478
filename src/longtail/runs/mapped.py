"""A run's network, and its tables as `Lookups` that read rows from disk as they are needed."""

import functools
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longtail.core.block import Block
from longtail.core.errors import InputError
from longtail.core.ids import Ids, with_padding_aside
from longtail.core.table import Table
from longtail.embeddings.output import BagOffsets, Embedded
from longtail.embeddings.router import Router
from longtail.embeddings.selection import DIRECT, Selection, select_features, select_table
from longtail.kernels import kernels_for
from longtail.kernels.catalog import Catalog
from longtail.kernels.cpu import gather, threads
from longtail.kernels.cpu.compiling import compiled
from longtail.kernels.cpu.records import batch_fields
from longtail.kernels.interface import KernelBatch
from longtail.kernels.memory import CPU, on_device
from longtail.kernels.routing import Outputs
from longtail.models.design import NETWORKS
from longtail.models.network import Network, network_named
from longtail.runs.quantizing import DTYPES, value_bits
from longtail.runs.run import DENSE, Run
from longtail.runs.stored import StoredFile
from longtail.runs.verifying import BYTES_ON_OPENING, check_file, check_tables
from longtail.runs.weights import Shapes, damaged, map_weights, weight_path


def open_network(
    run: Run, weights: Path, name: str | None = None, device: torch.device = CPU
) -> tuple[Network, "MappedTables"]:
    """`name` is the user's word for a network that is not built in."""
    if name is None and run.design.name not in NETWORKS:
        raise InputError(
            f"{weights.parent} was trained with the network {run.design.name!r}, and a run never "
            "imports code by itself. If you trust that code, give it again with --model."
        )
    kind = network_named(name or run.design.name)
    dense = {key: torch.tensor(array) for key, array in map_weights(weights, DENSE).items()}
    check_file(run, weights, DENSE)
    try:
        with torch.random.fork_rng(devices=[]):
            network = kind(run.schema, run.design).eval()
        network.load_state_dict(dense)
        tables = MappedTables(network, run, weights, device)
    except (KeyError, TypeError, RuntimeError) as error:
        if name is None:
            raise damaged(weights, "its dense weights do not fit its model") from error
        raise InputError(
            f"The weights in {weights} do not fit --model {name} ({error}). Give the network "
            f"that was trained: {run.design.name!r}."
        ) from error
    return network.to(device), tables


def file_shapes(network: Network, learnt: Callable[[str], int]) -> dict[str, Shapes]:
    """The arrays in each table's file. `learnt` counts the rows of a growing table."""
    files: dict[str, Shapes] = {}
    companions = network.companions()
    for table in network.tables():
        host, key = companions.get(table.name, (table.name, "weight"))
        rows = table.rows or learnt(host)
        files.setdefault(host, {})[key] = np.dtype(np.float32), (rows, table.dim)
        if table.rows is None:
            files[host]["ids"] = np.dtype(np.int64), (rows,)
    return files


class MappedTables:
    """Copies out the rows that a batch needs, for the kernels that pool a live table's.

    That happens on the host, and only the pooled rows go to `device`.
    """

    def __init__(
        self, network: Network, run: Run, weights: Path, device: torch.device = CPU
    ) -> None:
        self.device = device
        self._files = {name: StoredFile(run, weights, own.file) for name, own in run.tables.items()}
        check_tables(run, weights, BYTES_ON_OPENING)
        stored_rows = file_shapes(network, lambda own: len(self._files[own].arrays["ids"]))
        for name, shapes in stored_rows.items():
            if not _fits(self._files[name], shapes):
                raise damaged(
                    weight_path(weights, run.tables[name].file), "it does not fit its model"
                )
        tables, companions = network.tables(), network.companions()
        self._tables = [Table(own.name, own.dim, features=own.features) for own in tables]
        places = (companions.get(own.name, (own.name, "weight")) for own in tables)
        sources = [own for name, key in places for own in _sources(self._files[name], key)]
        self._sources, self._widest = np.array(sources, gather.SOURCE), max(t.dim for t in tables)
        blocks, self._frozen = [Block(own.dim) for own in tables], [False] * len(tables)
        self._catalog = Catalog(self._tables, [None] * len(tables), blocks, CPU)
        self._kernels, self._router = kernels_for(self._catalog), Router(self._catalog)
        order = [feature for table in tables for feature in table.features]
        self._select = functools.cache(partial(select_features, self._tables, self._frozen, order))
        self._lock = threading.Lock()
        self._halves = gather.halves()  # held, since the kernel has only its address

    def __call__(self, ids: Ids, *, only: Sequence[str] | None = None) -> Embedded:
        return self._look_up(self._select(None if only is None else tuple(only)), ids)

    def lookup(self, table: str, ids: Any, *, padding_id: int | None = None) -> Tensor:
        ids, index = torch.as_tensor(ids).cpu(), [own.name for own in self._tables].index(table)
        bags = Ids([DIRECT], ids.reshape(-1), torch.arange(ids.numel() + 1))
        bags = bags if padding_id is None else with_padding_aside(bags, padding_id)
        rows = self._look_up(select_table(self._tables, index, "sum", False), bags).pooled
        return rows.view(*ids.shape, rows.shape[1])

    def sources(self, table: str) -> int:
        """The address by which a kernel finds this table's rows, for as long as this lasts."""
        index = [own.name for own in self._tables].index(table)
        return int(self._sources.ctypes.data) + index * gather.TABLE_BYTES

    def unknown_share(self, table: str, ids: NDArray[np.int64]) -> float:
        """Of these ids, those that a table which grew has no row for."""
        layers = self._files[table].layers
        return 0.0 if layers.is_fixed else np.count_nonzero(layers.lengths(ids) == 0) / len(ids)

    def _look_up(self, selection: Selection, ids: Ids) -> Embedded:
        if self.device != CPU:
            ids = ids.to(CPU)
        values = ids.values.long().contiguous()
        offsets = self._kernels.checked_offsets(ids.offsets, len(values))
        weights = None if ids.weights is None else ids.weights.float().contiguous()
        slots = torch.empty(len(values), dtype=torch.int32)
        copies = np.empty((len(values), self._widest), np.float32)
        with self._lock:
            routing = self._router.route(selection, ids)
            batch = KernelBatch(routing, offsets, weights, slots, values)
            job = threads.Job(
                gather.JOB,
                sources=self._sources.ctypes.data,
                entries=self._catalog.entries.ctypes.data,
                route_count=len(routing.routes),
                ids=values.data_ptr(),
                copies=copies.ctypes.data,
                halves=self._halves.ctypes.data,
                **batch_fields(batch, 0),
            )
            threads.run(compiled(gather.gather), job, 1)
            pooled = torch.empty(routing.batch_size, routing.pooled_width, dtype=torch.float32)
            outputs = Outputs(pooled, pooled.new_empty(routing.sequence_elements))
            self._kernels.pool(batch, outputs, training=False)
        if self.device != CPU:
            outputs = Outputs(*(on_device(own, self.device) for own in outputs))
        bags = BagOffsets(ids.features, offsets)
        return Embedded(selection, *outputs, routing.sequence_lengths, bags)


def _fits(file: StoredFile, shapes: Shapes) -> bool:
    """The kernel trusts this. Only `weight` may be narrower than it was trained."""
    weight, (rows, dim) = file.layers.arrays["weight"], shapes["weight"][1]
    narrow = {"weight": (weight.dtype, (rows, *weight.shape[1:]))}
    scale = {"scale": (np.dtype(np.float32), (rows, 1))} if weight.itemsize == 1 else {}
    found = {key: (array.dtype, array.shape) for key, array in file.arrays.items()}
    is_known = weight.dtype.name in DTYPES.values()
    return is_known and file.dim == dim and found == shapes | narrow | scale


def _sources(file: StoredFile, key: str) -> list[tuple[int, ...]]:
    def source(arrays: dict[str, np.ndarray]) -> tuple[int, ...]:
        ids, scale = (arrays[own].ctypes.data if own in arrays else 0 for own in ("ids", "scale"))
        return ids, len(arrays[key]), arrays[key].ctypes.data, value_bits(arrays[key]), scale

    if file.patch is None:
        return [(0,) * 5, (0,) * 5, source(file.arrays)]
    removed = file.layers.removed
    return [source(file.patch), (removed.ctypes.data, len(removed), 0, 0, 0), source(file.arrays)]
