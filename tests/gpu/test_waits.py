"""The waits of a step, at the counts of docs/gpu.md, and its results beside the CPU's."""

import copy

import pytest
import torch
from torch import nn

import longtail as lt
from tests.embeddings.twin import ROWS, Ours, batch

STEPS = 3
CACHE = {"storage": lt.HostMemory(cache=1500)}  # some 20 rows, so that rows come and go
TIERS = {
    "fixed": ({"rows": 40}, 0),
    "growing": ({}, 1),
    "admitting": ({"admit_after": 2}, 1),
    "cached": (CACHE, 1),
    "cached and admitting": (CACHE | {"admit_after": 2}, 1),
}


def bags(step, name="a"):
    ids = torch.randint(40, (9,), generator=torch.Generator().manual_seed(step))
    return lt.Ids([name], ids, torch.tensor([0, 4, 4, 6, 9]))


def assert_steps(counting, waits, table, look, steps=STEPS):
    """`look(embeddings, step)` gives the tensor that the loss is of."""

    def trained(device):
        with lt.Embeddings([table], lt.rules.RowwiseAdagrad(0.1), device=device) as embeddings:
            with counting() as counted:
                outputs = []
                for step in range(steps):
                    outputs.append(look(embeddings, step))
                    outputs[-1].cos().add(outputs[-1]).sum().backward()
                    embeddings.optimizer.step()
            rows = embeddings.read_rows("t", range(40))
            return counted, (outputs, rows), embeddings.stats()["t"]

    (counted, result, stats), (_, expected, on_cpu) = trained("cuda"), trained("cpu")
    assert len(counted) == waits * steps, counted
    torch.testing.assert_close(result, expected, check_device=False)
    assert stats.rows == on_cpu.rows
    return stats


@pytest.mark.parametrize("tier", TIERS)
def test_pooled_bags(counting, tier):
    settings, waits = TIERS[tier]
    table = lt.Table("t", 4, features={"a": "mean"}, **settings)
    stats = assert_steps(counting, waits, table, lambda tables, at: tables(bags(at)).pooled, 5)
    assert stats.cache is None or stats.cache.bytes_written


def test_a_prefetched_cache_on_ssd(counting, tmp_path, engine):
    def look(embeddings, step):
        pooled = embeddings(bags(step)).pooled
        embeddings.prefetch(bags(step + 1))
        return pooled

    storage = lt.SSD(tmp_path, cache=1500, engine=engine, fresh=True)
    stats = assert_steps(
        counting, 1, lt.Table("t", 4, features={"a": "sum"}, storage=storage), look, 5
    )
    assert stats.cache.bytes_written


def test_a_clipped_step_that_takes_a_cache_several_passes(counting):
    def look(embeddings, step):
        for earlier in range(10, 13):
            embeddings(bags(earlier + step)).pooled.sum().backward()
        lt.clip_grad_norm_(embeddings, 1.0)
        return embeddings(bags(step)).pooled

    table = lt.Table("t", 4, features={"a": "sum"}, storage=lt.HostMemory(cache=1400))
    assert assert_steps(counting, 1, table, look, 1).cache.capacity < 20


LOOKS = {
    "padded": (None, lambda tables, ids: tables(ids).padded("a")[0]),
    "max": ("max", lambda tables, ids: tables(ids).pooled),
    "lookup": ("sum", lambda tables, ids: tables.lookup("t", ids.values.view(3, 3), padding_id=3)),
}


@pytest.mark.parametrize("tier", ["fixed", "growing"])
@pytest.mark.parametrize("kind", LOOKS)
@pytest.mark.parametrize("on_gpu", [False, True], ids=["host ids", "GPU ids"])
def test_sequences_maxima_and_lookups(counting, tier, kind, on_gpu):
    (settings, waits), (pooling, look) = TIERS[tier], LOOKS[kind]
    if on_gpu:  # For the ids, for the number of a sequence's, and for the longest bag.
        waits += (tier == "growing") + (kind != "lookup") + ((kind, tier) == ("padded", "fixed"))
    sent = bags(0).to("cuda" if on_gpu else "cpu")
    table = lt.Table("t", 4, features={"a": pooling}, **settings)
    assert_steps(
        counting,
        waits,
        table,
        lambda own, _: look(own, sent if own.device.type == "cuda" else bags(0)),
        1,
    )


