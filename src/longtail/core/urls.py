"""Tells a data file's URL from a path."""

import re

from longtail.core.errors import InputError

_SCHEME = re.compile(r"([a-z][a-z0-9+]+)://", re.IGNORECASE)
_SECRET = re.compile(
    r"^\w+://[^/@]*:(?!\d+/)[^@]*@|[?&][\w-]*(sig|secret|token|password|key)[\w-]*=", re.IGNORECASE
)


def scheme_of(given: object) -> str | None:
    """None for a path. Runs and messages repeat a URL, so one that holds a secret is refused."""
    if not (match := _SCHEME.match(str(given))):
        return None
    if _SECRET.search(str(given)):
        raise InputError(
            f"A {match[0]} URL holds a password or a key, which a run would store. Give it in the "
            "environment, as with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    return match[1].lower()
