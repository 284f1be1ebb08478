"""Problems that the planner's tests share."""

import random

import torch

from longtail import rules
from longtail.core.table import Table
from longtail.planner import Constraint, Topology, Workload, plan
from longtail.planner.config import Problem
from longtail.planner.inputs import BY_COLUMN, SHARDINGS

MB, GB = 2**20, 2**30
SGD = rules.SGD(lr=0.1)
RULES = [
    None,
    SGD,
    rules.RowwiseAdagrad(lr=0.1),
    rules.PartialRowwiseAdam(lr=0.1, momentum1_dtype=torch.bfloat16),
    rules.LAMB(lr=0.1, max_norm=1.0),
]
TWO_HOSTS = Topology(2, 4, "cuda", "40GB")


def plan_one(table, sharding=None, shard_dim=None, *, rule=SGD, topology=TWO_HOSTS, **workload):
    """Plans one table for 4,096 samples a rank, with 16 ids for each feature."""
    constraint = Constraint(sharding, shard_dim, **{k: workload.pop(k, None) for k in WISHES})
    settings = {"ids_per_sample": dict.fromkeys(table.features, 16), **workload}
    return plan([table], rule, topology, Workload(4096, **settings), {table.name: constraint})


WISHES = ("ranks", "tier")


def random_problem(seed):
    """Any mix of tables, constraints and tiers, on a cluster that is often too small."""
    draw = random.Random(seed)
    hosts, per_host = draw.choice([1, 1, 2, 3, 5]), draw.choice([1, 2, 3, 4])
    world = hosts * per_host
    tables, means, expected, constraints = [], {}, {}, {}
    for at in range(draw.randint(1, 12)):
        name, rows = f"t{at}", int(10 ** draw.uniform(0, 7))
        features = {
            f"{name}.{k}": draw.choice(["sum", "mean", None]) for k in range(draw.randint(1, 2))
        }
        grows = draw.random() < 0.3
        tables.append(
            Table(
                name,
                draw.choice([1, 3, 10, 16, 64, 129]),
                rows=None if grows else rows,
                features=features,
                dtype=draw.choice([torch.float32, torch.bfloat16]),
                trainable=draw.random() < 0.9,
            )
        )
        means |= {feature: draw.choice([0, 0.5, 1, 3, 20]) for feature in features}
        if grows:
            expected[name] = rows
        if draw.random() < 0.4:
            sharding = draw.choice([*SHARDINGS, None])
            narrow = sharding in (*BY_COLUMN, None) and draw.random() < 0.6
            some = sharding != "replicated" and draw.random() < 0.4
            constraints[name] = Constraint(
                sharding,
                draw.choice([2, 7, 32]) if narrow else None,
                ranks=draw.sample(range(world), draw.randint(1, world)) if some else None,
                tier=draw.choice([None, None, None, "device", "host", "ssd"]),
            )
    size = sum((table.rows or expected[table.name]) * table.dim * 8 for table in tables)
    topology = Topology(
        hosts,
        per_host,
        draw.choice(["cuda", "cuda", "cpu"]),
        size / world * draw.choice([0.3, 0.6, 1, 2, 8]) + 16 * MB,
        host_memory=draw.choice([None, size / hosts / 2 + 400 * MB]),
        ssd_capacity=draw.choice([None, size / hosts / 2, 4 * size]),
    )
    workload = Workload(draw.choice([1, 64, 256]), means, expected_ids=expected)
    return Problem(tables, draw.choice(RULES), topology, workload, constraints)
