"""What a run is made of where its config leaves the choice to the data."""

import math
from dataclasses import fields
from typing import Any

import torch

from longtail import models, rules
from longtail.core.errors import InputError
from longtail.core.table import Table, Uniform
from longtail.data.schema import Feature
from longtail.training.config import RULES, Config
from longtail.training.parsing import Estimates
from longtail.training.run import Design, Run

LINEAR = "_linear"  # ends the name of a table of linear terms

_FIRST_VALUES = Uniform(-0.017, 0.017)  # a deviation of 0.01
_LINEAR_LR = 0.1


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


def make_tables(run: Run) -> dict[Table, Feature]:
    """A table for each feature, then any for their linear terms."""
    features, design = run.schema.features, run.design

    def table(feature: Feature, dim: int, suffix: str = "", **settings: Any) -> Table:
        name, rows = feature.name + suffix, feature.rows or design.buckets
        return Table(name, dim, rows=rows, features={name: feature.pooling}, **settings)

    tables = {table(feature, design.dim, init=_FIRST_VALUES): feature for feature in features}
    if models.BY_NAME[design.name].has_linear_terms:
        # Inside the row, the decay that vectors need would shrink the linear terms too.
        rule = rules.RowwiseAdagrad(_LINEAR_LR * _damping(len(features)))
        tables |= {table(f, 1, LINEAR, init=Uniform(0, 0), rule=rule): f for f in features}
    return tables


def batch_size_for(rows: int) -> int:
    """Small data needs enough steps in an epoch, and large data fewer."""
    return 4096 if rows > 4_000_000 else min(1024, max(16, 1 << (rows // 64).bit_length() >> 1))


def make_design(config: Config, estimates: Estimates) -> Design:
    """An untrained model predicts the mean label."""
    mean, binary = estimates.label_mean, config.task == "binary"
    return Design(
        name=config.model,
        dim=config.dim,
        hidden=tuple(config.hidden),
        bottom=None if config.bottom is None else tuple(config.bottom),
        buckets=config.buckets,
        offset=math.log(mean / (1 - mean)) if binary else mean,
        scale=1.0 if binary else estimates.label_deviation,
    )
