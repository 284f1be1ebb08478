"""Gradient clipping that sees the tables."""

import torch
from torch import Tensor, nn

from longtail.core.errors import InputError
from longtail.core.settings import is_number
from longtail.embeddings.base import TableModule
from longtail.embeddings.parts import refuse_part


@torch.compiler.disable  # type: ignore[untyped-decorator]
@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scales the dense and the tables' gradients together, to a 2-norm of at most `max_norm`.

    Returns the norm before scaling. Under a `GradScaler`, call `unscale_` on every optimizer first.
    """
    if not isinstance(model, nn.Module):
        raise InputError(
            f"clip_grad_norm_ got a {type(model).__name__}; give the model itself, because its "
            "parameters do not lead to its tables."
        )
    if not (max_norm == float("inf") or (is_number(max_norm) and max_norm >= 0)):
        raise InputError(f"max_norm is {max_norm!r}; give a number that is not negative.")
    refuse_part(model, "The model to clip")
    engines = [module._engine for module in model.modules() if isinstance(module, TableModule)]
    markers = {id(engine.pending.marker) for engine in engines}
    grads = [p.grad for p in model.parameters() if p.grad is not None and id(p) not in markers]
    stored = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
    norms = [torch.nn.utils.get_total_norm(stored)] if stored else []
    clipped = []
    for engine in engines:
        if waiting := engine.pending.waiting():
            norm = engine.squared_norm(waiting).sqrt()
            norms.append(norm * engine.pending.scale()[0].abs())
            clipped.append(engine.pending)
    if not norms:
        return torch.tensor(0.0)
    device = norms[-1].device
    total = torch.stack([norm.to(device, torch.float64) for norm in norms]).norm().float()
    factor = (max_norm / (total + 1e-6)).clamp(max=1)
    for grad in grads:
        grad.mul_(factor.to(grad.device))
    for pending in clipped:
        pending.rescale(factor)
    return total  # type: ignore[no-any-return]
