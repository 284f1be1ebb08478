"""Tables, plans and batches for the tests of sharded tables. It all runs on each rank."""

import dataclasses
import os
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

import longtail as lt
from longtail.distributed.transport import Transport
from longtail.planner.inputs import BY_COLUMN
from tests.reference import all_rows, random_bags, random_weights

# With max_norm it takes three stages of sums over the row.
RULE = lt.rules.PartialRowwiseLAMB(0.05, eps=1e-3, weight_decay=0.1, max_norm=0.9)
ADAGRAD = lt.rules.RowwiseAdagrad(0.1, eps=1e-3)
WIDE = lt.Uniform(-0.5, 0.5)
MB = 2**20


def plan_of(tables, shardings, batch_size=4, device="cpu", **workload):
    size = dist.get_world_size()
    hosts = 2 if size == 4 else 1
    constraints = {
        table.name: lt.Constraint(sharding, table.dim // 2 if sharding in BY_COLUMN else None)
        for table, sharding in zip(tables, shardings, strict=True)
    }
    topology = lt.Topology(hosts, size // hosts, device, "8GB")
    return lt.plan(tables, RULE, topology, lt.Workload(batch_size, **workload), constraints)


def gloo_group():
    """One whose ranks share no memory, as between hosts."""
    with mock.patch.dict(os.environ, LONGTAIL_SHARED_MEMORY=str(dist.get_rank())):
        Transport(group := dist.new_group(), torch.device("cpu"))
    return group


def tables_like(prefix, **options):
    features = {f"{prefix} sum": "sum", f"{prefix} mean": "mean", f"{prefix} sequence": None}
    return [
        lt.Table(f"{prefix} fixed", 20, rows=4091, features=features, init=WIDE, **options),
        lt.Table(
            f"{prefix} grows",
            20,
            features={f"{prefix} any": "mean", f"{prefix} all": None},
            init=WIDE,
            **options,
        ),
    ]


def loss_of(out):
    return sum((3 * part).sin().sum() for part in out.values())


def global_batch(rng, tables, sizes, weighted):
    """The whole batch, this rank's share, and where that share lies among each feature's ids."""
    bags = random_bags(rng, tables, sum(sizes), pool_size=20)
    weights = random_weights(rng, bags) if weighted else None
    start = sum(sizes[: dist.get_rank()])
    own = slice(start, start + sizes[dist.get_rank()])
    shares = [part and {name: part[name][own] for name in part} for part in (bags, weights)]
    places = {
        name: slice(sum(map(len, all_[: own.start])), sum(map(len, all_[: own.stop])))
        for name, all_ in bags.items()
    }
    return lt.Ids.from_dict(bags, weights), lt.Ids.from_dict(*shares), own, places


def assert_trains_like_one_process(sharded, rule, steps=4, tolerance=1e-4, batches_a_step=2):
    size, rng = dist.get_world_size(), np.random.default_rng(0)
    tables = [dataclasses.replace(table, storage=None) for table in sharded.tables]
    poolings = {name: how for table in tables for name, how in table.features.items()}
    single = lt.Embeddings(tables, rule, seed=5, device=sharded.device)
    close = {"rtol": tolerance, "atol": tolerance}
    for step in range(steps):
        for part in range(batches_a_step):
            sizes = [3] * size if step == 0 else [(rank + step + part) % 4 for rank in range(size)]
            whole, own, samples, places = global_batch(rng, tables, sizes, weighted=step == 2)
            if step == 2:
                whole.weights.requires_grad_()
                own.weights.requires_grad_()
            if step % 2:
                sharded.prefetch(own)
            out, expected = sharded(own), single(whole)
            for name, how in poolings.items():
                torch.testing.assert_close(
                    out[name], expected[name][samples if how else places[name]], **close
                )
            (size * loss_of(out)).backward()
            loss_of(expected).backward()
            if step == 2:
                grads = whole.weights.grad.split(whole.offsets[:: sum(sizes)].diff().tolist())
                shares = [
                    grad[places[name]] for name, grad in zip(whole.features, grads, strict=True)
                ]
                torch.testing.assert_close(own.weights.grad / size, torch.cat(shares), **close)
        norms = [lt.clip_grad_norm_(model, 20.0) for model in (sharded, single)]
        torch.testing.assert_close(*norms, **close)
        for model in (sharded, single):
            model.optimizer.step()
            model.optimizer.param_groups[-1]["lr"] *= 0.5
            model.zero_grad()
    torch.testing.assert_close(all_rows(sharded, 20), all_rows(single, 20), **close)
    assert [own.rows for own in sharded.stats().values()] == [
        own.rows for own in single.stats().values()
    ]
    unseen = lt.Ids.from_dict({name: [[1, 2]] for name in poolings})
    torch.testing.assert_close(dict(sharded.eval()(unseen)), dict(single.eval()(unseen)), **close)


class Message(NamedTuple):
    dtype: torch.dtype
    bytes_out: int
    bytes_in: int


def sent_in_a_step(sharded, ids):
    """The all-to-alls of a forward pass, and those of its backward pass and step."""
    calls = []

    def counting(name):
        run = getattr(Transport, name)

        def counted(self, tensor, sizes_out, sizes_in, *args):
            calls.append(Message(tensor.dtype, tensor.nbytes, sum(sizes_in) * tensor.itemsize))
            return run(self, tensor, sizes_out, sizes_in, *args)

        return mock.patch.object(Transport, name, counted)

    # Without shared memory, every message goes through just one of these.
    with counting("send"), counting("carry"), mock.patch.object(sharded.comm, "_shared", None):
        out = sharded(ids)
        forward = len(calls)
        sum(part.sum() for part in out.values()).backward()
        sharded.optimizer.step()
    return calls[:forward], calls[forward:]
