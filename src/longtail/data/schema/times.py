"""Dates and times to seconds since 1970, in UTC where a zone is given."""

import itertools
import sys

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longtail.data.formats.arrays import is_time, plain
from longtail.data.formats.cells import MISSING, parse_numbers
from longtail.data.formats.raw import Fault, RawRows
from longtail.data.schema.convert import cell_fault, no_fault, text_of

# 01/02/2024 could be either, so these are tried only when a column is known to use one.
AMBIGUOUS_FORMATS = ("%d/%m/%Y", "%m/%d/%Y")
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %b %Y")
_CLOCKS = (" %H:%M:%S", "", " %H:%M:%S%z", " %H:%M", " %I:%M:%S %p", " %I:%M %p")
TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}  # in a second
EARLIEST_EPOCH = 1e8  # 1973; smaller numbers are more likely days or yyyymmdd
_YEAR_1000 = -30_610_224_000


def to_seconds(
    block: RawRows, name: str, date_format: str | None
) -> tuple[NDArray[np.float64], Fault]:
    """NaN stands for a missing time."""
    cells = plain(block.columns[name])
    if is_time(cells.type):
        stamps = cells if pa.types.is_timestamp(cells.type) else cells.cast(pa.timestamp("ms"))
        seconds = stamps.cast(pa.int64()).fill_null(0).to_numpy() // TICKS[stamps.type.unit]
        missing = stamps.is_null().to_numpy(zero_copy_only=False)
        return np.where(missing, np.nan, seconds), no_fault(block)

    text = text_of(block, name)
    numbers, kinds = parse_numbers(text, block.decimals.get(name) or ".")
    missing = (kinds == MISSING) | (numbers <= 0)
    times = np.full(len(text), np.nan)
    if date_format:
        _fill(times, ~missing, text, (date_format,))
    epoch = np.isnan(times) & (numbers >= EARLIEST_EPOCH) & (numbers < 1e19)
    times[epoch] = numbers[epoch] // epoch_unit(numbers[epoch])
    _fill(times, ~missing, text, _DATES)
    problem = "is not a time that can be read. Write it as 2024-01-31, or give its --date-format."
    return times, cell_fault(block, name, np.isnan(times) & ~missing, problem)


def epoch_unit(numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    """Ticks in a second, from 1 to a billion: whichever gives a time after 1973."""
    return np.asarray(1000 ** (np.log10(numbers / EARLIEST_EPOCH) // 3))


def likelier_format(block: RawRows, name: str) -> str | None:
    """Day first or month first, if one of them reads more of the cells."""
    day_first, month_first = (to_seconds(block, name, f)[1].rows.sum() for f in AMBIGUOUS_FORMATS)
    return None if day_first == month_first else AMBIGUOUS_FORMATS[int(month_first < day_first)]


def hours_and_weekdays(seconds: NDArray[np.float64]) -> NDArray[np.int64]:
    """`[2, rows]`. A missing time has hour 24 and weekday 7."""
    missing = np.isnan(seconds)
    hours = np.where(missing, 0, seconds).astype(np.int64) // 3600
    weekdays = (hours // 24 + 3) % 7  # 1970 began on a Thursday
    return np.stack([np.where(missing, 24, hours % 24), np.where(missing, 7, weekdays)])


def parsed_times(text: pa.Array, date_format: str) -> pa.Array:
    """Null where it does not fit. Arrow asks the C library, and macOS's knows only `+0200`."""
    if "%z" in date_format and sys.platform != "linux":
        text = pc.replace_substring_regex(text, r"(:\d\d ?[+-]\d\d)$", r"\1:00")
        text = pc.replace_substring_regex(text, r"([+-]\d\d):(\d\d)$", r"\1\2")
    return pc.strptime(text, date_format, "s", error_is_null=True)


def _fill(
    times: NDArray[np.float64], wanted: NDArray[np.bool_], text: pa.Array, dates: tuple[str, ...]
) -> None:
    rows = np.flatnonzero(wanted & np.isnan(times))
    if not len(rows):
        return
    text = pc.ascii_trim_whitespace(text.take(rows))
    if not any("T" in date for date in dates):
        text = pc.replace_substring_regex(text, r"(\d)T(\d)", r"\1 \2")
    text = pc.replace_substring_regex(text, r"(:\d\d)(\.\d+( UTC|Z)?| UTC|Z)", r"\1")
    for date, clock in itertools.product(dates, _CLOCKS):
        parsed = parsed_times(text, date + clock)
        seconds = parsed.cast(pa.int64()).fill_null(_YEAR_1000).to_numpy()
        read = seconds > _YEAR_1000  # %Y also takes the 24 of 31/01/24, as the year 24
        times[rows[read]] = seconds[read]
        rows, text = rows[~read], text.filter(~read)
        if not len(rows):
            return
