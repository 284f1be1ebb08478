"""Shared memory among one host's ranks, against gloo."""

import os
import signal
import time
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import longtail as lt
from longtail.distributed.transport import Scratch, Transport
from tests.distributed import ranks
from tests.distributed.helpers import gloo_group
from tests.reference import assert_same_bits

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="gloo carries it all here")
CPU = torch.device("cpu")


def any_messages():
    transport, rng = Transport(dist.new_group(), CPU), np.random.default_rng(0)
    rank, size, arrivals, expected = transport.rank, transport.size, [], []
    for turn in range(60):
        sizes = rng.integers(0, 3, (size, size)) * int(10 ** rng.uniform(0, 1 + turn / 15))
        dtype = (torch.int64, torch.bfloat16, torch.uint8)[turn % 3]
        out, back = sizes[rank].tolist(), sizes[:, rank].tolist()
        sent = torch.randint(200, (sum(out),)).add(rank).to(dtype)
        expected.append(sent.new_empty(sum(back)))
        dist.all_to_all_single(expected[-1], sent, back, out)
        with mock.patch.object(dist, "all_to_all_single", side_effect=AssertionError):
            arrivals.append(transport.send(sent, out, back))
        sent.zero_()
        if (turn + rank) % 4 == 0:  # Ranks need not wait at the same points.
            arrivals[-1].wait()
    assert_same_bits([arrival.wait() for arrival in arrivals], expected)

    # Slow ranks read what they have borrowed while fast ones write their next messages.
    scratch = Scratch(torch.float32, CPU)
    for turn in range(40):
        each = [int(rng.integers(1, 2 ** (2 + turn // 3)))] * size
        staged = transport.stage(sum(each), scratch).fill_(turn + 100 * rank)
        if turn % 3 == 0:
            transport.send(torch.ones(size), [1] * size, [1] * size)
        parts = transport.borrow(staged, each, each, scratch)
        time.sleep(0.005 * (turn % size == rank))
        assert [set(own.tolist()) for own in parts] == [{turn + 100 * at} for at in range(size)]

    totals = []
    for count in (0, 1, 1001, 100_001):
        values = torch.from_numpy(rng.random((size, count), np.float32))
        transport.add_up(total := values[rank].clone())
        torch.testing.assert_close(total, values.double().sum(0).float())
        totals.append(total)
    return totals


def test_it_delivers_what_gloo_does_and_adds_up_alike_on_every_rank():
    first, *others = ranks.run(4, any_messages)
    assert_same_bits(others, [first] * 3)


def in_rounds():
    transport, size = Transport(gloo_group(), CPU), dist.get_world_size()
    every = np.arange(size * size * 3).reshape(size, size, 3)
    with (
        mock.patch("longtail.distributed.transport.MOST_DIRECT_RANKS", 1),
        mock.patch.object(dist, "isend", wraps=dist.isend) as sent,
    ):
        assert (transport.swap(every[transport.rank].copy()) == every[:, transport.rank]).all()
    return sent.call_count


@pytest.mark.parametrize(("size", "rounds"), [(3, 2), (4, 2), (11, 4)])
def test_many_hosts_swap_their_status_in_few_rounds(size, rounds):
    try:
        assert ranks.run(size, in_rounds) == [rounds] * size
    finally:
        if size > 4:
            ranks.shutdown()


def falling_back():
    def uses_gloo(group):
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sent:
            mine = torch.full((2,), dist.get_rank())
            assert Transport(group, CPU).send(mine, [1, 1], [1, 1]).wait().tolist() == [0, 1]
        return sent.called

    assert uses_gloo(gloo_group())
    for refused in ("os.memfd_create", "socket.socket.connect", "socket.socket.bind"):
        group = dist.new_group()
        with mock.patch(refused, side_effect=OSError) if dist.get_rank() else mock.MagicMock():
            assert uses_gloo(group)
    group = dist.new_group()
    with mock.patch("os.sysconf", return_value=3):  # Too few open files for two ranks' buffers.
        assert uses_gloo(group)


def test_all_use_gloo_if_one_cannot_share_memory():
    ranks.run(2, falling_back)


def kept_waiting():
    dist.barrier()
    transport = Transport(dist.new_group(timeout=timedelta(seconds=2)), CPU)
    # As a DataLoader's worker, it has inherited the sockets.
    if (loader := os.fork()) == 0:
        time.sleep(20)
        os._exit(0)
    if transport.rank == 0:
        with pytest.raises(lt.PeerError, match="timed out"):
            transport.send(torch.ones(2), [1, 1], [1, 1]).wait()
    dist.barrier()
    started = time.monotonic()
    with pytest.raises(lt.PeerError, match="Lost touch"):
        [transport.send(torch.ones(2), [1, 1], [1, 1]).wait() for _ in range(2)]
    is_prompt = time.monotonic() - started < 2
    dist.barrier()
    os.kill(loader, signal.SIGKILL)
    os.waitpid(loader, 0)
    return is_prompt


def test_a_time_out_ends_the_exchange_for_all():
    assert ranks.run(2, kept_waiting) == [True, True]


def out_of_files():
    import resource  # Windows has none.

    transport, limits = Transport(dist.new_group(), CPU), resource.getrlimit(resource.RLIMIT_NOFILE)
    for _ in range(2):
        transport.send(torch.zeros(2), [1, 1], [1, 1]).wait()
    # Rank 1 needs a new buffer, but the part for rank 0 would lie within the old one.
    sizes = [1, 1 + 10_000 * transport.rank]
    arrival = transport.send(torch.ones(sum(sizes)), sizes, sizes)
    if transport.rank == 0:
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        return arrival.wait().unique().tolist()
    except lt.PeerError as error:
        return "too many open files" in str(error)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        dist.barrier()


def test_a_rank_that_cannot_open_a_buffer_does_not_read_the_old_one():
    assert ranks.run(2, out_of_files) == [True, [1]]


def in_groups_that_overlap():
    """Rank 1 is in more groups than the others."""
    totals = []
    for group in [dist.new_group([0, 1]), dist.new_group([1, 2])]:
        if isinstance(group, dist.ProcessGroup):
            with mock.patch.object(dist, "get_backend", return_value="nccl"):
                transport = Transport(group, torch.device("cuda"))
            sent = torch.full((2,), dist.get_rank())
            totals.append(transport.send(sent, [1, 1], [1, 1], is_rare=True).wait().tolist())
            with mock.patch.object(transport, "_shared", None):
                assert transport.carry(sent, [1, 1], [1, 1]).tolist() == totals[-1]
    return totals


def test_the_hosts_of_any_nccl_group_find_each_other():
    found = ranks.run(3, in_groups_that_overlap, timeout=60)
    assert found == [[[0, 1]], [[0, 1], [1, 2]], [[1, 2]]]
