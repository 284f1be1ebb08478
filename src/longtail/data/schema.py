"""How each column is read. A run saves this, so that prediction reads as training did."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

# "both" is for integers that could be ids or amounts, and are read both ways.
# "weighted" is for libsvm's and libffm's lists of `id:weight`.
Role = Literal["id", "number", "both", "list", "weighted", "time", "ignored"]
Part = Literal["id", "list", "weighted", "bin", "hour", "weekday"]

BINS = 64

_PARTS: dict[Role, tuple[Part, ...]] = {
    "id": ("id",),
    "number": ("bin",),
    "both": ("id", "bin"),
    "list": ("list",),
    "weighted": ("weighted",),
    "time": ("hour", "weekday"),
    "ignored": (),
}


@dataclass(frozen=True)
class Scaling:
    """A number enters a model as `(sign(x) log1p|x| - mean) / deviation`, and as its bin."""

    mean: float
    deviation: float
    edges: tuple[float, ...]


@dataclass(frozen=True)
class Column:
    name: str
    role: Role
    separator: str | None = None  # of a list
    date_format: str | None = None  # of a time
    scaling: Scaling | None = None  # of a number, once training has measured it
    unit: str | None = None  # of a number, such as "kg" or "$"


@dataclass(frozen=True, kw_only=True)
class Label:
    """A binary label has a `threshold`, a `positive` class, or one of the usual spellings."""

    name: str
    task: Literal["binary", "regression"] = "binary"
    threshold: float | None = None
    positive: str | None = None
    negatives: tuple[str, ...] = ()  # the other classes that training saw
    unit: str | None = None


@dataclass(frozen=True)
class Feature:
    """One bag of ids for each row. Its name is ours, so users' text never names a file."""

    name: str
    column: Column
    part: Part

    @property
    def pooling(self) -> Literal["sum", "mean"]:
        return "mean" if self.part == "list" else "sum"

    @property
    def is_jagged(self) -> bool:
        return self.part in ("list", "weighted")

    @property
    def rows(self) -> int | None:
        """How many ids there can be, if that is known. The last stands for a missing value."""
        if self.part == "bin":
            assert self.column.scaling is not None
            return len(self.column.scaling.edges) + 2
        return {"hour": 25, "weekday": 8}.get(self.part)


@dataclass(frozen=True)
class Schema:
    columns: tuple[Column, ...]  # all of the training file's, in its order; the label is ignored
    label: Label | None
    has_header: bool = True
    bins: int = BINS  # about how many each number has; with 0, numbers have no tables

    @property
    def inputs(self) -> list[Column]:
        return [column for column in self.columns if column.role != "ignored"]

    @property
    def features(self) -> list[Feature]:
        parts = [(column, part) for column in self.columns for part in _PARTS[column.role]]
        parts = [pair for pair in parts if self.bins or pair[1] != "bin"]
        return [Feature(f"f{index}", *pair) for index, pair in enumerate(parts)]

    @property
    def numbers(self) -> list[Column]:
        return [column for column in self.columns if "bin" in _PARTS[column.role]]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Schema":
        def column(entry: dict[str, Any]) -> Column:
            if entry["role"] not in _PARTS:
                raise ValueError(f"unknown role {entry['role']!r}")
            scaling = entry["scaling"]
            if scaling is not None:
                scaling = Scaling(scaling["mean"], scaling["deviation"], tuple(scaling["edges"]))
            elif "bin" in _PARTS[entry["role"]]:
                raise ValueError(f"column {entry['name']!r} has no scaling")
            return Column(**entry | {"scaling": scaling})

        label = Label(**stored["label"] | {"negatives": tuple(stored["label"]["negatives"])})
        columns = tuple(map(column, stored["columns"]))
        return cls(columns, label, stored["has_header"], stored.get("bins", BINS))
