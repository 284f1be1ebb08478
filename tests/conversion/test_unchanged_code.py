"""Code that was written for plain modules does what it did, or is told that it cannot."""

import copy
import warnings

import pytest
import torch
from torch import nn

import longtail as lt
from tests.conversion.models import assert_alike

IDS, RULE = torch.tensor([[1, 4], [4, 0]]), lt.rules.SGD(1)


def towers():
    return nn.ModuleList([nn.Embedding(6, 3, sparse=True), nn.EmbeddingBag(6, 3), nn.Linear(3, 6)])


def test_modules_are_still_found_by_their_class():
    lt.convert(model := towers(), RULE)
    assert isinstance(model[0], nn.Embedding)
    assert isinstance(model[1], nn.EmbeddingBag)
    with pytest.raises(lt.InputError, match="no max_norm"):
        model[0].max_norm = 1
    assert lt.revert(model)[0].sparse


@pytest.mark.parametrize("is_tied_again", [False, True])
def test_a_tied_layer_may_be_given_a_weight_again(is_tied_again):
    plain = towers()
    plain[2].weight = plain[0].weight
    lt.convert(model := copy.deepcopy(plain), RULE)
    for own in (plain, model):
        own[2].weight = own[0].weight if is_tied_again else nn.Parameter(torch.ones(6, 3))
    assert_alike(dict(model.state_dict()), dict(plain.state_dict()))
    state = towers().state_dict()
    for own in (plain, model):
        own.load_state_dict(state)
    assert_alike(model[2](model[0](IDS)), plain[2](plain[0](IDS)))
    assert_alike(dict(lt.revert(model).state_dict()), dict(plain.state_dict()))


def test_only_torchs_clipping_is_warned_of():
    embeddings = lt.convert(model := towers(), RULE)
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            model.zero_grad(set_to_none=False)
            model[2](model[0](IDS)).sum().backward()
            lt.clip_grad_norm_(model, 1)
            embeddings.optimizer.step()
    model[2](model[0](IDS)).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    with pytest.warns(UserWarning, match=r"longtail\.clip_grad_norm_"):
        embeddings.optimizer.step()


@pytest.mark.parametrize("part", [0, 1])
def test_a_part_does_not_stand_for_all_the_tables(tmp_path, part):
    lt.convert(model := towers(), RULE)
    lt.save(tmp_path, {"model": model})
    for call in (
        lambda: lt.clip_grad_norm_(model[part], 1),
        lambda: lt.save(tmp_path, {"model": model[part]}),
        lambda: lt.load(tmp_path, {"model": model[part]}),
    ):
        with pytest.raises(lt.InputError, match="only a part"):
            call()


@pytest.mark.parametrize("cause", ["hook", "different view"])
def test_what_a_table_would_drop_is_refused(cause):
    model = towers()
    if cause == "hook":
        model[0].weight.register_hook(torch.zeros_like)
    else:
        model[2].weight = nn.Parameter(model[0].weight.t())
    with pytest.raises(lt.InputError, match=rf"{cause}.*exclude=\['0'\]"):
        lt.convert(model, RULE)


def test_tables_without_a_rule_serve_however_their_flags_are_set():
    plain = towers()
    lt.convert(model := copy.deepcopy(plain), None)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        assert_alike(model.requires_grad_(True)[0](IDS), plain[0](IDS))
