"""Chooses each column's role from its name and its first rows."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longtail.core.errors import InputError
from longtail.data import convert, names
from longtail.data.block import BadRows, Block
from longtail.data.cells import BAD, MISSING, MISSING_ID, VALUE, contains, parse_ids, parse_numbers
from longtail.data.encode import no_rows
from longtail.data.labels import CHOICES, LabelReader
from longtail.data.libsvm import LibsvmSource
from longtail.data.options import Reading
from longtail.data.schema import Column, Label, Role, Schema
from longtail.data.sources import Source, open_source
from longtail.data.times import AMBIGUOUS_FORMATS, to_seconds

_SAMPLE_ROWS, _SAMPLE_BYTES = 100_000, 32 << 20
_FEW_VALUES = 100  # about as many as have a bin each
_NEARLY_ALL = 0.95
_MATCHED_CELLS = 1000
_WITH_UNIT = r"^(\p{Sc} ?-?\d[\d,.]*|-?\d[\d,.]*( \pL{1,3}| ?[%\p{Sc}])|-?\d[\d,]*\.\d+\pL{0,3})$"


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ID_WORDS = _words(
    "id ids uid iid key code zip zipcode postcode sku asin isbn hash userid itemid movieid"
)
_ENTITY_WORDS = _words("user item movie product customer session category")
_AMOUNT_WORDS = _words(
    "age count cnt n num per amount price cost total sum avg mean rate score duration length size "
    "weight quantity qty income salary views clicks days hours minutes seconds year years"
)
_TIME_WORDS = _words("time timestamp ts date datetime at created updated")


@dataclass(frozen=True)
class Finding:
    """What the first rows show of one column."""

    distinct: int | None = None
    missing: float | None = None
    example: str | None = None
    warning: str | None = None


@dataclass(frozen=True)
class Survey:
    schema: Schema
    findings: Mapping[str, Finding]
    description: str
    rows: int  # that were looked at
    bad_row: str | None  # the first of them that has too few or too many fields


def survey(
    paths: Sequence[Path], reading: Reading, label: Label | None, roles: Mapping[str, Role]
) -> Survey:
    """Looks at the first file that has rows. `roles` are the user's, and override inference."""
    source, sample, whole, bad_row = _sample(paths, reading)
    given = {names.find(name, source.names, source.origin): role for name, role in roles.items()}
    targets = None
    if label:
        label = replace(label, name=names.find(label.name, source.names, source.origin))
        if given.setdefault(label.name, "ignored") != "ignored":
            raise InputError(f"{label.name!r} is the label, so it cannot be an input too.")
        targets = _targets(sample, label)
    if isinstance(source, LibsvmSource):
        given |= {name: "weighted" for name in source.names[1:] if given.get(name) != "ignored"}
    elif _is_criteo(source, sample):
        given |= {name: "number" for name in source.names[1:14] if name not in given}

    columns, findings = [], {}
    for name in source.names:
        column, finding = _study(sample, name, given.get(name), reading, whole)
        if targets is not None and _gives_away(sample, column, targets):
            warning = "gives the label away. Unless it is known beforehand, --ignore it."
            finding = replace(finding, warning=warning)
        columns.append(column)
        findings[name] = finding
    schema = Schema(tuple(columns), label, source.has_header)
    return Survey(schema, findings, source.description, len(sample), bad_row)


def _sample(paths: Sequence[Path], reading: Reading) -> tuple[Source, Block, bool, str | None]:
    """The first rows as one block, whether they are all that there is, and the first ragged one."""
    for path in paths:
        source = open_source(path, reading)
        blocks: list[Block] = []
        size, whole, ragged = 0, len(paths) == 1, BadRows(skip=True)
        for block in source.blocks({name: name for name in source.names}):
            blocks.append(block)
            ragged.settle(block, block.faults)
            size += sum(cells.nbytes for cells in block.columns.values())
            if sum(map(len, blocks)) > _SAMPLE_ROWS or size > _SAMPLE_BYTES:
                whole = False
                break
        if blocks:
            columns = {
                name: pa.concat_arrays([convert.plain(b.columns[name]) for b in blocks])
                for name in source.names
            }
            columns = {name: cells[:_SAMPLE_ROWS] for name, cells in columns.items()}
            places = np.concatenate([block.places for block in blocks])[:_SAMPLE_ROWS]
            sample = replace(blocks[0], columns=columns, places=places, faults=())
            return source, sample, whole, next(iter(ragged.examples), None)
    raise no_rows(paths)


