"""Python processes that start in a tenth of a second, forked from a server that has the imports.

    done = processes.run([sys.executable, "-m", "longtail", "inspect", path])
    process = processes.Forked([sys.executable, "script.py"], stdout=PIPE, text=True)

They are real processes, with their own signals, limits and locks, and they see nothing that a test
has patched. Use `subprocess` for what is decided before the program starts, or after it ends: which
modules are imported, a variable that a library reads at import, or the interpreter's shutdown.
"""

import atexit
import contextlib
import functools
import multiprocessing
import os
import runpy
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from pathlib import Path
from subprocess import PIPE, CompletedProcess, TimeoutExpired


@functools.cache
def context():
    """For `multiprocessing`. Its children keep the environment that the server started with."""
    forkserver.set_forkserver_preload(["tests.preloading"])
    with contextlib.chdir(Path(__file__).parents[1]):
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def run(command, timeout=300, **options):
    """As `subprocess.run` with `capture_output=True, text=True`."""
    with Forked(command, stdout=PIPE, stderr=PIPE, text=True, **options) as process:
        printed = process.communicate(timeout)
    return CompletedProcess(command, process.returncode, *printed)


class Forked:
    """As `subprocess.Popen`, for `python [-P] (-m module | -c code | script) ...`.

    `first` is code to run before the program. The end of a `with` block kills the process.
    """

    def __init__(
        self,
        command,
        *,
        stdin=None,
        stdout=None,
        stderr=None,
        text=False,
        env=None,
        cwd=None,
        start_new_session=False,
        first="",
    ):
        python, *arguments = self.args = list(map(str, command))
        assert python == sys.executable
        ours, theirs = [None] * 3, []
        for number, wanted in enumerate((stdin, stdout, stderr)):
            if wanted == PIPE:
                near, far = os.pipe() if number else reversed(os.pipe())
                ours[number] = os.fdopen(near, ("r" if number else "w") + ("" if text else "b"))
            else:
                far = os.dup(number if wanted is None else wanted.fileno())
            theirs.append(Connection(far))  # which can be sent to a child
        self.stdin, self.stdout, self.stderr = ours
        place = dict(os.environ if env is None else env), cwd or Path.cwd(), start_new_session
        self._process = context().Process(
            target=_be_python, args=(arguments, first, theirs, *place), daemon=True
        )
        self._process.start()
        for stream in theirs:
            stream.close()
        self.pid = self._process.pid
        self.kill, self.terminate = self._process.kill, self._process.terminate

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait()
        for stream in filter(None, (self.stdin, self.stdout, self.stderr)):
            stream.close()

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise TimeoutExpired(self.args, timeout)
        return self.returncode

    def communicate(self, timeout=None):
        if self.stdin:
            self.stdin.close()
        with ThreadPoolExecutor(2) as readers:
            texts = [own and readers.submit(own.read) for own in (self.stdout, self.stderr)]
            try:
                self.wait(timeout)
            finally:
                self.kill()
        return tuple(text and text.result() for text in texts)


def _be_python(arguments, first, streams, environment, folder, has_own_session):
    import torch

    from tests.preloading import PATH

    for number, stream in enumerate(streams):
        os.dup2(stream.fileno(), number)
        stream.close()
    sys.stdin, sys.stdout, sys.stderr = (
        os.fdopen(number, mode, buffering=1, closefd=False) for number, mode in enumerate("rww")
    )
    if has_own_session:
        os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    if threads := environment.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.current_process().daemon = False  # so that it may have children
    multiprocessing.set_start_method(None, force=True)

    is_safe = arguments[0] == "-P"
    kind, *rest = arguments[is_safe:]
    own = [] if is_safe else [str(Path.cwd() if kind in ("-m", "-c") else Path(kind).parent)]
    sys.path[:] = [*own, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep)), *PATH]
    exec(first, {})
    try:
        if kind == "-m":
            sys.argv = rest
            runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        elif kind == "-c":
            sys.argv = [kind, *rest[1:]]
            exec(rest[0], vars(sys.modules["__main__"]))
        else:
            sys.argv = [kind, *rest]
            runpy.run_path(kind, run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # A forked child skips them.
