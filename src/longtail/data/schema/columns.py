"""How each column is read. A run saves this, so that prediction reads as training did."""

from dataclasses import dataclass
from typing import Literal

# "both" is for integers that could be ids or amounts, and are read both ways.
# "weighted" is for libsvm's and libffm's lists of `id:weight`.
Role = Literal["id", "number", "both", "list", "weighted", "time", "ignored"]
FeatureKind = Literal["id", "list", "weighted", "bin", "hour", "weekday"]

BINS = 64

_KINDS: dict[Role, tuple[FeatureKind, ...]] = {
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
    """The column that `task` learns. Classes go by a `threshold`, a `positive` one or spelling."""

    name: str
    task: str
    threshold: float | None = None
    positive: str | None = None
    negatives: tuple[str, ...] = ()  # the other classes that training saw
    unit: str | None = None


@dataclass(frozen=True)
class Feature:
    """One bag of ids for each row. It is named by its column and kind, as in `price/bin`."""

    name: str
    column: Column
    kind: FeatureKind

    @property
    def pooling(self) -> Literal["sum", "mean"]:
        return "mean" if self.kind == "list" else "sum"

    @property
    def is_jagged(self) -> bool:
        return self.kind in ("list", "weighted")

    @property
    def rows(self) -> int | None:
        """How many ids there can be, if that is known. The last stands for a missing value."""
        if self.kind == "bin":
            assert self.column.scaling is not None
            return len(self.column.scaling.edges) + 2
        return {"hour": 25, "weekday": 8}.get(self.kind)


@dataclass(frozen=True)
class Schema:
    columns: tuple[Column, ...]  # all of the training file's, in its order; labels are ignored
    labels: tuple[Label, ...] = ()
    has_header: bool = True
    bins: int = BINS  # about how many each number has; with 0, numbers have no tables
    by_position: bool = False
    """The first release named features f0, f1 and so on, and a name keys a table's first values."""

    @property
    def label(self) -> Label | None:
        return self.labels[0] if self.labels else None

    @property
    def inputs(self) -> list[Column]:
        return [column for column in self.columns if column.role != "ignored"]

    @property
    def features(self) -> list[Feature]:
        pairs = [(column, kind) for column in self.columns for kind in _KINDS[column.role]]
        return [
            Feature(f"f{at}" if self.by_position else f"{column.name}/{kind}", column, kind)
            for at, (column, kind) in enumerate(
                own for own in pairs if self.bins or own[1] != "bin"
            )
        ]

    @property
    def numbers(self) -> list[Column]:
        return [column for column in self.columns if "bin" in _KINDS[column.role]]
