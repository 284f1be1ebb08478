"""The shapes, batches and contenders that the kernel benchmarks share."""

import math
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
    dim: int | tuple[int, ...]
    """One for all the tables, or one each."""
    batch: int
    bag: int
    zipf: float | None
    ragged: bool = False
    """Whether bags' lengths are geometric, empty ones included, with a mean of `bag`."""
    weighted: bool = False
    sequences: bool = False

    @property
    def names(self):
        return [f"t{index}" for index in range(self.tables)]

    @property
    def dims(self):
        return (self.dim,) * self.tables if isinstance(self.dim, int) else self.dim

    def batches(self, count, device="cpu"):
        rng = np.random.default_rng(0)
        size = (count, self.batch * self.bag)
        columns = [self._draw(rng, size) for _ in range(self.tables)]
        return [
            lt.Ids(
                self.names,
                torch.tensor(values),
                torch.from_numpy(self._offsets(rng)),
                torch.from_numpy(rng.random(len(values), np.float32)) if self.weighted else None,
            ).to(device)
            for values in np.concatenate(columns, axis=1)
        ]

    def __str__(self):
        dims = self.dim if isinstance(self.dim, int) else "/".join(map(str, self.dim))
        traits = [name for name in ("ragged", "weighted", "sequences") if getattr(self, name)]
        ids = "uniform" if self.zipf is None else f"Zipf {self.zipf}"
        sizes = f"{self.tables} x {self.rows:,} x {dims}; {self.batch:,} x {self.bag}"
        return ", ".join([sizes, *traits, ids])

    def _draw(self, rng, size):
        if self.zipf is None:
            return rng.integers(0, self.rows, size)
        return zipf_ids(rng, self.rows, self.zipf, size)

    def _offsets(self, rng):
        offsets = np.arange(self.tables * self.batch + 1) * self.bag
        if self.ragged:
            starts = offsets[:-1].reshape(self.tables, self.batch)
            cuts = rng.integers(0, self.batch * self.bag + 1, (self.tables, self.batch - 1))
            starts[:, 1:] = starts[:, :1] + np.sort(cuts)
        return offsets


def zipf_ids(rng, rows, exponent, size):
    """The ranks are scattered, so that hot rows are not neighbours."""
    shares = np.cumsum(np.arange(1, rows + 1) ** -exponent)
    return rng.permutation(rows)[shares.searchsorted(rng.random(size) * shares[-1])]


SHAPES = {
    "one-hot": Shape(26, 200_000, 16, 4096, 1, 1.05),
    "multi-hot": Shape(8, 500_000, 64, 2048, 20, 1.05),
    "wide": Shape(4, 500_000, 128, 2048, 32, None),
}


def drawn_shapes(seed, count=12):
    """Shapes that nobody chose. Each kind comes with skewed ids, and then with uniform ones."""
    rng, shapes = np.random.default_rng(seed), {}

    def between(low, high):
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    def dim():
        return math.ceil(256 * rng.random() ** 2)  # Half are 64 or less.

    kinds = ["single", "even", "ragged", "mixed", "weighted", "sequences"]
    for index in range(count):
        kind = kinds[index // 2 % len(kinds)]
        tables = between(8, 40) if kind == "single" else between(2, 8)
        dims = tuple(dim() for _ in range(tables)) if kind == "mixed" else dim()
        width = sum(dims) if kind == "mixed" else tables * dims
        batch, bag = between(512, 4096), 1 if kind == "single" else between(3, 50)
        # At most 1 GB of weights. A step reads at most 128 MB of rows, and gives at most 32 MB.
        rows = min(between(20_000, 2_000_000), (1 << 28) // width)
        batch = min(batch, (1 << (23 if kind == "sequences" else 25)) // (width * bag))
        shapes[f"{kind} {index}"] = Shape(
            *(tables, rows, dims, batch, bag),
            zipf=None if index % 2 else round(rng.uniform(0.8, 1.2), 2),
            ragged=kind not in ("single", "even"),
            weighted=kind == "weighted",
            sequences=kind == "sequences",
        )
    return shapes


class Contender:
    """`train` makes up a gradient if it is given none, and uses that one from then on."""

    _grad = None

    def forward(self, ids):
        """The output, or a list of them."""
        raise NotImplementedError

    def step(self):
        pass

    def train(self, ids, grad):
        output = self.forward(ids)
        if grad is None and self._grad is None:
            outputs = output if isinstance(output, list) else [output]
            self._grad = [torch.randn_like(own) for own in outputs]
        torch.autograd.backward(output, self._grad if grad is None else grad)
        self.step()

    def infer(self, ids, grad):
        with torch.no_grad():
            self.forward(ids)


class Longtail(Contender):
    def __init__(self, shape, rule, device="cpu", growing=False, dtype=torch.float32):
        rows, pooling = None if growing else shape.rows, None if shape.sequences else "sum"
        tables = [
            lt.Table(name, dim, rows=rows, features={name: pooling}, dtype=dtype)
            for name, dim in zip(shape.names, shape.dims, strict=True)
        ]
        self.embeddings, self._shape = lt.Embeddings(tables, rule, device=device), shape

    def forward(self, ids):
        out = self.embeddings(ids)
        return list(out.values()) if self._shape.sequences else out.pooled

    def step(self):
        self.embeddings.optimizer.step()
        self.embeddings.optimizer.zero_grad()


class Fbgemm(Contender):
    """With its bounds checks off, though longtail's stay on. It updates inside backward.

    It needs dims that are multiples of 4, and gets the next ones. It can take sequences in its
    mode for them, or as `bags_of_one`.
    """

    def __init__(self, shape, rule_name, device="cpu", bags_of_one=False):
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        place = (ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)
        if device != "cpu":
            place = (ops.EmbeddingLocation.DEVICE, ops.ComputeDevice.CUDA)
        unpooled = shape.sequences and not bags_of_one
        self.module = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(shape.rows, dim + -dim % 4, *place) for dim in shape.dims],
            pooling_mode=ops.PoolingMode.NONE if unpooled else ops.PoolingMode.SUM,
            **fbgemm_settings(rule_name),
        )
        ids = shape.tables * shape.batch * shape.bag
        self._offsets = torch.arange(ids + 1, device=device) if bags_of_one else None

    def forward(self, ids):
        offsets = ids.offsets if self._offsets is None else self._offsets
        return self.module(ids.values, offsets, ids.weights)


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
