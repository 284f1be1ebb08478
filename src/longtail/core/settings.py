"""Checks what users give, by pydantic, and words the errors so that they name the setting.

A setting's annotation says what it takes. pydantic is imported only when one is checked, so that
`--help` need not wait for it.
"""

import dataclasses
import difflib
import functools
import math
import os
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Any

from longtail.core.errors import InputError

FLAGS = ""
"""As a `where`: the settings are the command's flags."""


def is_count(value: object, least: int = 1) -> bool:
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    return is_whole and least <= int(value) < 2**63  # type: ignore[call-overload]


def is_number(value: object) -> bool:
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    return is_real and abs(value) < math.inf  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class Takes:
    """Annotates a type with the values that it takes, as they are given. `read` converts one."""

    wanted: str = ""
    holds: Callable[[Any], object] = lambda _: True
    read: Callable[[Any], Any] = lambda value: value
    _when = "before"

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic import functional_validators

        kind = getattr(functional_validators, f"{self._when.title()}Validator")
        return kind(self._check).__get_pydantic_core_schema__(source, handler)

    def _check(self, value: Any) -> Any:
        if not self.holds(value):
            raise ValueError(self.wanted)
        return self.read(value)


class Within(Takes):
    """Narrows a type, once the value is known to be of it."""

    _when = "after"

    def _check(self, value: Any) -> Any:
        return None if value is None else super()._check(value)


@dataclasses.dataclass(frozen=True)
class Flag:
    """Annotates a setting with its help. `default` says how one that is `None` is chosen."""

    panel: str
    metavar: str
    help: str
    default: object = None


def one_of(choices: Collection[str]) -> Within:
    return Within(f"one of {', '.join(choices)}", choices.__contains__)


def between(least: int, most: int) -> Within:
    return Within(f"from {least:,} to {most:,}", lambda count: least <= count <= most)


Whole = Annotated[
    int,
    Takes("a whole number", lambda n: isinstance(n, Integral) and not isinstance(n, bool), int),
    Within("a whole number below 2^63", lambda n: -(2**63) <= n < 2**63),
]
Number = Annotated[
    float, Takes("a finite number", lambda x: is_number(x) and abs(int(x)) < 1e38, float)
]
Switch = Annotated[bool, Takes("true or false", lambda given: isinstance(given, bool))]
Text = Annotated[str, Takes("text", lambda text: isinstance(text, str | os.PathLike), os.fspath)]
# Where TOML or a program may give 1 for "1".
Word = Annotated[str, Takes("text", lambda word: isinstance(word, str | Real), str)]
ONE_OR_MORE = Takes(
    read=lambda given: tuple(given) if isinstance(given, list | tuple) else (given,)
)


def checked(kind: Any, value: object, where: str, setting: str) -> Any:
    """`value` as a `kind`. Dicts become the dataclasses that it names."""
    from pydantic import ValidationError

    try:
        return _adapter(kind).validate_python([value])[0]
    except ValidationError as failure:
        error = failure.errors()[0]
    _, *path = error["loc"]
    key = path.pop() if error["type"] in ("missing", "unexpected_keyword_argument") else None
    for before, step in zip([None, *path], path, strict=False) if where else ():
        in_record = isinstance(before, int)
        setting += (
            f"[{step}]" if type(step) is int else f": {step}" if in_record else f" of {step!r}"
        )
    if key is not None:
        fault = "{!r} is missing; add it" if error["type"] == "missing" else "there is no key {!r}"
        raise InputError(f"{where}: {setting}: {fault.format(key)}.")
    wanted = error["msg"].removeprefix("Value error, ").removeprefix("Input should be ")
    raise _refusal(where, setting, error["input"], wanted)


def stored_as(kind: Any, value: object) -> Any:
    """As `checked`, for a file that longtail wrote. Its `ValueError` gives no remedy."""
    from pydantic import ValidationError

    try:
        return _adapter(kind).validate_python([value])[0]
    except ValidationError as failure:
        error = failure.errors()[0]
    raise ValueError(f"{'.'.join(map(str, error['loc'][1:]))} is {error['input']!r:.80}")


def set_checked(instance: Any, given: Mapping[str, Any], where: str) -> None:
    """Sets each field of a frozen dataclass from `given`, as its annotation takes it."""
    for field in dataclasses.fields(instance):
        if (value := given[field.name]) is not field.default:
            value = checked(field.type, value, where, field.name)
        vars(instance)[field.name] = value


@functools.cache
def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter

    # In a list, since a bare dataclass takes no config.
    return TypeAdapter(list[kind], config={"arbitrary_types_allowed": True, "extra": "forbid"})


def flag_of(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def require(holds: object, where: str, setting: str, value: object, wanted: str) -> None:
    if not holds:
        raise _refusal(where, setting, value, wanted)


def _refusal(where: str, setting: str, value: object, wanted: str) -> InputError:
    shown = repr(value) if len(repr(value)) <= 80 else f"{value!r:.77}..."
    if where == FLAGS:
        return InputError(f"{flag_of(setting)} must be {wanted}, not {shown}.")
    return InputError(f"{where}: {setting} is {shown}; give {wanted}.")


def require_known(names: Iterable[Any], known: Collection[str], where: str, kind: str) -> None:
    """Refuses the first name that is not in `known`, and offers the nearest one."""
    for name in names:
        if isinstance(name, str) and name in known:
            continue
        if close := difflib.get_close_matches(str(name), list(known), n=1):
            remedy = f"did you mean {close[0]!r}?"
        else:
            listed = [repr(other) for other in known]
            remedy = f"choose from {', '.join(listed[:16])}{', ...' if listed[16:] else '.'}"
        raise InputError(f"{where}: there is no {kind} {name!r}; {remedy}")


def require_keys(
    data: Any, where: str, *, needed: Collection[str] = (), optional: Collection[str] = ()
) -> dict[str, Any]:
    require(isinstance(data, Mapping), where, "the content", data, "keys with values")
    require_known(data, [*needed, *optional], where, "key")
    if missing := [key for key in needed if key not in data]:
        raise InputError(f"{where}: {missing[0]!r} is missing; add it.")
    return dict(data)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(
            f'{path} is not TOML: {error}. Text, and sizes such as "16GB", need quotes.'
        ) from None
