import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="test every rule with every dtype")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
