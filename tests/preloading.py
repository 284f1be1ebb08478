"""What the server that `tests.processes` forks from does once, for all of its children."""

import gc
import sys

gc.disable()

import pytest  # noqa: E402, F401
from numba.core.registry import cpu_target  # noqa: E402

import longtail.cli.commands  # noqa: E402
import longtail.training.driver  # noqa: E402, F401

cpu_target.target_context.refresh()
sys.path.remove("")
PATH = tuple(sys.path)
gc.freeze()
gc.enable()
