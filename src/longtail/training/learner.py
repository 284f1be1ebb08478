"""One step: the network over its tables, the task's loss, and both optimizers."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from longtail.core.errors import InputError
from longtail.core.team import Team
from longtail.data.feed.batches import Batch
from longtail.distributed.sharded import ShardedEmbeddings
from longtail.embeddings import Embeddings
from longtail.models.network import Network
from longtail.optim import ASGD
from longtail.tasks.task import Task
from longtail.training.config import DENSE_OPTIMIZERS, Config
from longtail.training.ranks.averaging import Averaging

# The summed loss is divided by this, not by the batch's size, so that a row pulls as hard against
# weight decay in a batch of any size, and a short last batch takes no giant step.
_ROWS_PER_LOSS = 1024


class Learner:
    """On several ranks, building it and most of its methods are collective."""

    def __init__(
        self,
        config: Config,
        network: Network,
        task: Task,
        embeddings: Embeddings | ShardedEmbeddings,
        team: Team,
        rows: int,
        batch_size: int,
    ) -> None:
        self.device, self._task, self._ranks = embeddings.device, task, team.size
        self.network, self.embeddings = network.to(self.device), embeddings
        if team.size > 1 or any(table.storage for table in embeddings.tables):
            embeddings.register_forward_hook(self._prefetch, with_kwargs=True)

        lr, capturable = (
            config.dense_lr or DENSE_OPTIMIZERS[config.dense_optimizer],
            config.cuda_graph,
        )
        parameters = [{"params": list(network.parameters())}]  # A group may be empty.
        self.dense: torch.optim.Optimizer
        if config.dense_optimizer == "asgd":
            lr *= min(1, _ROWS_PER_LOSS / batch_size)
            # Early stopping may end the run after any epoch, so the average starts in the first.
            t0 = rows // batch_size // 2
            self.dense = ASGD(parameters, lr, t0=t0, capturable=capturable)
        else:
            self.dense = torch.optim.Adam(parameters, lr, fused=True, capturable=capturable)

        self.averaging = Averaging(network, team, bool(config.compress), config.seed)
        self.objects = {"model": network, "embeddings": embeddings, "dense": self.dense}
        """What a checkpoint holds."""

    def step(self, batch: Batch, upcoming: Batch | None = None) -> torch.Tensor:
        """Trains on a prepared batch that is on the device, and returns the sum of its losses."""
        outputs = self._run(self.averaging.module, batch, upcoming)
        loss = self._task.loss(outputs, batch.labels, batch.weights)
        # Gradients are averaged over ranks, so this makes theirs the sum over the whole batch.
        torch.autograd.backward(loss / (_ROWS_PER_LOSS / self._ranks))
        self.averaging.average_gradients()
        self.embeddings.optimizer.step()
        self.dense.step()
        self.embeddings.optimizer.zero_grad()
        self.dense.zero_grad()
        return loss.detach()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The model as it is judged and saved: with ASGD, that is its average."""
        self.averaging.share_buffers()
        both = nn.ModuleList([self.network, self.embeddings]).eval()
        with self.dense.averaged() if isinstance(self.dense, ASGD) else nullcontext():
            yield
        both.train()

    @torch.no_grad()
    def outputs(self, batch: Batch, upcoming: Batch | None) -> np.ndarray:
        """As the task links them."""
        return self._task.linked(self._run(self.network, batch, upcoming).cpu().numpy())

    def _run(self, network: nn.Module, batch: Batch, upcoming: Batch | None) -> Tensor:
        self._batches = batch, upcoming
        outputs: Tensor = network(self.embeddings, batch)
        if (shape := getattr(outputs, "shape", type(outputs))) != batch.labels.shape:
            wanted = ", ".join(["batch", *map(str, batch.labels.shape[1:])])
            raise InputError(
                f"The network gave {shape}. Make it give [{wanted}], a number a label."
            )
        return outputs

    def _prefetch(self, _: object, args: Any, options: Any, __: object) -> None:
        """Right after a lookup, so that the next rows load while the network runs."""
        batch, upcoming = self._batches
        if upcoming is not None and args and args[0] is batch.ids:
            self.embeddings.prefetch(upcoming.ids, **options)
