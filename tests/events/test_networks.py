"""The loss and the attention against plain float64, and what each query may see."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from longtail.data.events.batches import PackedHistories
from longtail.data.schema.columns import Column, Events, Schema
from longtail.kernels.cpu import softmax as fused
from longtail.models.causal import attend, attend_padded
from longtail.models.design import Design, HistoryDesign
from longtail.models.network import network_named
from longtail.tasks.softmax import by_operators, sampled_softmax


def packed(lists):
    values = np.array([own for each in lists for own in each], np.int64)
    return PackedHistories.of(values, np.cumsum([0, *map(len, lists)]))


def gradients(loss, *inputs):
    return loss.detach().float(), *(own.float() for own in torch.autograd.grad(loss, inputs))


@pytest.mark.parametrize("keeps_seen", [False, True])
@pytest.mark.parametrize(("users", "items", "dim"), [(1, 1, 1), (9, 7, 10), (40, 301, 100)])
def test_the_sampled_softmax_is_its_definition(users, items, dim, keeps_seen, monkeypatch, threads):
    monkeypatch.setattr(fused, "_LOGITS_AT_ONCE", 1)
    rng = np.random.default_rng(users)
    lists = [rng.integers(items, size=rng.integers(1, 9)).tolist() for _ in range(users)]
    histories, met = packed(lists), packed([sorted(set(own)) for own in lists])
    asked = torch.arange(len(histories.events))[users > 1 :]
    targets = [lists[owner][: 1 + at % 3] for at, owner in enumerate(histories.owners[asked])]
    batch = SimpleNamespace(users=lists, histories=histories, met=met, asked=asked)
    batch.targets, batch.corrections = packed(targets), torch.rand(items) * 5
    queries = (torch.randn(len(asked), dim) * 8).requires_grad_()
    vectors = torch.nn.functional.normalize(torch.randn(items, dim)).requires_grad_()

    expected, logits = 0, queries.double() @ vectors.double().T
    for row, wanted, owner in zip(logits, targets, histories.owners[asked], strict=True):
        for target in wanted:
            counts = batch.corrections.double().exp()
            counts[lists[owner]] = float(keeps_seen)
            counts[target] = 1
            expected += (counts * row.exp()).sum().log() - row[target]
    expected, found = gradients(expected, queries, vectors), []
    for count, loss in [(1, by_operators), (1, sampled_softmax), (2, sampled_softmax)]:
        threads(count)
        found.append(gradients(loss(queries, vectors, batch, keeps_seen), queries, vectors))
        assert_close(found[-1], expected, atol=2e-4, rtol=1e-4)
    assert_close(found[1], found[2], atol=0, rtol=0)


@pytest.mark.parametrize("softmax", [True, False])
@pytest.mark.parametrize("attention", [attend, attend_padded])
def test_attention_is_that_of_each_history_alone(attention, softmax):
    torch.manual_seed(0)
    lengths, width = [3, 1, 6, 2], 5
    parts = torch.randn(sum(lengths), 3, 2, width, requires_grad=True)
    bias, pull = torch.randn(2, 6, requires_grad=True), torch.randn(sum(lengths), 2 * width)
    rows = []
    for own in parts.double().split(lengths):
        for at in range(len(own)):
            scores = (own[at, 0] * own[: at + 1, 1]).sum(2) / width**0.5
            scores = scores + bias.double()[:, : at + 1].flip(1).T
            weights = scores.softmax(0) if softmax else scores * scores.sigmoid()
            rows.append((weights[..., None] * own[: at + 1, 2]).sum(0).flatten())
    found = attention(parts, bias, packed([[0] * own for own in lengths]), softmax)
    assert_close(found, torch.stack(rows).float())
    assert_close(
        *(gradients((own * pull).sum(), parts, bias) for own in (found, torch.stack(rows)))
    )


@pytest.mark.parametrize("name", ["sasrec", "hstu", "two-tower"])
def test_no_query_sees_its_target_or_another_user(name):
    torch.manual_seed(0)
    schema = Schema((Column("u", "id"), Column("i", "id")), events=Events("u", "i"))
    history = HistoryDesign(length=8, layers=2, dropout=0.3)
    network = network_named(name)(schema, Design(name=name, dim=12, hidden=(), history=history))
    folds, noise = [0, 1, 0, 2, 3, 3, 1], torch.arange(7) * 12345678901
    histories = replace(
        packed([[0, 1, 2, 3], [4, 5, 6]]), noise=noise + (torch.tensor(folds) << 48)
    )
    users, items, asked = torch.randn(2, 12), torch.randn(7, 12), torch.arange(7)
    for changed in range(7):
        others = items.clone()
        others[changed] = torch.randn(12)
        before, after = (network.queries(users, own, histories, asked) for own in (items, others))
        moved = ((before - after).abs().amax(1) > 1e-5).nonzero().flatten().tolist()
        own = range(4) if changed < 4 else range(4, 7)
        if network.is_ordered:
            assert moved == [at for at in own if at >= changed]
        else:
            assert moved == [at for at in own if folds[at] != folds[changed]]
