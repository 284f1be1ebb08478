"""PowerSGD as a DDP communication hook: its settings and its collectives."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket
from torch.amp.grad_scaler import GradScaler
from torch.futures import Future

from longtail.core.errors import InputError
from longtail.core.settings import is_count
from longtail.distributed.powersgd.ddp import checked_ddp, gradients_in, managed_parameters
from longtail.distributed.powersgd.low_rank import Matrix, average_compressed
from longtail.distributed.powersgd.saved import STATS, VERSION, check_saved, saved_generator


class PowerSGD:
    """Send DDP's dense gradients as low-rank factors (Vogels, Karimireddy and Jaggi, 2019).

    A parameter is read as a matrix, with its first dimension as the rows. Each rank does::

        M = gradient + error
        P = orthonormalize(mean over ranks of M Q)
        error = M - P Pᵀ M
        Q = mean over ranks of Mᵀ P
        gradient = P Qᵀ

    So what is not sent in one step is kept for the next. A step in which a gradient is not finite
    on some rank gives one that is not finite on every rank, and changes no error and no `Q`.

    Args:
        matrix_rank: The number of columns of `P` and `Q`. More are more exact, and cost bytes.
        start_step: How many steps are averaged exactly before compression starts. A step is a
            backward pass outside `no_sync()`.
        seed: Seeds the hook's own generator, from which `Q` is drawn. The same on every rank.
        warm_start: Start from the last step's `Q`. Otherwise each step draws it afresh.
        min_compression: A matrix that would shrink by less than this factor is sent as it is, as
            every vector is.
    """

    def __init__(
        self,
        matrix_rank: int = 2,
        start_step: int = 10,
        seed: int = 0,
        *,
        warm_start: bool = True,
        min_compression: float = 2.0,
    ) -> None:
        self._matrix_rank = _integer("matrix_rank", matrix_rank, least=1)
        self._start_step = _integer("start_step", start_step, least=0)
        self._seed = _integer("seed", seed, least=0)
        if not isinstance(warm_start, bool):
            raise InputError(f"warm_start must be True or False, not {warm_start!r}.")
        if not (isinstance(min_compression, int | float) and 1 <= min_compression < math.inf):
            raise InputError(
                f"min_compression must be a finite number of at least 1, not {min_compression!r}."
            )
        self._warm_start = warm_start
        self._min_compression = float(min_compression)
        self._generator = torch.Generator("cpu").manual_seed(self._seed)
        self._stats = dict.fromkeys(STATS, 0)
        self._loaded_early: Mapping[str, Any] | None = None

        # Set by attach().
        self._group: dist.ProcessGroup | None = None
        self._device = torch.device("cpu")
        self._scaler: GradScaler | None = None
        self._may_be_unused = False
        self._names: dict[Tensor, str] = {}
        self._matrices: dict[str, Matrix] = {}

        # The backward pass in progress.
        self._gradients: dict[Tensor, Tensor] = {}
        self._waiting: list[tuple[Future[Tensor], Tensor]] = []

    def attach(self, ddp_model: nn.Module, *, scaler: GradScaler | None = None) -> Self:
        """Register the hook, before the first backward pass, and return self. Collective.

        Args:
            ddp_model: A `DistributedDataParallel`, compiled or not.
            scaler: The `GradScaler` that scales the loss, if any. With it, the kept errors keep
                their true size when the scale changes.
        """
        if self._group is not None:
            raise InputError("This PowerSGD is already attached. Make a new one for each model.")
        if scaler is not None and not isinstance(scaler, GradScaler):
            raise InputError(f"scaler must be a torch.amp.GradScaler, not {type(scaler).__name__}.")
        ddp = checked_ddp(ddp_model)
        params = managed_parameters(ddp)
        self._device = next(iter(params.values())).device
        self._check_ranks_agree(ddp.process_group)

        sparse = {
            module.weight
            for module in ddp.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        }
        self._names = {param: name for name, param in params.items()}
        self._matrices = {
            name: Matrix.zeros(param, self._matrix_rank)
            for name, param in params.items()
            if param.requires_grad and param not in sparse and self._worth_compressing(param)
        }
        if self._loaded_early is not None:
            self._load(self._loaded_early, ddp.process_group)
            self._loaded_early = None
        ddp.register_comm_hook(self, PowerSGD._hook)
        self._group = ddp.process_group
        self._scaler = scaler
        self._may_be_unused = ddp.find_unused_parameters or ddp.static_graph
        return self

    def stats(self) -> dict[str, int]:
        """Count `steps`, and the bytes that this rank hands to all-reduce.

        `bytes_before` and `bytes_after` are the last step's, without and with compression.
        `total_bytes_before` and `total_bytes_after` add up all steps.
        """
        return dict(self._stats)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state, on the CPU. Collective: **call it on every rank**.

        It holds the errors of all ranks, so any one rank's is enough to resume from.
        """
        if self._group is None:
            raise InputError("This PowerSGD has no state yet. Call attach(ddp_model) first.")
        matrices = self._matrices.items()
        return {
            "version": VERSION,
            "stats": self.stats(),
            "generator": self._generator.get_state(),
            "factors": {name: matrix.factor.to("cpu", copy=True) for name, matrix in matrices},
            "errors": {name: _gather(matrix.error, self._group) for name, matrix in matrices},
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from a state dict, which every rank must load. The settings stay as they are.

        On as many ranks as saved it, each takes its own error. Otherwise each takes their mean,
        which is all that the result depends on. Before `attach`, loading is put off until then.
        """
        if self._group is None:
            self._loaded_early = state_dict
        else:
            self._load(state_dict, self._group)

    def _worth_compressing(self, param: Tensor) -> bool:
        if param.ndim < 2 or param.numel() == 0:
            return False
        factors = (len(param) + param.numel() // len(param)) * self._matrix_rank
        dtype = torch.promote_types(param.dtype, torch.float32)
        return factors * dtype.itemsize * self._min_compression <= param.nbytes

    def _check_ranks_agree(self, group: dist.ProcessGroup) -> None:
        settings = {
            "matrix_rank": self._matrix_rank,
            "start_step": self._start_step,
            "seed": self._seed,
            "warm_start": self._warm_start,
            "min_compression": hash(self._min_compression),
        }
        gathered = _gather(torch.tensor(list(settings.values()), device=self._device), group)
        for name, values in zip(settings, gathered.T, strict=True):
            if differing := (values != values[0]).nonzero().flatten().tolist():
                raise InputError(
                    f"PowerSGD's {name} differs between rank 0 and rank {differing[0]}. "
                    "Give every rank the same settings."
                )

    def _hook(self, bucket: GradBucket) -> Future[Tensor]:
        """Hold the buckets until the last one, then average them all at once.

        Collectives therefore come from the thread that runs backward, at one point in it, and are
        laid out by parameter. DDP rearranges its buckets after the first step, and where a value
        lies in an all-reduce decides the order of its sum.
        """
        if bucket.index() == 0:  # Drops what a backward pass that raised left behind.
            self._gradients, self._waiting = {}, []
        future: Future[Tensor] = Future(
            devices=None if self._device.type == "cpu" else [self._device]
        )
        self._gradients.update(gradients_in(bucket))
        self._waiting.append((future, bucket.buffer()))
        if bucket.is_last():
            with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
                self._step()
            for waiting, buffer in self._waiting:
                waiting.set_result(buffer)
            self._gradients, self._waiting = {}, []
        return future

    def _step(self) -> None:
        stats = self._stats
        compressing = stats["steps"] >= self._start_step
        stats["bytes_before"] = stats["bytes_after"] = 0
        matrices, gradients, others = [], [], []
        for param, name in self._names.items():
            gradient = self._gradients.get(param)
            if gradient is None:
                continue
            if gradient.is_sparse:
                dist.all_reduce(gradient.div_(dist.get_world_size(self._group)), group=self._group)
                continue
            stats["bytes_before"] += gradient.nbytes
            if compressing and name in self._matrices:
                matrices.append(self._matrices[name])
                gradients.append(gradient)
            else:
                others.append(gradient)

        if matrices:
            average_compressed(
                matrices,
                gradients,
                others,
                average=self._average,
                generator=self._generator,
                warm_start=self._warm_start,
                loss_scale=self._loss_scale(),
                may_be_unused=self._may_be_unused,
            )
        else:
            for other, mean in zip(others, self._average(others), strict=True):
                other.copy_(mean)
        stats["steps"] += 1
        stats["total_bytes_before"] += stats["bytes_before"]
        stats["total_bytes_after"] += stats["bytes_after"]

    def _loss_scale(self) -> Tensor | None:
        if self._scaler is None or not self._scaler.is_enabled():
            return None
        # get_scale() would make the host wait for the device.
        return self._scaler.scale(torch.ones(1, dtype=torch.float32, device=self._device))

    def _average(self, tensors: list[Tensor]) -> list[Tensor]:
        """The mean of each tensor over the ranks, from one all-reduce for each dtype."""
        by_dtype = defaultdict(list)
        for tensor in tensors:
            by_dtype[tensor.dtype].append(tensor.flatten())
        means = {}
        for dtype, parts in by_dtype.items():
            # Dividing first keeps a sum of narrow values from overflowing.
            message = torch.cat(parts).div_(dist.get_world_size(self._group))
            dist.all_reduce(message, group=self._group)
            self._stats["bytes_after"] += message.nbytes
            means[dtype] = iter(message.split_with_sizes([len(part) for part in parts]))
        return [next(means[tensor.dtype]).view(tensor.shape) for tensor in tensors]

    def _load(self, saved: Mapping[str, Any], group: dist.ProcessGroup) -> None:
        """Check everything before changing anything."""
        check_saved(saved, self._matrices)
        self._generator = saved_generator(saved)
        self._stats = {name: int(saved["stats"][name]) for name in STATS}
        for name, matrix in self._matrices.items():
            errors = saved["errors"][name].detach()
            same_ranks = len(errors) == group.size()
            matrix.error.copy_(errors[group.rank()] if same_ranks else errors.mean(dim=0))
            if self._warm_start:
                matrix.factor.copy_(saved["factors"][name].detach())


def _integer(name: str, value: Any, *, least: int) -> int:
    if not is_count(value, least):
        raise InputError(f"{name} must be an integer from {least} to 2**63 - 1, not {value!r}.")
    return int(value)


def _gather(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank's tensor, stacked on the CPU."""
    stacked = tensor.new_empty(group.size(), *tensor.shape)
    dist.all_gather(list(stacked.unbind()), tensor, group=group)
    return stacked.cpu()
