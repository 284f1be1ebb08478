"""The shapes, batches and contenders that the kernel benchmarks share."""

import statistics
import time
from dataclasses import dataclass

import numpy as np
import torch

import longtail as lt

LR = 0.01
RULES = {"sgd": lt.rules.SGD(LR), "rowwise-adagrad": lt.rules.RowwiseAdagrad(LR)}
# The tables of MLPerf's Criteo model.
CRITEO_ROWS = [
    *(40_000_000, 39_060, 17_295, 7_424, 20_265, 3, 7_122, 1_543, 63, 40_000_000, 3_067_956),
    *(405_282, 10, 2_209, 11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152),
    *(12_973, 108, 36),
]


@dataclass(frozen=True)
class Shape:
    tables: int
    rows: int
    dim: int
    batch: int
    bag: int
    zipf: float | None

    @property
    def names(self):
        return [f"t{index}" for index in range(self.tables)]

    def batches(self, count, device="cpu"):
        rng = np.random.default_rng(0)
        size = (count, self.batch * self.bag)
        columns = [self._draw(rng, size) for _ in range(self.tables)]
        offsets = torch.arange(self.tables * self.batch + 1, device=device) * self.bag
        values = torch.from_numpy(np.concatenate(columns, axis=1)).to(device)
        return [lt.Ids(self.names, own.clone(), offsets) for own in values]

    def _draw(self, rng, size):
        if self.zipf is None:
            return rng.integers(0, self.rows, size)
        return zipf_ids(rng, self.rows, self.zipf, size)


def zipf_ids(rng, rows, exponent, size):
    """The ranks are scattered, so that hot rows are not neighbours."""
    shares = np.cumsum(np.arange(1, rows + 1) ** -exponent)
    return rng.permutation(rows)[shares.searchsorted(rng.random(size) * shares[-1])]


SHAPES = {
    "one-hot": Shape(26, 200_000, 16, 4096, 1, 1.05),
    "multi-hot": Shape(8, 500_000, 64, 2048, 20, 1.05),
    "wide": Shape(4, 500_000, 128, 2048, 32, None),
}


class Contender:
    def forward(self, ids):
        raise NotImplementedError

    def step(self):
        pass

    def train(self, ids, grad):
        self.forward(ids).backward(grad)
        self.step()

    def infer(self, ids, grad):
        with torch.no_grad():
            self.forward(ids)


class Longtail(Contender):
    def __init__(self, shape, rule, device="cpu", growing=False, dtype=torch.float32):
        rows = None if growing else shape.rows
        tables = [lt.Table(name, shape.dim, rows=rows, dtype=dtype) for name in shape.names]
        self.embeddings = lt.Embeddings(tables, rule, device=device)

    def forward(self, ids):
        return self.embeddings(ids).pooled

    def step(self):
        self.embeddings.optimizer.step()
        self.embeddings.optimizer.zero_grad()


class Fbgemm(Contender):
    """With its bounds checks off, though longtail's stay on. It updates inside backward."""

    def __init__(self, shape, rule_name, device="cpu"):
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        place = (ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)
        if device != "cpu":
            place = (ops.EmbeddingLocation.DEVICE, ops.ComputeDevice.CUDA)
        self.module = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(shape.rows, shape.dim, *place)] * shape.tables, **fbgemm_settings(rule_name)
        )

    def forward(self, ids):
        return self.module(ids.values, ids.offsets)


def fbgemm_settings(rule_name):
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode

    optimizers = {
        "sgd": EmbOptimType.EXACT_SGD,
        "adagrad": EmbOptimType.EXACT_ADAGRAD,
        "rowwise-adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    }
    return {
        "optimizer": optimizers[rule_name],
        "learning_rate": LR,
        "bounds_check_mode": BoundsCheckMode.NONE,
    }


def torchrec_fused(bags, rule_name, places=None):
    """TorchRec's tables as it trains them: on FBGEMM's kernels, whole on rank 0 unless placed."""
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan

    sharder = EmbeddingBagCollectionSharder(fused_params=fbgemm_settings(rule_name))
    whole = sharding_plan.table_wise(0, compute_kernel="fused")
    places = places or {config.name: whole for config in bags.embedding_bag_configs()}
    ranks = torch.distributed.get_world_size()
    plan = sharding_plan.construct_module_sharding_plan(
        bags, places, sharder=sharder, local_size=ranks, world_size=ranks, device_type="cpu"
    )
    return DistributedModelParallel(
        bags, device=torch.device("cpu"), plan=ShardingPlan({"": plan}), sharders=[sharder]
    )


class SparseBags(Contender):
    """`nn.EmbeddingBag(sparse=True)`. torch has no row-wise Adagrad, so it runs plain Adagrad."""

    def __init__(self, shape, rule_name, device="cpu"):
        torch.sparse.check_sparse_tensor_invariants.disable()
        self.shape = shape
        self.bags = torch.nn.ModuleList(
            torch.nn.EmbeddingBag(shape.rows, shape.dim, mode="sum", sparse=True, device=device)
            for _ in shape.names
        )
        kind = torch.optim.SGD if rule_name == "sgd" else torch.optim.Adagrad
        self.optimizer = kind(self.bags.parameters(), lr=LR)

    def forward(self, ids):
        offsets = ids.offsets[: self.shape.batch]
        parts = zip(self.bags, ids.values.chunk(self.shape.tables), strict=True)
        return torch.cat([bag(own, offsets) for bag, own in parts], dim=1)

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()


def race(calls, batches, grad, rounds, wait=lambda: None, untimed=0):
    """The median ms of each call. They take turns, each going through all the batches.

    A turn's first `untimed` batches pay for the caches and the heap that the last contender left.
    """
    times = {name: [] for name in calls}
    for _ in range(1 + rounds):
        for name, call in calls.items():
            for ids in batches[:untimed]:
                call(ids, grad)
            wait()
            start = time.perf_counter()
            for ids in batches[untimed:]:
                call(ids, grad)
            wait()
            times[name].append((time.perf_counter() - start) / (len(batches) - untimed) * 1e3)
    return {name: statistics.median(own[1:]) for name, own in times.items()}


def bandwidth(device="cpu", wait=lambda: None):
    """Bytes read and written each ms, in a copy far larger than any cache."""
    source = torch.ones(1 << 30, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    calls = {"copy": lambda *_: target.copy_(source)}
    return 2 * source.nbytes / race(calls, range(3), None, 5, wait)["copy"]


def bytes_moved(shape, ids, row_bytes):
    """The least that a step moves if no row is found in any cache.

    Forward reads each id and its row, and writes the output. The step reads each id and the
    output's gradient once, and reads and writes each distinct row with its state.
    """
    distinct = sum(len(own.unique()) for own in ids.values.chunk(shape.tables))
    output = 4 * shape.batch * shape.tables * shape.dim
    return len(ids.values) * (16 + 4 * shape.dim) + 2 * output + 2 * distinct * row_bytes


def print_table(title, rows):
    def cell(value):
        return f"{value:.3g}" if isinstance(value, float) else str(value)

    lines = [list(rows[0]), *([cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(f"\n{title}")
    for line in lines:
        print("  ".join(text.rjust(width) for text, width in zip(line, widths, strict=True)))
