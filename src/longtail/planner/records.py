"""Turns a plan's records into JSON values, and checks those that come back."""

import dataclasses
import functools
from typing import Any, TypeVar

from longtail.planner.settings import is_amount, is_integer, require, require_keys

Record = TypeVar("Record")

_CHECKS: dict[Any, tuple[Any, str]] = {
    int: (is_integer, "a whole number, zero or more"),
    float: (is_amount, "a number, zero or more"),
    bool: (lambda value: isinstance(value, bool), "true or false"),
}
_TEXT = (lambda value: isinstance(value, str), "text")


@functools.cache
def _fields(kind: type) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(kind)


def as_record(value: object) -> dict[str, Any]:
    """A shallow `dataclasses.asdict`, which is too slow for the shards of a large cluster."""
    kind: type = type(value)
    return {field.name: getattr(value, field.name) for field in _fields(kind)}


def read_records(kind: type[Record], items: Any, key: str) -> tuple[Record, ...]:
    require(isinstance(items, list), "Plan", key, items, "a list")
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    checks = {field.name: _CHECKS.get(field.type, _TEXT) for field in fields}
    needed = [field.name for field in fields if field.default is dataclasses.MISSING]
    optional = [name for name in checks if name not in needed]
    records = []
    for index, item in enumerate(items):
        where = f"Plan: {key}[{index}]"
        if not (isinstance(item, dict) and item.keys() == checks.keys()):
            require_keys(item, where, needed=needed, optional=optional)
        for name, value in item.items():
            holds, wanted = checks[name]
            require(holds(value), where, name, value, wanted)
        records.append(kind(**item))
    return tuple(records)
