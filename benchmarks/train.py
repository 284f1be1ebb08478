"""Whole DLRM training steps beside TorchRec's, on the same batches and from the same weights."""

import argparse
import json
import warnings
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from hardware import processor
from torch.nn.functional import binary_cross_entropy_with_logits
from workloads import CRITEO_ROWS, LR, print_table, race, torchrec_fused, zipf_ids

import longtail as lt
from longtail.models import DLRM

BAGS = {
    "one id a feature": [1] * len(CRITEO_ROWS),
    "214 ids a sample": [
        *(3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1),
        *(6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1),
    ],
}
SIZES = {f"t{index}": min(rows, 2_000_000) for index, rows in enumerate(CRITEO_ROWS)}
DIM, NUMBERS, BOTTOM, TOP, BATCH, ZIPF = 16, 13, [64], [128, 64], 4096, 1.05
BATCHES, UNTIMED = 12, 2


class Batch(NamedTuple):
    ids: lt.Ids
    numbers: torch.Tensor
    labels: torch.Tensor


def make_batches(bags, count):
    rng = np.random.default_rng(0)
    columns = [
        zipf_ids(rng, rows, ZIPF, (count, BATCH * bag))
        for rows, bag in zip(SIZES.values(), bags, strict=True)
    ]
    offsets = torch.tensor([0, *np.repeat(bags, BATCH)]).cumsum(0)
    return [
        Batch(
            lt.Ids(list(SIZES), torch.tensor(values), offsets),
            torch.from_numpy(rng.standard_normal((BATCH, NUMBERS), np.float32)),
            torch.from_numpy(rng.random(BATCH) < 0.25).float(),
        )
        for values in np.concatenate(columns, axis=1)
    ]


def dense_optimizer(parameters):
    return torch.optim.Adagrad(parameters, lr=LR, fused=True)


class Longtail:
    def __init__(self, batches):
        tables = [lt.Table(name, DIM, rows=rows) for name, rows in SIZES.items()]
        self.embeddings = lt.Embeddings(tables, lt.rules.RowwiseAdagrad(LR))
        self.model = DLRM(len(tables), DIM, NUMBERS, TOP, BOTTOM)
        self.optimizer, self.batches = dense_optimizer(self.model.parameters()), batches

    def step(self, at, _=None):
        ids, numbers, labels = self.batches[at]
        logits = self.model(self.embeddings(ids).pooled, numbers)
        loss = binary_cross_entropy_with_logits(logits, labels)
        loss.backward()
        for optimizer in (self.optimizer, self.embeddings.optimizer):
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    def step_without_onednn(self, at, _=None):
        """With every matrix product in the library that TorchRec's are in."""
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return self.step(at)


class TorchRec:
    """Its own DLRM over fused tables, with their bounds checks off, though longtail's stay on."""

    def __init__(self, twin, compiled):
        import torchrec
        from torchrec.models.dlrm import DLRM

        configs = [
            torchrec.EmbeddingBagConfig(rows, DIM, name, feature_names=[name])
            for name, rows in SIZES.items()
        ]
        bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        self.model = model = DLRM(bags, NUMBERS, [*BOTTOM, DIM], [*TOP, 1])
        bags = model.sparse_arch.embedding_bag_collection = torchrec_fused(bags, "rowwise-adagrad")
        dense = [*model.dense_arch.parameters(), *model.over_arch.parameters()]
        with torch.no_grad():
            for own, other in zip(dense, twin.model.parameters(), strict=True):
                own.copy_(other)
            for name, rows in SIZES.items():
                weight = twin.embeddings.read_rows(name, torch.arange(rows))["weight"]
                bags.module.embedding_bags[name].weight.copy_(weight)
        if compiled:
            model.compile_dense_path("default")
        self.optimizer = dense_optimizer(dense)
        # With lengths and offsets, and all that it would otherwise work out in a step.
        self.batches = [
            (
                torchrec.KeyedJaggedTensor(
                    list(SIZES), ids.values, lengths=ids.offsets.diff(), offsets=ids.offsets
                ).sync(),
                *rest,
            )
            for ids, *rest in twin.batches
        ]

    def step(self, at, _=None):
        ids, numbers, labels = self.batches[at]
        loss = binary_cross_entropy_with_logits(self.model(numbers, ids).squeeze(1), labels)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def measure(name, rounds, compiled):
    torch.manual_seed(0)
    ours = Longtail(make_batches(BAGS[name], BATCHES))
    peers = {"torchrec": TorchRec(ours, compiled=False)}
    if compiled:
        peers["torchrec compiled"] = TorchRec(ours, compiled=True)
    contenders = {"longtail": ours, **peers}
    losses = np.array([[own.step(at) for at in range(BATCHES)] for own in contenders.values()])
    if (gap := np.ptp(losses, axis=0).max()) > 1e-5:
        raise SystemExit(f"These are not the same model: the losses differ by {gap:.2g}.")
    calls = {name: own.step for name, own in contenders.items()}
    calls["without oneDNN"] = ours.step_without_onednn
    ms = race(calls, range(BATCHES), None, rounds, untimed=UNTIMED)
    best = min(ms[peer] for peer in peers)
    ratios = {f"{own} x": best / ms[own] for own in ("longtail", "without oneDNN")}
    return {"ids": name, **ms, **ratios, "largest gap in loss": float(gap)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--compiled",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="also run TorchRec with its dense half compiled, which needs a C++ compiler",
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="torchrec")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    rows = [measure(name, options.rounds, options.compiled) for name in BAGS]
    if options.json:
        setup = {"processor": processor(), "threads": torch.get_num_threads()}
        print(json.dumps({**setup, "steps": rows}, indent=1))
    else:
        print_table(f"{processor()}; ms a step; x is the faster TorchRec's time over ours", rows)


if __name__ == "__main__":
    main()
