"""Every way of calling the tables, each beside the same in plain PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import longtail as lt
from tests.embeddings.twin import DIM, ROWS

RULE = lt.rules.Adam(0.05, eps=1e-12)
PAD = -1
FEATURES = {"item": {"history": None, "best": "max", "item": "sum"}, "user": {"user": "mean"}}


def tables_of(rows=ROWS, **options):
    wide = lt.Uniform(-0.5, 0.5)
    return [
        lt.Table(name, DIM, rows=rows, features=features, init=wide, **options)
        for name, features in FEATURES.items()
    ]


class Plain(nn.Module):
    """SparseAdam counts a table's steps only where it has a gradient, and moves only its rows."""

    def __init__(self, embeddings):
        super().__init__()
        self.tables = nn.ModuleDict(
            {
                name: nn.Embedding.from_pretrained(weight.cpu(), freeze=False, sparse=True)
                for name, weight in weights_of(embeddings).items()
            }
        )
        self.optimizer = torch.optim.SparseAdam(self.parameters(), 0.05, eps=1e-12)

    def lookup(self, table, ids, padding_id=None):
        kept = ids != padding_id if padding_id is not None else torch.ones_like(ids, dtype=bool)
        return torch.zeros(*ids.shape, DIM).index_put((kept,), self.tables[table](ids[kept]))

    def bags(self, table, bags):
        return [self.tables[table](torch.tensor(bag, dtype=torch.int64)) for bag in bags]

    def weights(self):
        return {name: table.weight.detach() for name, table in self.tables.items()}


def weights_of(embeddings):
    return {name: embeddings.read_rows(name, range(ROWS))["weight"].cpu() for name in FEATURES}


def inputs(seed):
    generator = torch.Generator().manual_seed(seed)

    def ids(*shape):
        return torch.randint(ROWS, shape, generator=generator)

    def bags():
        return [ids(length).tolist() for length in (3, 0, 5, 1 + seed % 2)]

    grid = ids(2, 3, 4)
    features = {name: bags() for name in ("history", "best", "item", "user")}
    return {"grid": grid.masked_fill(grid % 3 == 0, PAD), "flat": ids(5).int(), "bags": features}


def ours(embeddings, given, with_user):
    bags, device = given["bags"], embeddings.device
    items = embeddings(lt.Ids.from_dict(bags).to(device), only=["item", "best", "history"])
    outputs = [
        embeddings.lookup("item", given["grid"].to(device), padding_id=PAD),
        embeddings.lookup("item", given["flat"]),
        items.pooled,
        *items.padded("history", 4),
        items.padded("history")[0],
    ]
    if with_user:
        outputs.append(embeddings(lt.Ids.from_dict({"user": bags["user"]}), only=["user"])["user"])
    return [output.cpu() for output in outputs]


def plain(twin, given, with_user):
    def pooled(table, feature, reduce):
        rows = twin.bags(table, given["bags"][feature])
        return torch.stack([reduce(bag) if len(bag) else torch.zeros(DIM) for bag in rows])

    history = twin.bags("item", given["bags"]["history"])
    best = pooled("item", "best", lambda bag: bag.max(0).values)
    outputs = [
        twin.lookup("item", given["grid"], PAD),
        twin.lookup("item", given["flat"]),
        torch.cat([best, pooled("item", "item", lambda bag: bag.sum(0))], dim=1),
        pad_sequence([rows[-4:] for rows in history], batch_first=True),
        torch.tensor([len(rows[-4:]) for rows in history]),
        pad_sequence(history, batch_first=True),
    ]
    if with_user:
        outputs.append(pooled("user", "user", lambda bag: bag.mean(0)))
    return outputs


def loss_of(outputs):
    return sum((output * (at + 1) + 1).sin().sum() for at, output in enumerate(outputs))


def assert_trains_like_plain(embeddings, rank=0, ranks=1, steps=3, toggles=()):
    """Two batches a step, clipped. The second step leaves the users out."""
    twin = Plain(embeddings)
    for step in range(steps):
        if step in toggles:
            embeddings.set_trainable("item", toggles[step])
            twin.tables["item"].requires_grad_(toggles[step])
        for seed in range(2 * step * ranks, 2 * (step + 1) * ranks):
            expected = plain(twin, inputs(seed), step != 1)
            (loss_of(expected) / ranks).backward()
            if seed % ranks == rank:
                outputs = ours(embeddings, inputs(seed), step != 1)
                assert_close(outputs, expected, rtol=1e-4, atol=1e-4)
                loss_of(outputs).backward()
        grads = [own.grad for own in twin.parameters() if own.grad is not None]
        norm = torch.cat([grad.to_dense() for grad in grads]).norm()
        assert lt.clip_grad_norm_(embeddings, 3.0).item() == pytest.approx(norm.item(), rel=1e-4)
        for grad in grads:
            grad *= 3 / norm
        for optimizer in (embeddings.optimizer, twin.optimizer):
            optimizer.step()
            optimizer.zero_grad()
    assert_close(weights_of(embeddings), twin.weights(), rtol=1e-4, atol=1e-4)


def assert_freezes_like_plain(embeddings, rank=0, ranks=1):
    toggles = {0: False, 1: True, 2: False, 3: True}
    assert_trains_like_plain(embeddings, rank, ranks, len(toggles), toggles)
