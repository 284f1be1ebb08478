"""The objects given to `save` and `load`: their state apart from tables, and their tables."""

import json
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer

from longtail.checkpoint import files, manifest, tree
from longtail.checkpoint.manifest import SavedState
from longtail.checkpoint.optimizers import refuse_other_kind
from longtail.core.errors import InputError
from longtail.embeddings.base import TableModule
from longtail.embeddings.parts import refuse_part


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state_dict: Any, /) -> Any: ...


class Member:
    """One named object. Its keys and paths leave out DDP's and `torch.compile`'s wrappers.

    Its `modules` must be `streamed` while its state is taken or restored.
    """

    def __init__(self, name: str, target: Any) -> None:
        self.name, self._target = name, target
        self.modules: dict[str, TableModule] = {}
        if isinstance(target, nn.Module):
            refuse_part(target, f"The checkpoint's {name!r}")
            while (inner := _wrapped(self._target)) is not None:
                self._target = self._target.get_submodule(inner)
            self.modules = {
                self._unwrapped(path): module
                for path, module in self._target.named_modules(remove_duplicate=False)
                if isinstance(module, TableModule)
            }

    def outline(self) -> tuple[str, dict[str, list[str]]]:
        """What every rank must have alike: the name, and the tables of each embedding module."""
        tables = {path: [t.name for t in module.tables] for path, module in self.modules.items()}
        return self.name, tables

    def state(self) -> Any:
        return self._renamed(self._target.state_dict(), self._unwrapped)

    def restore(self, state: Any) -> None:
        if isinstance(self._target, Optimizer):
            refuse_other_kind(self.name, self._target, state)
        if self._has_wrappers():
            own = self._target.state_dict()
            keys = {self._unwrapped(key): key for key in (*_metadata(own), *own)}
            state = self._renamed(state, lambda key: keys.get(key, key))
        self._target.load_state_dict(state)

    def _has_wrappers(self) -> bool:
        return isinstance(self._target, nn.Module) and any(map(_wrapped, self._target.modules()))

    def _renamed(self, state: Any, rename: Callable[[str], str]) -> Any:
        if not self._has_wrappers():
            return state
        renamed = OrderedDict((rename(key), value) for key, value in state.items())
        vars(renamed)["_metadata"] = {rename(key): item for key, item in _metadata(state).items()}
        return renamed

    def _unwrapped(self, key: str) -> str:
        module, kept = self._target, []
        for step in key.split("."):
            if module is None or step != _wrapped(module):
                kept.append(step)
            module = None if module is None else module._modules.get(step)
        return ".".join(kept)


def _wrapped(module: nn.Module) -> str | None:
    """If `module` is a wrapper, the name under which it keeps the module inside it."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    # Importing the compiler takes seconds, and nothing is compiled unless it has been imported.
    compiler = sys.modules.get("torch._dynamo.eval_frame")
    if compiler is not None and isinstance(module, compiler.OptimizedModule):
        return "_orig_mod"
    return None


def _metadata(state: Any) -> Mapping[str, Any]:
    return getattr(state, "_metadata", None) or {}


def members_of(objects: object, method: str) -> list[Member]:
    example = "such as {'model': model, 'dense': optimizer}"
    if not isinstance(objects, Mapping) or not objects:
        given = (
            "an empty dict" if isinstance(objects, Mapping) else f"of type {type(objects).__name__}"
        )
        raise InputError(f"The objects are {given}; give a dict of them by name, {example}.")
    for name, target in objects.items():
        if not isinstance(name, str):
            raise InputError(f"An object's name is {name!r}; give text, {example}.")
        if isinstance(target, type):
            raise InputError(f"{name!r} is the class {target.__name__}; give an object of it.")
        if not callable(getattr(target, method, None)):
            raise InputError(
                f"{name!r} is of type {type(target).__name__}, which has no {method}(). Give a "
                "model or optimizer itself, and keep plain values in an object with state_dict() "
                "and load_state_dict()."
            )
    return [Member(name, target) for name, target in objects.items()]


def write_state(folder: Path, stem: str, state: Any, where: str) -> SavedState:
    nodes, tensors = tree.encode(state, where)
    return SavedState(
        files.write(folder / f"{stem}.json", [json.dumps(nodes, allow_nan=False).encode()]),
        files.write_tensors(folder / f"{stem}.safetensors", tensors) if tensors else None,
    )


def read_state(folder: Path, saved: SavedState) -> Any:
    files.verify(folder, saved.tree)
    tensors = {}
    if saved.tensors is not None:
        files.verify(folder, saved.tensors)
        tensors = files.read_tensors(folder / saved.tensors.name)
    path = folder / saved.tree.name
    try:
        return tree.decode(manifest.read_json(path), tensors)
    except (KeyError, TypeError, ValueError) as error:
        raise files.damaged(path, f"has a bad entry ({error})") from error
