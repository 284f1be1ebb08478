"""One step: the network over its tables, the task's loss, and both optimizers."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from longtail.data.feed.batches import Batch
from longtail.distributed.sharded import ShardedEmbeddings
from longtail.embeddings import Embeddings
from longtail.models.network import ROWS_PER_LOSS
from longtail.optim import ASGD
from longtail.training.dense_average import DenseAverage
from longtail.training.ranks.averaging import Averaging
from longtail.training.setup import Setup


class Learner:
    """On several ranks, building it and most of its methods are collective."""

    def __init__(self, setup: Setup, embeddings: Embeddings | ShardedEmbeddings) -> None:
        config, network, team, recipe = setup.config, setup.network, setup.team, setup.recipe
        self.device, self._objective, self._ranks = (
            embeddings.device,
            setup.run.objective,
            team.size,
        )
        self.network, self.embeddings = network.to(self.device), embeddings
        self._batches: tuple[Batch | None, Batch | None] = None, None
        # Among one host's CPUs ids arrive at once, so sending them early only costs a message.
        has_far_ranks = team.size > 1 and (setup.hosts.are_several or self.device.type != "cpu")
        if has_far_ranks or any(table.storage for table in embeddings.tables):
            embeddings.register_forward_hook(self._prefetch, with_kwargs=True)

        lr = recipe.dense_lr
        parameters = [{"params": list(network.parameters())}]  # A group may be empty.
        self.dense: torch.optim.Optimizer
        if config.dense_optimizer == "asgd":
            lr *= min(1, ROWS_PER_LOSS / recipe.batch_size)
            # Early stopping may end the run after any epoch, so the average starts in the first.
            t0 = recipe.rows // recipe.batch_size // 2
            self.dense = ASGD(parameters, lr, t0=t0, capturable=config.cuda_graph)
        else:
            self.dense = torch.optim.Adam(parameters, lr, fused=True, capturable=config.cuda_graph)

        self.averaging = Averaging(network, team, bool(config.compress), config.seed)
        self.objects: dict[str, Any] = {"model": network, "embeddings": embeddings}
        """What a checkpoint holds."""
        self.objects["dense"], self.average = self.dense, None
        if recipe.average is not None and not isinstance(self.dense, ASGD):
            self.objects["average"] = self.average = DenseAverage(network, recipe.average)

    def step(self, batch: Batch, upcoming: Batch | None = None) -> torch.Tensor:
        """Trains on a prepared batch that is on the device, and returns the sum of its losses."""
        outputs = self._run(self.averaging.module, batch, upcoming)
        loss = self._objective.batch_loss(outputs, batch)
        # Gradients are averaged over ranks, so this makes theirs the sum over the whole batch.
        torch.autograd.backward(loss / (ROWS_PER_LOSS / self._ranks))
        self.averaging.average_gradients()
        self.embeddings.optimizer.step()
        self.dense.step()
        self.embeddings.optimizer.zero_grad()
        self.dense.zero_grad()
        return loss.detach()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The model as it is judged and saved: its average, where it keeps one."""
        self.averaging.share_buffers()
        both = nn.ModuleList([self.network, self.embeddings]).eval()
        dense = self.dense if isinstance(self.dense, ASGD) else self.average
        with dense.averaged() if dense else nullcontext(), self.embeddings.averaged():
            yield
        both.train()

    def outputs(self, batch: Batch, upcoming: Batch | None) -> Tensor:
        return self._run(self.network, batch, upcoming)

    def _run(self, network: nn.Module, batch: Batch, upcoming: Batch | None) -> Tensor:
        self._batches = batch, upcoming
        return network(self.embeddings, batch)  # type: ignore[no-any-return]

    def _prefetch(self, _: object, args: Any, options: Any, __: object) -> None:
        """Right after a lookup, so that the next rows load while the network runs."""
        batch, upcoming = self._batches
        if batch is not None and upcoming is not None and args and args[0] is batch.ids:
            self.embeddings.prefetch(upcoming.ids, **options)
