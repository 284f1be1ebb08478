"""Finds a model's embedding modules, and changes it only once their tables are ready."""

import contextlib
import functools
from collections.abc import Collection, Hashable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from longtail.conversion.binding import Binding, bindings_of
from longtail.conversion.table import ConvertedTable
from longtail.conversion.weight import bind, unbind
from longtail.core.errors import InputError
from longtail.core.storage import Storage
from longtail.core.table import DEFAULT_INIT, Uniform
from longtail.distributed.sharded import ShardedEmbeddings
from longtail.embeddings import Embeddings, adoption
from longtail.embeddings.adoption import TorchTable
from longtail.rules.rule import Rule

Model = TypeVar("Model", bound=nn.Module)

# Under one converted module, since a new child of a container would change what that does.
_CHILD = "longtail_embeddings"


def convert(
    model: nn.Module,
    rule: Rule | None,
    *,
    storage: Storage | Mapping[str, Storage | None] | None = None,
    exclude: Collection[str | nn.Module] = (),
    init: Uniform = DEFAULT_INIT,
    sharded: bool = False,
    **options: Any,
) -> Any:
    """Moves each `nn.Embedding` and `nn.EmbeddingBag` of `model` into a table, in place.

    Returns the `Embeddings` behind them all, whose optimizer trains them. A table has the name of
    the first module that holds its weight, as in `model.named_modules()`.

    Args:
        storage: For all tables, or a dict of it by table.
        exclude: Modules, or their names, that stay as they are, with all inside them and all that
            share a weight with them.
        init: The first values of modules on the meta device, which have none.
        sharded: Builds `ShardedEmbeddings`, from the weights of rank 0.
        options: For the constructor, such as `seed`, `device` or `plan`.
    """
    ties = _ties_of(model, exclude)
    modules = dict(own[0] for own in ties.values())
    weights = {name: module.weight for name, module in modules.items()}
    storages = storage if isinstance(storage, Mapping) else dict.fromkeys(weights, storage)
    if strays := [name for name in storages if name not in weights]:
        raise InputError(f"There is storage for {strays}, but the tables are {list(weights)}.")
    if "output_dtype" in options:
        raise InputError("Converted modules keep their dtype; change it with model.to(dtype).")
    tables = [
        adoption.table_like(name, weight, storage=storages.get(name), init=init)
        for name, weight in weights.items()
    ]
    kind = ShardedEmbeddings if sharded else Embeddings
    embeddings = kind(tables, rule, **{"device": adoption.device_for(weights), **options})
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(embeddings.close)
        _fill(embeddings, modules)
        converted = {
            tie: ConvertedTable(embeddings, index, rule is not None and weight.requires_grad)
            for index, (tie, weight) in enumerate(zip(ties, weights.values(), strict=True))
        }
        on_failure.pop_all()

    places = [
        (module, name, parameter, converted[tie])
        for module in model.modules()
        for name, parameter in module._parameters.items()
        if parameter is not None and (tie := adoption.tie_of(parameter)) in converted
    ]
    distinct = {id(parameter): (parameter, table) for *_, parameter, table in places}
    bound = {key: bind(*own) for key, own in distinct.items()}
    for module, name, parameter, _ in places:
        Binding(module, name, bound[id(parameter)])
    embeddings.stand_behind_model(
        watches_marker=not sharded
    )  # DDP writes to the marker's gradient.
    next(iter(modules.values())).add_module(_CHILD, embeddings.train(model.training))
    return embeddings


def revert(model: Model) -> Model:
    """Undoes `convert` in place: the modules are torch's again, with the weights that they learnt.

    The tables stay open until their `close()`.
    """
    places = [(module, own) for module in _modules_of(model) for own in bindings_of(module)]
    if not places:
        raise InputError(
            "This model has no converted modules; give the one that convert was given."
        )
    weights = {id(own.weight): own.weight for _, own in places}.values()
    values = {own: own.copy_of_weights() for own in dict.fromkeys(own.table for own in weights)}
    behind = {table.embeddings for table in values}
    for weight in weights:
        unbind(weight, values[weight.table])
    for module, binding in places:
        binding.undo(module)
    for module in list(model.modules()):
        for name in [name for name, child in module._modules.items() if child in behind]:
            del module._modules[name]
    return model


