"""Byte counts as people write them. KB, MB and GB are powers of 1024."""

import math
import re
from numbers import Real

from longtail.core.errors import InputError

_SIZE = re.compile(
    r"\s*(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([KMGTP])i?)?(?:B|bytes?)?\s*", re.I
)


def parse_bytes(size: float | str) -> int:
    """Reads a number of bytes, or text such as `"2GB"` or `"1.5 GiB"`."""
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix = match.groups()
        return int(float(number) * 1024 ** " KMGTP".index((prefix or " ").upper()))
    if isinstance(size, Real) and not isinstance(size, bool) and 0 <= size < math.inf:
        return int(size)
    raise InputError(f"{size!r} is not a size; give bytes, or a number with KB, MB, GB or TB.")


def format_bytes(count: float) -> str:
    for unit in ("bytes", "KB", "MB", "GB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:,.1f} TB"
