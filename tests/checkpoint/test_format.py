"""A checkpoint in format 1, which every release must open. Never write it again.

"item" is in two parts by id, "wide" in two by column, and "user" in two by hash, each of those a
RocksDB database. They held `stored_rows`.
"""

import math
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import longtail as lt
from longtail.core.block import part_of
from longtail.stores.rocks import Database
from tests import reference
from tests.checkpoint import helpers
from tests.checkpoint.helpers import NARROW_ADAM, Box
from tests.reference import assert_same_bits

FIXTURE = Path(__file__).with_name("format_1")
SEED, INIT, STEP, LR = 7, lt.Uniform(-0.5, 0.25), 5, 0.125
IDS = {"item": [0, 1, 4], "wide": [-3, 9], "user": [-(2**63), -1, 0, 2, 3, 2**40, 2**63 - 1]}
VALUES = [
    *({1: (2, None)}, Counter(a=1), OrderedDict(b=2), defaultdict(int, c=3), deque([4], 2)),
    *({5}, frozenset({6}), torch.Size([7]), -math.inf, 8j, b"\x09", Path("ten")),
    *(torch.float16, torch.device("cpu"), np.arange(2, dtype="<i2"), np.float32(0.5)),
    *(torch.tensor([[1, 2], [3, 4]]).T, torch.tensor([1j]), torch.eye(2).to_sparse()),
]


def tables(**settings):
    return [
        lt.Table("item", 10, rows=5, **settings),
        lt.Table("wide", 10, **settings),
        lt.Table("user", 10, **settings),
    ]


def stored_rows(ids):
    base = (torch.tensor(ids) % 13).float()
    weight = base[:, None] + torch.arange(10) / 16
    return {"weight": weight, "momentum1": -weight.bfloat16(), "momentum2": base.bfloat16() + 0.5}


@pytest.mark.parametrize("engine", [None, "rocksdb", "log"])
def test_format_1_opens(tmp_path, engine):
    before = helpers.contents(FIXTURE)
    storage = engine and lt.SSD(tmp_path, cache="64KB", engine=engine)
    with lt.Embeddings(tables(storage=storage), NARROW_ADAM) as embeddings:
        model, box = nn.ModuleDict({"tables": embeddings, "top": nn.Linear(2, 1)}), Box()
        lt.load(FIXTURE, {"model": model, "box": box})

        for table in tables(init=INIT):
            ids = IDS[table.name]
            assert_same_bits(embeddings.read_rows(table.name, ids), stored_rows(ids))
            absent = 3 if table.rows else 11
            first = embeddings.read_rows(table.name, [absent])["weight"][0]
            assert first.tolist() == reference.first_row(table, SEED, absent).tolist()
        assert [stats.rows for stats in embeddings.stats().values()] == [5, 2, 7]
        assert [shard.step for shard in embeddings.local_shards()] == [STEP] * 3
        assert [group["lr"] for group in embeddings.optimizer.param_groups] == [LR] * 3
        assert (model.top.weight.tolist(), model.top.bias.tolist()) == ([[1, 2]], [3])
        assert repr(box.value) == repr(VALUES)
    assert helpers.contents(FIXTURE) == before


def test_ids_still_hash_to_the_parts_that_hold_them():
    """A rank skips the parts that cannot have its ids."""
    layout = lt.Embeddings(tables(), NARROW_ADAM).local_shards()[2].layout
    first, second = helpers.manifest(FIXTURE)["modules"][0]["tables"][2]["parts"]
    for part in (first, second):
        folder = helpers.generation(FIXTURE) / part["database"]
        ((ids, _),) = Database.scan_snapshot(folder, part["prefix"], layout.record_offsets[-1], 100)
        assert part_of(torch.from_numpy(ids), 2, grows=True).unique().tolist() == [part["part"]]