@pytest.mark.parametrize(
    ("storage", "ids_on", "waits"),
    [
        (None, "cuda", 0),
        (lt.HostMemory(cache="8KB"), "cpu", 1),
        (lt.HostMemory(cache="8KB"), "cuda", 3),
    ],
)
def test_a_converted_model(counting, storage, ids_on, waits):
    def loss(model, ids, weights):
        return model[0](ids).sin().sum() + model[1](ids, per_sample_weights=weights).sin().sum()

    plain = nn.ModuleList([nn.Embedding(9, 4, 2), nn.EmbeddingBag(9, 4, mode="sum", padding_idx=1)])
    ids, weights, model = torch.arange(6).view(2, 3), torch.rand(2, 3), copy.deepcopy(plain).cuda()
    inputs = ids.to(ids_on), weights.cuda()
    with lt.convert(model, lt.rules.SGD(0.1), storage=storage) as embeddings:
        with counting() as counted:
            loss(model, *inputs).backward()
            embeddings.optimizer.step()
        loss(plain, ids, weights).backward()
        torch.optim.SGD(plain.parameters(), 0.1).step()
        assert len(counted) == waits, counted
        for own, expected in zip(model, plain, strict=True):
            torch.testing.assert_close(own.weight.clone().cpu(), expected.weight)


DENSE = {
    "fused Adam": lambda own: torch.optim.Adam(own, 0.1, fused=True),
    "fused SGD": lambda own: torch.optim.SGD(own, 0.1, fused=True),
    "capturable ASGD": lambda own: lt.optim.ASGD(own, 0.1, t0=0, capturable=True),
    "Adam": lambda own: torch.optim.Adam(own, 0.1),
    "fused SGD with momentum": lambda own: torch.optim.SGD(own, 0.1, 0.9, fused=True),
}


@pytest.mark.parametrize(
    ("dense", "rows", "waits"),
    [
        ("fused Adam", ROWS, 0),
        ("fused SGD", ROWS, 0),
        ("capturable ASGD", ROWS, 0),
        ("fused SGD with momentum", ROWS, 2),  # until it has taken a step
        ("Adam", ROWS, 4),
        ("fused Adam", None, 4),
    ],
)
def test_combined_optimizers_step_together_or_not_at_all(counting, dense, rows, waits):
    def trained(device):
        model = Ours(device, rows)
        model.embeddings.optimizer.on_nonfinite = "skip"
        optimizer = lt.optim.combine(DENSE[dense](model.parameters()), model.embeddings.optimizer)
        with counting() as counted:
            for step, factor in enumerate([torch.nan, 1, torch.inf, 1]):
                optimizer.zero_grad()
                (model(batch(step, "cpu")) * factor).backward()
                optimizer.step()
        return counted, (model.values(), list(optimizer.state.values()))

    counted, result = trained("cuda")
    assert len(counted) == waits, counted
    torch.testing.assert_close(result, trained("cpu")[1], check_device=False)


@pytest.mark.parametrize("dense", ["fused Adam", "Adam"])
def test_a_bad_id_stops_the_dense_step_too(counting, dense):
    model, ids = Ours("cuda"), batch(0, "cpu")
    optimizer = lt.optim.combine(DENSE[dense](model.parameters()), model.embeddings.optimizer)
    before, ids.values[0] = copy.deepcopy(model.values()), ROWS
    model(ids).backward()
    model.embeddings._engine.operator.kernels._alarm_on_host[0] = dense == "Adam"  # not yet heard
    with pytest.raises(lt.IdError):
        optimizer.step() or model.embeddings.check()
    torch.testing.assert_close(model.values(), before, rtol=0, atol=0)


def test_a_rate_that_is_a_host_tensor_costs_no_wait(counting):
    def look(embeddings, step):
        embeddings.optimizer.param_groups[0]["lr"] = torch.tensor(0.3)
        return embeddings(bags(step)).pooled

    assert_steps(counting, 0, lt.Table("t", 4, rows=40, features={"a": "sum"}), look, 1)
