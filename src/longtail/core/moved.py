"""Keeps the first release's names for modules that have moved, and that programs may import."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVED = {
    "longtail.data.options": "longtail.data.formats.reading",
    "longtail.training.exporting": "longtail.runs.exporting",
    "longtail.training.loop": "longtail.training.driver",
    "longtail.training.predictor": "longtail.serving.predictor",
    "longtail.training.progress": "longtail.core.progress",
    "longtail.training.scoring": "longtail.serving.scoring",
}


class MovedModules:
    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, _: ModuleSpec) -> None: ...

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_MOVED[module.__name__])
