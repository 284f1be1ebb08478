"""Describes `nn.Embedding` and `nn.EmbeddingBag` modules as tables."""

import warnings
from collections.abc import Mapping
from typing import cast

from torch import nn

from longtail.core.errors import InputError
from longtail.core.layout import WEIGHT_DTYPES
from longtail.core.table import Pooling, Table


def table_like(name: str, module: nn.Module, features: Mapping[str, Pooling] | None) -> Table:
    def refuse(cause: str) -> InputError:
        return InputError(f"Module {name!r} cannot become a table: {cause}.")

    if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
        raise refuse(f"it is a {type(module).__name__}; give an nn.Embedding or nn.EmbeddingBag")
    pooling = module.mode if isinstance(module, nn.EmbeddingBag) else None
    if pooling == "max":
        raise refuse("tables pool by 'sum' or 'mean'; take the maximum of a sequence feature")
    if module.max_norm is not None:
        raise refuse("it limits norms in forward; unset its max_norm and give that to the rule")
    if module.scale_grad_by_freq:
        raise refuse("no rule scales gradients by frequency; unset scale_grad_by_freq")
    if module.weight.dtype not in WEIGHT_DTYPES:
        raise refuse(f"its weights are {module.weight.dtype}; convert it with .float()")
    if module.padding_idx is not None:
        warnings.warn(
            f"Module {name!r} has padding_idx={module.padding_idx}, but a table has no padding "
            f"row. Build its batches with Ids.from_dict(..., padding_id={module.padding_idx}).",
            stacklevel=3,
        )
    return Table(
        name,
        module.embedding_dim,
        rows=module.num_embeddings,
        features={name: cast(Pooling, pooling)} if features is None else features,
        dtype=module.weight.dtype,
        trainable=module.weight.requires_grad,
    )
