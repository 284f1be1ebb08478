"""Time longtail's planner against TorchRec's, and score both planners' plans.

    python benchmarks/planner.py [--hosts 8] [--no-peer] [--json]

TorchRec is installed beside the `peers` extra, without the CUDA FBGEMM that it asks for:

    pip install --no-deps torchrec==1.8.0
    pip install torchmetrics tensordict tqdm pyre-extensions iopath

Both planners get the MLPerf Criteo tables, row-wise Adagrad, and the same memory and bandwidths.
One function here scores both plans from their blocks alone, so neither marks its own work.
"""

import argparse
import json
import logging
import random
import statistics
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from hardware import processor

from longtail.core.settings import read_toml
from longtail.core.table import Table
from longtail.planner import Topology, Workload, plan
from longtail.planner.config import read_config
from longtail.planner.costs import rows_travel
from longtail.rules import RowwiseAdagrad

CRITEO = Path(__file__).parents[1] / "examples" / "criteo-8-gpus.toml"
MB, GB = 2**20, 2**30
BATCH_SIZE = 4096
DEVICE_MEMORY = 40 * GB
RESERVED = 0.15  # TorchRec's default share for everything but the tables
RULE = RowwiseAdagrad(lr=0.01)


class Block(NamedTuple):
    table: str
    rank: int
    rows: int
    columns: int
    replica: bool


def score(blocks, tables, ids_per_sample, world, sends_rows):
    """The most that any rank moves in a step, and the most that any holds, if no id is repeated.

    `sends_rows` is for longtail, whose shards answer short bags with rows and not with sums.
    """
    by_name = {table.name: table for table in tables}
    in_and_out, links, rows, buffers = np.zeros((4, world))
    for block in blocks:
        table = by_name[block.table]
        samples = BATCH_SIZE * (1 if block.replica else world)
        ids = samples * ids_per_sample[table.name] * block.rows / table.rows
        output = samples * block.columns * 4
        most = min(BATCH_SIZE * ids_per_sample[table.name], table.rows)
        if sends_rows and rows_travel(most, BATCH_SIZE, round(table.rows / max(block.rows, 1))):
            ids = samples / BATCH_SIZE * most * block.rows / table.rows
            output = ids * block.columns * 4
        in_and_out[block.rank] += ids * 8 + output
        rows[block.rank] += block.rows * (block.columns + 1) * 4
        buffers[block.rank] += ids * 8 + 2 * output
        if block.replica and sends_rows:  # Its rows' gradients go to every other rank.
            links[block.rank] += (world - 1) * most * (8 + block.columns * 4)
        elif block.replica:  # It answers its own rank, and all-reduces its gradient.
            links[block.rank] += 2 * block.rows * block.columns * 4
        else:  # Column shards all-reduce a sum for each row; here no id is taken to repeat.
            sums = 2 * 4 * min(ids, block.rows) if block.columns < table.dim else 0
            links[block.rank] += ids * 8 + 2 * output + sums
    return {
        "in_out_mb": in_and_out.max() / MB,
        "links_mb": links.max() / MB,
        "rows_gb": rows.max() / GB,
        "with_buffers_gb": (rows + buffers).max() / GB,
    }


def timed(call, rounds):
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
    return result, statistics.median(seconds)


def with_longtail(tables, ids_per_sample, topology, rounds, fastest=False):
    workload = Workload(BATCH_SIZE, ids_per_sample, dense_memory=RESERVED * DEVICE_MEMORY)
    made, seconds = timed(lambda: plan(tables, RULE, topology, workload, fastest=fastest), rounds)
    blocks = [
        Block(shard.table, shard.rank, shard.rows, shard.columns, shard.sharding == "replicated")
        for shard in made.shards
    ]
    scores = score(blocks, tables, ids_per_sample, made.world_size, True)
    return {"seconds": seconds, **scores, "step_ms": made.step_ms, "imbalance": made.imbalance}


