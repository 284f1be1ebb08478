"""A package's names load on first use, so that `longtail --help` does not wait for torch."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any


def on_first_use(package: str, *homes: str) -> Callable[[str], Any]:
    """The package's `__getattr__`. It looks in `homes` in turn, so the light ones go first."""
    own = sys.modules[package]

    def find(name: str) -> Any:
        if name not in own.__all__:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if f".{name}" in homes:
            return import_module(f".{name}", package)
        modules = (import_module(home, package) for home in homes)
        vars(own)[name] = next(vars(home)[name] for home in modules if name in vars(home))
        return vars(own)[name]

    return find
