"""`Embeddings.from_modules`."""

import pytest
import torch
from torch import nn

import longtail as lt

SGD = lt.rules.SGD(1)


def step(embeddings, ids):
    sum(part.sum() for part in embeddings(ids).values()).backward()
    embeddings.optimizer.step()


def ones(freeze=False):
    return nn.EmbeddingBag.from_pretrained(torch.ones(2, 10), freeze, mode="sum")


def test_modules_move_in_with_their_weights():
    modules = nn.ModuleDict(
        {
            "bag": nn.EmbeddingBag(9, 10, mode="mean"),
            "best": nn.EmbeddingBag(9, 10, mode="max"),
            "tokens": nn.Embedding(9, 10),
            "frozen": nn.EmbeddingBag(9, 10, mode="sum").requires_grad_(False),
        }
    )
    embeddings = lt.Embeddings.from_modules(modules, SGD, features={"frozen": {"other": "sum"}})
    ids = torch.tensor([[1, 2], [8, 8]])
    twin = torch.optim.SGD(modules.parameters(), 1)
    for _ in range(2):
        out = embeddings(lt.Ids.from_dict(dict.fromkeys(["bag", "best", "tokens", "other"], ids)))
        expected = [module(ids).view(-1, 10) for module in modules.values()]
        torch.testing.assert_close(list(out.values()), expected)
        sum(part.sin().sum() for part in (*out.values(), *expected)).backward()
        for optimizer in (embeddings.optimizer, twin):
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("module", [nn.Embedding(9, 10, max_norm=1), nn.Linear(1, 1)])
def test_modules_that_tables_cannot_imitate_say_so(module):
    with pytest.raises(lt.InputError, match="'m' cannot become a table"):
        lt.Embeddings.from_modules({"m": module}, SGD)


@pytest.mark.parametrize("tie", ["module", "weight", "data"])
def test_tied_modules_become_one_table(tie):
    item = ones()
    history = item if tie == "module" else ones()
    if tie == "data":
        history.weight.data = item.weight.data
    else:
        history.weight = item.weight
    embeddings = lt.Embeddings.from_modules({"item": item, "history": history}, SGD)
    step(embeddings, lt.Ids.from_dict({"item": [0], "history": [1]}))
    assert len(embeddings.tables) == 1
    for name in ("item", "history"):
        assert not embeddings.read_rows(name, [0, 1])["weight"].any()


def test_the_warning_advises_padding_by_feature():
    modules = {"history": nn.EmbeddingBag(2, 10, padding_idx=0), "country": ones()}
    with pytest.warns(UserWarning, match=r"padding_id=\{'history': 0\}"):
        embeddings = lt.Embeddings.from_modules(modules, SGD)
    ids = lt.Ids.from_dict({"history": [[0]], "country": [0]}, padding_id={"history": 0})
    assert embeddings(ids).pooled.tolist() == [[0] * 10 + [1] * 10]


@pytest.mark.parametrize("how", ["module", "model", "parameters", "set_trainable"])
def test_a_frozen_module_trains_once_it_is_thawed(how):
    embeddings = lt.Embeddings.from_modules({"t": ones(freeze=True)}, SGD)
    if how == "set_trainable":
        embeddings.set_trainable("t", True)
    elif how == "parameters":
        for parameter in embeddings.parameters():
            parameter.requires_grad = True
    else:
        (embeddings if how == "module" else nn.Sequential(embeddings)).requires_grad_(True)
    step(embeddings, lt.Ids.from_dict({"t": [0]}))
    assert embeddings.read_rows("t", [0, 1])["weight"][:, 0].tolist() == [0, 1]


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}])
def test_modules_on_the_meta_device_give_fresh_tables(options):
    modules = {name: nn.Embedding(9, 10, device="meta") for name in "ab"}
    adopted = lt.Embeddings.from_modules(modules, SGD, **options)
    fresh = lt.Embeddings([lt.Table(name, 10, rows=9) for name in "ab"], SGD)
    torch.testing.assert_close(adopted.state_dict(), fresh.state_dict())
