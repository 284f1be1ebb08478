import pytest


@pytest.fixture(autouse=True)
def _two_threads(threads):
    """Large calls are shared out here, though the other tests may have one thread."""
    threads(2)
