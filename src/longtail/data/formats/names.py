"""Column names: making them, and matching them however they were typed."""

import csv
import difflib
import re
from collections.abc import Iterable, Sequence

from longtail.core.errors import InputError


def key(name: str) -> str:
    """`User ID`, `user_id` and `userId` share a key, as does numpy's `# user_id`."""
    return re.sub(r"^#|[\s_-]+", "", name).casefold()


def numbered(count: int) -> tuple[str, ...]:
    return tuple(f"c{index}" for index in range(count))


def distinct(names: Iterable[str]) -> tuple[str, ...]:
    """Names an unnamed column, and numbers a repeated name, as pandas does."""
    taken: dict[str, None] = {}
    for index, given in enumerate(names):
        name = base = given.strip() or f"Unnamed: {index}"
        repeat = 0
        while name in taken:
            repeat += 1
            name = f"{base}.{repeat}"
        taken[name] = None
    return tuple(taken)


def separated(values: Iterable[str]) -> list[str]:
    """Splits at commas. A name that holds one goes in double quotes, as in CSV."""
    rows = csv.reader((re.sub("[\r\n]", " ", value) for value in values), skipinitialspace=True)
    return [name.strip() for row in rows for name in row if name.strip()]


def find(name: str, names: Sequence[str], origin: str) -> str:
    """The one of `names` that `name` means."""
    if name in names:
        return name
    matches = [other for other in names if key(other) == key(name)]
    if len(matches) == 1:
        return matches[0]
    close = matches or difflib.get_close_matches(name, names, n=1)
    hint = f"Did you mean {listing(close)}?" if close else f"Its columns are {listing(names)}."
    if tuple(names) == numbered(len(names)):
        hint = f"No header was found, so its columns are c0 to {names[-1]}; see --header."
    elif len(names) == 1:
        hint += " If that is several columns, name the --separator."
    raise InputError(f"{origin} has no column {quoted(name)}. {hint}")


def find_each(wanted: Iterable[str], names: Sequence[str], origin: str) -> list[str]:
    """As `find`, in time that is linear in the columns."""
    by_key: dict[str, list[str]] = {}
    for name in names:
        by_key.setdefault(key(name), []).append(name)
    return [find(name, by_key.get(key(name), names), origin) for name in wanted]


def quoted(text: object) -> str:
    """A user's text, short and with its control characters escaped."""
    return repr(f"{text[:60]}..." if isinstance(text, str) and len(text) > 60 else text)[:200]


def listing(items: Sequence[object], limit: int = 12) -> str:
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(map(quoted, items[:limit])) + more
