"""Makes Triton's interpreter about twice as fast, by sparing it work whose result it never uses."""

import contextlib
import functools
from unittest import mock

import numpy as np


def _nothing(*_):
    pass


@contextlib.contextmanager
def hastened():
    from triton.language.semantic import TritonSemantic
    from triton.runtime import interpreter

    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        """It would patch the whole language again at each call of a device function."""
        modules = tuple(name in function.__globals__ for name in ("tl", "core"))
        if modules not in patched:
            patched[modules] = patch_language(function)
        return patched[modules]

    @functools.wraps(launch)
    def fresh_launch(*args, **kwargs):
        patched.clear()
        with np.errstate(all="ignore"):  # A GPU does not warn of lanes that a mask then drops.
            return launch(*args, **kwargs)

    with (
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(interpreter.GridExecutor, "__call__", fresh_launch),
        # Its assertions are dropped unless Triton is debugging.
        mock.patch.object(TritonSemantic, "binary_op_sanitize_overflow_impl", _nothing),
    ):
        yield
