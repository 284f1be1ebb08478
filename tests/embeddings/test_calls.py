"""`lookup`, `only=`, `padded`, max pooling, `set_trainable` and `learnt_ids`."""

import copy
import dataclasses
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import longtail as lt
from tests.embeddings.calls import (
    PAD,
    RULE,
    assert_freezes_like_plain,
    assert_trains_like_plain,
    inputs,
    tables_of,
)
from tests.embeddings.twin import DIM, ROWS
from tests.stores.tiers import KINDS, cache_for, storage_of


@pytest.mark.parametrize("rows", [ROWS, None])
def test_every_call_trains_like_plain_pytorch(device, rows):
    assert_trains_like_plain(lt.Embeddings(tables_of(rows), RULE, device=device))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rows", "held"), [(ROWS, 20), (None, 100)])
def test_every_call_trains_like_plain_pytorch_behind_a_cache(tmp_path, kind, rows, held):
    storage = storage_of(kind, tmp_path, cache_for(held, tables_of()[0], RULE))
    with lt.Embeddings(tables_of(rows, storage=storage), RULE) as embeddings:
        assert_trains_like_plain(embeddings)


def test_a_prefetch_for_one_table_never_serves_another(tmp_path):
    with lt.Embeddings(tables_of(storage=lt.SSD(tmp_path, cache="1MB")), RULE) as embeddings:
        embeddings.write_rows("user", [1, 2], torch.ones(2, DIM))
        embeddings.prefetch(lt.Ids.from_dict({"user": [1, 2]}), only=["user"])
        expected = lt.Embeddings(tables_of(), RULE).lookup("item", [1, 2])
        assert_close(embeddings.lookup("item", [1, 2]), expected)
        assert_close(embeddings.lookup("user", [1, 2]), torch.ones(2, DIM))
        assert embeddings.stats()["user"].cache.misses == 0


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (2, 1, 3)])
def test_a_lookup_takes_any_shape_and_may_be_changed_in_place(shape):
    embeddings = lt.Embeddings(tables_of(), RULE)
    ids = torch.randint(ROWS, shape)
    for padding_id in (None, PAD):
        rows = embeddings.lookup("item", ids, padding_id=padding_id)
        rows *= 2
        assert_close(rows, 2 * embeddings.read_rows("item", range(ROWS))["weight"][ids])
        rows.sum().backward()
    embeddings.optimizer.step()


def test_padding_gets_no_row_and_its_gradient_counts_for_nothing(device):
    embeddings = lt.Embeddings([lt.Table("t", DIM)], lt.rules.SGD(0.1), device=device)
    rows = embeddings.lookup("t", [[0, 5], [0, 0]], padding_id=0)
    grad = torch.full_like(rows, torch.nan)
    grad[0, 1] = 1
    rows.backward(grad)
    embeddings.optimizer.step()
    assert embeddings.state_dict()["tables.t.ids"].tolist() == [5]


def test_jagged_ids_give_jagged_rows():
    embeddings = lt.Embeddings(tables_of(), RULE)
    ids = torch.nested.nested_tensor([[1, 2], [3]], layout=torch.jagged)
    rows = embeddings.lookup("item", ids)
    assert_close(rows.unbind(), embeddings.lookup("item", [1, 2, 3]).split([2, 1]))


def test_many_lookups_end_in_one_update_and_no_warning():
    embeddings = lt.Embeddings(tables_of(), lt.rules.SGD(0.1))
    before = embeddings.read_rows("item", [1])["weight"]
    kernels = embeddings._engine.operator.kernels
    with warnings.catch_warnings(action="error"):
        sum(embeddings.lookup("item", [1]).sum() / 600 for _ in range(600)).backward()
    with mock.patch.object(kernels, "update", wraps=kernels.update) as update:
        embeddings.optimizer.step()
    assert update.call_count == 1
    assert_close(embeddings.read_rows("item", [1])["weight"], before - 0.1)


