"""From files to a trained model, and from that to scores. The command is a thin layer over this."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longtail.training.config import Config
    from longtail.training.exporting import export
    from longtail.training.loop import train
    from longtail.training.predictor import Predictor

__all__ = ["Config", "Predictor", "export", "train"]

_HOMES = {"Config": "config", "Predictor": "predictor", "export": "exporting", "train": "loop"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `longtail --help` need not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
