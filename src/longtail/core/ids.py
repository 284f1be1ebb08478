"""A batch of ids for many features."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from longtail.core.bags import as_id_tensor, as_weight_tensor, flatten_bags
from longtail.core.errors import InputError


class Ids:
    """Jagged ids, feature after feature.

    Sample `b` of feature `f` holds `values[offsets[i]:offsets[i + 1]]`, where
    `i = f * batch_size + b`. `weights`, if given, has one factor for each id.
    """

    def __init__(
        self,
        features: Sequence[str],
        values: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
    ) -> None:
        if isinstance(features, str) or len(features) == 0 or len(set(features)) < len(features):
            raise InputError(f"Ids: features is {features!r}; give a list of distinct names.")
        _require_vector("values", values)
        _require_vector("offsets", offsets)
        if offsets.numel() == 0 or (offsets.numel() - 1) % len(features) != 0:
            raise InputError(
                f"Ids: {offsets.numel()} offsets do not fit {len(features)} features; give "
                "features * batch + 1 offsets, from 0 to the number of ids."
            )
        if weights is not None and not (
            isinstance(weights, Tensor)
            and weights.is_floating_point()
            and weights.shape == values.shape
        ):
            raise InputError(
                f"Ids: weights is {_describe(weights)}; give a floating-point tensor with one "
                f"weight for each of the {values.numel()} ids."
            )
        self.features = tuple(features)
        self.values = values
        self.offsets = offsets
        self.weights = weights

    @classmethod
    def from_dict(
        cls,
        ids: Mapping[str, Any],
        weights: Mapping[str, Any] | None = None,
        padding_id: int | Mapping[str, int | None] | None = None,
    ) -> "Ids":
        """Builds a batch from a list, a list of lists, or a 1-D, 2-D or jagged tensor a feature.

        `weights` has the same shapes, for any of the features; the others weigh 1. Ids equal to
        `padding_id` are left out: in every feature, or with a dict in those that it names.
        """
        weights = weights or {}
        if not ids:
            raise InputError("Ids.from_dict got no features; give a dict from feature to ids.")
        if strays := [feature for feature in weights if feature not in ids]:
            raise InputError(f"There are weights for {strays}, but no ids; check the names.")
        if isinstance(padding_id, Mapping) and (strays := [f for f in padding_id if f not in ids]):
            raise InputError(f"There is padding for {strays}, but no ids; check the names.")
        values, lengths = {}, {}
        for feature, bags in ids.items():
            what = f"The ids of feature {feature!r}"
            items, lengths[feature] = flatten_bags(bags, what)
            values[feature] = _flat(as_id_tensor(items, what), what)
        sizes = {feature: length.numel() for feature, length in lengths.items()}
        first, *others = sizes
        for feature in others:
            if sizes[feature] != sizes[first]:
                raise InputError(
                    f"Feature {first!r} has {sizes[first]} samples and {feature!r} has "
                    f"{sizes[feature]}; give every feature one entry a sample ([] for no ids)."
                )
        # Lists carry no device, so they follow the tensors beside them.
        device = next((part.device for part in values.values() if not part.is_cpu), None)
        all_values = torch.cat([part.to(device) for part in values.values()])
        all_lengths = torch.cat([part.to(device) for part in lengths.values()])
        offsets = _running_total(all_lengths)
        all_weights = None
        if weights:
            parts = [
                _feature_weights(feature, weights[feature], lengths[feature])
                if feature in weights
                else torch.ones(values[feature].numel(), device=all_values.device)
                for feature in ids
            ]
            all_weights = torch.cat([part.to(all_values.device) for part in parts])
        if padding_id is not None:
            by_feature = (
                padding_id if isinstance(padding_id, Mapping) else dict.fromkeys(ids, padding_id)
            )
            kept = torch.cat(
                [_is_kept(own.to(device), by_feature.get(name)) for name, own in values.items()]
            )
            offsets = _running_total(kept)[offsets]
            all_values = all_values[kept]
            all_weights = None if all_weights is None else all_weights[kept]
        return cls(list(ids), all_values, offsets, all_weights)

    @property
    def batch_size(self) -> int:
        return (self.offsets.numel() - 1) // len(self.features)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Ids":
        target = torch.device(device)
        return Ids(
            self.features,
            self.values.to(target, non_blocking=non_blocking),
            self.offsets.to(target, non_blocking=non_blocking),
            None if self.weights is None else self.weights.to(target, non_blocking=non_blocking),
        )

    def pin_memory(self) -> "Ids":
        """Called by `DataLoader(pin_memory=True)`."""
        weights = None if self.weights is None else self.weights.pin_memory()
        return Ids(self.features, self.values.pin_memory(), self.offsets.pin_memory(), weights)

    def __repr__(self) -> str:
        return (
            f"Ids(features={list(self.features)}, batch_size={self.batch_size}, "
            f"ids={self.values.numel()}, weighted={self.weights is not None})"
        )


def as_ids(batch: Any) -> Ids:
    """Accepts `Ids`, or TorchRec's `KeyedJaggedTensor`, which is known by its methods."""
    if isinstance(batch, Ids):
        return batch
    if not (hasattr(batch, "weights_or_none") and hasattr(batch, "keys")):
        raise InputError(
            f"Expected Ids or a KeyedJaggedTensor, and got a {type(batch).__name__}; "
            "build the batch with longtail.Ids.from_dict."
        )
    if hasattr(batch, "variable_stride_per_key") and batch.variable_stride_per_key():
        raise InputError(
            "This KeyedJaggedTensor has a batch size for each key; give every key the same one."
        )
    return Ids(batch.keys(), batch.values(), batch.offsets(), batch.weights_or_none())


