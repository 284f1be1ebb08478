"""Sharded tables on real ranks. A checkpoint loads under any plan and number of ranks."""

import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import longtail as lt
from longtail.checkpoint import files
from longtail.planner.inputs import BY_COLUMN, SHARDINGS
from tests.checkpoint import helpers
from tests.checkpoint.helpers import ROWWISE, rows
from tests.distributed import ranks
from tests.reference import assert_same_bits, random_bags

BATCH = 8


def tables(storage=None):
    return [*helpers.tables(storage=storage), lt.Table("tiny", 10, rows=3, storage=storage)]


def build(sharding, rule=ROWWISE, seed=3, live=None, engine=None):
    """Without `sharding`, the tables are whole in this process."""
    declared = tables(live and lt.SSD(live, cache="64KB", engine=engine))
    if sharding is None:
        return lt.Embeddings(declared, rule, seed=seed)
    hosts = dist.get_world_size() // 2
    constraint = lt.Constraint(sharding, 5 if sharding in BY_COLUMN else None)
    constraints = {table.name: constraint for table in declared}
    topology = lt.Topology(hosts, 2, "cpu", "8GB")
    plan = lt.plan(declared, rule, topology, lt.Workload(BATCH), constraints)
    return lt.ShardedEmbeddings(declared, rule, plan=plan, seed=seed)


def train(module, start, stop, model=None):
    """On the same global batches, whatever the number of ranks."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    for step in range(start, stop):
        bags = random_bags(np.random.default_rng(step), module.tables, BATCH)
        ids = lt.Ids.from_dict({name: all_[rank::size] for name, all_ in bags.items()})
        pooled = module(ids).pooled if model is None else model(ids)
        (pooled - torch.linspace(1, 2, 30)).square().sum(1).mean().backward()
        module.optimizer.step()
        module.optimizer.zero_grad()
    return module


def _train_and_save(folder, sharding, live=None, engine=None):
    with train(build(sharding, live=live, engine=engine), 0, 3) as module:
        lt.save(folder, {"tables": module})
        return rows(module), rows(train(module, 3, 6))


def _load_and_train(folder, sharding, live=None, engine=None):
    with train(build(sharding, seed=8, live=live, engine=engine), 10, 12) as module:
        lt.load(folder, {"tables": module})
        return rows(module), rows(train(module, 3, 6))


def _load_onto_ssd(folder, live, engine):
    with build("row_wise", seed=8, live=live, engine=engine) as module:
        lt.load(folder, {"tables": module})
        lt.save(folder.with_name("again"), {"tables": module})  # It writes out what has changed.
        return rows(module), sum(own.cache.bytes_written for own in module.stats().values())


def assert_resumes(resumed, unbroken):
    assert_same_bits(resumed[0], unbroken[0])
    torch.testing.assert_close(resumed[1], unbroken[1])


def test_saved_by_columns_on_two_ranks_with_rowwise_state_and_loaded_on_one(tmp_path):
    unbroken, _ = ranks.run(2, _train_and_save, tmp_path, "column_wise")
    item = helpers.manifest(tmp_path)["modules"][0]["tables"][0]
    assert [(part["first_column"], part["columns"]) for part in item["parts"]] == [(0, 5), (5, 5)]
    writers = {path.name.split("-")[1] for path in helpers.generation(tmp_path).glob("rows-*")}
    assert writers == {"0", "1"}

    resumed = _load_and_train(tmp_path, None)
    assert_resumes(resumed, unbroken)
    torch.testing.assert_close(resumed[1], rows(train(build(None), 0, 6)))


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_each_sharding_saves_on_four_ranks_and_loads_on_four_two_or_one(tmp_path, sharding):
    unbroken = ranks.run(4, _train_and_save, tmp_path, sharding)
    assert_same_bits(ranks.run(4, _load_and_train, tmp_path, sharding), unbroken)
    other = "row_wise" if sharding in BY_COLUMN else "column_wise"
    for resumed in (
        *ranks.run(2, _load_and_train, tmp_path, other),
        _load_and_train(tmp_path, None),
    ):
        assert_resumes(resumed, unbroken[0])


def test_one_process_loads_into_ssd_shards_and_those_into_others(tmp_path, engine):
    first, second = tmp_path / "first", tmp_path / "second"
    unbroken = _train_and_save(first, None)
    assert_resumes(
        ranks.run(4, _load_and_train, first, "grid", tmp_path / "a", engine)[3], unbroken
    )

    unbroken, *_ = ranks.run(4, _train_and_save, second, "row_wise", tmp_path / "b", engine)
    assert list(helpers.manifest(second)["databases"]) == [f"{engine}-{at}-0" for at in range(4)]
    for loaded, written in ranks.run(4, _load_onto_ssd, second, tmp_path / "c", engine):
        assert_same_bits(loaded, unbroken[0])
        assert written == 0
    assert_resumes(_load_and_train(second, None), unbroken)
    assert_resumes(ranks.run(2, _load_and_train, second, "replicated")[1], unbroken)


class _Scaled(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables, self.scale = tables, nn.Parameter(torch.rand(30))

    def forward(self, ids):
        return self.tables(ids).pooled * self.scale


def _resume_inside_ddp(folder):
    def wrapped(seed):
        model = _Scaled(build("table_wise", seed=seed))
        return model.tables, nn.parallel.DistributedDataParallel(model)

    (saved, model), (loaded, other) = wrapped(3), wrapped(8)
    for group in saved.optimizer.param_groups:
        group["lr"] = 0.25
    train(saved, 0, 3, model)
    lt.save(folder, {"model": model})
    lt.load(folder, {"model": other})
    assert [group["lr"] for group in loaded.optimizer.param_groups] == [0.25] * 3
    weights = helpers.weights(saved)
    assert_same_bits(rows(train(loaded, 3, 5, other)), rows(train(saved, 3, 5, model)))
    return weights, model.module.scale


def test_a_sharded_model_inside_ddp_resumes_and_serves_from_one_process(tmp_path):
    # With more ranks than tables, one holds nothing.
    expected, *_ = ranks.run(4, _resume_inside_ddp, tmp_path)
    lt.load(tmp_path, {"model": (frozen := _Scaled(build(None, rule=None)))})
    assert_same_bits((rows(frozen.tables), frozen.scale), expected)


def _meet_trouble_on_the_last_rank(folder):
    module = train(build("row_wise"), 0, 1)
    lt.save(folder, {"tables": module})
    before, expected = helpers.contents(folder), rows(train(module, 1, 2))

    def full(*_):
        raise OSError(28, os.strerror(28))

    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1:
            patch.setattr(files, "write_tensors", full)
        dist.barrier()
        with pytest.raises(lt.StorageError, match="No space left"):
            lt.save(folder, {"tables": module})
    dist.barrier()
    assert helpers.contents(folder) == before

    dist.barrier()
    if dist.get_rank() == 1:
        helpers.flip_a_bit(helpers.generation(folder) / "rows-1-1.safetensors")
    with pytest.raises(lt.StorageError, match=r"rows-1-1\.safetensors does not match"):
        lt.load(folder, {"tables": module})
    return rows(module), expected


def test_a_full_disk_or_a_damaged_part_on_one_rank_stops_all_and_loses_nothing(tmp_path):
    for after, before in ranks.run(2, _meet_trouble_on_the_last_rank, tmp_path):
        assert_same_bits(after, before)
