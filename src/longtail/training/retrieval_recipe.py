"""What a run that recommends is made of, where its config leaves the choice open."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from longtail import rules
from longtail.core.table import Table
from longtail.data.events.batches import Sampling
from longtail.data.events.split import SplitLog
from longtail.models.design import HistoryDesign
from longtail.models.network import Network
from longtail.models.retrieval import RetrievalNetwork
from longtail.tasks.retrieval import Retrieval
from longtail.tasks.task import Objective
from longtail.training.config import RULES, Config
from longtail.training.recipe import SMALL_TABLES, Recipe, batch_size_for, plain_rule

_SMALL_EVENTS = 1 << 21  # for a last fit that doubles the time


def history_design(config: Config) -> HistoryDesign:
    dropout = 0.5 if config.dropout is None else config.dropout
    return HistoryDesign(
        length=config.history_length or 50, layers=config.layers or 1, dropout=dropout
    )


def retrieval_objective(config: Config) -> Retrieval:
    return Retrieval(config.temperature or 0.07, config.keep_seen)


@dataclass(frozen=True)
class RetrievalRecipe(Recipe):
    @classmethod
    def of_events(
        cls, config: Config, split: SplitLog, network: Network, distinct: Mapping[str, int]
    ) -> "RetrievalRecipe":
        weights = sum((own.rows or distinct[own.name]) * own.dim for own in network.tables())
        rows = int((split.kept - split.firsts).sum())
        averages = weights <= SMALL_TABLES and not config.no_average
        return cls(config, rows, 1, False, rows <= _SMALL_EVENTS, averages)

    @property
    def batch_size(self) -> int:
        return self.config.batch_size or min(batch_size_for(self.rows), 1024)

    @property
    def negatives(self) -> int:
        return self.config.negatives or 1024

    def most_epochs(self, validates: bool) -> int:
        return self.config.epochs or (100 if validates else 20)

    def sampling(self, network: RetrievalNetwork) -> Sampling:
        return Sampling(
            is_ordered=network.is_ordered,
            length=network.history.length,
            batch_size=self.batch_size,
            negatives=self.negatives,
        )

    def rule(self, network: Network, objective: Objective) -> rules.Rule:
        config = self.config
        return replace(
            plain_rule(config),
            lr=config.lr or RULES[config.rule][0],
            weight_decay=config.weight_decay or 0,
            average_power=self.average if self.averages_rows else None,
        )

    def tables(self, network: Network, objective: Objective) -> list[Table]:
        return network.tables()
