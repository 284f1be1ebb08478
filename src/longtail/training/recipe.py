"""What a run is made of where its config leaves the choice to the data."""

from dataclasses import fields

import torch

from longtail import rules
from longtail.core.errors import InputError
from longtail.data.feed.parsing import Estimates, Input
from longtail.data.schema.columns import BINS, READING_VERSION
from longtail.models.design import Design
from longtail.models.network import Network, damping, network_named
from longtail.runs.run import Run, TableFile
from longtail.tasks.choosing import fitted_task
from longtail.training.config import RULES, VALID_FRACTION, Config


def make_rule(config: Config, features: int = 1, rows: int = 1) -> rules.Rule:
    """Weight decay acts at each use of a row, so it falls with `rows` to stay a fixed prior."""
    kind = rules.BY_NAME[config.rule]
    states = [field.name for field in fields(kind) if field.name.endswith("_dtype")]
    if config.state_dtype != "float32" and not states:
        raise InputError(f"--rule {config.rule} keeps no state. Leave out --state-dtype.")
    dtypes = dict.fromkeys(states, getattr(torch, config.state_dtype))
    lr, decay = RULES[config.rule]
    decay = decay * min(1, 60_000 / rows) if config.weight_decay is None else config.weight_decay
    return kind(config.lr or lr * damping(features), weight_decay=decay, **dtypes)


def batch_size_for(rows: int) -> int:
    """Small data needs enough steps in an epoch, and large data fewer."""
    return 4096 if rows > 4_000_000 else min(1024, max(16, 1 << (rows // 64).bit_length() >> 1))


def make_input(
    config: Config, in_rounds: bool = True, reading_version: int = READING_VERSION
) -> Input:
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
        in_rounds=in_rounds,
        reading_version=reading_version,
    )


def make_run(config: Config, estimates: Estimates) -> tuple[Run, Network]:
    schema = estimates.schema
    sizes = {name: getattr(config, name) for name in ("dim", "hidden", "bottom", "buckets")}
    design = Design(name=config.model, **sizes)
    torch.default_generator.manual_seed(config.seed)
    network = network_named(config.model)(schema, design)
    own = [table for table in network.tables() if table.name not in network.companions()]
    files = {table.name: TableFile(f"f{at}", tuple(table.features)) for at, table in enumerate(own)}
    task = fitted_task(schema.labels, estimates.label_means, estimates.label_deviations)
    return Run(schema=schema, design=design, task=task, tables=files), network
