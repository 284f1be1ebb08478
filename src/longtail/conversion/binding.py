"""A place in a model where a converted weight was a parameter, and its key in state dicts."""

from typing import Any

from torch import Tensor, nn

from longtail.conversion.modules import REPLACEMENTS
from longtail.conversion.weight import TableWeight

_BINDINGS = "_longtail_bindings"
_ORIGINALS = {new: old for old, new in REPLACEMENTS.items()}


class Binding:
    """The table's switch takes the parameter's place, and the weight becomes an attribute."""

    def __init__(self, module: nn.Module, name: str, weight: TableWeight) -> None:
        self.weight, self._name, self._switch = weight, name, f"{name}_switch"
        _replace_parameter(module, name, self._switch, weight.table.switch)
        vars(module)[name] = weight
        vars(module).setdefault(_BINDINGS, []).append(self)
        # By keys of their own: torch's handles would not follow a copy of the module.
        module._state_dict_hooks[self._switch] = self._save  # type: ignore[index]
        module._load_state_dict_pre_hooks[self._switch] = self._load  # type: ignore[index]
        if name == "weight" and type(module) in REPLACEMENTS:
            vars(module)["_table"], module.__class__ = weight.table, REPLACEMENTS[type(module)]

    def undo(self, module: Any) -> None:
        if self._name == "weight" and type(module) in _ORIGINALS:
            module.__class__ = _ORIGINALS[type(module)]
            del vars(module)["_table"]
        del module._state_dict_hooks[self._switch], module._load_state_dict_pre_hooks[self._switch]
        del vars(module)[self._name]
        vars(module).pop(_BINDINGS, None)
        _replace_parameter(module, self._switch, self._name, self.weight)

    def _save(self, module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
        table = self.weight.table
        del state[prefix + self._switch]
        if not table.embeddings._is_streamed:
            state[prefix + self._name] = table.embeddings._live_weights(table.index)

    def _load(self, state: dict[str, Any], prefix: str, *reports: Any) -> None:
        """`state` is torch's own copy, and `reports` end with its three lists of faults."""
        *_, missing, _, errors = reports
        table, key = self.weight.table, prefix + self._name
        state[prefix + self._switch] = table.switch
        if table.embeddings._is_streamed:
            return
        if key not in state:
            missing.append(key)
        elif not isinstance(values := state.pop(key), Tensor) or values.shape != table.shape:
            errors.append(f"size mismatch for {key}: give a tensor of shape {table.shape}.")
        else:
            table.load(values)


def bindings_of(module: nn.Module) -> list[Binding]:
    return list(vars(module).get(_BINDINGS, ()))


def _replace_parameter(module: nn.Module, old: str, new: str, parameter: nn.Parameter) -> None:
    """Keeps the order, by which an optimizer's state dict knows parameters."""
    items = [(new, parameter) if item[0] == old else item for item in module._parameters.items()]
    module._parameters.clear()
    module._parameters.update(items)
