"""Tells whether a state dict comes from another kind of optimizer. torch would load it."""

from typing import Any

from torch.optim import Optimizer

from longtail.core.errors import InputError
from longtail.embeddings import EmbeddingOptimizer
from longtail.optim.combined import CombinedOptimizer

# Between them they tell torch's algorithms apart, and none is a recent addition.
_TELLING_SETTINGS = frozenset(
    (
        *("alpha", "amsgrad", "betas", "dampening", "etas", "lambd", "lr_decay"),
        *("momentum_decay", "ns_steps", "rho", "weight_decay"),
    )
)


def refuse_other_kind(name: str, optimizer: Optimizer, state: Any) -> None:
    """Any other fault of `state` is left to `load_state_dict`."""
    # The tables' optimizer checks its own state.
    if not isinstance(state, dict) or isinstance(optimizer, EmbeddingOptimizer):
        return
    members = optimizer.optimizers if isinstance(optimizer, CombinedOptimizer) else ()
    for member, part in zip(members, state.get("optimizers", ()), strict=False):
        refuse_other_kind(name, member, part)
    for own, saved in zip(optimizer.param_groups, state.get("param_groups", ()), strict=False):
        ours, theirs = (sorted(_TELLING_SETTINGS.intersection(group)) for group in (own, saved))
        if ours != theirs:
            raise InputError(
                f"{name!r} was saved from another kind of optimizer than "
                f"{type(optimizer).__name__}: one with the settings {theirs}, not {ours}. Build "
                f"the same kind, or leave {name!r} out to start it afresh."
            )
