"""Numbers that are written with a unit: `5 kg`, `$5`, `12%`."""

import re
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from longtail.data.formats.cells import contains

_SEARCHED_CELLS, _MATCHED_CELLS = 2000, 100
_CURRENCY = "[$¢£¥\u20a0-\u20bf]"
_CODES = "USD|EUR|GBP|CHF|JPY|CNY|INR"
_SIGN = "[-+\u2212]?"
_NUMBER = rf"\(?{_SIGN}[.,]?\d(?:[\d.,]|[\s'\u2019]\d)*\)?"
_BEFORE = rf"[A-Z]{{0,2}}{_CURRENCY}|(?:{_CODES})(?=\s)"
# In a sorted log, all the first rows of `10 Jan` or `9 am` have the same word.
_OF_A_DATE = (
    "(?i:[ap]m|jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sept?|september|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)$"
)
# Letters that touch the digits are more often part of a name, as in 4G or 1080p.
_AFTER = (
    rf"\s(?!{_OF_A_DATE})[^\W\d]{{1,10}}(?:/\w{{1,3}}|[²³])?|\s*(?:[%‰]|{_CURRENCY}|°[CF]?)"
    r"|\s(?:[ck]?m|ft)[23]|[km]?g|[kcm]m|m?s|min|ml|lbs?|oz|px|[KMGT]B"
)
_WITH_UNIT = re.compile(rf"\(?{_SIGN}({_BEFORE})\s*{_NUMBER}|{_NUMBER}({_AFTER})\)?")
_MONEY = re.compile(f".*{_CURRENCY}|{_CODES}")
_DIGIT = re.compile(rb"\d")
_GAP = "[ \u00a0\u2009\u202f]*"


def unit_of(cells: pa.Array) -> str | None:
    """The commonest unit, if most of the cells that hold a digit have one."""
    some = cells[:_SEARCHED_CELLS].cast(pa.large_binary())
    some = some.filter(pc.greater(pc.binary_length(some), 0))[:_MATCHED_CELLS].to_pylist()
    texts = [cell[:80].decode(errors="replace").strip() for cell in some if _DIGIT.search(cell)]
    found = [match[1] or match[2] for text in texts if (match := _WITH_UNIT.fullmatch(text))]
    if 2 * len(found) <= len(texts):
        return None
    return Counter(unit.strip() for unit in found).most_common(1)[0][0]


def without_unit(cells: pa.Array, unit: str | None) -> pa.Array:
    if unit is None:
        return cells
    literal = "".join(rf"\x{{{ord(char):x}}}" for char in unit)
    if _MONEY.fullmatch(unit):
        cells = _out_of_accounting_style(cells, literal)
    pattern = rf"^\s*({_SIGN}){literal}{_GAP}({_SIGN}[.,]?\d)|(\d){_GAP}{literal}\s*$"
    return pc.replace_substring_regex(cells, pattern, r"\1\2\3")


def _out_of_accounting_style(cells: pa.Array, unit: str) -> pa.Array:
    """Spreadsheets put a negative amount in brackets, and write a dash for zero."""
    if contains(cells, "("):
        cells = pc.replace_substring_regex(cells, r"^\s*([^(\d]*)\((.*\d.*)\)", r"-\1\2")
    if contains(cells, "-"):
        dash = rf"^\s*(?:{unit}{_GAP}-|-{_GAP}{unit})\s*$"
        cells = pc.replace_substring_regex(cells, dash, "0")
    return cells
