"""What the server that `tests.processes` forks from does once, for all of its children."""

import atexit
import gc
import sys
from importlib import import_module

MODULES = "longtail.cli.commands", "longtail.training.driver", "longtail.models.deepfm"

gc.disable()
for name in (*MODULES, "pydantic.type_adapter", "pytest"):
    import_module(name)
import_module("numba.core.registry").cpu_target.target_context.refresh()
sys.path.remove("")
PATH = tuple(sys.path)
gc.freeze()
gc.enable()
atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked
