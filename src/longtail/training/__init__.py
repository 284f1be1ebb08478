"""From files to a run. `trainer` holds the loop, and `driver` sets everything up around it."""

from typing import TYPE_CHECKING

from longtail.core.lazy import on_first_use

if TYPE_CHECKING:
    from longtail.runs.applying import apply
    from longtail.runs.exporting import export
    from longtail.serving import Predictor
    from longtail.training.config import Config
    from longtail.training.driver import train
else:
    __getattr__ = on_first_use(
        __name__, ".config", "..runs.applying", "..runs.exporting", "..serving", ".driver"
    )

__all__ = ["Config", "Predictor", "apply", "export", "train"]
