"""Checks for values that come from users, and errors that name the setting."""

import difflib
import math
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from longtail.core.errors import InputError
from longtail.core.sizes import parse_bytes

# Beyond this, products of counts leave the range in which the estimates' floats are finite.
_LARGEST = 2**63


def is_integer(value: object, least: int = 0) -> bool:
    return (
        isinstance(value, Integral)
        and not isinstance(value, bool)
        and least <= int(value) <= _LARGEST
    )


def is_amount(value: object) -> bool:
    """A finite number, zero or more."""
    if isinstance(value, Integral):
        return is_integer(value)
    return isinstance(value, Real) and math.isfinite(value) and 0 <= float(value) <= _LARGEST


def require(holds: bool, where: str, setting: str, value: object, wanted: str) -> None:
    if not holds:
        shown = repr(value)
        shown = shown if len(shown) <= 80 else shown[:77] + "..."
        raise InputError(f"{where}: {setting} is {shown}; give {wanted}.")


def as_bytes(value: Any, where: str, setting: str, *, rate: bool = False) -> int:
    """Reads a number of bytes, or text such as "2GB". A rate may end in "/s"."""
    if is_amount(value):
        return int(value)
    example = "'300GB/s'" if rate else "'16GB'"
    wanted = f"a number of bytes, or text such as {example} (the units are KB, MB, GB and TB)"
    # Links are sold in bits a second, and "Gb" read as "GB" would be eight times too fast.
    bits = rate and isinstance(value, str) and value.strip().removesuffix("/s").endswith("b")
    require(not bits, where, setting, value, "bytes a second, not bits: 100 Gbit/s is '11.6GB/s'")
    count = -1
    if isinstance(value, str):
        try:
            count = parse_bytes(value.strip().removesuffix("/s") if rate else value)
        except InputError:
            count = -1
    require(is_integer(count), where, setting, value, wanted)
    return count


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
