"""Ordinary state dicts."""

import contextlib
import enum
import math
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import longtail as lt
from tests.checkpoint.helpers import Box, contents, generation
from tests.reference import assert_same_bits


@pytest.fixture
def round_trip(tmp_path):
    def through_a_checkpoint(value):
        lt.save(tmp_path, {"box": Box(value)})
        lt.load(tmp_path, {"box": (box := Box())})
        return box.value

    return through_a_checkpoint


def test_plain_values_keep_their_types(round_trip):
    values = [
        *(None, True, 2**100, -0.0, 0.1, 1.0, math.inf, -math.inf, math.nan, 1 - 2j),
        *("", "é\udcff", b"\x00\xff", Path("a/b"), torch.bfloat16, torch.device("cuda:1")),
        {1: "int", "1": "text", (1, 2): [(), []], None: {}},
        {"tensor": "a key that is also a tag"},
        *(Counter({3: 2}), OrderedDict(b=1, a=2), defaultdict(list, a=[1]), deque([1, 2], 5)),
        *({1}, frozenset({"a"}), torch.Size([2, 3])),
        *(np.float32(0.1), np.float64(0.1), np.uint64(2**64 - 1), np.bool_(True), np.str_("ab")),
        *(np.str_(""), np.datetime64("2020-01-02"), np.array(3), np.empty((0, 2), np.int16)),
        *(np.arange(6).reshape(2, 3).T, np.array([1, 2], ">i4"), np.array(["a", "bc"])),
    ]
    assert [repr(value) for value in round_trip(values)] == [repr(value) for value in values]


def test_tensors_keep_dtype_shape_and_bits(round_trip):
    source = torch.tensor([[0.3, -7, 1], [math.inf, 2, 0]])
    dtypes = [torch.float64, torch.bfloat16, torch.float16, torch.bool, torch.complex128]
    tensors = [
        torch.ones(3, dtype=torch.uint8),  # Leaves whatever follows it unaligned.
        *(source.to(dtype) for dtype in dtypes),
        *(torch.tensor([1, 2**15], dtype=dtype) for dtype in (torch.uint16, torch.uint64)),
        *(source[0, 1], source[:1, 1], source[:, ::2], source.T, source[0].expand(4, 3)),
        *(torch.empty(0, 3), torch.empty(0, dtype=torch.complex64), torch.tensor([1j]).conj()),
        *(nn.Parameter(source), source.to_sparse()),
    ]
    assert_same_bits(round_trip(tensors), tensors)
    narrow = round_trip(source[0].to(torch.float8_e4m3fn))
    assert (narrow.dtype, narrow.float().tolist()) == (torch.float8_e4m3fn, [0.3125, -7, 1])


def test_a_tensor_keeps_its_order_in_memory(round_trip):
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    loaded = round_trip(image)
    assert loaded.stride() == image.stride()
    assert torch.equal(loaded, image)


def test_tied_tensors_are_stored_once_and_stay_tied(round_trip, tmp_path):
    tensor = torch.arange(6.0)
    first, second, half = round_trip([tensor, tensor.detach(), tensor[:3]])
    assert first is second
    assert half.tolist() == [0, 1, 2]
    assert len(safetensors.torch.load_file(generation(tmp_path) / "object-0.safetensors")) == 2


def test_loaded_values_do_not_depend_on_the_files(round_trip, tmp_path):
    tensor, array = round_trip([torch.ones(5000), np.ones(5000)])
    path = generation(tmp_path) / "object-0.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    array += 1
    assert (tensor.sum(), array.sum()) == (5000, 10_000)


def test_random_states_resume(round_trip):
    python, legacy, modern = random.Random(1), np.random.RandomState(2), np.random.default_rng(3)
    ours = torch.Generator().manual_seed(4)

    def draw():
        return python.random(), legacy.rand(), modern.random(), torch.rand(1, generator=ours).item()

    states = round_trip(
        [python.getstate(), legacy.get_state(), modern.bit_generator.state, ours.get_state()]
    )
    expected = draw()
    python.setstate(states[0])
    legacy.set_state(states[1])
    modern.bit_generator.state = states[2]
    ours.set_state(states[3])
    assert draw() == expected


