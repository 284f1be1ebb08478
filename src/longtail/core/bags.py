"""Reads the lists, arrays and tensors in which users hold a feature's ids."""

from collections.abc import Callable
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longtail.core.errors import InputError


def flatten_bags(bags: Any, what: str) -> tuple[Any, Tensor]:
    """Returns the items of all bags, end to end, and the length of each bag."""
    if isinstance(bags, np.ndarray) and bags.dtype == object:
        bags = bags.tolist()
    if isinstance(bags, Tensor) and bags.is_nested:
        if bags.ndim != 2:
            raise InputError(f"{what} are nested too deeply; give at most a list of lists.")
        if bags.layout != torch.jagged:
            return _flatten_list(list(bags.unbind()), what)
        return _jagged_values(bags)
    if isinstance(bags, Tensor | np.ndarray):
        if bags.ndim not in (1, 2):
            raise InputError(
                f"{what} have shape {tuple(bags.shape)}; give [batch] or [batch, ids a sample]."
            )
        length = bags.shape[1] if bags.ndim == 2 else 1
        device = bags.device if isinstance(bags, Tensor) else None
        return bags.reshape(-1), torch.full((bags.shape[0],), length, device=device)
    if not isinstance(bags, list | tuple | range):
        raise InputError(
            f"{what} are of type {type(bags).__name__}; "
            "give a list, a list of lists, an array or a tensor."
        )
    return _flatten_list(list(bags), what)


def _jagged_values(bags: Any) -> tuple[Tensor, Tensor]:
    """A narrowed jagged tensor has values between its bags, or around them, that are in none."""
    starts, lengths = bags.offsets()[:-1].long(), bags.lengths()
    lengths = (bags.offsets().diff() if lengths is None else lengths).long()
    gaps = (starts - lengths.cumsum(0) + lengths).repeat_interleave(lengths)
    return bags.values()[gaps + torch.arange(gaps.shape[0], device=gaps.device)], lengths


def per_value(function: Callable[[Tensor], Tensor], nested: Any) -> Tensor:
    """Applies a function of flat values to a jagged tensor, and keeps its raggedness."""
    if nested.layout != torch.jagged or nested.lengths() is not None:
        raise InputError(
            "These nested ids cannot be looked up; give a contiguous nested tensor with "
            "layout=torch.jagged."
        )
    return torch.nested.nested_tensor_from_jagged(function(nested.values()), nested.offsets())


def _flatten_list(bags: list[Any], what: str) -> tuple[Any, Tensor]:
    kinds = set(map(type, bags))
    if all(issubclass(kind, Number) for kind in kinds):
        return bags, torch.ones(len(bags), dtype=torch.int64)
    if kinds == {Tensor} and all(bag.ndim <= 1 for bag in bags):
        # An empty tensor is float32 unless told otherwise, and would make the others so.
        filled = [bag for bag in bags if bag.numel()]
        return torch.hstack(filled) if filled else [], torch.tensor([bag.numel() for bag in bags])
    if any(issubclass(kind, Tensor | np.ndarray) for kind in kinds):
        # numpy turns a mix of signed and unsigned integers into floats; Python's stay exact.
        bags = [bag.tolist() if isinstance(bag, Tensor | np.ndarray) else bag for bag in bags]
        return _flatten_list(bags, what)
    if not all(issubclass(kind, list | tuple | range) for kind in kinds):
        found = ", ".join(sorted(kind.__name__ for kind in kinds))
        raise InputError(
            f"{what} hold {found}; give one number for each sample, or one list for each sample."
        )
    return list(chain.from_iterable(bags)), torch.tensor(list(map(len, bags)))


def as_id_tensor(ids: Any, what: str) -> Tensor:
    """Converts to int64 without ever passing through floats, which would merge large ids."""
    if isinstance(ids, Tensor):
        if ids.numel() and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
            raise InputError(f"{what} are {ids.dtype}; give integers.")
        if ids.dtype != torch.uint64:
            return ids.long()
        ids = ids.cpu().numpy()
    try:
        array = np.asarray(ids)
    except ValueError:
        raise InputError(f"{what} are nested unevenly; give a flat list of integers.") from None
    if array.size and (array.dtype.kind not in "iu" or array.max() >= 2**63):
        raise InputError(
            f"{what} are not all integers from -2**63 to 2**63 - 1. Hash text to int64, and "
            "reinterpret unsigned 64-bit ids with .view('int64')."
        )
    return torch.from_numpy(array.astype(np.int64))


def as_weight_tensor(weights: Any, what: str) -> Tensor:
    if isinstance(weights, Tensor):
        return weights.float()
    try:
        return torch.from_numpy(np.array(weights, dtype=np.float32))
    except (TypeError, ValueError):
        raise InputError(f"{what} are not all numbers; give one number for each id.") from None
