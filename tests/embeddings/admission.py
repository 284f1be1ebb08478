"""A table with admission, beside a plain one whose rows are switched on one by one."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import longtail as lt
from tests.embeddings.twin import DIM
from tests.reference import first_row, is_admitted

RULE = lt.rules.Adam(0.05, eps=1e-12)
TABLE = lt.Table("t", DIM, init=lt.Uniform(-0.5, 0.5), admit_after=3)
SEED, POOL = 5, (torch.arange(40) - 20) * 2**57


def assert_admits_like_plain(embeddings, rank=0, ranks=1):
    """Four batches a step, shared among the ranks, and clipped."""
    table = embeddings.tables[0]
    first = [torch.from_numpy(first_row(table, SEED, id_)).float() for id_ in POOL.tolist()]
    twin = nn.Embedding.from_pretrained(torch.stack(first), freeze=False, sparse=True)
    optimizer = torch.optim.SparseAdam(twin.parameters(), RULE.lr, eps=RULE.eps)
    has_row = torch.zeros(len(POOL), dtype=torch.bool)
    generator = torch.Generator().manual_seed(0)
    for step in range(3):
        batches = torch.randint(len(POOL), (4, 10), generator=generator)
        for at in batches.unique().tolist():
            has_row[at] |= is_admitted(table, SEED, int(POOL[at]), step)
        for number, places in enumerate(batches):
            kept = has_row[places]
            expected = torch.zeros(len(places), DIM).index_put((kept,), twin(places[kept]))
            ((expected + 1).sin().sum() / ranks).backward()
            if number % ranks == rank:
                rows = embeddings.lookup("t", POOL[places]).cpu()
                assert_close(rows, expected)
                (rows + 1).sin().sum().backward()
        norm = twin.weight.grad.to_dense().norm().item()
        assert lt.clip_grad_norm_(embeddings, 1.0).item() == pytest.approx(norm, rel=1e-5)
        twin.weight.grad /= norm
        for own in (embeddings.optimizer, optimizer):
            own.step()
            own.zero_grad()
    assert 10 < has_row.sum() < 30
    assert torch.cat(list(embeddings.learnt_ids("t"))).tolist() == POOL[has_row].tolist()
    assert embeddings.stats()["t"].rows == has_row.sum()
    assert_close(embeddings.read_rows("t", POOL)["weight"].cpu(), twin.weight)
