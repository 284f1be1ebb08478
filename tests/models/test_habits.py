"""DLRM's and DeepFM's own kernels stay out of the way of what people do with any other module."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from longtail.models import DLRM, DeepFM, linear

CLOSE = {"rtol": 1e-4, "atol": 1e-5, "check_dtype": False}


@pytest.fixture(params=["mkl", "onednn"], autouse=True)
def library(request, monkeypatch):
    """Either library, whichever suits this processor."""
    if request.param == "onednn" and not torch.backends.mkl.is_available():
        pytest.skip("oneDNN is used only in MKL's place")
    monkeypatch.setattr(
        "longtail.core.products.onednn_is_faster", lambda: request.param == "onednn"
    )
    monkeypatch.setattr("longtail.core.products._SMALLEST_FOR_ONEDNN", 1)
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=["dlrm", "deepfm"])
def model(request):
    return DLRM(3, 16, numbers=2) if request.param == "dlrm" else DeepFM(3, 15, numbers=2)


def batch(size=5):
    return 0.5 * torch.randn(size, 48), torch.randn(size, 2)


def beside_float64(work, model, size=5):
    pooled, numbers = batch(size)
    expected = work(copy.deepcopy(model).double(), pooled.double(), numbers.double())
    assert_close(work(model, pooled, numbers), expected, **CLOSE)


def test_the_wide_layer_takes_the_faster_library_unless_that_is_switched_off(library, monkeypatch):
    layer, given = linear.PaddedLinear(20, 8), torch.randn(5, 32)
    assert ("OneDnn" in layer(given).grad_fn.name()) == (library == "onednn")
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert "OneDnn" not in layer(given).grad_fn.name()


@pytest.mark.parametrize("size", [0, 1, 5, 300])
@pytest.mark.parametrize("frozen", ["", "top.0.weight", "top.0.bias"])
def test_gradients_equal_those_in_float64(model, size, frozen):
    def gradients(model, pooled, numbers):
        trained = [own for name, own in model.named_parameters() if name != frozen]
        model.requires_grad_(False)
        for own in (pooled, numbers, *trained):
            own.requires_grad_()
        logits = model(pooled, numbers)
        loss = logits.sin().sum() / max(size, 1)
        return logits, torch.autograd.grad(loss, [pooled, numbers, *trained])

    beside_float64(gradients, model, size)


def test_a_gradient_penalty_trains_the_weights(model):
    def penalty(model, pooled, numbers):
        logits = model(pooled.requires_grad_(), numbers)
        (grad,) = torch.autograd.grad(logits.sin().sum(), pooled, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), model.top[0].weight)

    beside_float64(penalty, model)


@pytest.mark.parametrize(
    "jacobian",
    [
        lambda model, *given: torch.autograd.functional.jacobian(model, given, vectorize=True),
        lambda model, *given: torch.func.jacrev(model)(*given),
    ],
)
def test_jacobians_work(model, jacobian):
    beside_float64(jacobian, model)


@pytest.mark.filterwarnings("ignore")
def test_a_traced_model_needs_no_operator_of_ours(model):
    kinds = {node.kind() for node in torch.jit.trace(model, batch()).inlined_graph.nodes()}
    assert {kind.partition("::")[0] for kind in kinds} == {"aten", "prim"}
    assert "prim::PythonOp" not in kinds


def test_it_compiles_whole(model):
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    given = batch()
    assert_close(compiled(*given), model(*given))


def test_the_layers_operations_are_counted(model):
    with FlopCounterMode(display=False) as counter:
        model(*batch())
    assert counter.get_total_flops() >= 2 * 5 * sum(
        own.numel() for own in model.parameters() if own.ndim == 2
    )


def test_other_dtypes_devices_and_modes_work(model):
    given = batch()
    expected = model(*given)
    with torch.inference_mode():
        assert_close(model(*given), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(model(*given).float(), expected, rtol=0.05, atol=0.05)
    narrow = model.bfloat16()(*(own.bfloat16() for own in given))
    assert_close(narrow.float(), expected, rtol=0.05, atol=0.05)
    assert model.float().to("meta")(*(own.to("meta") for own in given)).shape == (5,)


def test_an_exported_model_needs_no_operator_of_ours(model):
    given = batch()
    exported = torch.export.export(model, given)
    calls = [node.target for node in exported.graph.nodes if node.op == "call_function"]
    assert {getattr(call, "namespace", "aten") for call in calls} == {"aten"}
    assert_close(exported.module()(*given), model(*given))
