import pytest
import torch


@pytest.fixture(autouse=True)
def _two_threads():
    """Large calls are shared out here, though the other tests may have one thread."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(before, 2))
    yield
    torch.set_num_threads(before)