def test_a_tied_maximum_sends_its_gradient_where_torch_does():
    bag = nn.EmbeddingBag.from_pretrained(torch.ones(4, DIM), freeze=False, mode="max")
    embeddings = lt.Embeddings([lt.Table("t", DIM, rows=4, features={"t": "max"})], lt.rules.SGD(1))
    embeddings.write_rows("t", range(4), bag.weight)
    ids = torch.tensor([[2, 1], [3, 3]])
    (bag(ids) + embeddings(lt.Ids.from_dict({"t": ids}))["t"]).sum().backward()
    embeddings.optimizer.step()
    assert_close(embeddings.read_rows("t", range(4))["weight"], bag.weight - bag.weight.grad)


@pytest.mark.parametrize("bags", [[], [[], []]])
def test_a_batch_with_no_ids(bags):
    out = lt.Embeddings(tables_of(), RULE)(
        lt.Ids.from_dict({"history": bags, "best": bags}), only=["history", "best"]
    )
    assert_close(out.pooled, torch.zeros(len(bags), DIM))
    assert out.padded("history")[0].shape == (len(bags), 0, DIM)
    assert_close(out.padded("history", 2)[0], torch.zeros(len(bags), 2, DIM))
    (out.pooled.sum() + out.padded("history", 2)[0].sum()).backward()


def test_a_loss_scale_comes_out_of_every_lookup():
    scaled, plain = (lt.Embeddings(tables_of(), lt.rules.SGD(0.1)) for _ in range(2))
    scaler = torch.amp.GradScaler("cpu")
    for embeddings, scale in ((scaled, scaler.scale), (plain, lambda loss: loss)):
        rows = embeddings.lookup("item", [1, 2]) * embeddings.lookup(
            "user", [PAD, 2], padding_id=PAD
        )
        scale(rows.sum()).backward()
    scaler.step(scaled.optimizer)
    plain.optimizer.step()
    assert_close(scaled.state_dict(), plain.state_dict())


def test_every_call_compiles_into_one_graph(real_device):
    def loss_of(embeddings, grid, ids):
        out = embeddings(ids, only=["history", "best"])
        rows = (
            embeddings.lookup("user", grid, padding_id=PAD),
            out.pooled,
            *out.padded("history", 3),
        )
        return sum(part.sin().sum() for part in (*rows, out.padded("history")[0]))

    torch.compiler.reset()
    compiled = torch.compile(loss_of, fullgraph=True, dynamic=True, backend="aot_eager")
    embeddings = lt.Embeddings(tables_of(), RULE, device=real_device)
    eager = copy.deepcopy(embeddings)
    for given in map(inputs, range(3)):
        for own, call in ((embeddings, compiled), (eager, loss_of)):
            call(own, given["grid"], lt.Ids.from_dict(given["bags"])).backward()
            own.optimizer.step()
    assert_close(embeddings.state_dict(), eager.state_dict())


@pytest.mark.parametrize("built_frozen", [False, True])
def test_a_table_freezes_and_thaws_like_a_parameter(device, built_frozen):
    item, user = tables_of()
    tables = [dataclasses.replace(item, trainable=not built_frozen), user]
    assert_freezes_like_plain(lt.Embeddings(tables, RULE, device=device))


def test_a_table_freezes_and_thaws_behind_a_cache(tmp_path):
    storage = lt.SSD(tmp_path, cache=cache_for(24, tables_of()[0], RULE))
    with lt.Embeddings(tables_of(storage=storage), RULE) as embeddings:
        assert_freezes_like_plain(embeddings)


def test_a_thawed_table_follows_its_schedule_and_resumes(tmp_path):
    def step(embeddings):
        embeddings.lookup("t", [1, 2]).sum().backward()
        embeddings.optimizer.step()

    table = lt.Table("t", DIM, trainable=False, init=lt.Uniform(0, 0))
    embeddings, resumed = (lt.Embeddings([table], RULE) for _ in range(2))
    torch.optim.lr_scheduler.ConstantLR(embeddings.optimizer, factor=0.5)
    embeddings.set_trainable("t", True)
    step(embeddings)
    assert_close(embeddings.read_rows("t", [1])["weight"], torch.full((1, DIM), -RULE.lr / 2))
    lt.save(tmp_path, {"tables": embeddings})
    resumed.set_trainable("t", True)
    lt.load(tmp_path, {"tables": resumed})
    copied = copy.deepcopy(embeddings)
    for own in (embeddings, resumed, copied):
        step(own)
        assert_close(own.state_dict(), embeddings.state_dict(), rtol=0, atol=0)


