"""Measure sharded tables on two gloo ranks of one thread each.

    python benchmarks/distributed.py steps   # embedding steps beside TorchRec's
    python benchmarks/distributed.py link    # train, save and load across two network namespaces

`link` needs root, ip and tc. Rivals take turns within one run, so that a change in the machine's
speed reaches all of them.
"""

import argparse
import dataclasses
import json
import os
import statistics
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from hardware import processor
from ranks import RANKS, arguments_of, be_rank, launch, positive
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from workloads import RULES, SHAPES, Shape, print_table, race, torchrec_fused
from workloads import Longtail as Unsharded

import longtail as lt
from longtail.core.connections import connecting
from longtail.planner.inputs import BY_COLUMN, SHARDINGS

BATCHES = 6  # for each rank, in a turn
RACED = ("table_wise", "row_wise")
RACED_SHAPES = SHAPES | {
    "no-repeats": Shape(16, 300_000, 64, 2048, 1, None),
    "small": Shape(12, 100_000, 32, 512, 3, 1.05, ragged=True),
    "ragged": Shape(6, 300_000, 48, 3000, 10, 0.9, ragged=True),
}
WAYS = ("plain", "prefetching")


# Steps beside TorchRec's


def rank_of(table):
    return table % RANKS


class Longtail:
    def __init__(self, shape, rule_name, sharding, batches, group=None):
        tables = [lt.Table(name, shape.dim, rows=shape.rows) for name in shape.names]
        constraints = {
            name: lt.Constraint(sharding, ranks=[rank_of(at)] if sharding == "table_wise" else None)
            for at, name in enumerate(shape.names)
        }
        rule, topology = RULES[rule_name], lt.Topology(1, RANKS, "cpu", "4GB")
        plan = lt.plan(tables, rule, topology, lt.Workload(shape.batch), constraints)
        self.module = lt.ShardedEmbeddings(tables, rule, plan=plan, process_group=group)
        self.batches = batches

    def plain(self, at, grad):
        self._learn(self.module(self.batches[at]).pooled, grad)

    def prefetching(self, at, grad):
        self.module.prefetch(self.batches[(at + 1) % BATCHES])
        self._learn(self.module(self.batches[at]).pooled, grad)

    def _learn(self, pooled, grad):
        pooled.backward(grad)
        self.module.optimizer.step()
        self.module.optimizer.zero_grad()


def over_gloo(*problem):
    """With no shared memory, as between hosts."""
    with connecting(), mock.patch.dict(os.environ, LONGTAIL_SHARED_MEMORY="0"):
        return Longtail(*problem, dist.new_group())


class TorchRec:
    """With FBGEMM's fused optimizer, and its bounds checks off, though longtail's stay on.

    Its planner offers no row-wise sharding on the CPU, so both plans are written out here.
    """

    def __init__(self, shape, rule_name, sharding, batches):
        import torchrec
        from torchrec.distributed import sharding_plan

        configs = [
            torchrec.EmbeddingBagConfig(shape.rows, shape.dim, name, feature_names=[name])
            for name in shape.names
        ]
        bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        places = {
            name: sharding_plan.table_wise(rank_of(at), compute_kernel="fused")
            if sharding == "table_wise"
            else sharding_plan.row_wise(compute_kernel="fused")
            for at, name in enumerate(shape.names)
        }
        self.module = torchrec_fused(bags, rule_name, places)
        # With lengths and offsets, and all that it would otherwise work out in a step.
        self.batches = [
            torchrec.KeyedJaggedTensor(
                shape.names, ids.values, lengths=ids.offsets.diff().int(), offsets=ids.offsets
            ).sync()
            for ids in batches
        ]
        self._coming = None

    def plain(self, at, grad):
        self.module(self.batches[at]).values().backward(grad)

    def prefetching(self, at, grad):
        """What `TrainPipelineSparseDist` does: the next ids travel while these are looked up."""
        context, arrival = self._coming or self._send(at)
        self._coming = self._send((at + 1) % BATCHES)
        pooled = self.module.module.compute_and_output_dist(context, arrival.wait())
        pooled.wait().values().backward(grad)

    def _send(self, at):
        bags = self.module.module
        context = bags.create_context()
        return context, bags.input_dist(context, self.batches[at]).wait()


def train_alone(module, batches, at, grad):
    module.train(batches[at], grad)


def measure_steps(args):
    warnings.filterwarnings("ignore", module="torchrec|torch.distributed")
    for name in args.shapes:
        shape = RACED_SHAPES[name]
        batches = shape.batches(RANKS * BATCHES)[dist.get_rank() :: RANKS]
        grad = torch.randn(shape.batch, shape.tables * shape.dim)
        # As many ids as a rank's shards get, with nothing to exchange: the kernels' own time.
        alone = Unsharded(shape, RULES[args.rule])
        for sharding in args.shardings:
            kinds = {"torchrec": TorchRec, "longtail": Longtail, "over_gloo": over_gloo}
            rivals = {key: kind(shape, args.rule, sharding, batches) for key, kind in kinds.items()}
            calls = {(key, way): getattr(own, way) for way in WAYS for key, own in rivals.items()}
            calls["unsharded"] = partial(train_alone, alone, batches)
            times = race(calls, range(BATCHES), grad, args.rounds, dist.barrier, untimed=1)
            best = {f"{key}_ms": min(times[key, way] for way in WAYS) for key in rivals}
            yield {
                **{"shape": name, "sharding": sharding, **best},
                "unsharded_ms": times["unsharded"],
                "speedup": best["torchrec_ms"] / best["longtail_ms"],
                "speedup_over_gloo": best["torchrec_ms"] / best["over_gloo_ms"],
            }
            del rivals, calls


