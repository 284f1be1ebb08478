"""Text as lists: splitting it, and telling a list from a category that has a space or a comma."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longtail.data.formats.arrays import flags

_BRACKETED = r"(?s)^\s*\[.*\]\s*$"
# As Python, numpy, Postgres, R and Spark print lists: (1, 2), array([1, 2]), {1,2} and c(1, 2).
_OPENING, _CLOSING = r"^\s*(?:\w*\(\[?|[\[{])", r"(?:\], \w+=.*\)|\]?\)|[\]}])\s*$"
WRAPPED = r"(?s)^\s*(\w*\(.*\)|\[.*\]|\{.*\})\s*$"  # a range such as (0,10] is not
_SEPARATORS = ("\x02", "\t", "\n", "|", ";", ",", "^", "->", ">", " ")
_DOUBTFUL_SEPARATORS = ("/", "#", "&", "+", ":", "~", "_", "-")  # these also occur within an id
_STUDIED_CELLS, _STUDIED_ITEMS = 2000, 50


def split_lists(text: pa.Array, separator: str, is_wrapped: bool = False) -> pa.Array:
    """Splits `a|b`, and lists as JSON, Python and numpy print them."""
    if is_wrapped:
        text = pc.replace_substring(unwrapped(text), separator, ",")
        return pc.split_pattern(pc.replace_substring_regex(text, """['"]""", ""), ",")
    bracketed = pc.match_substring_regex(text, _BRACKETED)
    if pc.any(bracketed).as_py():
        inner = pc.replace_substring_regex(text, r"""^\s*\[\s*['"]?|['"]?\s*\]\s*$""", "")
        spaced = pc.match_substring_regex(inner, r"^[\d\s.-]+$")
        inner = pc.if_else(
            spaced,
            pc.replace_substring_regex(inner, r"\.?\s+|\.$", "\x1f"),
            pc.replace_substring_regex(inner, r"""['"]?\s*,\s*['"]?|['"]\s+['"]""", "\x1f"),
        )
        text = pc.if_else(bracketed, inner, pc.replace_substring(text, separator, "\x1f"))
        separator = "\x1f"
    return pc.split_pattern(text, separator)


def unwrapped(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, f"{_OPENING}|{_CLOSING}", "")


def find_separator(text: pa.Array, is_wrapped: bool) -> tuple[str, bool] | None:
    """The mark that makes lists of these cells, and whether it surely does."""
    text, doubted = pc.unique(text[: 10 * _STUDIED_CELLS])[:_STUDIED_CELLS], None
    for mark in _SEPARATORS + _DOUBTFUL_SEPARATORS:
        if pc.mean(pc.match_substring(text, mark)).as_py() > 0.02:
            verdict = _are_lists(split_lists(text, mark, is_wrapped), mark, is_wrapped)
            if verdict:
                return mark, True
            if verdict is None:
                doubted = doubted or (mark, False)
    return doubted


def _are_lists(lists: pa.Array, mark: str, is_wrapped: bool) -> bool | None:
    """None if they may be. A list's items take any place in it; the words of a name keep theirs."""
    lists = pc.list_slice(lists, 0, _STUDIED_ITEMS)
    items = pc.ascii_trim_whitespace(lists.flatten())
    filled = flags(pc.greater(pc.binary_length(items), 0))
    items, cells = items.filter(filled), pc.list_parent_indices(lists).to_numpy()[filled]
    is_first, is_last = np.diff(cells, prepend=-1) != 0, np.diff(cells, append=-1) != 0
    if is_last.all():
        return False
    codes, lengths = pc.dictionary_encode(items).indices.to_numpy(), np.bincount(cells)
    leading, trailing = np.isin(codes[~is_last], codes[is_last]), codes[~is_first]
    mix = min(leading.mean(), np.isin(trailing, codes[is_first]).mean()) > 0.5
    recombine = len(lists) > 1.5 * (codes.max() + 1)
    are_long, vary = lengths.max() >= 3, np.bincount(lengths).max() < 0.9 * len(lengths)
    if mark in _DOUBTFUL_SEPARATORS:
        return None if mix and are_long and vary else False
    sizes = pc.binary_length(items).to_numpy()
    are_codes = _share(items, r"^[\w.:/-]*\d[\w.:/-]*$") >= 0.95 or (
        sizes.min() == sizes.max() > 6 and _share(items, r"^[\w-]+$") == 1
    )
    if are_codes and (mix or is_wrapped or (are_long and vary)):
        return True
    if vary and (mix or is_wrapped) and (mark != " " or (are_long and recombine)):
        return True
    if are_long and mix and recombine:
        return True
    is_free_text = are_long and len(lists) >= 100 and lengths.mean() >= 2 and (mix or vary)
    return None if (mix and recombine) or (are_codes and are_long) or is_free_text else False


def _share(items: pa.Array, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(items[:_STUDIED_CELLS], pattern)).as_py())