def checked_padding_id(padding_id: Any) -> int | None:
    if padding_id is None:
        return None
    is_number = isinstance(padding_id, Real | Tensor) and padding_id % 1 == 0
    if not (is_number and -(2**63) <= int(padding_id) < 2**63):
        raise InputError(f"The padding id is {padding_id!r}; give an integer that fits int64.")
    return int(padding_id)


def with_padding_aside(ids: Ids, padding_id: int) -> Ids:
    """Moves the padding of a batch's one feature into a second, which lookups pass over.

    Dropping it would give shapes that depend on the data, for which a GPU's host has to wait.
    """
    values, count = ids.values.long(), ids.values.shape[0]
    kept = values != padding_id
    before = _running_total(kept)
    # Padding fills the end, from the back.
    spare = torch.arange(count - 1, -1, -1, device=values.device) + before[:-1]
    places = torch.where(kept, before[:-1], spare)
    # Offsets out of range stay so, for the lookup to refuse.
    starts = ids.offsets.to(values.device, torch.int64)
    inside = starts.clamp(0, count)
    offsets = torch.cat([before[inside] + (starts - inside), starts[-1:].expand(ids.batch_size)])
    if (weights := ids.weights) is not None:
        is_sent = places.is_cpu and weights.is_cuda
        beside = (places.pin_memory() if is_sent else places).to(
            weights.device, non_blocking=is_sent
        )
        weights = torch.empty_like(weights).scatter(0, beside, weights)
    return Ids(
        (*ids.features, "padding"),
        torch.empty_like(values).scatter_(0, places, values),
        offsets,
        weights,
    )


def _is_kept(ids: Tensor, padding_id: object) -> Tensor:
    checked = checked_padding_id(padding_id)
    return torch.ones_like(ids, dtype=torch.bool) if checked is None else ids != checked


def _feature_weights(feature: str, bags: Any, id_lengths: Tensor) -> Tensor:
    what = f"The weights of feature {feature!r}"
    items, lengths = flatten_bags(bags, what)
    if not torch.equal(lengths.to(id_lengths.device), id_lengths):
        raise InputError(f"{what} are not shaped like its ids; give one weight for each id.")
    return _flat(as_weight_tensor(items, what), what)


def _flat(items: Tensor, what: str) -> Tensor:
    if items.ndim != 1:
        raise InputError(f"{what} are nested too deeply; give at most a list of lists.")
    return items


def _running_total(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def _require_vector(name: str, tensor: object) -> None:
    if not (
        isinstance(tensor, Tensor)
        and tensor.ndim == 1
        and tensor.dtype in (torch.int64, torch.int32)
    ):
        raise InputError(
            f"Ids: {name} is {_describe(tensor)}; give a 1-D tensor of int64 or int32, "
            "or use Ids.from_dict."
        )


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"
