"""What a run is made of where its config leaves the choice to the data."""

import math
from dataclasses import dataclass, field, fields, replace

import numpy as np
import torch

from longtail import rules
from longtail.core.errors import InputError
from longtail.core.progress import Progress
from longtail.core.table import Table
from longtail.core.team import Team
from longtail.data.feed.dataset import Dataset
from longtail.data.feed.id_counts import count_ids
from longtail.data.feed.surveying import Input
from longtail.data.schema.columns import BINS, Schema
from longtail.models.design import Design, HistoryDesign
from longtail.models.network import ROWS_PER_LOSS, Network, damping, network_named
from longtail.runs.run import Run, TableFile
from longtail.tasks.task import Objective
from longtail.training.config import DENSE_OPTIMIZERS, RULES, VALID_FRACTION, Config

_ADAGRAD = 0.2, 0.22  # its rate, and its `eps` against the summed loss, which tames first steps
_UNAVERAGED = 0.35  # of a rate, where no average evens out the steps' noise
_PRIOR_GROWTH = 0.85
_EPOCHS, _EPOCHS_WITHOUT_VALIDATION = 30, 3
_AVERAGE, _LEAST_COUNT = 2.0, 2
_SMALL_WORDS = 1 << 25  # of parsed rows, for a last fit that doubles the time
SMALL_TABLES = 1 << 24  # weights, for averages that double them, and are copied to be judged


@dataclass(frozen=True)
class Recipe:
    """It follows from the settings and the first round, so a resumed run has the same one."""

    config: Config
    rows: int
    terms: float
    """How many vectors a row has. Each of a libsvm row's terms counts."""
    is_legacy: bool
    is_small: bool
    averages_rows: bool
    earlier_rows: int = field(default=0, kw_only=True)
    """Those of the runs that this one goes on from. A prior stands against them all."""

    @classmethod
    def of(cls, config: Config, data: Dataset, network: Network) -> "Recipe":
        schema, chunks = data.estimates.schema, data.rounds[0].train
        terms = float(len(schema.features))
        if len(data.spool.layout.weighted) and not schema.is_legacy:
            lengths = next(data.spool.windows(chunks)).lengths().mean(axis=1)
            terms += (
                lengths[np.isin(data.spool.layout.jagged, data.spool.layout.weighted)] - 1
            ).sum()
        words = sum(int(chunk.bounds[-1] - chunk.bounds[0]) for chunk in chunks)
        is_small = words <= _SMALL_WORDS and data.rounds[0].is_last and not schema.is_legacy
        rows, tables = data.estimates.rows, network.tables()
        room = SMALL_TABLES - sum((table.rows or 0) * (table.dim + 1) for table in tables)
        ids = 2 * words  # at most
        width = max((table.dim + 4 for table in tables if table.rows is None), default=0)
        if is_small and ids * width > room:
            counts = count_ids(data.spool, chunks, schema.features, rows, Progress(), Team())
            ids = sum(count.distinct for count in counts.values())
        averages = is_small and ids * width <= room and not config.no_average
        return cls(config, rows, max(float(terms), 1), schema.is_legacy, is_small, averages)

    @property
    def batch_size(self) -> int:
        return self.config.batch_size or batch_size_for(self.rows)

    @property
    def dense_lr(self) -> float:
        """A small run has few steps, and its average evens out their noise."""
        is_bolder = self.averages_rows and self.config.dense_optimizer == "adam"
        return self.config.dense_lr or DENSE_OPTIMIZERS[self.config.dense_optimizer] * (
            1 + is_bolder
        )

    @property
    def average(self) -> float | None:
        """Of the network. The rows follow if they are few enough."""
        return None if self.is_legacy or self.config.no_average else _AVERAGE

    @property
    def least_count(self) -> int:
        """Of an id that the network sees. Counting needs all the rows before the first step."""
        return (self.config.min_count or _LEAST_COUNT) if self.is_small else 1

    @property
    def refits(self) -> bool:
        """Files that were given for validation may be a user's test, so they are never fitted.
        After --init no later run would see the held-out rows, however many they are."""
        config = self.config
        return (self.is_small or bool(config.init)) and not (config.no_refit or config.valid)

    def most_epochs(self, validates: bool) -> int:
        return self.config.epochs or (_EPOCHS if validates else _EPOCHS_WITHOUT_VALIDATION)

    def rule(self, network: Network, objective: Objective) -> rules.Rule:
        config, rule = self.config, plain_rule(self.config)
        lr, decay = RULES[config.rule]
        if self.is_legacy:  # Its decay acted at each use, so it fell with the rows.
            decay *= min(1, 60_000 / (self.earlier_rows + self.rows))
            decay = decay if config.weight_decay is None else config.weight_decay
            return replace(rule, lr=config.lr or lr * damping(self.terms), weight_decay=decay)
        if isinstance(rule, rules.Adagrad):
            lr, eps = _ADAGRAD
            rule = replace(rule, eps=eps / ROWS_PER_LOSS)
        elif not self.averages_rows:
            lr /= _UNAVERAGED  # The other rules' rates were chosen with no average.
        rule = self._adapted(
            replace(rule, lr=lr, prior_precision=network.prior, prior_steps=1), objective
        )
        if config.prior is not None:
            prior, steps = config.prior / ROWS_PER_LOSS, rule.prior_steps
            rule = replace(
                rule, prior_precision=prior or None, prior_steps=steps if prior else None
            )
        return replace(rule, lr=config.lr or rule.lr, weight_decay=config.weight_decay or 0)

    def tables(self, network: Network, objective: Objective) -> list[Table]:
        """A table's own rule is adapted as the run's is, if it has a prior."""
        return [
            replace(table, rule=self._adapted(rule, objective))
            if isinstance(rule := table.rule, rules.Rule) and rule.prior_precision is not None
            else table
            for table in network.tables()
        ]

    def _adapted(self, rule: rules.Rule, objective: Objective) -> rules.Rule:
        """From a rule for two features and the log-loss. More features each explain less."""
        assert rule.prior_precision is not None
        precision = (
            rule.prior_precision * objective.stiffness * max(1, self.terms / 2) ** _PRIOR_GROWTH
        )
        return replace(
            rule,
            lr=rule.lr * damping(self.terms) * (1 if self.averages_rows else _UNAVERAGED),
            prior_precision=precision / ROWS_PER_LOSS,
            prior_steps=math.ceil((self.earlier_rows + self.rows) / self.batch_size),
            average_power=self.average if self.averages_rows else None,
        )


