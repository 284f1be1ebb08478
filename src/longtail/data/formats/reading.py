"""What a user can say about a file, and the limits past which one is refused."""

import codecs
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from longtail.core.settings import FLAGS, Flag, Switch, Text, Whole, Within, set_checked

MAX_LINE_BYTES = 16 << 20
MAX_COLUMNS = 10_000
MAX_IDS_IN_CELL = 100_000

READING = "Reading (worked out from each file by default)"
_flag = partial(Flag, READING)


def _is_encoding(name: str) -> bool:
    with suppress(LookupError):
        return bool("a".encode(name) and codecs.getincrementaldecoder(name) is not None)
    return False


_SEPARATOR = Within(
    "some text with no quote or line break",
    re.compile(r'[^"\r\n]+').fullmatch,
    lambda given: {"tab": "\t", "\\t": "\t", "space": " "}.get(given, given),
)
_LINE = Within("the header's line, counted from 1, or 0 for none", lambda line: line >= 0)
_ENCODING = Within("a known one, such as utf-8, utf-16 or cp1252", _is_encoding)
_MARK = Within("'.' or ','", (".", ",").__contains__)
_DATE_FORMAT = Within("such as %d/%m/%Y", lambda text: "%" in text)


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read text. Whatever is `None` is worked out from each file."""

    separator: Annotated[Text | None, _SEPARATOR, _flag("TEXT", "Such as ';', '::' or tab.")] = None
    header: Annotated[Whole | None, _LINE, _flag("LINE", "The header's line; 0 for none.")] = None
    encoding: Annotated[Text | None, _ENCODING, _flag("NAME", "Such as cp1251 or utf-16.")] = None
    decimal: Annotated[Text | None, _MARK, _flag("MARK", "The decimal mark: '.' or ','.")] = None
    date_format: Annotated[Text | None, _DATE_FORMAT, _flag("FORMAT", "Such as %d/%m/%Y.")] = None
    skip_bad_rows: Annotated[Switch, _flag("", "Count bad rows and go on.")] = False

    def __post_init__(self) -> None:
        set_checked(self, vars(self), FLAGS)
