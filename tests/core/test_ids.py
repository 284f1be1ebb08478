import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import longtail as lt


def plain(ids):
    weights = None if ids.weights is None else ids.weights.tolist()
    return ids.values.tolist(), ids.offsets.tolist(), weights


@pytest.mark.parametrize(
    "bags",
    [
        [[1, 2], [3, 2**62 + 1]],
        ((1, 2), (np.int32(3), 2**62 + 1)),
        torch.tensor([[1, 3], [2, 2**62 + 1]]).T,
        np.array([[1, 2], [3, 2**62 + 1]], np.uint64),
        [np.array([1, 2]), np.array([3, 2**62 + 1])],
        [np.array([1, 2], np.uint64), [3, 2**62 + 1]],
        [torch.tensor([1, 2]), torch.tensor([3, 2**62 + 1])],
        [torch.tensor([1, 2]), [3, 2**62 + 1]],
    ],
)
def test_every_way_to_hold_bags_reads_the_same(bags):
    ids = lt.Ids.from_dict({"one": range(2), "many": bags})
    assert plain(ids) == ([0, 1, 1, 2, 3, 2**62 + 1], [0, 1, 2, 4, 6], None)
    assert (ids.features, ids.batch_size) == (("one", "many"), 2)


def test_an_empty_tensor_among_bags_does_not_make_ids_floats():
    ids = lt.Ids.from_dict({"a": [torch.tensor([]), torch.tensor([2**62 + 1])]})
    assert plain(ids) == ([2**62 + 1], [0, 0, 1], None)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.lists(st.sampled_from([-(2**63), -1, 0, 7, 2**63 - 1]), max_size=4), max_size=5))
def test_padding_is_left_out_with_its_weights(bags):
    weights = [list(range(len(bag))) for bag in bags]
    ids = lt.Ids.from_dict({"a": bags, "b": bags}, {"b": weights}, padding_id=-1)
    kept = [[(id_, place) for place, id_ in enumerate(bag) if id_ != -1] for bag in bags]
    flat = [item for bag in kept for item in bag]
    assert plain(ids) == (
        [id_ for id_, _ in flat] * 2,
        np.cumsum([0, *map(len, kept * 2)]).tolist(),
        [1] * len(flat) + [place for _, place in flat],
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({},), "no features"),
        (({"a": [1.0, 2.0]},), "'a' are not all integers"),
        (({"a": torch.ones(2)},), "give integers"),
        (({"a": [2**63]},), "not all integers"),
        (({"a": [-1, 2**63]},), "not all integers"),
        (({"a": ["x"]},), "'a' hold str"),
        (({"a": [1, [2]]},), "hold int, list"),
        (({"a": [[[1]]]},), "nested"),
        (({"a": 5},), "of type int"),
        (({"a": torch.zeros(1, 1, 1, dtype=torch.int64)},), r"shape \(1, 1, 1\)"),
        (({"a": [1], "b": [1, 2]},), "'a' has 1 samples and 'b' has 2"),
        (({"a": [1]}, {"b": [1.0]}), r"weights for \['b'\]"),
        (({"a": [[1, 2], []]}, {"a": [[1.0], [2.0]]}), "not shaped like its ids"),
    ],
)
def test_from_dict_names_what_is_wrong(arguments, message):
    with pytest.raises(lt.InputError, match=message):
        lt.Ids.from_dict(*arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": ["a", "a"]}, "distinct names"),
        ({"features": "ab"}, "distinct names"),
        ({"values": [1, 2]}, "values is a list"),
        ({"offsets": torch.tensor([0.0, 1, 2])}, "offsets is a torch.float32"),
        ({"offsets": torch.tensor([0, 2])}, "2 offsets do not fit 2 features"),
        ({"weights": torch.ones(3)}, "each of the 2 ids"),
    ],
)
def test_the_constructor_names_what_is_wrong(change, message):
    good = {"features": ["a", "b"], "values": torch.tensor([1, 2]), "offsets": torch.arange(3)}
    with pytest.raises(lt.InputError, match=message):
        lt.Ids(**{**good, **change})


def collate(samples):
    return lt.Ids.from_dict({"a": samples}, {"a": samples})


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_ids_pass_through_data_loader_workers():
    workers = {"num_workers": 1, "multiprocessing_context": "fork"}  # not macOS's default
    loader = DataLoader([[1, 2], [], [3]], batch_size=2, collate_fn=collate, **workers)
    assert list(map(plain, loader)) == [([1, 2], [0, 2, 2], [1, 2]), ([3], [0, 1], [3])]


def test_padding_by_feature_keeps_the_same_id_elsewhere():
    ids = lt.Ids.from_dict(
        {"history": [[4, 0], [0, 0]], "country": [0, 3], "tags": [[-1], [0]]},
        weights={"history": [[0.5, 9], [9, 9]]},
        padding_id={"history": 0, "tags": -1},
    )
    assert (ids.values.tolist(), ids.offsets.tolist()) == ([4, 0, 3, 0], [0, 1, 1, 2, 3, 3, 4])
    assert ids.weights.tolist() == [0.5, 1, 1, 1]
    with pytest.raises(lt.InputError, match=r"padding for \['histroy'\]"):
        lt.Ids.from_dict({"history": [1]}, padding_id={"histroy": 0})


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    "nest",
    [
        lambda bags: torch.nested.nested_tensor(bags, layout=torch.jagged),
        lambda bags: torch.nested.nested_tensor(bags),
        lambda bags: torch.nested.narrow(
            torch.tensor([[9, *bag, 9, 9][:4] for bag in bags]),
            *(1, 1, torch.tensor([2, 1])),
            layout=torch.jagged,
        ),
    ],
)
def test_nested_tensors_are_bags(nest):
    ids = lt.Ids.from_dict({"a": nest([[1, 2], [3]])}, weights={"a": nest([[4.0, 5.0], [6.0]])})
    assert (ids.values.tolist(), ids.offsets.tolist()) == ([1, 2, 3], [0, 2, 3])
    assert ids.weights.tolist() == [4, 5, 6]
