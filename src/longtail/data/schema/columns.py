"""How each column is read. A run saves this, so that prediction reads as training did."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

# "both" is for integers that could be ids or amounts, and are read both ways.
# "weighted" is for libsvm's and libffm's lists of `id:weight`.
Role = Literal["id", "number", "both", "list", "sequence", "weighted", "time", "vector", "ignored"]
FeatureKind = Literal["id", "list", "sequence", "weighted", "bin", "hour", "weekday", "missing"]
# The type of a column of ids. Text files have none.
IdType = Literal[
    "any", "string", "binary", "uuid",
    "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip

BINS = 64
LONGEST_SEQUENCE = 256  # A longer one keeps its last ids.
READING_VERSION = 2

_KINDS: dict[Role, tuple[FeatureKind, ...]] = {
    "id": ("id",),
    "number": ("bin",),
    "both": ("id", "bin"),
    "list": ("list",),
    "sequence": ("sequence",),
    "weighted": ("weighted",),
    "time": ("hour", "weekday"),
    "vector": (),
    "ignored": (),
}


@dataclass(frozen=True)
class Scaling:
    """A number enters a model as `(sign(x) log1p|x| - mean) / deviation`, and as its bin."""

    mean: float
    deviation: float
    edges: tuple[float, ...]


@dataclass(frozen=True)
class VectorScaling:
    """Each number of a vector enters a model as `(x - mean) / deviation`."""

    means: tuple[float, ...]
    deviations: tuple[float, ...]


@dataclass(frozen=True)
class Column:
    name: str
    role: Role
    separator: str | None = None  # of a list
    date_format: str | None = None  # of a time
    scaling: Scaling | None = None  # of a number, once training has measured it
    unit: str | None = None  # of a number, such as "kg" or "$"
    width: int = 0  # of a vector
    vector_scaling: VectorScaling | None = None
    is_wrapped: bool = False  # a list in brackets of any kind, such as {a,b} or [a b]
    is_binary: bool = False  # ids that are no text, and are hashed whole
    placeholders: tuple[str, ...] = ()  # text that stands for a missing number or time
    heading: str | None = None  # text that stood alone above its integers, as a unit does
    shares: str | None = None  # the column whose table a sequence reads


@dataclass(frozen=True, kw_only=True)
class Label:
    """The column that `task` learns. Classes go by a `threshold`, a `positive` one or spelling."""

    name: str
    task: str
    threshold: float | None = None
    positive: str | None = None
    negatives: tuple[str, ...] = ()  # the other classes that training saw
    unit: str | None = None
    negative_rate: float | None = None  # the share of negatives that the training files kept


@dataclass(frozen=True)
class Weight:
    """The column of the rows' weights. Training divides them by their `mean`."""

    name: str
    unit: str | None = None
    mean: float = 1.0


@dataclass(frozen=True)
class Join:
    """A left join. The row of another file whose key is the `key` column's id brings `columns`."""

    name: str  # for people, such as users.csv:user_id
    key: str
    side_key: str  # as the other file names it
    columns: tuple[str, ...]
    side_columns: tuple[str, ...]  # likewise
    key_kind: Literal["id", "bytes", "time"] = "id"  # by the type that either file gives it


@dataclass(frozen=True)
class Events:
    """The columns of a log that has no label, only who met what and perhaps when."""

    user: str
    item: str
    order: str | None = None
    date_format: str | None = None  # of the order
    user_type: IdType = "any"
    item_type: IdType = "any"


@dataclass(frozen=True)
class Feature:
    """One bag of ids for each row. It is named by its column and kind, as in `price/bin`."""

    name: str
    column: Column
    kind: FeatureKind
    shares: str | None = None
    """The feature whose table it reads, if it has none of its own."""

    @property
    def pooling(self) -> Literal["sum", "mean"] | None:
        return None if self.kind == "sequence" else "mean" if self.kind == "list" else "sum"

    @property
    def is_jagged(self) -> bool:
        return self.kind in ("list", "sequence", "weighted")

    @property
    def rows(self) -> int | None:
        """How many ids there can be, if that is known. The last stands for a missing value."""
        if self.kind == "bin":
            assert self.column.scaling is not None
            return len(self.column.scaling.edges) + 2
        return {"hour": 25, "weekday": 8, "missing": 2}.get(self.kind)


@dataclass(frozen=True)
class Schema:
    columns: tuple[Column, ...]  # all of the training file's, in its order; labels are ignored
    labels: tuple[Label, ...] = ()
    has_header: bool = True
    bins: int = BINS  # about how many each number has; with 0, numbers have no tables
    reading_version: int = READING_VERSION
    """Of the rules that infer roles, make ids and bins, and name features. A run keeps its own."""
    weight: Weight | None = None
    joins: tuple[Join, ...] = ()  # Their columns follow the training file's.
    events: Events | None = None  # in place of labels

    @property
    def is_legacy(self) -> bool:
        """Whether it reads as the first release did."""
        return self.reading_version == 1

    @property
    def label(self) -> Label | None:
        return self.labels[0] if self.labels else None

    @property
    def target_roles(self) -> dict[str, str]:
        """The columns that training reads beside the inputs."""
        weight = {self.weight.name: "weight"} if self.weight else {}
        return weight | {label.name: "label" for label in self.labels}

    @property
    def event_roles(self) -> dict[str, str]:
        roles = ("user", "item", "order") if self.events else ()
        return {name: role for role in roles if (name := getattr(self.events, role)) is not None}

    @cached_property
    def inputs(self) -> list[Column]:
        return [column for column in self.columns if column.role != "ignored"]

    @cached_property
    def features(self) -> list[Feature]:
        pairs = [(column, kind) for column in self.columns for kind in _KINDS[column.role]]
        pairs = [(column, kind) for column, kind in pairs if self.bins or kind != "bin"]
        # A network needs a table. With only vectors, it says whether the first is missing.
        pairs = pairs or [(column, "missing") for column in self.vectors[:1]]
        # A name keys a table's first values, so the first release's runs keep theirs.
        names = [f"f{at}" if self.is_legacy else f"{c.name}/{k}" for at, (c, k) in enumerate(pairs)]
        # A column's first feature is that of its ids.
        firsts = {
            own.name: name for name, (own, _) in reversed(list(zip(names, pairs, strict=True)))
        }
        return [
            Feature(name, column, kind, column.shares and firsts[column.shares])
            for name, (column, kind) in zip(names, pairs, strict=True)
        ]

    @cached_property
    def sharers(self) -> dict[str, list[Feature]]:
        """The sequences that read each feature's table."""
        sequences = [own for own in self.features if own.shares]
        return {str(a.shares): [b for b in sequences if b.shares == a.shares] for a in sequences}

    @cached_property
    def numbers(self) -> list[Column]:
        return [column for column in self.columns if "bin" in _KINDS[column.role]]

    @cached_property
    def vectors(self) -> list[Column]:
        return [column for column in self.columns if column.role == "vector"]

    @property
    def numbers_width(self) -> int:
        """Of `batch.numbers`, which holds the `numbers` and then the `vectors`."""
        return len(self.numbers) + sum(column.width for column in self.vectors)