def _targets(sample: Block, label: Label) -> np.ndarray | None:
    """The sample's binary labels, NaN where they are bad."""
    targets, faults = LabelReader(label, learning=True).read(sample)
    bad = np.any([fault.rows for fault in faults], axis=0)
    if label.task != "binary":
        return None
    if label.threshold is None and label.positive is None:
        text = convert.text_of(sample, label.name)
        unknown = bad & (parse_ids(text)[1] != MISSING)
        # So many are no stray rows, and skipping them would train on the wrong task.
        if unknown.mean() > 0.02 and unknown.sum() > 1:
            values = names.listing(convert.readable(pc.unique(text)), 8)
            raise InputError(f"The label {label.name!r} holds {values}. {CHOICES}")
    return np.where(bad, np.nan, targets)


def _is_criteo(source: Source, sample: Block) -> bool:
    if source.has_header or len(source.names) != 40:
        return False
    return all(_share(sample.columns[name], "^([0-9a-f]{8})?$") == 1 for name in source.names[14:])


def _share(text: pa.Array, pattern: str) -> float:
    """About how many of the cells match."""
    return float(pc.mean(pc.match_substring_regex(_some(text), pattern)).as_py() or 0)


def _some(text: pa.Array) -> pa.Array:
    if len(text) <= _MATCHED_CELLS:
        return text
    return text.take(np.random.default_rng(0).integers(len(text), size=_MATCHED_CELLS))


def _study(
    sample: Block, name: str, role: Role | None, reading: Reading, whole: bool
) -> tuple[Column, Finding]:
    cells = sample.columns[name]
    if convert.is_list(cells.type):
        if role is None and convert.to_text(cells.flatten()) is not None:
            if not pa.types.is_floating(cells.type.value_type):
                return Column(name, "list"), Finding()
            values = cells.flatten().to_numpy(zero_copy_only=False)
            role = "list" if np.array_equal(values, np.floor(values), equal_nan=True) else None
        if role:
            return Column(name, "list" if role == "id" else role), Finding()
    text = convert.to_text(cells)
    if text is None:
        warning = None if role else f"is ignored, as values of type {cells.type} cannot be used."
        return Column(name, role or "ignored"), Finding(warning=warning)

    ids, kinds = parse_ids(text)
    present = text.filter(kinds != MISSING)
    distinct = len(pc.unique(present))
    example = convert.readable(present[:1])[0][:40] if len(present) else None
    finding = Finding(distinct, 1 - len(present) / len(text), example)
    warning = None
    if role is None:
        role, warning = _choose(sample, name, present, ids[kinds != MISSING], reading, whole)
        unique = distinct == len(text) >= 100
        if unique and role in ("id", "both"):
            steps = np.diff(ids)
            if role == "both" and (steps <= 0).any():
                role, warning = "number", None
            else:
                role = "ignored"
                warning = "differs in every row, so it is ignored. To use it, name it in --sparse."
    elif role == "id" and _list_separator(present):
        warning = "looks like lists, but each cell is one id. To split them, name it in --lists."
    column = Column(
        name,
        role,
        separator=(_list_separator(present) or _likeliest(present)) if role == "list" else None,
        date_format=_date_format(sample, name, present, reading) if role == "time" else None,
    )
    return column, replace(finding, warning=warning)


