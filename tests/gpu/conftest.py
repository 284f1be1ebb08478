import contextlib
import warnings

import pytest
import torch


@pytest.fixture(params=["stand-in", pytest.param("card", marks=pytest.mark.gpu)])
def counting(request):
    """Runs a test on the stand-in and on a GPU. `with counting() as waits` lists the host's."""
    return request.getfixturevalue("gpu").counting if request.param == "stand-in" else _on_a_card


@contextlib.contextmanager
def _on_a_card():
    waits = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    synchronizing = (own for own in caught if "called a synchronizing" in str(own.message))
    waits += [f"{own.filename}:{own.lineno}" for own in synchronizing]