def _modules_of(model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise InputError(f"The model is a {type(model).__name__}; give an nn.Module.")
    return list(model.modules())


def _ties_of(
    model: nn.Module, exclude: Collection[str | nn.Module]
) -> dict[Hashable, list[tuple[str, TorchTable]]]:
    """The modules to convert, by the weight that they share."""
    known = _modules_of(model)
    named = dict(model.named_modules(remove_duplicate=False))
    if isinstance(exclude, str | nn.Module):
        exclude = [exclude]
    left_out = [named.get(own, own) if isinstance(own, str) else own for own in exclude]
    if strays := [own for own in left_out if own not in known]:
        raise InputError(
            f"exclude has {strays[0]!r}, which is not in the model; give its modules, or their "
            "names as in model.named_modules()."
        )
    staying = [own for own in left_out if isinstance(own, nn.Module)]
    kept_modules = {module for own in staying for module in own.modules()}
    kept_ties = {adoption.tie_of(weight) for own in staying for weight in own.parameters()}
    ties: dict[Hashable, list[tuple[str, TorchTable]]] = {}
    for name, module in model.named_modules():
        if not isinstance(module, TorchTable) or module in kept_modules or bindings_of(module):
            continue
        if (tie := adoption.tie_of(module.weight)) not in kept_ties:
            name = name or "weight"
            adoption.checked_module(name, module, f", or give exclude=[{name!r}]")
            _refuse_lost_effects(name, module.weight, model)
            ties.setdefault(tie, []).append((name, module))
    if not ties:
        raise InputError(
            "The model has no nn.Embedding or nn.EmbeddingBag left to convert; check exclude, and "
            "convert a model only once."
        )
    return ties


def _refuse_lost_effects(name: str, weight: torch.Tensor, model: nn.Module) -> None:
    cause = None
    if weight._backward_hooks or weight._post_accumulate_grad_hooks:
        cause = "its weight has a hook, and a table has no gradient to give it; remove that"
    elif not weight.is_meta and any(_overlap(weight, own) for own in model.parameters()):
        cause = "another parameter is a different view of its weight; use the weight itself there"
    if cause:
        raise InputError(
            f"Module {name!r} cannot become a table: {cause}, or give exclude=[{name!r}]."
        )


def _overlap(weight: torch.Tensor, other: torch.Tensor) -> bool:
    if type(other) is not nn.Parameter or other.layout != torch.strided or not other.numel():
        return False
    start, other_start = weight.data_ptr(), other.data_ptr()
    overlap = start < other_start + other.nbytes and other_start < start + weight.nbytes
    return overlap and adoption.tie_of(other) != adoption.tie_of(weight)


def _fill(embeddings: Embeddings | ShardedEmbeddings, modules: Mapping[str, TorchTable]) -> None:
    trained = {own.table.name for own in embeddings.local_shards() if own.step}
    if isinstance(embeddings, ShardedEmbeddings):
        trained = trained.union(*embeddings.comm.share(list(trained)))
    if lost := [name for name in modules if name in trained and not modules[name].weight.is_meta]:
        raise InputError(
            f"The folder of table {lost[0]!r} holds trained rows, which the model's weights would "
            "replace. Give SSD(..., fresh=True) to start from the model's, or build its embedding "
            "modules on the meta device to go on from the folder's."
        )
    for name, module in modules.items():
        if not module.weight.is_meta:
            adoption.in_pieces(module.weight, functools.partial(embeddings.write_rows, name))
        elif module.padding_idx is not None and name not in trained:
            zeros = torch.zeros(1, module.embedding_dim, device="cpu")
            embeddings.write_rows(name, [module.padding_idx], zeros)
