"""The column that orders the events, read with no digit lost, and a value to cut it at.

A float64 cannot hold a time in nanoseconds. So a *moment* is a complex number, which numpy compares
by its real part first: that is the nearest float or the whole seconds, and the other is the rest.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longtail.core.errors import InputError
from longtail.data.formats.arrays import flags, is_time, plain
from longtail.data.formats.cells import BAD, MISSING, VALUE, parse_ids, parse_numbers
from longtail.data.formats.names import quoted
from longtail.data.formats.raw import Fault, Mask, RawRows
from longtail.data.schema.convert import text_of, to_numbers
from longtail.data.schema.times import EARLIEST_EPOCH, TICKS, epoch_unit, parsed_times, to_seconds

Moments = NDArray[np.complex128]

_DAY = 86_400
_YEAR_1970 = datetime(1970, 1, 1, tzinfo=UTC)
_PACKED_DATES = {8: "%Y%m%d", 14: "%Y%m%d%H%M%S"}  # by their digits
_ZONE = re.compile(r"(?:Z|UTC|(\+|-(?=\d\d:))(\d\d):?(\d\d))$|(?<=:\d\d) ?-(\d\d)(\d\d)$")


@dataclass(frozen=True)
class Order:
    name: str
    is_time: bool  # or else its cells are numbers, which may stand for times
    date_format: str | None
    typical: float  # of the first rows' numbers

    @classmethod
    def of(cls, sample: RawRows, name: str, date_format: str | None) -> "Order":
        text = text_of(sample, name)[:1000]
        numbers, kinds = parse_numbers(text, sample.decimals.get(name) or ".")
        is_number = (kinds != BAD) & ~_are_in(text, date_format)
        is_number, numbers = is_number[kinds != MISSING], np.sort(numbers[kinds == VALUE])
        are_times = is_time(plain(sample.columns[name]).type) or 2 * is_number.sum() < len(
            is_number
        )
        typical = float(numbers[len(numbers) // 2]) if len(numbers) else 0
        return cls(name, bool(are_times), date_format, typical)

    def read(self, block: RawRows) -> tuple[Moments, list[Fault]]:
        if self.is_time:
            moments, fault = read_times(block, self.name, self.date_format)
        else:
            moments, fault = _numbers(block, self.name)
        problem = "it has no value, and --order-by needs one in every row."
        return moments, [fault, Fault(np.isnan(moments), lambda _: problem, self.name)]

    def cut(self, given: str) -> complex:
        """The latest moment that is not after `given`."""
        (number,), _ = _numbers(_cell(given := given.strip()), "")
        text, zone = _without_zone(given)
        is_in_format = self.is_time and _are_in(pa.array([text]), self.date_format)[0]
        # Beside times, 20220505 is a date.
        date_format = self.date_format if is_in_format else _packed_format(number.real)
        if not np.isnan(number):
            if not (self.is_time or (date_format and self._epoch_unit)):
                return complex(number)
            if not date_format and EARLIEST_EPOCH <= number.real < 1e19:
                whole, rest = divmod(_exact(number) / int(epoch_unit(number.real)), 1)
                return complex(whole, rest)
        (local,), _ = read_times(_cell(text), "", date_format or self.date_format)
        if np.isnan(local):
            raise InputError(
                f"--valid-after {quoted(given)} is no value of column {self.name!r}. Give a date "
                "such as 2024-01-31, a time such as '2024-01-31 12:00', or a number."
            )
        is_day = not (":" in text or re.search("%[HI]", date_format or ""))
        if self.is_time or self._epoch_unit:
            moment = complex(local) - zone + _DAY * is_day
            if unit := self._epoch_unit:
                ticks = (int(moment.real) + Fraction(repr(moment.imag))) * unit
                moment = complex(ticks, ticks - int(float(ticks)) if ticks % 1 == 0 else 0)
            return complex(moment.real, np.nextafter(moment.imag, -np.inf)) if is_day else moment
        if packed := _packed_format(self.typical):  # which has no zone, so none is applied
            last = _YEAR_1970 + timedelta(seconds=local.real + (_DAY - 1) * is_day)
            return complex(int(last.strftime(packed)))
        raise InputError(
            f"--valid-after {quoted(given)} is a time, but column {self.name!r} holds numbers such "
            f"as {self.typical:.15g}. Give such a number, or the column's --date-format."
        )

    def shown(self, moment: complex) -> str:
        if self.is_time:
            return _shown_time(moment.real + moment.imag)
        is_whole = moment.real.is_integer() and abs(moment.real) <= 2**63
        text = str(int(moment.real) + int(moment.imag) if is_whole else moment.real)
        unit = self._epoch_unit
        return f"{text} ({_shown_time(moment.real / unit)})" if unit else text

    @property
    def _epoch_unit(self) -> int | None:
        """Ticks a second, if its numbers could be Unix times."""
        if (
            self.is_time
            or _packed_format(self.typical)
            or not EARLIEST_EPOCH <= self.typical < 1e19
        ):
            return None
        return int(epoch_unit(np.array(self.typical)))


def _cell(text: str) -> RawRows:
    return RawRows("", {"": pa.array([text], pa.large_string())}, np.ones(1, np.int64))


def _without_zone(given: str) -> tuple[str, int]:
    """And the seconds by which its zone is ahead of UTC."""
    if not (zone := _ZONE.search(given)):
        return given, 0
    hours, minutes = int(zone[2] or zone[4] or 0), int(zone[3] or zone[5] or 0)
    return given[: zone.start()].strip(), (1 if zone[1] == "+" else -1) * (
        60 * hours + minutes
    ) * 60


def _packed_format(number: float) -> str | None:
    """That of a date written as a number, such as 20220505."""
    digits = f"{number:.0f}"
    if (found := _PACKED_DATES.get(len(digits))) and digits.startswith(("19", "20")):
        with suppress(ValueError):
            if datetime.strptime(digits, found).strftime(found) == digits:
                return found
    return None


def _shown_time(seconds: float) -> str:
    with suppress(OverflowError):
        return (_YEAR_1970 + timedelta(seconds=seconds)).isoformat(" ").replace("+00:00", " UTC")
    return f"{seconds:.0f} seconds from 1970"


def _are_in(text: pa.Array, date_format: str | None) -> Mask:
    if not date_format:
        return np.zeros(len(text), np.bool_)
    return flags(parsed_times(text, date_format).is_valid())


def _exact(number: complex) -> Fraction:
    """As it was written."""
    real = float(number.real)
    return Fraction(int(real) + int(number.imag) if real.is_integer() else repr(real))


def _numbers(block: RawRows, name: str) -> tuple[Moments, Fault]:
    values, fault = to_numbers(block, name, None, "--order-by needs numbers or times, not both.")
    moments, cells = values.astype(np.complex128), plain(block.columns[name])
    if not pa.types.is_floating(cells.type) and len(
        rows := np.flatnonzero(np.abs(values) >= 2**53)
    ):
        if cells.type == pa.int64():
            whole = cells.take(rows).to_numpy()
        else:
            whole, kinds = parse_ids(text_of(block, name).take(rows))
            whole, rows = whole[kinds == VALUE], rows[kinds == VALUE]
        low, nearest = whole & 0x7FF, whole.astype(np.float64)  # the other bits fit a float
        moments[rows] = nearest + 1j * ((whole - low).astype(np.float64) - nearest + low)
    return moments, fault


def read_times(block: RawRows, name: str, date_format: str | None) -> tuple[Moments, Fault]:
    seconds, fault = to_seconds(block, name, date_format)
    cells, fractions = plain(block.columns[name]), np.zeros(len(block))
    if pa.types.is_timestamp(cells.type):
        ticks = TICKS[cells.type.unit]
        fractions = cells.cast(pa.int64()).fill_null(0).to_numpy() % ticks / ticks
    elif not is_time(cells.type):
        found = pc.extract_regex(text_of(block, name), r":\d\d(?P<fraction>\.\d+)")
        fractions = np.nan_to_num(parse_numbers(pc.struct_field(found, "fraction"))[0])
    return seconds + 1j * fractions, fault
