"""The settings of a run that goes on from another: that run's, under the flags that may change."""

from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from longtail.core.disk import as_path
from longtail.core.errors import InputError
from longtail.core.settings import flag_of
from longtail.data.formats import names
from longtail.data.formats.reading import Reading
from longtail.data.schema.columns import Schema
from longtail.data.schema.labels import canonical
from longtail.data.schema.sequences import find_sequences
from longtail.models.design import NETWORKS
from longtail.runs.run import Run, open_run
from longtail.training.config import BOUNDS, ROLE_SETTINGS, Config, shown_flag
from longtail.training.lineage import Lineage, handed_on, written_settings

_MAY_CHANGE = frozenset(
    (
        *(field.name for field in fields(Reading)),
        *("lr", "dense_lr", "weight_decay", "batch_size", "negatives", "seed", "no_average"),
        *("ignore", "memory", "ssd_engine", *BOUNDS),
    )
)
_PLACEMENT = "memory", "ssd", "ssd_engine"
_REMEDY = "Leave the flag out, or train from nothing, without --init."


def inherited(config: Config) -> Config:
    """With all that `config.init` decides. Doing it twice changes nothing."""
    if config.init is None:
        return config
    folder = as_path(config.init)
    run = open_run(folder)[0]
    if config.out and as_path(config.out).exists() and as_path(config.out).samefile(folder):
        raise InputError(f"--init leaves {folder} as it is, so give another --out.")
    given = {
        name: value
        for name, value in vars(config).items()
        if value is not getattr(Config, name) and value not in (None, ()) and value is not False
    }
    stored = handed_on(Lineage.of(folder, run).settings)
    stored |= _settings_in(run) | _placement(folder, stored, given)
    if stored["model"] not in NETWORKS:
        if "model" not in given:
            raise InputError(
                f"{folder} was trained with the network {stored['model']!r}, and no file may "
                "choose code to import. If you trust that code, give it again with --model."
            )
        if given["model"] not in NETWORKS:  # Its module may have moved.
            stored["model"] = given["model"]
    # This also checks what came from the file.
    before = Config(**{name: own for name, own in stored.items() if own is not None})
    _check_roles(config, run.schema, folder)

    may_change = _MAY_CHANGE | (set() if run.schema.events else {"order_by"})
    for name in sorted(given.keys() & stored.keys() - may_change - {"ssd"}):
        if not _agree(name, given[name], getattr(before, name), run.schema):
            raise InputError(
                f"{folder} was trained with {shown_flag(name, getattr(before, name))}, and this "
                f"has {shown_flag(name, given[name])}. {_REMEDY}"
            )
        del given[name]
    given["ignore"] = tuple(dict.fromkeys([*before.ignore, *config.ignore]))
    given["init"] = None  # so that the whole is checked as any other config is
    return replace(replace(before, **given), init=config.init)


def _settings_in(run: Run) -> dict[str, Any]:
    """Those that any run.json shows."""
    schema, design = run.schema, run.design
    settings: dict[str, Any] = {"model": design.name, "dim": design.dim, "bins": schema.bins}
    settings |= {"bottom": design.bottom, "buckets": design.buckets}
    if events := schema.events:
        assert design.history is not None
        history = asdict(design.history)
        history["history_length"] = history.pop("length")
        settings |= {name: own for name, own in history.items() if hasattr(Config, name)}
        settings |= {"user": events.user, "item": events.item, "order_by": events.order}
        objective = run.retrieval
        settings |= {"temperature": objective.temperature, "keep_seen": objective.keeps_seen}
        return settings | {"label": None}
    labels = tuple(own.name for own in schema.labels)
    for name in ("threshold", "positive", "negative_rate"):
        values = (getattr(own, name) for own in schema.labels)
        settings[name] = next((own for own in values if own is not None), None)
    return settings | {
        "label": labels if labels[1:] else labels[0],
        "task": ",".join(own.task for own in schema.labels),
        "weight": schema.weight and schema.weight.name,
        "hidden": design.hidden,
    }


def _placement(folder: Path, stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Tables that needed a disk still do. A folder on another machine is not made on this one."""
    if given.keys() & {"memory", "ssd"}:
        return dict.fromkeys(_PLACEMENT)
    ssd = written_settings(folder).get("ssd") if stored.get("memory") else None
    is_there = isinstance(ssd, str) and ssd and (folder / as_path(ssd)).is_dir()
    return {"ssd": str(folder / as_path(str(ssd))) if is_there else None}


def _agree(name: str, given: Any, before: Any, schema: Schema) -> bool:
    if before is None or given == before:
        return bool(given == before)
    if name == "label":
        texts = [given] if isinstance(given, str) else given
        wanted = {names.key(own.name) for own in schema.labels}
        return wanted in (set(map(names.key, own)) for own in (texts, names.separated(texts)))
    if name == "task":
        return set(before.split(",")) == {given}
    if name == "positive":
        return canonical(given) == canonical(before)
    return name in ("user", "item", "order_by", "weight") and names.key(given) == names.key(before)


def _check_roles(config: Config, schema: Schema, folder: Path) -> None:
    columns = {own.name: own for own in schema.columns}
    known, present, roles = set(map(names.key, columns)), list(columns), config.roles
    shares = find_sequences(roles, present, str(folder))
    flags = {role: flag_of(name) for name, role in ROLE_SETTINGS.items()}
    for name, role in [*roles.items(), *((name, "sequence") for name in shares)]:
        if (role == "sequence" and name not in shares) or (
            role == "ignored" and names.key(name) not in known
        ):
            continue
        column = columns[names.find(name, present, str(folder))]
        # Any column of libsvm's that is not ignored has that one role.
        is_alike = column.role == role or (column.role == "weighted" and role != "ignored")
        if not is_alike or column.shares != shares.get(name):
            raise InputError(
                f"{folder} reads column {column.name!r} as {column.role!r}"
                f"{f', from the table of {column.shares!r}' if column.shares else ''}, and this "
                f"names it otherwise in {flags[role]}. {_REMEDY}"
            )