# Training across network namespaces

RULE = lt.rules.PartialRowwiseAdam(0.01, eps=1e-3)
DIM, ROWS, BATCH, BAG, STEPS = 20, 4091, 256, 4, 10
TOLERANCE = 1e-5


class Model(nn.Module):
    def __init__(self, embeddings):
        super().__init__()
        torch.manual_seed(0)
        self.embeddings, self.head = embeddings, nn.Linear(len(SHARDINGS) * DIM, 1)
        dense = torch.optim.SGD(self.head.parameters(), 0.1, momentum=0.9)
        self.optimizer = lt.optim.combine(dense, embeddings.optimizer)

    def forward(self, ids, labels):
        logits = self.head(self.embeddings(ids).pooled).squeeze(1)
        return nn.functional.binary_cross_entropy_with_logits(logits, labels)


def train(model, optimizer, steps, share):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        bags = torch.randint(ROWS, (len(SHARDINGS), RANKS * BATCH, BAG), generator=generator)
        ids = lt.Ids.from_dict(dict(zip(SHARDINGS, bags[:, share], strict=True)))
        model(ids, (bags[0, share, 0] % 2).float()).backward()
        optimizer.step()
        optimizer.zero_grad()


def sharded_model(tables, shardings, folder):
    """Each rank counts as a host. The last table is on SSD, in a folder that is this rank's own."""
    constraints = {
        table.name: lt.Constraint(how, DIM // 2 if how in BY_COLUMN else None)
        for table, how in zip(tables, shardings, strict=True)
    }
    tables = [*tables[:-1], dataclasses.replace(tables[-1], storage=lt.SSD(folder, cache="1MB"))]
    workload = lt.Workload(BATCH, dict.fromkeys(SHARDINGS, BAG))
    plan = lt.plan(tables, RULE, lt.Topology(RANKS, 1, "cpu", "1GB"), workload, constraints)
    return Model(lt.ShardedEmbeddings(tables, RULE, plan=plan))


def measure_link(args):
    """Trains half of the steps under one plan, and the rest, from a checkpoint, under another."""
    rank, half = dist.get_rank(), STEPS // 2
    spaces = [None] * RANKS
    dist.all_gather_object(spaces, Path("/proc/self/ns/net").readlink())
    assert len(set(spaces)) == RANKS, spaces
    tables = [lt.Table(n, DIM, rows=None if at % 2 else ROWS) for at, n in enumerate(SHARDINGS)]
    share, checkpoint = slice(rank * BATCH, (rank + 1) * BATCH), args.folder / "checkpoint"

    first = sharded_model(tables, SHARDINGS, args.folder / f"host-{rank}" / "first")
    train(DistributedDataParallel(first), first.optimizer, range(half), share)
    lt.save(checkpoint, {"model": first, "optimizer": first.optimizer})
    first.embeddings.close()
    others = [*SHARDINGS[3:], *SHARDINGS[:3]]
    second = sharded_model(tables, others, args.folder / f"host-{rank}" / "second")
    lt.load(checkpoint, {"model": second, "optimizer": second.optimizer})
    train(DistributedDataParallel(second), second.optimizer, range(half, STEPS), share)

    single = Model(lt.Embeddings(tables, RULE))
    train(single, single.optimizer, range(STEPS), slice(None))
    torch.testing.assert_close(second.head.state_dict(), single.head.state_dict())
    untrained = lt.Embeddings(tables, RULE)
    for table, then in zip(tables, others, strict=True):
        found, expected, start = (
            module.read_rows(table.name, range(ROWS))
            for module in (second.embeddings, single.embeddings, untrained)
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=TOLERANCE)
        yield {
            "saved_as": table.name,
            "loaded_as": then,
            "largest_change": (expected["weight"] - start["weight"]).abs().max().item(),
            "largest_difference": max((found[f] - expected[f]).abs().max().item() for f in found),
        }
    second.embeddings.close()


MEASURES = {"steps": measure_steps, "link": measure_link}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=MEASURES)
    parser.add_argument("--shapes", nargs="+", choices=RACED_SHAPES, default=list(RACED_SHAPES))
    parser.add_argument("--shardings", nargs="+", choices=RACED, default=RACED)
    parser.add_argument("--rule", choices=RULES, default="rowwise-adagrad")
    parser.add_argument("--rounds", type=positive, default=5, help="turns that each rival takes")
    parser.add_argument("--mbit", type=positive, default=1000, help="the link's rate each way")
    args = arguments_of(parser)
    if args.rank is not None:
        be_rank(args, MEASURES[args.measure])
        return

    results = launch(args)
    setup = {"hardware": f"{processor()}, {RANKS} ranks of 1 thread", "torch": torch.__version__}
    if args.json:
        print(json.dumps({**setup, "results": results}, indent=2))
    else:
        print_table("{hardware}; torch {torch}".format(**setup), results)
        for key in (key for key in results[0] if key.startswith("speedup")):
            print(f"{key}: {statistics.geometric_mean(own[key] for own in results):.2f} on average")


if __name__ == "__main__":
    main()
