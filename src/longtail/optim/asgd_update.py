"""ASGD's arithmetic, written once for every mode.

The scalars (`step`, `eta`, `mu`) are either Python floats that a batch of parameters shares, or
vectors with an entry for each parameter, which are never read on the host. Stepping one tensor
at a time is the same code on lists of one.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import Parameter

Scalars: TypeAlias = float | Tensor
# One number for a whole list of tensors, or a 0-dim tensor for each of them.
Factors: TypeAlias = float | list[Tensor]


class Entry(NamedTuple):
    """A parameter with its gradient and state."""

    param: Tensor
    grad: Tensor
    ax: Tensor
    step: Tensor
    eta: Tensor
    mu: Tensor


def update(
    entries: Sequence[Entry], group: Mapping[str, Any], *, read_scalars: bool, veto: Tensor | None
) -> None:
    """Step the entries of one param group in place. `read_scalars` allows `Tensor.item()`."""
    lr = group["lr"]
    if isinstance(lr, Tensor):
        lr = lr.item() if read_scalars else lr.reshape(())

    batches: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        # A parameter that missed a gradient is at another step, and so in another batch.
        scalars = (entry.step.item(), entry.eta.item(), entry.mu.item()) if read_scalars else None
        batches.setdefault((entry.param.device, entry.param.dtype, scalars), []).append(entry)
    for batch in batches.values():
        if veto is None:
            _update_batch(batch, group, lr, read_scalars)
        else:
            _update_unless(veto != 0, batch, group, lr)


def _update_unless(
    skips: Tensor, batch: list[Entry], group: Mapping[str, Any], lr: Scalars
) -> None:
    """With no gradient and an `eta` and a `mu` of 0, only the scalars change, and they go back."""
    scalars = [own for entry in batch for own in (entry.eta, entry.mu, entry.step)]
    before = torch.stack(scalars).view(-1, 3)
    used = torch.cat([before[:, :2].masked_fill(skips, 0), before[:, 2:]], dim=1)
    copies = [
        entry._replace(grad=entry.grad.masked_fill(skips, 0), eta=eta, mu=mu, step=step)
        for entry, (eta, mu, step) in zip(batch, used, strict=True)
    ]
    _update_batch(copies, group, lr, read_scalars=False)
    _store(scalars, torch.where(skips, before, used).view(-1))


def _update_batch(
    batch: list[Entry], group: Mapping[str, Any], lr: Scalars, read_scalars: bool
) -> None:
    params, grads, axs, steps, etas, mus = (list(column) for column in zip(*batch, strict=True))
    if params[0].is_complex():
        params, grads, axs = ([torch.view_as_real(t) for t in ts] for ts in (params, grads, axs))

    eta, mu = (s[0].item() if read_scalars else _operands(s, axs[0].dtype) for s in (etas, mus))
    foreach = group["foreach"]
    # A CPU has no launches to save, and one tensor at a time keeps the temporaries small.
    if foreach or (foreach is None and not params[0].is_cpu):
        _descend_and_average(params, grads, axs, eta, mu, group)
    else:
        for i in range(len(batch)):
            _descend_and_average(
                [params[i]], [grads[i]], [axs[i]], _pick(eta, i), _pick(mu, i), group
            )

    if isinstance(lr, Tensor):
        # A 0-dim tensor on the host mixes with any device's, without a transfer.
        lr = lr.to(lr.device if lr.is_cpu else steps[0].device, steps[0].dtype)
    step = (steps[0].item() if read_scalars else torch.stack(steps)) + 1
    _store(steps, step)
    _store(etas, lr / (1 + group["lambd"] * lr * step) ** group["alpha"])
    _store(mus, 1 / _at_least_one(step - group["t0"]))


def _descend_and_average(
    params: list[Tensor],
    grads: list[Tensor],
    axs: list[Tensor],
    eta: Factors,
    mu: Factors,
    group: Mapping[str, Any],
) -> None:
    """`p = p (1 - lambd eta) - eta (±grad + weight_decay p)`, then `ax += mu (p - ax)`."""
    dtype = axs[0].dtype
    narrow = params[0].dtype != dtype
    weights = params
    if narrow:
        weights, grads = ([t.to(dtype) for t in ts] for ts in (params, grads))

    sign = -1.0 if group["maximize"] else 1.0
    # `lambd` is more weight decay. In place it needs no temporary; added to the gradient it
    # needs no pass of its own, which with tensor factors is a kernel launch for each parameter.
    if isinstance(eta, list) or group["weight_decay"] != 0:
        decay = sign * (group["weight_decay"] + group["lambd"])
        grads = list(torch._foreach_add(grads, _operands(weights, dtype), alpha=decay))
    else:
        torch._foreach_mul_(weights, 1 - group["lambd"] * eta)
    _add_scaled(weights, grads, eta, -sign)

    if narrow:
        _copy(params, weights)
    del weights, grads  # Frees the temporaries for the average to reuse.
    _move_toward(axs, params, mu)


def _operands(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The tensors in `dtype`; copies if autograd will keep them, since steps work in place."""
    if tensors[0].dtype == dtype and not torch.is_grad_enabled():
        return tensors
    return [tensor.to(dtype, copy=True) for tensor in tensors]


def _pick(factors: Factors, index: int) -> Factors:
    return [factors[index]] if isinstance(factors, list) else factors


def _add_scaled(targets: list[Tensor], terms: list[Tensor], factors: Factors, sign: float) -> None:
    if isinstance(factors, list):
        torch._foreach_addcmul_(targets, terms, factors, value=sign)
    else:
        torch._foreach_add_(targets, terms, alpha=sign * factors)


def _move_toward(targets: list[Tensor], ends: list[Tensor], factors: Factors) -> None:
    if not isinstance(factors, list) and factors == 1:
        _copy(targets, ends)
    else:
        torch._foreach_lerp_(targets, _operands(ends, targets[0].dtype), factors)


def _at_least_one(value: Scalars) -> Scalars:
    return value.clamp(min=1) if isinstance(value, Tensor) else max(value, 1)


def _store(state: list[Tensor], value: Scalars) -> None:
    if isinstance(value, Tensor):
        _copy(state, list(value.unbind()))
    else:
        for scalar in state:
            scalar.fill_(value)


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    # The foreach copy has no derivative, and subclasses such as DTensor do not implement it.
    if torch.is_grad_enabled() or any(type(t) not in (Tensor, Parameter) for t in targets):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
    else:
        torch._foreach_copy_(targets, sources)
