"""What a converted module's `weight` becomes, so that no code is left with a dead copy of it.

The parameter itself changes its class, so lists, optimizers and other layers that hold it follow.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map

from longtail.conversion.table import ConvertedTable
from longtail.core.errors import InputError

_PROPERTIES_WITH_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_METHODS_WITHOUT_VALUES = {
    *("__len__", "dim", "element_size", "get_device", "is_complex", "is_floating_point", "size"),
    *("ndimension", "nelement", "numel", "new_empty", "new_full", "new_ones", "new_zeros"),
    *("stride", "is_contiguous", "storage_offset"),
}
_CHANGES = {
    *("__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__"),
    *("__ifloordiv__", "__imod__", "__ipow__", "register_hook"),
    "register_post_accumulate_grad_hook",
}
_LEAVE_OUT = "leave the module out with convert(..., exclude=[...])"


class TableWeight(nn.Parameter):
    """Reading it looks up every row, with a gradient. Changing it is an error."""

    table: ConvertedTable

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _call(function, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TableWeight({self.table.name!r}, shape={self.table.shape})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "TableWeight":
        return memo.setdefault(id(self), _new_weight(copy.deepcopy(self.table, memo)))  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_weight, (self.table,)


class _Snapshot(Tensor):
    """A view of a copy of the rows. A change to it would be lost, so it is an error too."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _call(function, args, kwargs or {})


def bind(parameter: Any, table: ConvertedTable) -> TableWeight:
    """Frees the parameter's values, and makes it stand for the table."""
    if parameter.is_meta:
        torch.utils.swap_tensors(parameter, nn.Parameter(torch.empty(0, device="cpu")))  # type: ignore[no-untyped-call]
    # What gets past `__torch_function__` finds NaN, and has its gradient refused.
    parameter.grad = None
    parameter.data = table.switch.detach().new_full((), math.nan).expand(table.shape)
    parameter.requires_grad_(True)
    parameter.refusal = parameter.register_hook(_refuse_gradient)
    parameter.__class__, parameter.table = TableWeight, table
    return parameter  # type: ignore[no-any-return]


def unbind(weight: Any, values: Tensor) -> None:
    """Makes it a plain parameter again."""
    weight.__class__ = nn.Parameter
    vars(weight).pop("refusal").remove()
    weight.data = values
    weight.requires_grad_(vars(weight).pop("table").switch.requires_grad)


def _new_weight(table: ConvertedTable) -> TableWeight:
    return bind(nn.Parameter(torch.empty(0, device="cpu")), table)


def _refuse_gradient(_: Tensor) -> None:
    raise InputError(
        "A converted module's weight went to code, such as an autograd.Function, whose gradient "
        f"cannot reach the table. Give that code weight.clone(), or {_LEAVE_OUT}."
    )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    attribute = function.__self__.__name__ if name in ("__get__", "__set__") else None
    if args and isinstance(args[0], TableWeight):
        table = args[0].table
        if name == "requires_grad_" or attribute in ("requires_grad", "grad"):
            result = function(table.switch, *args[1:], **kwargs)
            return args[0] if name == "requires_grad_" else None if attribute == "grad" else result
        if name in _METHODS_WITHOUT_VALUES or (
            name == "__get__" and attribute not in _PROPERTIES_WITH_VALUES
        ):
            blank = table.switch.detach().new_empty(()).expand(table.shape)
            return function(blank, *args[1:], **kwargs)
        if name == "__getitem__" and (rows := _indexed(table, args[1])) is not None:
            return rows
    if attribute == "_base":  # The compiler follows these to the end.
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args)
    if function in _LOOKUPS and isinstance(args[1], TableWeight):
        return _LOOKUPS[function](*args, **kwargs)
    _refuse_changes(name, args, kwargs)
    return _on_copies(function, args, kwargs)


def _indexed(table: ConvertedTable, index: object) -> Tensor | None:
    """Reads only the rows that a simple index names. Where torch gives a view, so does this."""
    count = table.shape[0]
    if isinstance(index, slice) and (span := range(count)[index]).step > 0:
        return table.rows_in(span).as_subclass(_Snapshot)
    if type(index) is int:
        index = torch.tensor(index, device="cpu")
    if not (type(index) is Tensor and index.dtype in (torch.int64, torch.int32)):
        return None
    rows = table.embedding(torch.where(index < 0, index.long() + count, index), None)
    return rows if index.ndim else rows.as_subclass(_Snapshot)


def _refuse_changes(name: str, args: Any, kwargs: dict[str, Any]) -> None:
    changed = [kwargs.get("out")]
    if name in _CHANGES or (name.endswith("_") and name[-2:] != "__") or kwargs.get("inplace"):
        changed.append(args[0] if args else kwargs.get("tensor"))  # `nn.init` uses the keyword.
    if any(isinstance(own, TableWeight | _Snapshot) for own in tree_leaves(changed)):
        raise InputError(
            f"{name} cannot change a converted module's weight, whose rows are in a table. Do that "
            f"before convert or to a clone(), set rows with embeddings.write_rows, or {_LEAVE_OUT}."
        )


def _on_copies(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    copies = set()

    def plain(item: Any) -> Any:
        if not isinstance(item, TableWeight | _Snapshot):
            return item
        rows = item.table.all_rows() if isinstance(item, TableWeight) else item.as_subclass(Tensor)
        copies.add(rows.untyped_storage().data_ptr())
        return rows

    def guarded(item: Any) -> Any:
        if isinstance(item, np.ndarray) and item.base is not None:
            item.flags.writeable = False
        is_dense = type(item) is Tensor and item.layout == torch.strided
        is_view = is_dense and item.untyped_storage().data_ptr() in copies
        return item.as_subclass(_Snapshot) if is_view else item

    with torch._C.DisableTorchFunctionSubclass():
        args, kwargs = tree_map(plain, (args, kwargs))
    result = function(*args, **kwargs)
    is_many = type(result) in (tuple, list) and function is not Tensor.tolist
    return type(result)(map(guarded, result)) if is_many else guarded(result)


def _table_of(weight: TableWeight, options: dict[str, Any]) -> tuple[ConvertedTable, int | None]:
    """And the padding's id, which torch may count from the end."""
    table, padding = weight.table, options.get("padding_idx")
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        raise InputError(
            f"Table {table.name!r} has no max_norm or scale_grad_by_freq; drop them, or "
            f"{_LEAVE_OUT}."
        )
    return table, padding + table.shape[0] if padding is not None and padding < 0 else padding


def _embedding(ids: Tensor, weight: TableWeight, **options: Any) -> Tensor:
    table, padding = _table_of(weight, options)
    return table.embedding(ids, padding)


def _embedding_bag(ids: Tensor, weight: TableWeight, **options: Any) -> Tensor:
    table, padding = _table_of(weight, options)
    names = "offsets", "per_sample_weights", "mode", "include_last_offset"
    offsets, weights, mode, has_last = (options[name] for name in names)
    return table.embedding_bag(ids, offsets, weights, mode, has_last, padding)


# A subclass's own `forward` ends in these, and so reads only the rows that it asks for.
_LOOKUPS: dict[object, Callable[..., Tensor]] = {
    functional.embedding: _embedding,
    functional.embedding_bag: _embedding_bag,
}
