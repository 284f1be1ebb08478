"""Any cut of a table into blocks loads into any other. One process holds all the blocks here."""

import itertools

import pytest
import torch

import longtail as lt
from longtail.checkpoint import parts
from longtail.core.block import Block
from longtail.embeddings.operator import Operator
from longtail.embeddings.shards import LocalShard
from tests.checkpoint import helpers
from tests.checkpoint.helpers import NARROW_ADAM
from tests.reference import assert_same_bits, train

TABLES = [lt.Table("item", 10, rows=101), lt.Table("user", 10), lt.Table("tiny", 10, rows=2)]


class Cut(lt.Embeddings):
    """Gives checkpoints `shares` blocks of rows for each block of columns."""

    def __init__(self, shares, edges, folder=None):
        super().__init__(TABLES, NARROW_ADAM)
        self.operators, self.shards = [], []
        for (start, stop), part in itertools.product(itertools.pairwise(edges), range(shares)):
            storage = folder and lt.SSD(folder / f"{start}-{part}", cache="64KB")
            held = [table for table in TABLES if part < (table.rows or shares)]
            local = [
                lt.Table(
                    table.name,
                    stop - start,
                    rows=table.rows and len(range(part, table.rows, shares)),
                    storage=storage,
                )
                for table in held
            ]
            blocks, rules = [Block(10, start, part, shares)] * len(held), [NARROW_ADAM] * len(held)
            self.operators.append(Operator(local, rules, 0, torch.device("cpu"), blocks))
            self.shards += [LocalShard(self.operators[-1], *each) for each in enumerate(held)]

    def local_shards(self):
        return self.shards

    def close(self):
        for operator in self.operators:
            operator.close()


def trained():
    module = lt.Embeddings(TABLES, NARROW_ADAM, seed=3)
    train(module, 3, pool_size=30)
    return module


def test_rows_survive_a_chain_of_cuts(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "CHUNK_BYTES", 1000)
    folder = tmp_path / "saved"
    lt.save(folder, {"tables": (expected := trained())})
    for shares, edges, live in [
        (2, (0, 10), None),
        (4, (0, 5, 10), tmp_path / "live"),
        (3, (0, 1, 10), None),
        (3, (0, 5, 10), None),
    ]:
        with Cut(shares, edges, live) as cut:
            lt.load(folder, {"tables": cut})
            lt.save(folder, {"tables": cut})
        saved = helpers.manifest(folder)["modules"][0]["tables"]
        assert len(saved[0]["parts"]) == shares * (len(edges) - 1)
        lt.load(folder, {"tables": (whole := lt.Embeddings(TABLES, NARROW_ADAM))})
        assert whole.stats() == expected.stats()
        assert_same_bits(helpers.rows(whole), helpers.rows(expected))
    helpers.assert_equal_now_and_later(whole, expected)


def test_a_block_reads_only_the_parts_that_it_shares(tmp_path):
    lt.save(tmp_path, {"tables": Cut(2, (0, 5, 10))})
    cut = Cut(4, (0, 5, 10))
    cut.shards = [h for h in cut.shards if (h.part, h.first_column) == (3, 5)]
    item = helpers.manifest(tmp_path)["modules"][0]["tables"][0]
    paths = [helpers.generation(tmp_path) / p["chunks"][0]["file"]["name"] for p in item["parts"]]
    for path in paths[:3]:
        path.unlink()
    lt.load(tmp_path, {"tables": cut})
    paths[3].unlink()
    with pytest.raises(lt.StorageError, match=paths[3].name):
        lt.load(tmp_path, {"tables": cut})


def test_ranks_that_hold_only_some_of_a_table_cannot_save_it(tmp_path):
    cut = Cut(2, (0, 10))
    del cut.shards[0]
    with pytest.raises(lt.InputError, match="do not hold all of table 'item'"):
        lt.save(tmp_path, {"tables": cut})
    assert helpers.contents(tmp_path) == {}
