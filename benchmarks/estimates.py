"""Set the planner's step times beside those of two gloo ranks of one thread each.

    python benchmarks/estimates.py steps             # on one host
    python benchmarks/estimates.py link --mbit 1000  # as two hosts; it needs root, ip and tc

The shapes are drawn from `--seed`. The planner's constants were fitted on 18 of seed 0 and the
three named ones, so any other seed tests them.
"""

import argparse
import itertools
import json
import statistics
from functools import partial

import torch
import torch.distributed as dist
from hardware import processor
from ranks import RANKS, arguments_of, be_rank, launch, positive
from workloads import LR, SHAPES, drawn_shapes, print_table, race

import longtail as lt

BATCHES = 8
RULES = [lt.rules.RowwiseAdagrad(LR), lt.rules.SGD(LR), lt.rules.Adagrad(LR)]
SHARDINGS = ("table_wise", "row_wise", "column_wise", "replicated")
TOLERANCE = 0.3


def problems(seed, count):
    """Each shape's name, shape, tables and rule. The rules take turns, and some tables grow."""
    shapes = (SHAPES if seed == 0 else {}) | drawn_shapes(seed, count)
    for at, ((name, shape), rule) in enumerate(zip(shapes.items(), itertools.cycle(RULES))):
        rows, pooling = None if at % 4 == 3 else shape.rows, None if shape.sequences else "sum"
        tables = [
            lt.Table(own, dim, rows=rows, features={own: pooling})
            for own, dim in zip(shape.names, shape.dims, strict=True)
        ]
        yield name, shape, tables, rule


def plan_of(shape, tables, rule, sharding, topology):
    workload = lt.Workload(
        shape.batch,
        dict.fromkeys(shape.names, shape.bag),
        expected_ids={table.name: shape.rows for table in tables if table.rows is None},
        skew=shape.zipf or 0,
    )
    constraints = {
        table.name: lt.Constraint(
            sharding, ranks=[at % RANKS] if sharding == "table_wise" else None
        )
        for at, table in enumerate(tables)
    }
    return lt.plan(tables, rule, topology, workload, constraints, fastest=True)


def train(module, batches, at, grads):
    out = module(batches[at])
    outputs = [out.pooled] if out.pooled.numel() else list(out.values())
    grads[:] = grads or map(torch.randn_like, outputs)
    torch.autograd.backward(outputs, grads)
    module.optimizer.step()
    module.optimizer.zero_grad()


def measure(args):
    topology = lt.Topology(1, RANKS, "cpu", "8GB")
    if args.measure == "link":
        topology = lt.Topology(RANKS, 1, "cpu", "8GB", inter_host_bandwidth=args.mbit * 10**6 // 8)
    for name, shape, tables, rule in problems(args.seed, args.count):
        batches = shape.batches(RANKS * BATCHES)[dist.get_rank() :: RANKS]
        for sharding in args.shardings:
            plan = plan_of(shape, tables, rule, sharding, topology)
            with lt.ShardedEmbeddings(tables, rule, plan=plan) as module:
                calls = {"step": partial(train, module, batches)}
                measured = race(calls, range(BATCHES), [], args.rounds, dist.barrier)["step"]
            yield {
                **{"shape": name, "sharding": sharding, "planned_ms": plan.step_ms},
                **{"measured_ms": measured, "ratio": plan.step_ms / measured},
            }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=("steps", "link"))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=positive, default=12, help="shapes to draw")
    parser.add_argument("--shardings", nargs="+", choices=SHARDINGS, default=SHARDINGS)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--mbit", type=positive, default=1000, help="the link's rate each way")
    args = arguments_of(parser)
    if args.rank is not None:
        be_rank(args, measure)
        return

    results = launch(args)
    if args.json:
        print(json.dumps({"hardware": processor(), "results": results}, indent=2))
        return
    print_table(f"{processor()}, {RANKS} ranks of 1 thread", results)
    ratios = sorted(own["ratio"] for own in results)
    close = sum(abs(ratio - 1) <= TOLERANCE for ratio in ratios)
    mean = statistics.geometric_mean(ratios)
    print(f"{close} of {len(ratios)} within {TOLERANCE:.0%}.", end=" ")
    print(f"The ratio is {mean:.2f} on average, from {ratios[0]:.2f} to {ratios[-1]:.2f}.")


if __name__ == "__main__":
    main()
