"""ASGD without host reads: compiled whole, and replayed from a CUDA graph."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from longtail.core.errors import InputError
from longtail.optim import ASGD
from tests.optim.helpers import (
    DEVICES,
    SETTINGS,
    assert_same_run,
    every_mode,
    gradients,
    make_params,
    params_of,
    run,
)

either_foreach = pytest.mark.parametrize("foreach", [False, True], ids=["single", "foreach"])


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


def with_tensor_lr(device="cpu", dtype=torch.float32, **mode):
    lr = torch.tensor(SETTINGS["lr"], device=device)
    return ASGD(make_params(dtype, device), **SETTINGS | {"lr": lr}, weight_decay=0.1, **mode)


def run_with_falling_lr(optimizer, steps, step_with=None):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    for step in steps:
        run(optimizer, [step], step_with=step_with)
        scheduler.step()
    return optimizer


class HostReads(TorchDispatchMode):
    """Counts the operator behind `item()`, `float()` and `bool()`."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten._local_scalar_dense.default
        return func(*args, **(kwargs or {}))


@every_mode
def test_only_a_step_that_is_not_capturable_reads_values_on_the_host(mode):
    optimizer = with_tensor_lr(**mode)
    with HostReads() as reads:
        run(optimizer, range(3))
    assert (reads.count == 0) == mode["capturable"]


@either_foreach
def test_a_capturable_step_runs_on_tensors_that_have_no_values(foreach):
    # Any way of reading a meta tensor raises, including those that no operator shows.
    optimizer = ASGD(make_params(device="meta"), foreach=foreach, capturable=True)
    optimizer.param_groups[0]["lr"] = torch.empty((), device="meta")
    run(optimizer, range(3))
    assert [v.is_meta for s in optimizer.state.values() for v in s.values()] == [True] * 16


@every_mode
@pytest.mark.parametrize("device", DEVICES)
def test_compiles_to_one_graph_across_steps_and_lr_changes(mode, device):
    counter = CompileCounterWithBackend("aot_eager")
    optimizer = with_tensor_lr(device, **mode)
    step = torch.compile(lambda: optimizer.step(), backend=counter, fullgraph=True)
    run_with_falling_lr(optimizer, range(30), step)
    assert counter.frame_count == 1
    assert_same_run(optimizer, run_with_falling_lr(with_tensor_lr(device, **mode), range(30)))


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_and_eager_steps_of_several_groups_can_follow_each_other(device):
    def build():
        groups = [{"params": make_params(device=device), "lr": lr} for lr in (0.1, 0.02)]
        return run(ASGD(groups, t0=4), range(3))

    optimizer = build()
    step = torch.compile(optimizer.step, backend="aot_eager", fullgraph=True)
    run(run(optimizer, range(3, 8), step_with=step), range(8, 12))
    assert_same_run(optimizer, run(build(), range(3, 12)))


def test_compiling_moves_host_scalars_to_the_device_of_the_parameters():
    counter = CompileCounterWithBackend("eager")
    optimizer = run(ASGD([{"params": make_params(device="meta")} for _ in range(2)]), range(1))
    run(optimizer, range(3), step_with=torch.compile(optimizer.step, backend=counter))
    assert counter.frame_count == 1
    assert all(value.is_meta for state in optimizer.state.values() for value in state.values())


def test_a_compiled_step_follows_gradients_that_come_and_go():
    def has_grad(step, index):
        return index != 1 or step % 2 == 1

    optimizer = with_tensor_lr(capturable=True)
    step = torch.compile(optimizer.step, backend="eager", fullgraph=True)
    run(optimizer, range(20), has_grad, step)
    assert_same_run(optimizer, run(with_tensor_lr(), range(20), has_grad))


@pytest.mark.gpu
@either_foreach
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cuda_graph_replays_eager_steps_and_follows_the_lr_tensor(foreach, dtype):
    graphed, eager = (
        run(with_tensor_lr("cuda", dtype, foreach=foreach, capturable=True), range(1))
        for _ in range(2)
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graphed.step()
    for step in range(1, 40):
        for optimizer in (graphed, eager):
            optimizer.param_groups[0]["lr"].mul_(0.95)
        for param, grad in zip(params_of(graphed), gradients(graphed, step), strict=True):
            param.grad.copy_(grad)
        graph.replay()
        run(eager, [step])
    assert_same_run(graphed, eager, tolerance=0)


@pytest.mark.gpu
@every_mode
def test_no_eager_step_waits_for_the_gpu(mode):
    optimizer = ASGD(make_params(device="cuda"), **mode)
    for param in params_of(optimizer):
        param.grad = torch.ones_like(param)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [state["step"].item() for state in optimizer.state.values()] == [2] * 4


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    ("settings", "warm_up", "message"),
    [
        ({}, 1, "capturable=True"),
        ({"capturable": True}, 0, "Run one step"),
        ({"capturable": True, "lr": torch.tensor(0.1)}, 1, "CPU tensor"),
    ],
)
def test_a_capture_that_would_replay_wrongly_is_refused(settings, warm_up, message):
    optimizer = run(ASGD(make_params(device="cuda"), **settings), range(warm_up))
    for param in params_of(optimizer):
        param.grad = torch.ones_like(param)
    with pytest.raises(InputError, match=message), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