def _choose(
    sample: Block, name: str, present: pa.Array, ids: np.ndarray, reading: Reading, whole: bool
) -> tuple[Role, str | None]:
    """A column's role from its cells that are not missing, and a warning if it is doubtful."""
    words = re.findall(r"[a-z]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower())
    if re.fullmatch(r"Unnamed: 0(\.\d+)?|__index_level_\d+__", name):
        return "ignored", None
    if convert.is_time(sample.columns[name].type):
        return "time", None
    if not len(present):
        if whole:
            return "ignored", "is empty, so it is ignored."
        if pa.types.is_floating(sample.columns[name].type):
            return "number", None
        return (
            "id",
            "is empty in the first rows, and is read as ids. If it holds numbers, use --dense.",
        )

    decimal = sample.decimals.get(name) or "."
    numbers, kinds = parse_numbers(present, decimal)
    numeric = np.mean(kinds != BAD) >= _NEARLY_ALL
    numbers = numbers[kinds == VALUE]
    named_time = bool(_TIME_WORDS & set(words))
    if (named_time or not numeric) and _are_dates(present, reading.date_format, numeric):
        return "time", None
    named_amount = bool(_AMOUNT_WORDS & set(words))
    last = words[-1] if words else ""
    named_id = last in _ID_WORDS or (last in _ENTITY_WORDS and not named_amount)
    has_text = bool((kinds == BAD).any())
    if (has_text or ("ids" in words and decimal == ",")) and _list_separator(present):
        return "list", None
    if not numeric or not len(numbers):
        if not named_id and _share(present, r"^\d\d?[-/]\d\d?[-/]\d\d") >= _NEARLY_ALL:
            return "id", "looks like dates, but is read as ids. Give its --date-format."
        if not named_id and _share(present, _WITH_UNIT) > 0.5:
            return "id", "looks like numbers mixed with units or text, but is read as ids."
        return "id", None
    if (named_time or re.fullmatch(r"c\d+", name)) and not named_id and _are_epochs(numbers):
        return "time", None
    if (numbers != np.floor(numbers)).any():
        return "number", None
    if named_id or _share(present, r"^0\d") > 0.01:
        return "id", None
    if np.abs(numbers).max() >= 1e15:
        return "id", None
    if named_amount:
        return "number", None
    # A sorted file shows few of its ids in the first rows, but in long runs.
    values = pc.count_distinct(ids).as_py()
    in_runs = not whole and np.count_nonzero(np.diff(ids)) < 2 * values
    return ("both" if values > _FEW_VALUES or in_runs or has_text else "number"), None


def _are_epochs(numbers: np.ndarray) -> bool:
    """Whether, in some unit, all the numbers above 0 are times from 1989 to 2039."""
    dated = numbers[numbers > 0]
    units = 1000.0 ** np.arange(4)
    return bool(len(dated) and ((dated.min() > 6e8 * units) & (dated.max() < 2.2e9 * units)).any())


def _are_dates(present: pa.Array, date_format: str | None, numeric: bool) -> bool:
    """Whether the cells are written dates. Numbers are, only by a format that the user gave."""
    if not date_format and (numeric or _share(present, r"^\d+[-/. ]\w+[-/. ]\d") < 0.5):
        return False
    some = _some(present)
    block = Block("", {"": some}, np.arange(len(some)))
    formats = [date_format] if date_format else AMBIGUOUS_FORMATS
    return any(1 - to_seconds(block, "", form)[1].rows.mean() >= _NEARLY_ALL for form in formats)


def _list_separator(present: pa.Array) -> str | None:
    """Bars and brackets mark lists of anything; other marks do so only between integers."""
    if _share(present, r"(?s)^\[.*\]$") > 0.5 or _share(present, r"\S\s?\|\s?\S") > 0.02:
        return "|"
    for separator in ",; ^":
        mark = f"[{separator}]" if separator != "^" else r"\^"
        integers = _share(present, rf"^\d+({mark} ?\d+)*$") >= _NEARLY_ALL
        if integers and _share(present, mark) > 0.02:
            return separator
    return None


def _likeliest(present: pa.Array) -> str:
    """The separator of a column that the user calls a list."""
    return next((mark for mark in "|;,^ " if contains(present, mark)), "|")


def _date_format(sample: Block, name: str, present: pa.Array, reading: Reading) -> str | None:
    if reading.date_format or _share(present, r"^\d\d?/\d\d?/\d{4}") < 0.5:
        return reading.date_format
    day_first, month_first = (to_seconds(sample, name, f)[1].rows.sum() for f in AMBIGUOUS_FORMATS)
    if day_first == month_first:
        raise InputError(
            f"{sample.origin}, column {name!r}: {names.quoted(present[0].as_py())} may have the "
            "day or the month first. Give --date-format %d/%m/%Y or --date-format %m/%d/%Y."
        )
    return AMBIGUOUS_FORMATS[int(month_first < day_first)]


def _gives_away(sample: Block, column: Column, targets: np.ndarray) -> bool:
    """Whether one column alone separates the classes."""
    positive, negative = targets == 1, targets == 0
    text = convert.to_text(sample.columns[column.name])
    if min(positive.sum(), negative.sum()) < 20 or column.role == "ignored" or text is None:
        return False
    ids = parse_ids(text)[0]
    ranked = [ids == MISSING_ID]
    if column.role in ("number", "both"):
        numbers = parse_numbers(text, sample.decimals.get(column.name) or ".")[0]
        ranked.append(np.nan_to_num(numbers, nan=-np.inf))
    for values in ranked:
        ones, zeros = values[positive], values[negative]
        if ones.min() > zeros.max() or ones.max() < zeros.min():
            return True
    repeated = pc.count_distinct(ids).as_py() < len(ids) / 20
    return bool(repeated and not pc.any(pc.is_in(ids[positive], pa.array(ids[negative]))).as_py())
