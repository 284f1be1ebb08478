"""A place in a model where a converted weight was a parameter, and its key in state dicts."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _WrappedHook

from longtail.conversion.modules import REPLACEMENTS
from longtail.conversion.weight import TableWeight
from longtail.embeddings.adoption import TorchTable
from longtail.embeddings.parts import BINDINGS

_ORIGINALS = {new: old for old, new in REPLACEMENTS.items()}


class Binding:
    """The table's switch takes the parameter's place, and the weight becomes an attribute."""

    def __init__(self, module: nn.Module, name: str, weight: TableWeight) -> None:
        self.weight, self._name, self._switch = weight, name, f"{name}_switch"
        _replace_parameter(module, name, self._switch, weight.table.switch)
        vars(module)[name] = weight
        vars(module).setdefault(BINDINGS, []).append(self)
        # By keys of their own: torch's handles would not follow a copy of the module.
        for hooks, hook in zip(
            _hooks_of(module),
            (self._settle, self._save, _WrappedHook(self._load, module)),
            strict=True,
        ):
            hooks[self._switch] = hook
        # DDP would wait for a sparse gradient of the switch.
        self._was_sparse = isinstance(module, TorchTable) and module.sparse
        if self._was_sparse:
            vars(module)["sparse"] = False
        if name == "weight" and type(module) in REPLACEMENTS:
            vars(module)["_table"], module.__class__ = weight.table, REPLACEMENTS[type(module)]

    def undo(self, module: Any) -> None:
        if self._name == "weight" and type(module) in _ORIGINALS:
            module.__class__ = _ORIGINALS[type(module)]
            del vars(module)["_table"]
        if self._was_sparse:
            module.sparse = True
        for hooks in _hooks_of(module):
            del hooks[self._switch]
        vars(module).pop(BINDINGS, None)
        if self._is_replaced(module):
            del module._parameters[self._switch]
        else:
            del vars(module)[self._name]
            _replace_parameter(module, self._switch, self._name, self.weight)

    def _settle(self, module: nn.Module, *_: object) -> None:
        """Tying the weight a second time makes it a parameter again."""
        if module._parameters.get(self._name) is self.weight:
            vars(module)[self._name] = module._parameters.pop(self._name)

    def _is_replaced(self, module: nn.Module) -> bool:
        """By a parameter of the user's, as when a layer is untied. torch then sees to that."""
        self._settle(module)
        return self._name in module._parameters

    def _save(self, module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
        table = self.weight.table
        del state[prefix + self._switch]
        if not (self._is_replaced(module) or table.embeddings.is_streamed):
            state[prefix + self._name] = table.embeddings.live_weights(table.index)

    def _load(self, module: nn.Module, state: dict[str, Any], prefix: str, *reports: Any) -> None:
        """`state` is torch's own copy, and `reports` end with its three lists of faults."""
        *_, missing, _, errors = reports
        table, key = self.weight.table, prefix + self._name
        state[prefix + self._switch] = table.switch
        if self._is_replaced(module) or table.embeddings.is_streamed:
            return
        if key not in state:
            missing.append(key)
        elif not isinstance(values := state.pop(key), Tensor) or values.shape != table.shape:
            errors.append(f"size mismatch for {key}: give a tensor of shape {table.shape}.")
        else:
            table.load(values)


def bindings_of(module: nn.Module) -> list[Binding]:
    return list(vars(module).get(BINDINGS, ()))


def _hooks_of(module: nn.Module) -> list[Any]:
    return [
        module._state_dict_pre_hooks,
        module._state_dict_hooks,
        module._load_state_dict_pre_hooks,
    ]


def _replace_parameter(module: nn.Module, old: str, new: str, parameter: nn.Parameter) -> None:
    """Keeps the order, by which an optimizer's state dict knows parameters."""
    items = [(new, parameter) if item[0] == old else item for item in module._parameters.items()]
    module._parameters.clear()
    module._parameters.update(items)
