"""The default network as one kernel: for a few rows, torch's calls cost more than their sums."""

import array

import numpy as np
import torch
from torch import Tensor, nn

from longtail.data.feed.hashing import bucket
from longtail.data.schema.rows import Float32s, RecordLayout
from longtail.data.schema.scaling import Scaler
from longtail.data.schema.values import Values
from longtail.kernels.cpu import deepfm, gather, threads
from longtail.kernels.cpu.deepfm import BIN, JAGGED, PANEL, SINGLE
from longtail.models.deepfm import DeepFMNetwork
from longtail.models.network import Network
from longtail.runs.mapped import MappedTables

_PRODUCTS_A_VALUE = 64  # that take as long as moving it, by which threads count work


class FusedDeepFM:
    """Gives what the network does, up to float32's rounding. Threads may share it."""

    @staticmethod
    def suits(network: Network) -> bool:
        kinds = {feature.kind for feature in network.schema.features}
        is_plain = len(network.schema.labels) == 1 and kinds.isdisjoint(("sequence", "weighted"))
        return type(network) is DeepFMNetwork and is_plain

    def __init__(self, network: Network, tables: MappedTables) -> None:
        schema, layout = network.schema, RecordLayout.of(network.schema)
        self._scaler, self._buckets = Scaler(schema), network.design.buckets
        bins = [at for at, own in enumerate(schema.features) if own.kind == "bin"]
        kinds = {SINGLE: list(layout.singles), BIN: bins, JAGGED: list(layout.jagged)}
        linear = {host: name for name, (host, _) in network.companions().items()}
        features = np.zeros(len(schema.features), deepfm.FEATURE)
        for kind, members in kinds.items():
            for place, at in enumerate(members):
                name = schema.features[at].name
                features[at] = tables.sources(name), tables.sources(linear[name]), kind, place
        self._bins = np.arange(len(bins))
        self._hashed = np.flatnonzero([schema.features[at].rows is None for at in layout.singles])

        linears = [own for own in network.modules() if isinstance(own, nn.Linear)]
        weights = [*(_in_panels(own.weight) for own in linears[:-1]), _padded(linears[-1].weight.T)]
        biases = [_padded(own.bias) for own in linears]
        layers = np.zeros(len(linears), deepfm.LAYER)
        for at, (own, weight, bias) in enumerate(zip(linears, weights, biases, strict=True)):
            layers[at] = weight.data_ptr(), bias.data_ptr(), own.in_features, len(bias) // PANEL
        widest = max(map(len, biases))
        self._network = threads.Job(
            deepfm.NETWORK,
            features=features.ctypes.data,
            feature_count=len(features),
            layers=layers.ctypes.data,
            layer_count=len(layers),
            number_count=schema.numbers_width,
            widest=widest,
            halves=gather.halves().ctypes.data,
        )
        self._held = tables, features, layers, weights, biases  # the kernel has only addresses
        self._dim, self._scratch = (
            network.design.dim,
            deepfm.scratch_bytes(network.design.dim, widest),
        )
        self._work = sum(own.numel() for own in weights) // _PRODUCTS_A_VALUE

    def outputs(self, values: Values) -> Float32s:
        """A list of one bag is that of every row."""
        singles, numbers, lists = values
        rows = singles.shape[1]
        if self._buckets:
            singles = singles.copy()
            hashed = bucket(singles[self._hashed].ravel(), self._buckets)
            singles[self._hashed] = hashed.reshape(len(self._hashed), rows)
        count, singles = threads.thread_count(rows * self._work), np.ascontiguousarray(singles)
        # The outputs, and then each thread's scratch space.
        memory = np.empty(rows + count * self._scratch // 4, np.float32)
        start = memory.ctypes.data
        job = threads.Job(
            deepfm.JOB,
            network=self._network.address,
            rows=rows,
            outputs=start,
            scratch=start + 4 * rows,
            singles=singles.ctypes.data,
        )
        if len(numbers):
            bins = np.empty(len(self._bins) * rows, np.int64)
            self._scaler.write_bins(numbers, bins, self._bins * rows)
            numbers = self._scaler.standardized(numbers)
            job["bins"], job["numbers"] = bins.ctypes.data, numbers.ctypes.data
        if lists:
            records, held = array.array("q"), []
            for bags in lists:
                ids, offsets = (np.ascontiguousarray(own, np.int64) for own in bags[:2])
                ids = bucket(ids, self._buckets) if self._buckets else ids
                records.extend((ids.ctypes.data, offsets.ctypes.data, len(offsets) == 2))
                held.append((ids, offsets))
            job["lists"] = records.buffer_info()[0]
        threads.run(deepfm.outputs_kernel(self._dim), job, count)
        return memory[:rows]


def _padded(values: Tensor) -> Tensor:
    """With rows of zeros, up to a whole number of panels. torch aligns it to a cache line."""
    return torch.cat([values, values.new_zeros(-len(values) % PANEL, *values.shape[1:])]).detach()


def _in_panels(weight: Tensor) -> Tensor:
    return _padded(weight).view(-1, PANEL, weight.shape[1]).transpose(1, 2).contiguous()
