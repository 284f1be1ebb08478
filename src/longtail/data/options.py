"""What a user can say about a file, and the limits past which one is refused."""

import codecs
import os
from dataclasses import dataclass
from pathlib import Path

from longtail.core.errors import InputError

MAX_LINE_BYTES = 16 << 20
MAX_COLUMNS = 10_000
MAX_IDS_IN_CELL = 100_000

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def as_path(given: str | Path) -> Path:
    """With `~` expanded, as a shell would have done outside quotes."""
    if given == "":  # an unset variable, most likely, which `Path` would take for "."
        raise InputError("A path is empty. Name the file or folder.")
    return Path(os.path.expanduser(given))  # noqa: PTH111 - Path's raises on an unknown user


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read text. Whatever is `None` is worked out from each file."""

    separator: str | None = None
    header: int | None = None  # the header's line, or 0 for none
    encoding: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    skip_bad_rows: bool = False

    def __post_init__(self) -> None:
        if self.separator is not None:
            separator = _SEPARATOR_NAMES.get(self.separator, self.separator)
            if not separator or set(separator) & set('"\r\n'):
                raise InputError("--separator must not be empty or hold a quote or a line break.")
            object.__setattr__(self, "separator", separator)
        if self.header is not None and self.header < 0:
            raise InputError("--header takes the header's line, counted from 1, or 0 for none.")
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal takes '.' or ',', not {self.decimal!r}.")
        if self.date_format is not None and "%" not in self.date_format:
            raise InputError(f"--date-format looks like %d/%m/%Y, not {self.date_format!r}.")
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
                codecs.getincrementaldecoder(self.encoding)
            except LookupError:
                raise InputError(
                    f"--encoding {self.encoding!r} is unknown. Try utf-8, utf-16 or cp1252."
                ) from None