def plain_rule(config: Config) -> rules.Rule:
    """With none of the settings that depend on the data."""
    kind = rules.BY_NAME[config.rule]
    states = [own.name for own in fields(kind) if own.name.endswith("_dtype")]
    if config.state_dtype != "float32" and not states:
        raise InputError(f"--rule {config.rule} keeps no state. Leave out --state-dtype.")
    return kind(0.0, **dict.fromkeys(states, getattr(torch, config.state_dtype)))


def batch_size_for(rows: int) -> int:
    """Small data needs enough steps in an epoch, and large data fewer."""
    return 4096 if rows > 4_000_000 else min(1024, max(16, 1 << (rows // 64).bit_length() >> 1))


def make_input(config: Config) -> Input:
    choose_targets = config.target_chooser()
    assert choose_targets is not None
    return Input(
        files=config.files,
        valid=config.valid,
        valid_fraction=VALID_FRACTION if config.valid_fraction is None else config.valid_fraction,
        valid_last=config.valid_last,
        reading=config,
        choose_targets=choose_targets,
        roles=config.roles,
        bins=BINS if config.bins is None else config.bins,
        seed=config.seed,
        joins=config.join,
        order_by=config.order_by,
        valid_after=config.valid_after,
    )


def make_run(
    config: Config, schema: Schema, objective: Objective, history: HistoryDesign | None = None
) -> tuple[Run, Network]:
    sizes = {name: getattr(config, name) for name in ("dim", "hidden", "bottom", "buckets")}
    design = Design(name=config.model, history=history, **sizes)
    torch.default_generator.manual_seed(config.seed)
    network = network_named(config.model)(schema, design)
    companions = network.companions()
    own = [table for table in network.tables() if table.name not in companions]
    files = {table.name: TableFile(f"f{at}", tuple(table.features)) for at, table in enumerate(own)}
    return Run(schema=schema, design=design, objective=objective, tables=files), network
