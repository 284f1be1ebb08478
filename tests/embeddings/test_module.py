import gc
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import longtail as lt
from longtail.kernels.memory import Buffer
from tests.reference import assert_same_bits, train

SGD = lt.rules.SGD(0.1)
TABLES = [lt.Table("a", 10, rows=30), lt.Table("b", 10)]


def test_pooled_follows_the_order_of_declaration():
    tables = [lt.Table("t", 10, features={"z": "sum", "s": None, "y": "mean"}), lt.Table("x", 1)]
    out = lt.Embeddings(tables, None)(
        lt.Ids.from_dict({"x": [1], "y": [2], "s": [[3, 4]], "z": [5]})
    )
    assert [(name, *part.shape) for name, part in out.items()] == [
        ("z", 1, 10),
        ("s", 2, 10),
        ("y", 1, 10),
        ("x", 1, 1),
    ]
    assert_same_bits(out.pooled, torch.cat([out["z"], out["y"], out["x"]], dim=1))
    assert not out.pooled.requires_grad


@pytest.mark.parametrize("table", ["a", "b"])
def test_write_rows_sets_weights_and_zeroes_state(real_device, table):
    embeddings = lt.Embeddings(TABLES, lt.rules.Adam(0.1), device=real_device)
    embeddings(lt.Ids.from_dict({"a": [[1, 2]], "b": [[1, 2]]})).pooled.sum().backward()
    embeddings.optimizer.step()
    embeddings.write_rows(table, [2, 29], [[0.5] * 10, [2] * 10])
    rows = embeddings.read_rows(table, [29, 2, 1, 7])
    assert rows["weight"][:2, 0].tolist() == [2, 0.5]
    assert rows["momentum2"].count_nonzero(1).tolist() == [0, 0, 10, 0]
    assert embeddings.stats()["b"].rows == 2 + (table == "b")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.read_rows("c", [1]), "no table 'c'"),
        (lambda e: e.read_rows("a", [30]), "has no id 30"),
        (lambda e: e.read_rows("a", [[1]]), "not a flat list"),
        (lambda e: e.write_rows("b", [1, 1], torch.ones(2, 10)), "occurs twice"),
        (lambda e: e.write_rows("b", [1], torch.ones(10)), r"give \(1, 10\)"),
        (lambda e: e({"a": [1], "b": [1]}), r"Ids\.from_dict"),
        (lambda e: e.double(), "not torch.float64"),
        (lambda e: e.to("meta"), "cannot be kept on 'meta'"),
        (lambda e: e.share_memory(), "shared memory"),
        (lambda e: e.close() or e.stats(), "were closed"),
        (lambda e: lt.clip_grad_norm_(e.parameters(), 1), "give the model itself"),
        (lambda e: lt.Embeddings([], SGD), "one or more"),
        (lambda e: lt.Embeddings(TABLES * 2, SGD), "table 'a' is declared twice"),
        (
            lambda e: lt.Embeddings([*TABLES, lt.Table("c", 1, features={"a": None})], SGD),
            "feature 'a'",
        ),
        (lambda e: lt.Embeddings(TABLES, "adam"), "give one such as"),
        (lambda e: lt.Embeddings(TABLES, SGD, device="cuda:99"), "There is no GPU"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(lt.InputError, match=message):
        call(lt.Embeddings(TABLES, SGD))


def test_half_changes_the_output_and_keeps_the_rows(real_device):
    model = nn.Sequential(lt.Embeddings(TABLES, SGD, device=real_device))
    before, ids = model[0].read_rows("a", [1])["weight"], lt.Ids.from_dict({"a": [1], "b": [1]})
    out = model.half()(ids)["a"]
    assert_same_bits(out, before.half())
    out.sum().backward()
    model[0].optimizer.step()
    torch.testing.assert_close(model.float()(ids)["a"], before - 0.1)


class Jagged:
    """The methods of a KeyedJaggedTensor that longtail calls."""

    def __init__(self, keys, values, offsets, weights):
        self.keys, self.values = lambda: keys, lambda: values
        self.offsets, self.weights_or_none = lambda: offsets, lambda: weights


@pytest.mark.parametrize("real", [False, True], ids=["look-alike", "TorchRec"])
def test_a_keyed_jagged_tensor_is_accepted(real):
    kind = pytest.importorskip("torchrec").KeyedJaggedTensor if real else Jagged
    ids = lt.Ids.from_dict({"b": [[5, 6], []], "a": [1, 2]}, {"b": [[0.5, 2], []]})
    jagged = kind(
        keys=["b", "a"], values=ids.values, offsets=ids.offsets.int(), weights=ids.weights
    )
    embeddings = lt.Embeddings(TABLES, SGD)
    assert_same_bits(embeddings(jagged).pooled, embeddings(ids).pooled)


def test_a_dropped_module_is_freed_at_once():
    embeddings = lt.Embeddings(TABLES, SGD)
    train(embeddings, 1)
    embeddings(lt.Ids.from_dict({"a": [1], "b": [1]})).pooled.sum().backward()
    operator = weakref.ref(embeddings._engine.operator)
    gc.disable()
    try:
        del embeddings
        assert operator() is None
    finally:
        gc.enable()


GROWTH = """
import re, sys, torch, longtail as lt
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
embeddings = lt.Embeddings([lt.Table("t", 300)], None)
ones = torch.ones(1000, 300)
embeddings.write_rows("t", range(4000), ones.repeat(4, 1))
before = peak()
for start in range(0, 270_000, 1000):  # The last growth comes at 264,000 rows.
    embeddings.write_rows("t", torch.arange(start, start + 1000), ones)
assert embeddings.read_rows("t", range(0, 260_000, 100))["weight"].min() == 1
assert not {"rocksdict", "typer", "pyarrow"} & set(sys.modules)
print((peak() - before) / embeddings.stats()["t"].bytes)
"""


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's peak memory")
def test_growth_never_holds_two_copies():
    result = subprocess.run([sys.executable, "-c", GROWTH], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert 0.5 < float(result.stdout) < 1.5


def test_ctrl_c_waits_until_a_table_has_grown(monkeypatch):
    embeddings = lt.Embeddings([lt.Table("t", 10)], None)
    embeddings.write_rows("t", range(60_000), torch.ones(60_000, 10))
    move_into = Buffer.move_into

    def interrupted(*args):
        move_into(*args)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Buffer, "move_into", interrupted)
    with pytest.raises(KeyboardInterrupt):
        embeddings.write_rows("t", range(-500_000, 0), torch.ones(500_000, 10))
    assert embeddings.read_rows("t", range(60_000))["weight"].min() == 1


def test_other_threads_may_look_up_while_a_table_grows():
    embeddings = lt.Embeddings([lt.Table("t", 10)], lt.rules.SGD(0.0))
    embeddings.write_rows("t", range(5000), torch.ones(5000, 10))
    known, done = lt.Ids.from_dict({"t": torch.arange(5000).repeat(20)}), threading.Event()

    def lowest_seen():
        lowest = embeddings(known).pooled.min().item()
        while not done.is_set():
            lowest = min(lowest, embeddings(known).pooled.min().item())
        return lowest

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(lowest_seen)
        try:
            for start in range(5000, 1_000_000, 50_000):
                ids = lt.Ids.from_dict({"t": torch.arange(start, start + 50_000)})
                embeddings(ids).pooled.sum().backward()
                embeddings.optimizer.step()
        finally:
            done.set()
        assert reader.result() == 1


def test_gradients_and_ids_with_no_memory_of_their_own():
    embeddings, ids = lt.Embeddings(TABLES, SGD), lt.Ids.from_dict({"a": [1, 2], "b": [1, 2]})
    before = embeddings.read_rows("a", [1, 2])["weight"]
    embeddings(ids).pooled.sgn().sum().backward()
    embeddings(ids).pooled.backward(torch.tensor([[0.0], [1]]).expand(2, 20).to_sparse())
    embeddings.optimizer.step()
    after = embeddings.read_rows("a", [1, 2])["weight"]
    torch.testing.assert_close(after, before - torch.tensor([[0], [0.1]]))
    with pytest.raises(lt.InputError, match="holds no values"):
        embeddings(ids.to("meta"))
    ids.weights = torch.ones(1)
    with pytest.raises(lt.InputError, match="1 weights for 4 ids"):
        embeddings(ids)


def test_a_module_that_the_first_release_pickled_trains_on():
    """It has SGD at 0.5, and 1, 2 and 3 in row 1 of a fixed, a frozen and a growing table."""
    embeddings = torch.load(Path(__file__).with_name("pickled_1.pt"), weights_only=False)
    ids = lt.Ids.from_dict({name: [1] for name in "abc"})
    embeddings(ids).pooled.sum().backward()
    embeddings.optimizer.step()
    assert embeddings(ids).pooled.tolist() == [[0.5, 0.5, 2, 2, 2.5, 2.5]]
