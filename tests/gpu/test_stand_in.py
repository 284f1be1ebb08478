"""The stand-in catches each kind of fault that the other tests rely on it for."""

import copy
import threading

import pytest
import torch

from tests.stand_in_gpu import StandInGpu


def numbers(device="cuda"):
    return torch.arange(4, device=device)


WAITS = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "equal": lambda x: torch.equal(x, x),
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "masked_select": lambda x: x.masked_select(x > 1),
    "boolean index": lambda x: x[x > 1],
    "repeat_interleave": lambda x: x.repeat_interleave(x),
    "bincount": lambda x: x.bincount(),
    "to the host": lambda x: x.cpu(),
    "to the GPU": lambda x: numbers("cpu").to(x),
    "a list": lambda x: torch.tensor([1], device="cuda"),
    "from pageable memory": lambda x: x.copy_(numbers("cpu"), non_blocking=True),
    "to pageable memory": lambda x: numbers("cpu").copy_(x, non_blocking=True),
    "an index on the host": lambda x: x[numbers("cpu")],
    "a number put by index": lambda x: x.__setitem__(x.clone(), 0),
    "a stream": lambda x: torch.cuda.current_stream().synchronize(),
}
NO_WAITS = {
    "arithmetic": lambda x: (x * torch.tensor(2)).cumsum(0).sort(),
    "a known size": lambda x: x.repeat_interleave(x, output_size=6),
    "from pinned memory": lambda x: numbers("cpu").pin_memory().to("cuda", non_blocking=True),
    "a masked number": lambda x: x.__setitem__(x > 1, 0),
    "the host's own": lambda x: numbers("cpu").unique().tolist(),
}


@pytest.mark.parametrize("name", WAITS | NO_WAITS)
def test_a_wait_is_counted_as_a_card_counts_it(counting, request, name):
    if "pageable" in name and request.node.get_closest_marker("gpu"):
        pytest.skip("the driver waits here, and torch does not know")
    x = numbers()
    with counting() as waits:
        (WAITS | NO_WAITS)[name](x)
    assert bool(waits) == (name in WAITS)


def test_a_wait_names_its_place(gpu):
    numbers().unique()
    assert gpu.waits[0].place.endswith(" test_a_wait_names_its_place")


def test_tensors_say_where_they_are_and_do_not_mix(gpu):
    x, layer = numbers().float(), torch.nn.Linear(4, 2).cuda()
    layer(x).sum().backward()
    for own in (x[1:], x.new_zeros(2), copy.deepcopy(x), layer.weight, layer.weight.grad):
        assert (own.device, own.is_cuda, own.is_cpu) == (torch.device("cuda:0"), True, False)
    assert x.cpu().numpy().tolist() == [0, 1, 2, 3]
    for mixed in (lambda: x + x.cpu(), lambda: layer(x.cpu()), lambda: x.cpu()[numbers()]):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()


def test_backward_passes_and_threads_are_watched(gpu):
    on_host = torch.ones(2, requires_grad=True)
    moved = on_host.cuda()
    moved.register_hook(lambda grad: grad.tolist() and None)
    with gpu.counting() as waits:
        moved.sum().backward()
        (thread := threading.Thread(target=moved[0].item)).start()
        thread.join()
    assert [wait.kind for wait in waits] == ["tolist", "blocking copy to the host"]
    assert on_host.grad.is_cpu
    assert [wait.kind for wait in gpu.background_waits] == ["item"]


def test_a_use_that_nothing_orders_is_a_race(gpu):
    x, side, pinned = numbers(), torch.cuda.Stream(), numbers("cpu").pin_memory()
    with torch.cuda.stream(side), pytest.raises(RuntimeError, match="another stream"):
        x.sum()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        arriving = x.to("cpu", non_blocking=True)
        x.copy_(pinned, non_blocking=True)
    for too_early in (arriving.numpy, pinned.zero_):
        with pytest.raises(RuntimeError, match="the host"):
            too_early()
    side.record_event().synchronize()
    assert arriving.tolist() == pinned.add_(0).tolist()


def test_a_sum_by_atomics_is_noted_where_its_order_matters(gpu):
    rows = torch.ones(4, device="cuda", requires_grad=True)
    for places in (numbers(), numbers() // 2):
        rows.index_select(0, places).sum().backward()
    assert len(gpu.unordered_sums) == 1


def test_a_kernel_takes_no_host_tensor(gpu):
    from longtail.kernels.cuda.grouping import count_runs

    counts = torch.zeros(1, dtype=torch.int32, device="cuda")
    count_runs[(1,)](numbers(), 4, counts, BLOCK=4)
    assert counts.item() == 4
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        count_runs[(1,)](numbers("cpu"), 4, counts, BLOCK=4)


def test_a_graph_runs_only_in_replays_and_cannot_wait(gpu):
    x, factor, graph = numbers(), torch.tensor(2), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = x.mul_(factor).sum()
    assert x.tolist() == [0, 1, 2, 3]
    factor.fill_(100)
    graph.replay()
    graph.replay()
    assert total.item() == 24
    pinned = numbers("cpu").pin_memory()
    for refused in (total.item, lambda: x.copy_(pinned, non_blocking=True)):
        with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(graph):
            refused()


@pytest.mark.usefixtures("interpreting")
def test_memory_runs_out_and_torch_is_left_as_it_was(interpreting):
    with StandInGpu(memory="1MiB"):
        held = torch.empty(3 << 16, device="cuda")
        assert torch.cuda.mem_get_info() == (1 << 18, 1 << 20)
        with pytest.raises(torch.OutOfMemoryError):
            held.clone()
    assert held.is_cpu
    assert not torch.cuda.is_available()
