"""Keeps the ranks' copies of the network alike."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from longtail.core.team import Team
from longtail.distributed.powersgd.hook import PowerSGD
from longtail.distributed.transport import Transport


class Averaging:
    """Its methods are collective. Steps call `module` in the network's place."""

    def __init__(self, network: nn.Module, team: Team, compress: bool, seed: int) -> None:
        self._network, self._team, self.module = network, team, network
        self.objects: dict[str, PowerSGD] = {}
        """What a checkpoint holds."""
        if compress and list(network.parameters()):
            self.module = DistributedDataParallel(network)
            self.objects["powersgd"] = PowerSGD(seed=seed).attach(self.module)

    def average_gradients(self) -> None:
        """DDP rearranges its buckets after a first step, so a resumed run would round otherwise."""
        if self._team.size == 1 or self.objects:
            return
        if learning := [own for own in self._network.parameters() if own.grad is not None]:
            flat = torch.cat([own.grad.flatten() for own in learning if own.grad is not None])
            Transport(dist.group.WORLD, flat.device).add_up(flat)
            parts = flat.div_(self._team.size).split_with_sizes([own.numel() for own in learning])
            for parameter, part in zip(learning, parts, strict=True):
                parameter.grad = part.view_as(parameter)

    def share_buffers(self) -> None:
        """Rank 0's are the ones that are saved."""
        for buffer in self._network.buffers() if self._team.size > 1 else ():
            dist.broadcast(buffer, 0)

    def compression(self) -> dict[str, float]:
        """The dense gradients' bytes over those that were sent for them."""
        if not self.objects:
            return {}
        stats = self.objects["powersgd"].stats()
        return {"compression": stats["total_bytes_before"] / stats["total_bytes_after"]}
