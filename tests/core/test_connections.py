import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from longtail import InputError
from longtail.core.connections import connecting


def test_only_new_connections_are_kept_alive():
    with socket.create_server(("127.0.0.1", 0)) as server:
        earlier = socket.create_connection(server.getsockname())
        with connecting():
            new = socket.create_connection(server.getsockname())
        with earlier, new:
            kept = [
                own.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE) for own in (earlier, new)
            ]
            assert list(map(bool, kept)) == [False, True]
            assert os.get_blocking(new.fileno())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the policy")
def test_new_threads_preempt_nobody_and_the_caller_is_left_as_it_was():
    before = os.sched_getscheduler(0)
    with ThreadPoolExecutor(1) as pool:
        with connecting():
            pool.submit(int)
        assert pool.submit(os.sched_getscheduler, 0).result() == (before or os.SCHED_BATCH)
    assert os.sched_getscheduler(0) == before


@pytest.mark.parametrize("given", ["1", "1.5", "soon"])
def test_the_time_out_is_checked(monkeypatch, given):
    monkeypatch.setenv("LONGTAIL_HOST_TIMEOUT", given)
    with pytest.raises(InputError, match="whole seconds"), connecting():
        pass
