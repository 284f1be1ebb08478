"""What a run that recommends is made of, where its config leaves the choice open."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from longtail import rules
from longtail.core.table import Table
from longtail.data.events.batches import Sampling
from longtail.data.events.split import SplitLog
from longtail.models.design import HistoryDesign
from longtail.models.network import Network, network_named
from longtail.models.retrieval import RetrievalNetwork
from longtail.tasks.retrieval import Retrieval
from longtail.tasks.task import Objective
from longtail.training.config import HISTORY_LENGTH, RULES, Config
from longtail.training.recipe import Recipe, plain_rule

_SMALL_EVENTS = 1 << 21  # for a last fit that doubles the time
_EVENTS_IN_ALL, _FEWEST_EPOCHS = 12_000_000, 5
_MOST_EPOCHS, _EPOCHS_WITHOUT_VALIDATION = 30, 20
_ADAGRAD_LR, _MOST_WEIGHTS_AVERAGED = 0.03, 1 << 26
_DIM, _SMALL_LOGS_DIM, _SMALL_LOGS_DECAY = 128, 256, 0.02
_FEW_EVENTS, _MANY_EVENTS = 200_000, 3_000_000


class _Usual(NamedTuple):
    temperature: float
    batch_size: int  # at most, since an epoch needs some dozens of steps
    negatives: int
    dropouts: tuple[float, float]  # up to `_FEW_EVENTS`, and from `_MANY_EVENTS` on
    adam_lr: float
    small_log: int
    """Up to so many events, rows are met many times over. They gain by width, if they decay."""


_ORDERED = _Usual(0.07, 1024, 1024, (0.5, 0.2), 2e-3, 400_000)
_UNORDERED = _Usual(0.085, 8192, 4096, (0, 0), 1e-2, 1_000_000)


def _usual(config: Config) -> _Usual:
    kind = network_named(config.model)
    assert issubclass(kind, RetrievalNetwork)
    return _ORDERED if kind.is_ordered else _UNORDERED


def dim_for(config: Config, events: int) -> int:
    return config.dim or (_SMALL_LOGS_DIM if events <= _usual(config).small_log else _DIM)


def history_design(config: Config, events: int) -> HistoryDesign:
    usual = np.interp(np.log(events), np.log([_FEW_EVENTS, _MANY_EVENTS]), _usual(config).dropouts)
    return HistoryDesign(
        length=config.history_length or HISTORY_LENGTH,
        layers=config.layers or 1,
        dropout=round(float(usual), 2) if config.dropout is None else config.dropout,
    )


def retrieval_objective(config: Config) -> Retrieval:
    return Retrieval(config.temperature or _usual(config).temperature, config.keep_seen)


@dataclass(frozen=True)
class RetrievalRecipe(Recipe):
    @classmethod
    def of_events(
        cls, config: Config, split: SplitLog, network: Network, distinct: Mapping[str, int]
    ) -> "RetrievalRecipe":
        weights = sum((own.rows or distinct[own.name]) * own.dim for own in network.tables())
        rows = int((split.kept - split.firsts).sum())
        averages = weights <= _MOST_WEIGHTS_AVERAGED and not config.no_average
        return cls(config, rows, 1, False, rows <= _SMALL_EVENTS, averages)

    @property
    def batch_size(self) -> int:
        size = max(32, 1 << (self.rows // 64).bit_length())
        return self.config.batch_size or min(size, _usual(self.config).batch_size)

    @property
    def negatives(self) -> int:
        return self.config.negatives or _usual(self.config).negatives

    def most_epochs(self, validates: bool) -> int:
        """A large log has taught most of what it can within a few passes."""
        most = _MOST_EPOCHS if validates else _EPOCHS_WITHOUT_VALIDATION
        return self.config.epochs or min(max(_EVENTS_IN_ALL // self.rows, _FEWEST_EPOCHS), most)

    @property
    def dense_lr(self) -> float:
        if self.config.dense_optimizer == "adam":
            return self.config.dense_lr or _usual(self.config).adam_lr
        return super().dense_lr

    def sampling(self, network: RetrievalNetwork) -> Sampling:
        return Sampling(
            is_ordered=network.is_ordered,
            length=network.history.length,
            batch_size=self.batch_size,
            negatives=self.negatives,
        )

    def rule(self, network: Network, objective: Objective) -> rules.Rule:
        config, rule = self.config, plain_rule(self.config)
        lr, decay = RULES[config.rule][0], 0.0
        if isinstance(rule, rules.Adagrad):
            is_small = self.earlier_rows + self.rows <= _usual(config).small_log
            lr, decay = _ADAGRAD_LR, _SMALL_LOGS_DECAY * is_small
        return replace(
            rule,
            lr=config.lr or lr,
            weight_decay=decay if config.weight_decay is None else config.weight_decay,
            average_power=self.average if self.averages_rows else None,
        )

    def tables(self, network: Network, objective: Objective) -> list[Table]:
        return network.tables()
