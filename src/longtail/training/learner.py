"""The tables, the dense model and their optimizers, built from a config."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from longtail import rules
from longtail.core.errors import InputError
from longtail.core.ids import Ids
from longtail.core.table import Table, Uniform
from longtail.data.batches import Batch
from longtail.data.schema import Feature, Schema
from longtail.embeddings import Embeddings
from longtail.optim import ASGD
from longtail.training.config import DENSE_OPTIMIZERS, RULES, Config
from longtail.training.predictor import build_model
from longtail.training.run import DENSE, Arrays, Design

_FIRST_VALUES = Uniform(-0.017, 0.017)  # a deviation of 0.01
_LINEAR, _LINEAR_LR = "_linear", 0.1
# The summed loss is divided by this, not by the batch's size, so that a row pulls as hard against
# weight decay in a batch of any size, and a short last batch takes no giant step.
_ROWS_PER_LOSS = 1024


def find_device(config: Config) -> torch.device:
    device = torch.device(config.device)
    if config.cuda_graph and device.type != "cuda":
        raise InputError("--cuda-graph needs a GPU. Add --device cuda, or leave it out.")
    if config.cuda_graph and not config.buckets:
        raise InputError(
            "--cuda-graph needs tables of a fixed size, as growing ones look ids up on the host. "
            "Add --buckets N."
        )
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        cause = f"PyTorch finds {torch.cuda.device_count()} GPUs"
        if torch.version.cuda is None:
            cause = "this build of PyTorch has no CUDA"
        raise InputError(f"--device {config.device} cannot be used: {cause}. Use --device cpu.")
    return device


def _damping(features: int) -> float:
    """Every feature moves the same logit, so many of them must each take smaller steps."""
    return min(1, 6 / features)


def make_rule(config: Config, features: int = 1, rows: int = 1) -> rules.Rule:
    """Weight decay acts at each use of a row, so it falls with `rows` to stay a fixed prior."""
    kind = rules.BY_NAME[config.rule]
    states = [field.name for field in fields(kind) if field.name.endswith("_dtype")]
    if config.state_dtype != "float32" and not states:
        raise InputError(f"--rule {config.rule} keeps no state. Leave out --state-dtype.")
    dtypes = dict.fromkeys(states, getattr(torch, config.state_dtype))
    lr, decay = RULES[config.rule]
    decay = decay * min(1, 60_000 / rows) if config.weight_decay is None else config.weight_decay
    return kind(config.lr or lr * _damping(features), weight_decay=decay, **dtypes)


class Learner:
    def __init__(
        self, config: Config, schema: Schema, design: Design, rows: int, batch_size: int
    ) -> None:
        assert schema.label is not None
        self.device = find_device(config)
        self._design, self._features = design, schema.features
        self._binary = schema.label.task == "binary"
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            self.model = build_model(schema, design).to(self.device)
        tables = [
            self._table(feature, design.dim, init=_FIRST_VALUES) for feature in self._features
        ]
        if self.model.has_linear_terms:
            # Inside the row, the decay that vectors need would shrink the linear terms too.
            linear_rule = rules.RowwiseAdagrad(_LINEAR_LR * _damping(len(tables)))
            linear = {"init": Uniform(0, 0), "rule": linear_rule}
            tables += [self._table(feature, 1, _LINEAR, **linear) for feature in self._features]
        rule = make_rule(config, len(self._features), rows)
        self.embeddings = Embeddings(tables, rule, seed=config.seed, device=self.device)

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

    def _table(self, feature: Feature, dim: int, suffix: str = "", **settings: Any) -> Table:
        name = feature.name + suffix
        return Table(
            name,
            dim,
            rows=feature.rows or self._design.buckets,
            features={name: feature.pooling},
            **settings,
        )

    def _forward(self, batch: Batch) -> torch.Tensor:
        ids = batch.ids
        if self.model.has_linear_terms:
            ids = Ids(
                (*ids.features, *(name + _LINEAR for name in ids.features)),
                torch.cat([ids.values, ids.values]),
                torch.cat([ids.offsets[:-1], ids.offsets + len(ids.values)]),
                None if ids.weights is None else torch.cat([ids.weights, ids.weights]),
            )
        outputs: torch.Tensor = self.model(self.embeddings(ids).pooled, batch.numbers)
        return outputs

    def step(self, batch: Batch) -> torch.Tensor:
        """Trains on a batch that is on the device, and returns the sum of its losses."""
        assert batch.labels is not None
        outputs, design = self._forward(batch), self._design
        if self._binary:
            logits = outputs + design.offset
            loss = functional.binary_cross_entropy_with_logits(
                logits, batch.labels, reduction="sum"
            )
        else:
            targets = (batch.labels - design.offset) / design.scale
            loss = functional.mse_loss(outputs, targets, reduction="sum")
        torch.autograd.backward(loss / _ROWS_PER_LOSS)
        self.embeddings.optimizer.step()
        self.dense.step()
        self.embeddings.optimizer.zero_grad()
        self.dense.zero_grad()
        return loss.detach()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The model as it is judged and saved: with ASGD, that is its average."""
        self.embeddings.eval()
        with self.dense.averaged() if isinstance(self.dense, ASGD) else nullcontext():
            yield
        self.embeddings.train()

    @torch.no_grad()
    def outputs(self, batch: Batch) -> np.ndarray:
        """Logits, or predicted labels."""
        return self._design.unscaled(self._forward(batch.to(self.device)).cpu().numpy())

    def weights(self) -> Iterator[tuple[str, Arrays]]:
        """The run's weight files, each as its name and its arrays."""
        yield DENSE, {name: value.cpu().numpy() for name, value in self.model.state_dict().items()}
        state = self.embeddings.state_dict()
        for feature in self._features:
            # Growing tables list their rows by id, so a feature's two tables line up.
            stem = f"tables.{feature.name}"
            keys = {
                "ids": f"{stem}.ids",
                "weight": f"{stem}.weight",
                "linear": f"{stem}{_LINEAR}.weight",
            }
            found = {name: state[key].cpu().numpy() for name, key in keys.items() if key in state}
            yield feature.name, found
