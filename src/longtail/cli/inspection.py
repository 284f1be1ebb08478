"""How files will be read, or what a run holds, as plain data."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from longtail.core.disk import as_path
from longtail.core.errors import InputError
from longtail.data.formats.files import find_files
from longtail.data.formats.location import File
from longtail.data.formats.raw import BadRows
from longtail.data.schema.columns import BINS, Column, Schema
from longtail.data.schema.encode import Encoder
from longtail.data.schema.infer import Survey, survey
from longtail.runs.run import is_run, label_entries, open_run_or_delta
from longtail.runs.side_rows import open_side_rows
from longtail.runs.stored import StoredFile
from longtail.runs.verifying import BYTES_ON_OPENING, check_weights
from longtail.runs.weights import weight_bytes
from longtail.training.config import Config


def inspect(config: Config) -> dict[str, Any]:
    first = as_path(config.files[0])
    return (
        _inspect_run(first) if len(config.files) == 1 and is_run(first) else _inspect_files(config)
    )


def _inspect_files(config: Config) -> dict[str, Any]:
    files = find_files(config.files)
    bins = BINS if config.bins is None else config.bins
    found = survey(
        files,
        config,
        config.roles,
        config.target_chooser(),
        bins=bins,
        joins=config.join,
        order_by=config.order_by,
        parties=(str(config.user), str(config.item)) if config.recommends else None,
    )
    others, bad_rows = files[1:] + find_files(config.valid), found.doubts.bad_rows
    mismatch = _mismatch(others, found, config)
    columns = [
        _entry(column, found.schema) | asdict(found.findings[column.name])
        for column in found.schema.columns
    ]
    joins = {
        name: {
            "keys": len(tables[0]) if tables else None,
            "matched": (own.rows - own.unmatched) / own.rows,
        }
        for (name, own), tables in zip_longest(found.matches.items(), found.joined.tables)
    }
    return {
        "files": len(files),
        "sampled_file": found.origin if len(files) > 1 else None,
        "mismatch": mismatch,
        "format": found.description,
        "sampled_rows": found.rows,
        "bad_row": found.bad_row,
        "totals_row": found.totals_row,
        "bad_rows": bad_rows.count,
        **({"labels": _labels(found.schema, {})} if found.schema.labels[1:] else {}),
        **({"joins": joins} if joins else {}),
        "columns": columns,
        "warnings": found.warnings
        + found.doubts.notes
        + _without_examples(bad_rows, config).notes(),
        "problems": found.doubts.problems + ([mismatch] if mismatch else []),
    }


def _without_examples(bad_rows: BadRows, config: Config) -> BadRows:
    """Bad rows that are not skipped are among the problems."""
    bad_rows = replace(bad_rows, unmatched=Counter())  # the table of joins shows them
    return bad_rows if config.skip_bad_rows else replace(bad_rows, count=0, examples=[])


def _labels(schema: Schema, figures: Mapping[str, Any]) -> dict[str, Any]:
    """How each of several labels is read, with its `figures`."""
    shown = ("task", "threshold", "positive")
    return {
        label.name: {key: getattr(label, key) for key in shown} | figures.get(label.name, {})
        for label in schema.labels
    }


def _mismatch(files: Sequence[File], found: Survey, config: Config) -> str | None:
    """Why the other files could not be read as the first is."""
    try:
        Encoder(found.schema, config, found.targets, joined=found.joined).fragments(files)
    except InputError as error:
        return str(error)
    return None


def _inspect_run(folder: Path) -> dict[str, Any]:
    run, weights = open_run_or_delta(folder)
    check_weights(run, weights, BYTES_ON_OPENING)
    held = {"dtype": run.dtype, "bytes": weight_bytes(weights), "model_version": run.model_version}
    if run.delta:
        return held | {"base_version": run.delta.model_version}
    labels, report = run.schema.labels, dict(run.training)
    if labels[1:]:
        report["labels"] = _labels(run.schema, report.get("labels", {}))
    elif labels:
        report = {"label": label_entries(labels[0])} | report
    if run.schema.joins:
        unmatched, joined = report.pop("unmatched_rows", {}), open_side_rows(run, weights)
        report["joins"] = {
            join.name: {"keys": len(table), "unmatched_rows": unmatched.get(join.name)}
            for join, (table,) in zip(run.schema.joins, joined.tables, strict=True)
        }
    rows = {column.name: 0 for column in run.schema.columns}
    columns = {feature.name: feature.column.name for feature in run.schema.features}
    for table in run.tables.values():
        for column in {columns[name] for name in table.features if name in columns}:
            rows[column] += StoredFile(run, weights, table.file).layers.length()
    return {
        "model": run.design.name,
        "dim": run.design.dim,
        "buckets": run.design.buckets,
        **held,
        **report,
        "columns": [
            _entry(column, run.schema) | {"table_rows": rows[column.name]}
            for column in run.schema.columns
        ],
    }


def _entry(column: Column, schema: Schema) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "name": column.name,
        "role": (schema.target_roles | schema.event_roles).get(column.name, column.role),
    }
    if schema.joins:
        entry["join"] = next((own.name for own in schema.joins if column.name in own.columns), None)
    has_units = any(other.unit for other in schema.columns)
    return entry | {"unit": column.unit} if has_units else entry
