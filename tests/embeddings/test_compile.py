import copy
from importlib import import_module

import pytest
import torch
from torch import nn

import longtail as lt
from tests.embeddings.twin import ROWS, Ours, batch


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Mixed(nn.Module):
    def __init__(self, device):
        super().__init__()
        tables = [lt.Table("a", 10), lt.Table("b", 10, rows=ROWS, features={"b": None})]
        self.embeddings = lt.Embeddings(tables, lt.rules.SGD(0.1), device=device)

    def forward(self, ids):
        out = self.embeddings(ids)
        return out["a"].sin().sum() + out["b"].cos().mul(3).sum()


def assert_trains_like_eager(model, loss_of, device, weighted=False, **options):
    eager = copy.deepcopy(model)
    compiled = torch.compile(loss_of, **options)
    for seed in range(3):
        results = []
        for own, call in ((model, compiled), (eager, loss_of)):
            ids = batch(seed, device, size=6 + seed, weighted=weighted)
            if weighted:
                ids.weights.requires_grad_()
            loss = call(own, ids)
            loss.backward()
            ids.values.fill_(-1)
            own.embeddings.optimizer.step()
            own.zero_grad()
            results.append([loss, ids.weights.grad if weighted else None, own.state_dict()])
        torch.testing.assert_close(*results)
    assert all(step == 3 for key, step in model.state_dict().items() if key.endswith("step"))


def test_inductor_keeps_both_of_two_identical_calls(real_device):
    def loss_of(model, ids):
        return (model.pool(ids) + model.pool(ids)).sin().sum()

    # Trying out each instruction set, and precompiling headers, take most of a first compilation.
    quick = {"cpp.vec_isa_ok": True, "cpp_cache_precompile_headers": False, "compile_threads": 1}
    with import_module("torch._inductor.config").patch(quick):
        model = Ours(real_device)
        assert_trains_like_eager(model, loss_of, real_device, fullgraph=True, dynamic=True)


def test_a_whole_model_with_weights_that_learn(real_device):
    model = Ours(real_device, rows=None)
    assert_trains_like_eager(
        model, lambda own, ids: own(ids), real_device, True, fullgraph=True, backend="aot_eager"
    )


@pytest.mark.parametrize("fullgraph", [False, True])
def test_sequences(real_device, fullgraph):
    assert_trains_like_eager(
        Mixed(real_device),
        lambda own, ids: own(ids),
        real_device,
        fullgraph=fullgraph,
        backend="aot_eager",
    )


def test_eval_and_a_bad_id_behave_as_in_eager():
    compiled = torch.compile(Mixed("cpu").embeddings, backend="aot_eager")
    ids = lt.Ids.from_dict({"a": [5], "b": [1]})
    assert compiled(ids)["a"].count_nonzero() == 10
    assert compiled.eval()(ids)["a"].count_nonzero() == 0
    with pytest.raises(lt.IdError, match="'b' has the id 99"):
        compiled(lt.Ids.from_dict({"a": [5], "b": [99]}))


def test_a_whole_training_step_can_be_compiled():
    def train_step(model, ids):
        model.embeddings.prefetch(ids)
        model(ids).backward()
        norm = lt.clip_grad_norm_(model, 0.5)
        model.embeddings.optimizer.step()
        return norm, model.embeddings.read_rows("t", ids.values)

    compiled = torch.compile(train_step, backend="eager")
    results = [call(Ours("cpu", rows=None), batch(0, "cpu")) for call in (compiled, train_step)]
    torch.testing.assert_close(*results)


def test_export_says_why_it_cannot_hold_tables():
    class Wrapped(Mixed):
        def forward(self, values):
            return super().forward(lt.Ids(["a", "b"], values, torch.arange(3)))

    with pytest.raises(lt.InputError, match="Export the dense model alone"):
        torch.export.export(Wrapped("cpu"), (torch.tensor([1, 2]),))
