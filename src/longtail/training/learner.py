"""The tables, the dense model and their optimizers, built from a config."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from longtail import rules
from longtail.core.errors import StorageError
from longtail.core.ids import Ids
from longtail.data.batches import Batch
from longtail.distributed.powersgd import PowerSGD
from longtail.distributed.sharded import ShardedEmbeddings
from longtail.embeddings import Embeddings
from longtail.optim import ASGD
from longtail.training.config import DENSE_OPTIMIZERS, Config
from longtail.training.devices import find_device
from longtail.training.gathering import Gatherer
from longtail.training.placement import Placement
from longtail.training.predictor import build_model
from longtail.training.recipe import LINEAR, make_tables
from longtail.training.run import DENSE, Run
from longtail.training.team import Team
from longtail.training.weights import Shapes, WeightFile

# The summed loss is divided by this, not by the batch's size, so that a row pulls as hard against
# weight decay in a batch of any size, and a short last batch takes no giant step.
_ROWS_PER_LOSS = 1024


class Learner:
    """On several ranks, building it and most of its methods are collective."""

    def __init__(
        self,
        config: Config,
        run: Run,
        rule: rules.Rule,
        placement: Placement,
        team: Team,
        rows: int,
        batch_size: int,
    ) -> None:
        self.device = find_device(config, team.size)
        self._design, self._features, self._ranks = run.design, run.schema.features, team.size
        self._binary = config.task == "binary"
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            self.model = build_model(run.schema, run.design).to(self.device)
        tables = placement.applied(list(make_tables(run)))
        self._of_ids = {t.name for t, feature in make_tables(run).items() if feature.rows is None}
        self._prefetches = bool(placement.on_ssd) or team.size > 1
        self.embeddings: Embeddings | ShardedEmbeddings
        if placement.plan is None:
            self.embeddings = Embeddings(tables, rule, seed=config.seed, device=self.device)
        else:
            self.embeddings = ShardedEmbeddings(
                tables, rule, plan=placement.plan, seed=config.seed, device=self.device
            )

        lr = config.dense_lr or DENSE_OPTIMIZERS[config.dense_optimizer]
        parameters, capturable = self.model.parameters(), config.cuda_graph
        self.dense: torch.optim.Optimizer
        if config.dense_optimizer == "asgd":
            lr *= min(1, _ROWS_PER_LOSS / batch_size)
            # Early stopping may end the run after any epoch, so the average starts in the first.
            t0 = rows // batch_size // 2
            self.dense = ASGD(parameters, lr, t0=t0, capturable=capturable)
        else:
            self.dense = torch.optim.Adam(parameters, lr, fused=True, capturable=capturable)

        self.objects: dict[str, Any] = {
            "model": self.model,
            "embeddings": self.embeddings,
            "dense": self.dense,
        }
        """What a checkpoint holds."""
        self._network: torch.nn.Module = self.model
        self._powersgd: PowerSGD | None = None
        if config.compress:
            self._network = DistributedDataParallel(self.model)
            self._powersgd = PowerSGD(seed=config.seed).attach(self._network)
            self.objects["powersgd"] = self._powersgd

    def prepared(self, batch: Batch) -> Batch:
        """The batch with ids for the linear terms too. Any thread may call this."""
        if not self.model.has_linear_terms:
            return batch
        ids, offsets = batch.ids, batch.ids.offsets.numpy()
        # In numpy, since torch would start a second pool of threads for the caller's.
        doubled = Ids(
            (*ids.features, *(name + LINEAR for name in ids.features)),
            torch.from_numpy(np.tile(ids.values.numpy(), 2)),
            torch.from_numpy(np.concatenate([offsets[:-1], offsets + len(ids.values)])),
            None if ids.weights is None else torch.from_numpy(np.tile(ids.weights.numpy(), 2)),
        )
        return replace(batch, ids=doubled)

    def _look_up(self, batch: Batch, upcoming: Batch | None) -> torch.Tensor:
        pooled: torch.Tensor = self.embeddings(batch.ids).pooled
        if upcoming is not None and self._prefetches:
            self.embeddings.prefetch(upcoming.ids)
        return pooled

    def step(self, batch: Batch, upcoming: Batch | None = None) -> torch.Tensor:
        """Trains on a prepared batch that is on the device, and returns the sum of its losses."""
        outputs = self._network(self._look_up(batch, upcoming), batch.numbers)
        design = self._design
        if self._binary:
            logits = outputs + design.offset
            loss = functional.binary_cross_entropy_with_logits(
                logits, batch.labels, reduction="sum"
            )
        else:
            targets = (batch.labels - design.offset) / design.scale
            loss = functional.mse_loss(outputs, targets, reduction="sum")
        # Gradients are averaged over ranks, so this makes theirs the sum over the whole batch.
        torch.autograd.backward(loss / (_ROWS_PER_LOSS / self._ranks))
        if self._ranks > 1 and self._powersgd is None:
            self._average_dense_gradients()
        self.embeddings.optimizer.step()
        self.dense.step()
        self.embeddings.optimizer.zero_grad()
        self.dense.zero_grad()
        return loss.detach()

    def _average_dense_gradients(self) -> None:
        """DDP would rearrange its buckets after a first step, so a resumed run's sums would round
        differently."""
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(flat)
        parts = torch.split(flat / self._ranks, [gradient.numel() for gradient in gradients])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view_as(gradient))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The model as it is judged and saved: with ASGD, that is its average."""
        self.embeddings.eval()
        with self.dense.averaged() if isinstance(self.dense, ASGD) else nullcontext():
            yield
        self.embeddings.train()

    @torch.no_grad()
    def outputs(self, batch: Batch, upcoming: Batch | None) -> np.ndarray:
        """Logits, or predicted labels."""
        outputs = self.model(self._look_up(batch, upcoming), batch.numbers)
        return self._design.unscaled(outputs.cpu().numpy())

    def bytes_in_memory(self) -> int:
        """Of this rank's tables of ids, with their indexes and their cache."""
        return sum(
            shard.stats().bytes
            for shard in self.embeddings.local_shards()
            if shard.table.name in self._of_ids
        )

    def compression(self) -> dict[str, float]:
        """The dense gradients' bytes over those that were sent for them."""
        if self._powersgd is None:
            return {}
        stats = self._powersgd.stats()
        return {"compression": stats["total_bytes_before"] / stats["total_bytes_after"]}

    def weights(self, gatherer: Gatherer) -> Iterator[WeightFile]:
        dense = {name: value.cpu().numpy() for name, value in self.model.state_dict().items()}
        yield WeightFile.of(DENSE, dense)
        for feature in self._features:
            fixed = feature.rows or self._design.buckets
            rows = fixed or gatherer.learnt(feature.name)
            shapes: Shapes = {"weight": (np.dtype(np.float32), (rows, self._design.dim))}
            if not fixed:
                shapes["ids"] = np.dtype(np.int64), (rows,)
            if self.model.has_linear_terms:
                shapes["linear"] = np.dtype(np.float32), (rows, 1)
            yield WeightFile(feature.name, shapes, _pieces(gatherer, feature.name, shapes))

    def close(self) -> None:
        with suppress(StorageError):  # the live rows are about to be removed
            self.embeddings.close()


def _pieces(gatherer: Gatherer, table: str, shapes: Shapes) -> Iterator[tuple[str, np.ndarray]]:
    """A feature's two tables learn the same ids, so in that order their rows line up."""
    for ids, weights in gatherer.rows(table):
        yield "weight", weights
        if "ids" in shapes:
            yield "ids", ids
    if "linear" in shapes:
        yield from (("linear", weights) for _, weights in gatherer.rows(table + LINEAR))
