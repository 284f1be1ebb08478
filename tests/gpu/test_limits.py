"""What a GPU refuses: graphs that would replay wrongly, too many rows, and no C compiler."""

import os
import subprocess
import sys
import weakref

import pytest
import torch

import longtail as lt
from tests.embeddings.test_gpu import capture, two_ids_a_bag
from tests.embeddings.twin import ROWS, Ours
from tests.reference import assert_same_bits
from tests.stand_in_gpu import StandInGpu

pytestmark = pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")


@pytest.mark.parametrize("on_host", ["values", "offsets", "weights"])
def test_a_graph_refuses_ids_on_the_host(counting, on_host):
    model, ids = Ours("cuda"), two_ids_a_bag(0)
    ids.weights = torch.ones(128, device="cuda")
    setattr(ids, on_host, getattr(ids, on_host).cpu())
    with pytest.raises(lt.InputError, match="every replay"):
        capture(lambda: model(ids))


def test_only_a_graphs_route_groups_are_kept_for_good(counting):
    model, ids = Ours("cuda"), two_ids_a_bag(0)
    kernels = model.embeddings._engine.operator.kernels
    capture(lambda: model(ids))
    first, *_ = readings = model.embeddings._select(None).readings
    others = [(first._replace(feature=at),) for at in range(1000)]
    members = [weakref.ref(kernels._route_groups(own)[0].members) for own in (readings, *others)]
    assert [own() is not None for own in members[:2]] == [True, False]


def test_a_graph_refuses_a_rate_on_the_host(counting):
    model, ids = Ours("cuda"), two_ids_a_bag(0)
    model.embeddings.optimizer.param_groups[0]["lr"] = torch.tensor(0.1)
    with pytest.raises(lt.InputError, match="CPU tensor"):
        capture(lambda: model(ids).backward() or model.step())


def test_a_replay_that_is_not_finite_changes_no_member(counting):
    model, ids, factor = Ours("cuda"), two_ids_a_bag(0), torch.ones((), device="cuda")
    dense = lt.optim.ASGD(model.parameters(), capturable=True)
    optimizer = lt.optim.combine(dense, model.embeddings.optimizer)

    def step():
        optimizer.zero_grad()
        (model(ids) * factor).backward()
        optimizer.step()

    graph = capture(step)
    graph.replay()
    before = {key: own.clone() for key, own in model.values().items()}
    factor.fill_(torch.nan)
    graph.replay()
    with pytest.raises(lt.NonFiniteGradientError):
        model.embeddings.check()
    assert_same_bits(model.values(), before)
    assert dense.state[model.head.bias]["step"] == 2


def test_a_table_grows_through_the_host_until_the_gpu_is_full(gpu):
    gpu.memory = 9 << 20
    embeddings = lt.Embeddings([lt.Table("t", 4096)], None, device="cuda")
    embeddings._engine.operator.kernels.create_rows = lambda *_: None  # slow, and written over
    for start in (0, 150):  # The second needs 6 MB beside the first 4.
        ids = torch.arange(start, start + 150)
        embeddings.write_rows("t", ids, ids[:, None].expand(-1, 4096))
    with pytest.raises(lt.CapacityError, match="cuda:0 cannot give"):
        embeddings.write_rows("t", range(-300, 0), torch.ones(300, 4096))
    assert embeddings.read_rows("t", [1, 149, 299])["weight"][:, -1].tolist() == [1, 149, 299]


@pytest.mark.usefixtures("interpreting")
def test_tables_work_on_a_gpu_that_is_not_the_current_one(interpreting):
    with StandInGpu(count=2):
        table = lt.Table("a", 4, storage=lt.HostMemory(cache="4KB"))
        with lt.Embeddings([table], lt.rules.SGD(1), device="cuda:1") as embeddings:
            (before := embeddings.lookup("a", [ROWS])).sum().backward()
            embeddings.optimizer.step()
            torch.testing.assert_close(embeddings.lookup("a", [ROWS]), before - 1)
        assert (before.device.index, torch.cuda.current_device()) == (1, 0)


# Triton's own driver and build, told that there is a GPU and where its library lies.
_WITHOUT_A_COMPILER = """
import triton
from triton.backends.nvidia.driver import CudaDriver
from longtail.core.errors import InputError
from longtail.kernels import require_triton

CudaDriver.is_active = staticmethod(lambda: True)
try:
    require_triton()
except InputError as error:
    print(error)
"""


def test_a_host_with_no_compiler_is_told_so(tmp_path):
    pytest.importorskip("triton")
    environment = {
        key: own for key, own in os.environ.items() if key not in ("CC", "TRITON_INTERPRET")
    }
    environment |= dict.fromkeys(("PATH", "TRITON_CACHE_DIR", "TRITON_LIBCUDA_PATH"), str(tmp_path))
    command = [sys.executable, "-c", _WITHOUT_A_COMPILER]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert "need a C compiler and Python's headers" in done.stdout, done.stderr
