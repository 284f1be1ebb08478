import fcntl
import gc
import os
import re
import signal
import sys
from types import SimpleNamespace

import pytest
import torch

from tests import interpreter, processes
from tests.stand_in_gpu import StandInGpu

# Workers take whole files, in this order. They begin with different kernels, so neither compiles
# what the other does, and ranks find them compiled. They end together, on short files.
FIRST = "data/test_reading", "kernels/test_against", "data/", "embeddings/", "kernels/", "stores/"
LAST = "systems/", "models/", "planner/", "optim/", "rules/", "core/"
# These use what the stand-in lacks, or would take the interpreter many minutes.
NEEDS_A_CARD = "compil|autocast|activation_check|large_skewed|growth_does|kernels/|distributed/"
NEEDS_A_CARD += "|training/|stores/"
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Read when a kernel is defined, so it is set first.
# Or macOS may end a forked child that calls one of its frameworks.
os.environ["OBJC_DISABLE_INITIALIZE_FORK_SAFETY"] = "YES"
# A shell starts a background job with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="add the slow and the exhaustive variants")
    parser.addoption("--stand-in", action="store_true", help="run the GPU's tests on the stand-in")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            if config.getoption("--stand-in") and not re.search(NEEDS_A_CARD, item.nodeid):
                item.fixturenames = ["gpu", *item.fixturenames]
            else:
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        if item.get_closest_marker("full") and not config.getoption("--full"):
            item.add_marker(pytest.mark.skip(reason="runs with --full"))
    items.sort(key=_place)


def _place(item):
    name = item.nodeid.removeprefix("tests/")
    places = (*enumerate(FIRST, -len(FIRST)), *enumerate(LAST, 1))
    return next((place for place, start in places if name.startswith(start)), 0)


@pytest.fixture(scope="session", autouse=True)
def _without_needless_waits(request):
    """The collector need not walk the imports again, and only a power cut can miss a sync."""
    gc.collect()
    gc.freeze()
    with pytest.MonkeyPatch.context() as patch:
        if not request.config.getoption("--full"):
            patch.setattr(os, "fsync", os.fstat)  # which refuses a closed descriptor too
            patch.setattr(fcntl, "F_FULLFSYNC", fcntl.F_GETFD, raising=False)
        yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def forked_ranks(monkeypatch):
    """The ranks of `longtail("train", ..., "--nproc", 2)` and of `train(Config(nproc=2))` start at
    once in any test, as they are forked with the imports done. A step on ranks takes some 20 ms, so
    keep to a few dozen: large batches, few epochs.

    The ranks see the test's environment and folder, but not its patches. To patch them, set
    `forked_ranks.first` to code that each runs first. Ranks under `start` are not forked.
    """
    ranks = SimpleNamespace(first="")
    monkeypatch.setattr(
        "longtail.training.ranks.launch.Popen",
        lambda *command, **options: processes.Forked(*command, **options, first=ranks.first),
    )
    return ranks


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Runs a test on the Numba kernels, on the Triton kernels in the interpreter, and on a GPU."""
    if request.param != "interpreter":
        return request.param
    if HAS_GPU:
        pytest.skip("the Triton kernels run on the GPU here")
    backend = pytest.importorskip("longtail.kernels.cuda.backend")
    monkeypatch.setattr("longtail.embeddings.operator.kernels_for", backend.CudaKernels)
    request.getfixturevalue("_hastened_interpreter")
    return "cpu"


@pytest.fixture
def _hastened_interpreter():
    with interpreter.hastened():
        yield


@pytest.fixture
def interpreting():
    if HAS_GPU:
        pytest.skip("the stand-in needs Triton's interpreter, which is off beside a GPU")
    pytest.importorskip("triton")


@pytest.fixture
def gpu(interpreting):
    """While the test runs, "cuda" is a stand-in that counts waits: see `tests.stand_in_gpu`."""
    with StandInGpu() as stand_in:
        yield stand_in


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def real_device(request):
    """For tests that are too long for the interpreter, or do not concern the kernels."""
    return request.param


@pytest.fixture(params=["rocksdb", "log"])
def engine(request):
    """Runs a test on each SSD engine."""
    return request.param


@pytest.fixture
def threads(monkeypatch):
    """Sets the thread count for one test. Kernels keep to it, however busy the machine is."""
    monkeypatch.setattr("longtail.kernels.cpu.cores.Contention.is_high", lambda _: False)
    monkeypatch.setattr("longtail.kernels.cpu.threads.quota", lambda: sys.maxsize)
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