def with_torchrec(tables, ids_per_sample, topology, rounds):
    import torchrec
    from torchrec.distributed import planner
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
    from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

    configs = [
        torchrec.EmbeddingBagConfig(
            name=t.name, embedding_dim=t.dim, num_embeddings=t.rows, feature_names=[t.name]
        )
        for t in tables
    ]
    module = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    apply_optimizer_in_backward(RowWiseAdagrad, module.parameters(), {"lr": 0.01})
    world = topology.world_size

    def make():
        cluster = planner.Topology(
            world_size=world,
            local_world_size=topology.devices_per_host,
            compute_device="cuda",
            hbm_cap=topology.device_memory,
            # TorchRec's bandwidths are bytes a millisecond.
            hbm_mem_bw=topology.memory_bandwidth / 1000,
            intra_host_bw=topology.intra_host_bandwidth / 1000,
            inter_host_bw=topology.inter_host_bandwidth / 1000,
        )
        constraints = {
            name: planner.ParameterConstraints(pooling_factors=[mean])
            for name, mean in ids_per_sample.items()
        }
        return planner.EmbeddingShardingPlanner(
            topology=cluster, batch_size=BATCH_SIZE, constraints=constraints
        ).plan(module, [EmbeddingBagCollectionSharder()])

    made, seconds = timed(make, rounds)
    (by_table,) = made.plan.values()
    blocks = []
    for table in tables:
        sharding = by_table[table.name]
        if sharding.sharding_type == "data_parallel":
            blocks += [Block(table.name, r, table.rows, table.dim, True) for r in range(world)]
            continue
        for rank, shard in zip(sharding.ranks, sharding.sharding_spec.shards, strict=True):
            blocks.append(Block(table.name, rank, *shard.shard_sizes, False))
    return {"seconds": seconds, **score(blocks, tables, ids_per_sample, world, False)}


def many_tables(count):
    """Sizes and ids a sample spread evenly in the logarithm, as in large ranking models."""
    draw = random.Random(0)
    tables = [
        Table(f"t{at}", draw.choice([16, 32, 64, 128, 256]), rows=int(10 ** draw.uniform(2, 8.3)))
        for at in range(count)
    ]
    return tables, {table.name: round(10 ** draw.uniform(0, 2)) for table in tables}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, default=8, help="of 8 GPUs, for the Criteo tables")
    parser.add_argument("--rounds", type=int, default=3, help="runs, of which the median counts")
    parser.add_argument("--no-peer", action="store_true", help="leave TorchRec out")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", FutureWarning)

    criteo = read_config(read_toml(CRITEO))
    problem = criteo.tables, criteo.workload.ids_per_sample
    topology = Topology(args.hosts, 8, "cuda", DEVICE_MEMORY)
    case = f"26 tables, {topology.world_size} GPUs"
    ours = with_longtail(*problem, topology, args.rounds)
    summary = {"hardware": processor(), "results": [{"case": case, "planner": "longtail", **ours}]}
    results = summary["results"]
    if not args.no_peer:
        peer = with_torchrec(*problem, topology, args.rounds)
        results.append({"case": case, "planner": "TorchRec", **peer})
        summary["speedup"] = peer["seconds"] / ours["seconds"]
    fastest = with_longtail(*problem, topology, args.rounds, fastest=True)
    results.append({"case": "the same, fastest=True", "planner": "longtail", **fastest})
    large = {
        "1,000 tables, 512 GPUs": Topology(64, 8, "cuda", DEVICE_MEMORY),
        "short of memory": Topology(64, 8, "cuda", "28GB", host_memory="64GB", ssd_capacity="1TB"),
    }
    for name, cluster in large.items():
        result = with_longtail(*many_tables(1000), cluster, args.rounds)
        kept = {key: result[key] for key in ("seconds", "step_ms", "imbalance")}
        results.append({"case": name, "planner": "longtail", **kept})

    if args.json:
        print(json.dumps(summary, indent=2))
        return
    print(f"{summary['hardware']}; MB and GB are the largest rank's")
    widths = {key: len(key) + 2 for key in ours}
    print(f"{'case':24}{'planner':9}" + "".join(key.rjust(width) for key, width in widths.items()))
    for result in results:
        cells = (f"{result[k]:{w}.2f}" if k in result else " " * w for k, w in widths.items())
        print(f"{result['case']:24}{result['planner']:9}{''.join(cells)}".rstrip())
    if not args.no_peer:
        print(f"longtail plans {summary['speedup']:.0f} times as fast")


if __name__ == "__main__":
    main()
