"""Triton builds a small C module to reach the driver, and in some versions one for each kernel."""

import traceback
from pathlib import Path

import triton

from longtail.core.errors import InputError


def require_toolchain() -> None:
    """Has Triton build its first module now. One that it has cached needs no compiler."""
    try:
        if not triton.knobs.runtime.interpret:
            _ = triton.runtime.driver.active
    except Exception as error:
        explain_failed_build(error)
        raise


def explain_failed_build(error: Exception) -> None:
    """Raises if `error` came from such a build, whose exceptions have no type of their own."""
    frames = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    if any(own.co_name == "_build" and "triton" in Path(own.co_filename).parts for own in frames):
        raise InputError(
            "Tables on a GPU need a C compiler and Python's headers, with which Triton builds its "
            "launchers. Install them, as with `apt install gcc python3-dev`, or name a compiler in "
            f"CC. Triton said: {error}"
        ) from error