@pytest.mark.parametrize("kind", [lt.optim.ASGD, torch.optim.Adagrad, torch.optim.NAdam])
def test_dense_optimizers_schedulers_and_scalers_resume(tmp_path, kind):
    def train(start, stop, path):
        torch.manual_seed(start)
        model = nn.Linear(3, 1)
        optimizer, scaler = kind(model.parameters()), torch.amp.GradScaler("cpu", growth_interval=2)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 9, cycle_momentum=False)
        objects = {"model": model, "dense": optimizer, "schedule": schedule, "scaler": scaler}
        if start:
            lt.load(path, objects)
        for step in range(start, stop):
            scaler.scale(model(torch.arange(3.0) - step).square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            schedule.step()
        lt.save(path, objects)
        return model.state_dict(), optimizer.state_dict()["state"], scaler.get_scale()

    train(0, 3, tmp_path / "resumed")
    assert_same_bits(train(3, 6, tmp_path / "resumed"), train(0, 6, tmp_path / "unbroken"))


@pytest.mark.parametrize("wrap", [lambda own: own, lt.optim.combine], ids=["alone", "combined"])
def test_only_an_optimizer_of_the_same_kind_takes_a_state(tmp_path, wrap):
    names = "Adam", "SGD", "Adagrad", "RMSprop", "Adadelta", "NAdam", "Adamax", "ASGD", "Rprop"
    kinds, parameters = [getattr(torch.optim, name) for name in names], [torch.zeros(1)]
    for saved in kinds:
        lt.save(tmp_path, {"dense": wrap(saved(parameters, lr=0.5))})
        for kind in kinds:
            optimizer = wrap(kind(parameters, lr=0.25))
            refusal = pytest.raises(lt.InputError, match="another kind of optimizer")
            with contextlib.nullcontext() if kind is saved else refusal:
                lt.load(tmp_path, {"dense": optimizer})
            assert optimizer.param_groups[0]["lr"] == (0.5 if kind is saved else 0.25)


def test_a_module_is_told_the_versions_that_it_was_saved_with(tmp_path):
    versions, norm = [], nn.BatchNorm1d(2)
    norm.register_load_state_dict_pre_hook(lambda *args: versions.append(args[3]["version"]))
    lt.save(tmp_path, {"model": nn.Sequential(norm)})
    lt.load(tmp_path, {"model": nn.Sequential(norm)})
    assert versions == [nn.BatchNorm1d._version]


def _cycle():
    cycle = []
    cycle.append(cycle)
    return cycle


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"hook": [len]}, r"'box'\['value'\]\['hook'\]\[0\] is a builtin_function"),
        ({Box(): 1}, "A key of .* is a Box"),
        (namedtuple("Point", "x")(1), "is a Point"),
        (enum.IntEnum("Level", "LOW").LOW, "is a Level"),
        (np.array([None]), "dtype object"),
        (torch.empty(1, device="meta"), "meta"),
        (_cycle(), "contains itself"),
    ],
)
def test_what_cannot_be_held_is_refused_and_the_old_checkpoint_stays(tmp_path, value, message):
    lt.save(tmp_path, {"box": Box(1)})
    before = contents(tmp_path)
    with pytest.raises(lt.InputError, match=message):
        lt.save(tmp_path, {"first": Box(2), "box": Box(value)})
    assert contents(tmp_path) == before


@pytest.mark.parametrize("call", [lt.save, lt.load])
def test_bad_arguments_are_explained(tmp_path, call):
    for objects, message in [
        (nn.Linear(1, 1), "give a dict of them by name"),
        ({}, "an empty dict"),
        ({1: Box()}, "name is 1"),
        ({"epoch": 3}, "'epoch' is of type int, which has no"),
        ({"model": nn.Linear}, "'model' is the class Linear"),
        ({"model": nn.Linear(1, 1).state_dict()}, "Give a model or optimizer itself"),
    ]:
        with pytest.raises(lt.InputError, match=message):
            call(tmp_path / "new", objects)
    with pytest.raises(lt.InputError, match="path is a dict"):
        call({"box": Box()}, tmp_path / "new")
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("state", [[1], None, {"weight": 1}])
@pytest.mark.parametrize("kind", ["model", "optimizer"])
def test_a_state_of_another_kind_of_object_is_refused(tmp_path, state, kind):
    class Plain(Box):
        def state_dict(self):
            return state

    model = nn.Linear(1, 1)
    target = model if kind == "model" else torch.optim.SGD(model.parameters())
    lt.save(tmp_path, {"it": Plain()})
    with pytest.raises(lt.InputError, match="'it' cannot load its saved state"):
        lt.load(tmp_path, {"it": target})
