"""Reads the TOML file that describes a cluster, a workload and tables."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from longtail.core.errors import InputError
from longtail.core.settings import read_toml, require, require_keys, require_known
from longtail.core.table import Table
from longtail.planner.inputs import ASSUMED_SKEW, Constraint, Topology, Workload, read_topology
from longtail.planner.planning import plan
from longtail.planner.plans import Plan
from longtail.rules import BY_NAME, Rule

_FLOATS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_INTEGERS = {"int64": torch.int64, "int32": torch.int32}
_POOLINGS = {"sum": "sum", "mean": "mean", "max": "max", "sequence": None}
_CONSTRAINT_KEYS = ("sharding", "shard_dim", "ranks", "tier")
_TABLE_KEYS = (
    *("dim", "rows", "expected_ids", "dtype", "trainable", "rule"),
    *("pooling", "features", "ids_per_sample", "skew"),
    *_CONSTRAINT_KEYS,
)


class Problem(NamedTuple):
    """The arguments of `plan`."""

    tables: list[Table]
    rule: Rule | None
    topology: Topology
    workload: Workload
    constraints: dict[str, Constraint]


def plan_from_file(path: Path, fastest: bool = False) -> Plan:
    """Plans for a config, or opens a plan that was saved as `.json`."""
    if path.is_dir() or not path.exists():
        raise InputError(f"{path}: No such file; give the path of a TOML config.")
    content = None if path.suffix.lower() == ".json" else read_toml(path)
    with _within(str(path)):
        if content is None:
            return Plan.from_json(path.read_bytes())
        return plan(*read_config(content), fastest=fastest)


def read_config(content: dict[str, Any]) -> Problem:
    needed = ("topology", "workload", "rule", "tables")
    require_keys(content, "the top level", needed=needed, optional=["defaults"])
    topology = read_topology(content["topology"], "[topology]")
    settings = require_keys(
        content["workload"],
        "[workload]",
        needed=["batch_size"],
        optional=("id_dtype", "output_dtype", "skew", "dense_memory"),
    )
    _choose(settings, "id_dtype", _INTEGERS, "[workload]")
    _choose(settings, "output_dtype", {**_FLOATS, "table": None}, "[workload]")
    skew = settings.pop("skew", ASSUMED_SKEW)
    defaults = require_keys(content.get("defaults", {}), "[defaults]", optional=_TABLE_KEYS)
    entries = content["tables"]
    if not (isinstance(entries, dict) and entries):
        raise InputError("[tables] needs a line for each table, as in `item = { dim = 32 }`.")

    tables, constraints, expected, skews = [], {}, {}, {}
    means: dict[str, float] = {}
    for name, entry in entries.items():
        where = f"table {name!r}"
        own = require_keys(entry, where, optional=_TABLE_KEYS)
        # A table's own choice of one of a pair also sets aside the default for the other.
        pairs = [{"rows", "expected_ids"}, {"pooling", "features"}]
        replaced = {key for pair in pairs if pair & own.keys() for key in pair}
        keys = {key: value for key, value in defaults.items() if key not in replaced} | own
        tables.append(table := _table(name, keys, where))
        with _within(where):
            constraints[name] = Constraint(**{k: keys[k] for k in _CONSTRAINT_KEYS if k in keys})
        mean = keys.get("ids_per_sample", 1)
        mean = mean if isinstance(mean, dict) else dict.fromkeys(table.features, mean)
        require_known(mean, table.features, f"ids_per_sample of {where}", "feature")
        means |= mean
        skews[name] = keys.get("skew", skew)
        if "expected_ids" in keys:
            expected[name] = keys["expected_ids"]
    workload = Workload(ids_per_sample=means, expected_ids=expected, skew=skews, **settings)
    return Problem(tables, _rule(content["rule"], "[rule]"), topology, workload, constraints)


def _table(name: str, keys: dict[str, Any], where: str) -> Table:
    require_keys(keys, where, needed=["dim"], optional=_TABLE_KEYS)
    if "pooling" in keys and "features" in keys:
        raise InputError(f"{where} has both pooling and features; give each feature its pooling.")
    _choose(keys, "dtype", _FLOATS, where)
    features = keys.get("features", {name: keys.get("pooling", "sum")})
    wanted = 'each feature with its pooling, as in { history = "mean" }'
    require(isinstance(features, dict), where, "features", features, wanted)
    require_known(features.values(), _POOLINGS, where, "pooling")
    pooled: dict[str, Any] = {feature: _POOLINGS[kind] for feature, kind in features.items()}
    return Table(
        name,
        features=pooled,
        rule=_rule(keys["rule"], f"the rule of {where}") if "rule" in keys else None,
        **{key: keys[key] for key in ("dim", "rows", "dtype", "trainable") if key in keys},
    )


def _rule(given: Any, where: str) -> Rule:
    given = {"name": given} if isinstance(given, str) else given
    require(isinstance(given, dict), where, "the content", given, "a rule's name and settings")
    if "name" not in given:
        raise InputError(f"{where}: 'name' is missing; choose from {', '.join(BY_NAME)}.")
    require_known([given["name"]], BY_NAME, where, "rule")
    kind = BY_NAME[given["name"]]
    names = [field.name for field in dataclasses.fields(kind)]
    settings = require_keys(given, where, needed=["name"], optional=names)
    del settings["name"]
    for key in names:
        if key.endswith("_dtype"):
            _choose(settings, key, _FLOATS, where)
    # The learning rate changes no plan, so it may be left out.
    return kind(**{"lr": 0.01, **settings})


def _choose(settings: dict[str, Any], key: str, choices: dict[str, Any], where: str) -> None:
    """Replaces a setting's text by what it names."""
    if key in settings:
        require_known([settings[key]], choices, where, key)
        settings[key] = choices[settings[key]]


@contextlib.contextmanager
def _within(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
