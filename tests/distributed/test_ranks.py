"""The harness must never turn a rank's failure into a pass, or into a hang."""

import os

import pytest
import torch.distributed as dist

from tests.distributed import ranks


def identify():
    return dist.get_rank(), os.getpid()


def fail_on_rank_1():
    if dist.get_rank() == 1:
        pytest.fail("only here")
    dist.barrier()


def wait_for_ever():
    os.read(os.pipe()[0], 1)


def test_ranks_are_kept_until_one_fails_and_its_traceback_is_shown():
    (first, pid), (second, _) = before = ranks.run(2, identify)
    assert (first, second) == (0, 1)
    assert ranks.run(2, identify) == before
    with pytest.raises(ranks.RankError, match=r"(?s)rank 1: .*fail_on_rank_1.*only here") as caught:
        ranks.run(2, fail_on_rank_1)
    assert list(caught.value.failures) == [1]
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_dead_rank_and_a_stuck_rank_are_reported():
    with pytest.raises(ranks.RankError, match="rank 0: died with exit code 3"):
        ranks.run(1, os._exit, 3)
    with pytest.raises(ranks.RankError, match="rank 0: no result within"):
        ranks.run(1, wait_for_ever, timeout=0.2)
