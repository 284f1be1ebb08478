"""The disk cache of compiled kernels. Defining a kernel anew stands in for a new process."""

import os
import runpy
import subprocess
import sys
import tempfile
import time

import numpy as np
import pytest
from numba.core import event

from longtail.kernel_cache import digest_of

SOURCE = """
from longtail.data.compiling import kernel
from longtail.kernels.cpu.compiling import compile_kernel
from longtail.kernels.cpu.pointers import int64s

FACTOR = 3

@kernel
def scaled(value):
    return FACTOR * value

def storing(value):
    def store(address):
        int64s(address)[0] = FACTOR * value
    return compile_kernel(store, str(value))
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    for name in ("LONGTAIL_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    (path := tmp_path / "kernels.py").write_text(SOURCE)
    return path


@pytest.fixture
def homeless(source, monkeypatch):
    """A home inside a file, which not even root can write to."""
    monkeypatch.setenv("HOME", str(source / "home"))


def use(source, value=5):
    """Returns the results of both kinds of kernel, and whether anything was compiled."""
    digest_of.cache_clear()
    names, stored = runpy.run_path(str(source), run_name=__name__), np.zeros(1, np.int64)
    with event.install_recorder("numba:run_pass") as passes:
        names["storing"](value).ctypes(stored.ctypes.data)
        return names["scaled"](value), stored[0], bool(passes.buffer)


def kernels_in(folder):
    return sorted(folder.rglob("*.kernel"))


def test_kernels_are_compiled_once_and_kept_in_the_users_cache(source, tmp_path):
    assert [use(source), use(source)] == [(15, 15, True), (15, 15, False)]
    assert {path.parent for path in kernels_in(tmp_path)} == {tmp_path / "home/.cache/longtail"}
    assert [use(source, 7), use(source, 7)] == [(21, 21, True), (21, 21, False)]
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize(
    ("variable", "folder"), [("XDG_CACHE_HOME", "own/longtail"), ("LONGTAIL_CACHE_DIR", "own")]
)
def test_the_environment_moves_the_cache(source, tmp_path, monkeypatch, variable, folder):
    monkeypatch.setenv(variable, str(tmp_path / "own"))
    use(source)
    assert {path.parent for path in kernels_in(tmp_path)} == {tmp_path / folder}


def test_changed_source_is_compiled_again_and_the_old_stays_usable(source):
    use(source)
    source.write_text(SOURCE.replace("FACTOR = 3", "FACTOR = 4"))
    assert use(source) == (20, 20, True)
    source.write_text(SOURCE)
    assert use(source) == (15, 15, False)


@pytest.mark.parametrize("damage", ["emptied", "cut", "flipped", "swapped"])
def test_a_damaged_file_is_replaced(source, tmp_path, damage):
    use(source)
    contents = {path: path.read_bytes() for path in kernels_in(tmp_path)}
    for (path, own), other in zip(contents.items(), reversed(contents.values()), strict=True):
        flipped = own[:999] + bytes([own[999] ^ 1]) + own[1000:]
        spoilt = {"emptied": b"", "cut": own[:999], "flipped": flipped, "swapped": other}
        path.write_bytes(spoilt[damage])
    assert [use(source), use(source)] == [(15, 15, True), (15, 15, False)]


def test_without_a_home_a_private_temporary_folder_serves(source, homeless, tmp_path):
    assert [use(source), use(source)] == [(15, 15, True), (15, 15, False)]
    (folder,) = (tmp_path / "tmp").iterdir()
    kept = kernels_in(folder)
    folder.chmod(0o777)  # Anyone could now have put code there.
    assert [use(source), use(source, 7)] == [(15, 15, True), (21, 21, True)]
    assert kernels_in(tmp_path) == kept


def test_with_nowhere_to_write_kernels_still_run(source, homeless, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(source / "tmp"))
    assert [use(source), use(source)] == [(15, 15, True)] * 2


def test_only_kernels_that_have_long_been_unused_are_dropped(source, tmp_path, monkeypatch):
    monkeypatch.setenv("LONGTAIL_CACHE_DIR", str(tmp_path / "first"))
    use(source, 5)
    used = {path.name for path in kernels_in(tmp_path)}
    use(source, 6)
    (unused,) = {path.name for path in kernels_in(tmp_path)} - used
    folder = (tmp_path / "first").rename(tmp_path / "second")  # A process sweeps a folder once.
    monkeypatch.setenv("LONGTAIL_CACHE_DIR", str(folder))
    (folder / "notes.txt").touch()
    for path in folder.iterdir():
        os.utime(path, (0, time.time() - 31 * 24 * 3600))
    use(source, 5)
    use(source, 7)
    left = {path.name for path in folder.iterdir()}
    assert left > used | {"notes.txt"}
    assert unused not in left


def test_processes_that_compile_at_once_each_leave_their_own_signature(source):
    source.write_text(SOURCE.replace("from longtail.kernels", "# "))  # They would import torch.
    script = f"import runpy; f = runpy.run_path({str(source)!r}, run_name='__main__')['scaled']"
    calls = ["f(1); f(1.5); f(1j)", "f(1.5); f(1j); f(1)", "f(1j); f(1); f(1.5)"]
    processes = [subprocess.Popen([sys.executable, "-c", f"{script}; {own}"]) for own in calls]
    assert [process.wait() for process in processes] == [0, 0, 0]
    scaled = runpy.run_path(str(source), run_name=__name__)["scaled"]
    with event.install_recorder("numba:run_pass") as passes:
        assert [scaled(2), scaled(0.5), scaled(2j)] == [6, 1.5, 6j]
    assert not passes.buffer


@pytest.mark.parametrize("part", ["_rebuild", "_reduce"])
def test_a_numba_without_its_private_parts_compiles_each_time(source, monkeypatch, part):
    monkeypatch.delattr(f"numba.core.compiler.CompileResult.{part}")
    assert [use(source), use(source)] == [(15, 15, True), (15, 15, True)]