def test_a_table_that_cannot_thaw_names_the_way():
    table = lt.Table("t", DIM, trainable=False, storage=lt.HostMemory(cache="1MB"))
    with pytest.raises(lt.InputError, match=r"Build it trainable, and call set_trainable"):
        lt.Embeddings([table], RULE).set_trainable("t", True)
    with pytest.raises(lt.InputError, match="no rule to learn by"):
        lt.Embeddings(tables_of(), None).set_trainable("item", True)


@pytest.mark.parametrize("how", ["trainable", "rule", "set_trainable", "requires_grad_"])
def test_a_frozen_growing_table_gives_zeros_for_ids_that_it_lacks(device, how):
    table = lt.Table("t", DIM, trainable=how != "trainable")
    embeddings = lt.Embeddings([table], None if how == "rule" else RULE, device=device)
    embeddings.write_rows("t", [1], torch.ones(1, DIM))
    if how == "set_trainable":
        embeddings.set_trainable("t", False)
    if how == "requires_grad_":
        embeddings.requires_grad_(False)
    rows = embeddings(lt.Ids.from_dict({"t": [1, 2]}))["t"]
    assert (rows.sum(1).tolist(), rows.requires_grad) == ([DIM, 0], False)


@pytest.mark.parametrize("kind", [None, *KINDS])
def test_learnt_ids_ascend_in_pieces(tmp_path, monkeypatch, kind):
    for module in ("shards", "base"):
        monkeypatch.setattr(f"longtail.embeddings.{module}.ROWS_AT_ONCE", 4)
    storage = kind and storage_of(kind, tmp_path, cache_for(16, tables_of()[0], RULE))
    tables = [lt.Table("t", DIM, storage=storage), lt.Table("fixed", DIM, rows=6, storage=storage)]
    ids = [2**63 - 1, 5, -(2**63), 0, -1, 256, 7, 3, 2**40]
    with lt.Embeddings(tables, RULE) as embeddings:
        assert list(embeddings.learnt_ids("t")) == []
        embeddings.lookup("t", ids).sum().backward()
        embeddings.optimizer.step()
        embeddings.lookup("t", [99])
        pieces = list(embeddings.learnt_ids("t"))
        assert (torch.cat(pieces).tolist(), max(map(len, pieces))) == (sorted(ids), 4)
        assert [own.tolist() for own in embeddings.learnt_ids("fixed")] == [[0, 1, 2, 3], [4, 5]]
        listing = embeddings.learnt_ids("t")
        embeddings.write_rows("t", next(listing) + 1, torch.ones(4, DIM))
        with pytest.raises(lt.InputError, match="gained or lost rows"):
            next(listing)


def test_a_bad_id_names_its_table(device):
    embeddings = lt.Embeddings(tables_of(), RULE, device=device)
    with pytest.raises(lt.IdError, match="A lookup has the id 30, but table 'user'"):
        embeddings.lookup("user", [1, PAD, ROWS], padding_id=PAD), embeddings.check()
    with pytest.raises(lt.IdError, match="Feature 'item' has the id -4, but table 'item'"):
        embeddings(lt.Ids.from_dict({"item": [-4]}), only=["item"]), embeddings.check()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda own, ids: own.lookup("history", [1]), "no table 'history'"),
        (lambda own, ids: own.lookup("item", torch.ones(2)), "give integers"),
        (lambda own, ids: own.lookup("item", [1], padding_id="0"), "padding id"),
        (lambda own, ids: own.set_trainable("user", 0), "True or False"),
        (lambda own, ids: own.learnt_ids("usr"), "no table 'usr'"),
        (lambda own, ids: own(ids, only="user"), "give a list"),
        (lambda own, ids: own(ids, only=[]), "one or more"),
        (lambda own, ids: own(ids, only=["usr"]), "one or more"),
        (lambda own, ids: own(ids).padded("best"), r"give one of \['history'\]"),
        (lambda own, ids: own(ids).padded("history", -1), "length is -1"),
    ],
)
def test_a_bad_call_is_refused(call, message):
    with pytest.raises(lt.InputError, match=message):
        call(lt.Embeddings(tables_of(), RULE), lt.Ids.from_dict(inputs(0)["bags"]))
