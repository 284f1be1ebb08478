"""Every setting of a training run. Each field is a flag of `longtail train`, and a TOML key."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from longtail.core.disk import as_path
from longtail.core.errors import InputError
from longtail.core.settings import (
    FLAGS,
    ONE_OR_MORE,
    Flag,
    Number,
    Switch,
    Takes,
    Text,
    Whole,
    Within,
    Word,
    between,
    checked,
    flag_of,
    one_of,
    read_toml,
    require_known,
)
from longtail.core.sizes import parse_bytes
from longtail.core.storage import SsdEngine
from longtail.core.urls import scheme_of
from longtail.data.formats.reading import Reading
from longtail.data.schema.columns import BINS, Label, Role
from longtail.models.design import NETWORKS, ORDERED, RANKING, UNORDERED
from longtail.tasks import BINARY, TASKS

if TYPE_CHECKING:
    from longtail.data.schema.targets import TargetChooser

# Each rule's learning rate and weight decay for a few features and rows, as in the first
# release. Today's recipe has a prior in place of the decay; see `Recipe.rule`.
RULES = {
    "rowwise-adagrad": (0.07, 2e-4),
    "adagrad": (0.07, 2e-4),
    "adam": (0.004, 0.0),
    "partial-rowwise-adam": (0.004, 0.0),
    "lamb": (0.015, 0.0),
    "partial-rowwise-lamb": (0.015, 0.0),
    "lars": (2.0, 0.0),
    "sgd": (2.0, 2e-4),
}
DENSE_OPTIMIZERS = {"adam": 1e-3, "asgd": 0.1}
DEFAULT_CACHE, VALID_FRACTION = "1GB", 0.1
HISTORY_LENGTH = 50

ROLE_SETTINGS: dict[str, Role] = {
    "sparse": "id",
    "dense": "number",
    "lists": "list",
    "sequences": "sequence",
    "times": "time",
    "vectors": "vector",
    "ignore": "ignored",
}
_PATHS = ("files", "join", "valid", "out", "init", "ssd", "tensorboard")
BOUNDS = "admit_after", "forget_after", "max_rows"
_FOR_LABELS = (
    *("threshold", "positive", "weight", "negative_rate", "sequences", "min_count", "prior"),
    *("cuda_graph", "hidden"),
)
_FOR_EVENTS = "keep_seen", "history_length", "layers", "dropout", "temperature", "negatives"

LABEL, ROLES = "Label", "Column roles (comma-separated names; inferred by default)"
JOINS, EVENTS = "Other files", "Recommending (with no --label)"
_label, _role = partial(Flag, LABEL), partial(Flag, ROLES, "COLUMNS")
_event, _history = partial(Flag, EVENTS), partial(Flag, "The model that recommends")
_valid, _model = partial(Flag, "Validation"), partial(Flag, "Model")
_step, _chart = partial(Flag, "Training"), partial(Flag, "Charts")
_scale, _daily = partial(Flag, "Large tables and many processes"), partial(Flag, "Every day")


class _UsualCount(int):
    """A default that gives way to that for recommending, or to --init. A given number is plain."""


class _UsualName(str):
    """Likewise."""


_DIM, _PATIENCE, _NETWORK = _UsualCount(16), _UsualCount(2), _UsualName(RANKING)
_RULE, _OPTIMIZER = _UsualName("rowwise-adagrad"), _UsualName("adam")
_STATE: Any = _UsualName("float32")
_SEED = _UsualCount(0)


def _is_size(text: str) -> bool:
    with suppress(InputError):
        return parse_bytes(text) > 0
    return False


_ABOVE_0, _FROM_0 = Within("above 0", lambda x: x > 0), Within("0 or more", lambda x: x >= 0)
_Count = Annotated[Whole, _ABOVE_0]
_Rate = Annotated[Number, _ABOVE_0]
_Width = Annotated[_Count, Within("at most 16,384", lambda width: width <= 16_384)]
_Widths = Annotated[Sequence[_Width], ONE_OR_MORE, Within("widths such as 64,32", len)]
_Texts = Annotated[Sequence[Text], ONE_OR_MORE]
_Share = Annotated[Number, Within("from 0 to below 1", lambda share: 0 <= share < 1)]
_Size = Annotated[Word, Within("a size such as 8GB", _is_size)]
# TOML reads a date that has no quotes.
_Moment = Annotated[
    Word, Takes(read=lambda given: str(given) if isinstance(given, date) else given)
]
_DEVICE = Within("cpu, cuda, or a GPU such as cuda:1", re.compile(r"cpu|cuda(:\d{1,2})?").fullmatch)
_Labels = Annotated[
    Text | tuple[Text, ...], Takes(read=lambda own: tuple(own) if isinstance(own, list) else own)
]
_TASKS = Within(f"one of {', '.join(TASKS)}", lambda text: set(text.split(",")) <= set(TASKS))
_KeptShare = Annotated[Number, Within("above 0 and at most 1", lambda rate: 0 < rate <= 1)]
_MODELS = f"{', '.join(NETWORKS)}, or module:Class"
_MODEL = Within(f"one of {_MODELS}", lambda name: name in NETWORKS or ":" in name)


@dataclass(frozen=True, kw_only=True)
class Config(Reading):
    """See docs/command.md. A setting left as `None` is chosen to suit the data."""

    files: _Texts = ()
    out: Text | None = None

    label: Annotated[
        _Labels | None, _label("LABELS", "The column to predict, or several: A,B.")
    ] = None
    task: Annotated[
        Text | None,
        _TASKS,
        _label("NAME", f"{' or '.join(TASKS)}.", f"{BINARY}, but by their values for several"),
    ] = None
    threshold: Annotated[Number | None, _label("X", "A label of X or more is positive.")] = None
    positive: Annotated[Word | None, _label("VALUE", "The positive class.")] = None
    weight: Annotated[Text | None, _label("COLUMN", "Each row's weight.")] = None
    negative_rate: Annotated[
        _KeptShare | None, _label("X", "The share of negatives that the files kept.")
    ] = None

    user: Annotated[Text | None, _event("COLUMN", "Who met an item.")] = None
    item: Annotated[Text | None, _event("COLUMN", "What they met.")] = None
    keep_seen: Annotated[Switch, _event("", "People come back to items that they met.")] = False
    history_length: Annotated[
        Whole | None,
        between(1, 2048),
        _history("N", "The events that it reads at once.", HISTORY_LENGTH),
    ] = None
    layers: Annotated[Whole | None, between(1, 32), _history("N", "Of a sequence model.", 1)] = None
    dropout: Annotated[
        _Share | None, _history("X", "The share dropped.", "by model and events")
    ] = None
    temperature: Annotated[_Rate | None, _history("X", "Divides the cosines.", "by model")] = None
    negatives: Annotated[
        _Count | None,
        _history("N", "Items drawn evenly, beside a step's own.", "by model"),
    ] = None

    join: Annotated[
        _Texts, Flag(JOINS, "FILE[:KEY]", "Add its columns by key, or LEFT=RIGHT. May be repeated.")
    ] = ()

    sparse: Annotated[_Texts, _role("Ids or categories.")] = ()
    dense: Annotated[_Texts, _role("Numbers.")] = ()
    lists: Annotated[_Texts, _role("Lists of ids, such as a|b|c.")] = ()
    sequences: Annotated[_Texts, _role("Histories, latest last. A:B shares B's table.")] = ()
    times: Annotated[_Texts, _role("Dates or times.")] = ()
    vectors: Annotated[_Texts, _role("Lists of numbers, such as embeddings.")] = ()
    ignore: Annotated[_Texts, _role("Columns to leave out.")] = ()
    order_by: Annotated[
        Text | None, Flag(ROLES, "COLUMN", "The events' order: a time or any number.")
    ] = None

    valid: Annotated[_Texts, _valid("FILE", "Validate on this. May be repeated.")] = ()
    valid_fraction: Annotated[_Share | None, _valid("X", "The share held out.", VALID_FRACTION)] = (
        None
    )
    valid_last: Annotated[Switch, _valid("", "Hold out the last rows, or the latest.")] = False
    valid_after: Annotated[
        _Moment | None, _valid("VALUE", "Hold out the rows after this value of --order-by.")
    ] = None
    no_refit: Annotated[Switch, _valid("", "Do not fit again with the held-out rows.")] = False
    patience: Annotated[
        _Count, _valid("N", "Stop after N epochs that are no better.", "2, or 5 to recommend")
    ] = _PATIENCE

    model: Annotated[
        Text,
        _MODEL,
        _model(
            "NAME",
            f"{_MODELS}.",
            f"{RANKING}, or to recommend {UNORDERED}, or with --order-by {ORDERED}",
        ),
    ] = _NETWORK
    dim: Annotated[
        _Width | None, _model("N", "The width of each embedding.", "16, or 128 to 256 to recommend")
    ] = _DIM
    hidden: Annotated[_Widths, _model("WIDTHS", "The top network's layers.")] = (64, 32)
    bottom: Annotated[_Widths | None, _model("WIDTHS", "Layers from the numbers to --dim.")] = None
    bins: Annotated[
        Whole | None,
        between(0, 1024),
        _model("N", "Embed each number by its quantile; 0 for none.", BINS),
    ] = None
    buckets: Annotated[_Count | None, _model("N", "Hash ids into N rows; else tables grow.")] = None

    rule: Annotated[Text, one_of(RULES), _step("NAME", f"For the tables: {', '.join(RULES)}.")] = (
        _RULE
    )
    lr: Annotated[_Rate | None, _step("X", "The tables' learning rate.", "by rule")] = None
    weight_decay: Annotated[Number | None, _FROM_0, _step("X", "Of a row, at each use.")] = None
    prior: Annotated[Number | None, _FROM_0, _step("X", "Its precision.", "by the features")] = None
    min_count: Annotated[_Count | None, _step("N", "Rarer ids get no vector.", 2)] = None
    no_average: Annotated[Switch, _step("", "Keep the last weights, not their average.")] = False
    state_dtype: Annotated[
        Literal["float32", "bfloat16"], _step("NAME", "Of the rule's state: float32 or bfloat16.")
    ] = _STATE
    dense_optimizer: Annotated[Text, one_of(DENSE_OPTIMIZERS), _step("NAME", "adam or asgd.")] = (
        _OPTIMIZER
    )
    dense_lr: Annotated[_Rate | None, _step("X", "The network's rate.", "by optimizer")] = None

    epochs: Annotated[_Count | None, _step("N", "The most passes over the rows.", 30)] = None
    batch_size: Annotated[_Count | None, _step("N", "Rows in a step.", "by their number")] = None
    seed: Annotated[Whole, _FROM_0, _step("N", "Of the split, order and first values.")] = _SEED
    device: Annotated[Text, _DEVICE, _step("NAME", "cpu, cuda or cuda:N.")] = "cpu"
    cuda_graph: Annotated[Switch, _step("", "Replay steps from a graph; needs --buckets.")] = False
    checkpoint_every: Annotated[Number, _FROM_0, _step("SECONDS", "Within an epoch.")] = 600.0

    init: Annotated[Text | None, _daily("RUN", "Go on from this run or export, on new rows.")] = (
        None
    )
    admit_after: Annotated[
        _Count | None, _daily("N", "A new id gets a row with chance 1/N at each use.")
    ] = None
    forget_after: Annotated[
        _Count | None, _daily("STEPS", "Remove the rows that so many steps have not used.")
    ] = None
    max_rows: Annotated[_Count | None, _daily("N", "The most rows in each table of ids.")] = None

    memory: Annotated[
        _Size | None, _scale("SIZE", "The tables' memory on the device, such as 8GB.")
    ] = None
    host_memory: Annotated[
        Word | None,
        Within("a size such as 64GB, or 0", lambda text: text == "0" or _is_size(text)),
        _scale("SIZE", "On each host, for tables that outgrow its GPUs.", "half of its memory"),
    ] = None
    ssd: Annotated[
        Text | None,
        _scale("DIR", f"Keep the tables here, behind a cache of --memory or {DEFAULT_CACHE}."),
    ] = None
    ssd_engine: Annotated[
        SsdEngine | None, _scale("NAME", "log or rocksdb.", "log, if its index fits --memory")
    ] = None
    nproc: Annotated[Whole | None, between(1, 256), _scale("N", "Processes to train on.", 1)] = None
    compress: Annotated[
        Literal["powersgd"] | None,
        _scale("NAME", "powersgd shrinks the dense gradients between them."),
    ] = None

    plot: Annotated[Switch, _chart("", "Draw learning curves and calibration.")] = False
    tensorboard: Annotated[Text | None, _chart("FOLDER", "Write TensorBoard events.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.init is None:  # or else that run settles it
            self._settle_job()
        for name in (own for own in BOUNDS if self.buckets and getattr(self, own)):
            raise InputError(
                f"{flag_of(name)} is for tables that grow, and those of --buckets do not. "
                "Leave it out."
            )
        if self.valid and (self.valid_fraction is not None or self.valid_last):
            raise InputError("With --valid, leave out --valid-fraction and --valid-last.")
        if self.valid_after is not None:
            if self.valid or self.valid_fraction is not None or self.valid_last:
                raise InputError(
                    "With --valid-after, leave out --valid, --valid-fraction and --valid-last."
                )
            if not (self.order_by or self.init):
                raise InputError("--valid-after needs the column to cut. Name it in --order-by.")
        named = Counter(column for name in ROLE_SETTINGS for column in set(getattr(self, name)))
        for column in named:
            if named[column] > 1:
                flags = " and ".join(
                    f"--{name}" for name in ROLE_SETTINGS if column in getattr(self, name)
                )
                raise InputError(f"Column {column!r} is in {flags}. Give it one role.")

    def _settle_job(self) -> None:
        """Refuses what belongs to the other job, and chooses the defaults that differ."""
        if self.recommends and not (self.user and self.item):
            raise InputError(
                "To recommend, give both --user and --item. To score rows, give --label."
            )
        others = _FOR_LABELS if self.recommends else _FOR_EVENTS if self.label else ()
        for name in (own for own in others if getattr(self, own) != getattr(Config, own)):
            job = "with a --label" if self.recommends else "that recommends, with no --label"
            raise InputError(f"{flag_of(name)} is for a run {job}. Leave it out.")
        if self.recommends and self.task not in (None, BINARY):
            raise InputError("--task is for a run with a --label. Leave it out.")
        if self.recommends and self.valid_last and not self.order_by:
            raise InputError("--valid-last needs the events' order. Name it in --order-by.")
        if self.task is None and len(self._labels) < 2 and "," not in "".join(self._labels):
            vars(self)["task"] = BINARY
        for name in ("rule", "state_dtype", "dense_optimizer"):
            vars(self)[name] = str(getattr(self, name))
        vars(self)["seed"] = int(self.seed)
        usual = {"dim": int(_DIM), "patience": int(_PATIENCE), "model": RANKING}
        if self.recommends:  # The log's size then decides the dim.
            usual = {"dim": None, "patience": 5, "model": ORDERED if self.order_by else UNORDERED}
        for name, value in usual.items():
            if getattr(self, name) is getattr(Config, name) or getattr(self, name) is None:
                vars(self)[name] = value

    @property
    def recommends(self) -> bool:
        return bool(self.user or self.item) and not self.label

    @property
    def is_all_on_ssd(self) -> bool:
        """Beside --host-memory, --ssd only says where the rest goes."""
        return bool(self.ssd) and (self.host_memory is None or self.device == "cpu")

    @property
    def counts_all_ids(self) -> bool:
        return bool(self.memory) and not self.is_all_on_ssd

    @property
    def is_bounded(self) -> bool:
        return any(getattr(self, name) for name in BOUNDS)

    @property
    def roles(self) -> dict[str, Role]:
        """With a label, the columns of --user and --item are ids like any other."""
        parties: dict[str, Role] = {
            own: "id" for own in (self.user, self.item) if own and self.label
        }
        return parties | {
            own: role for name, role in ROLE_SETTINGS.items() for own in getattr(self, name)
        }

    @property
    def target(self) -> Label | None:
        """The label, if there is one and it is given as a string."""
        if not isinstance(self.label, str):
            return None
        task = self.task or BINARY
        return Label(name=self.label, task=task, threshold=self.threshold, positive=self.positive)

    @property
    def _labels(self) -> tuple[str, ...]:
        return (self.label,) if isinstance(self.label, str) else self.label or ()

    def target_chooser(self) -> "TargetChooser | None":
        from longtail.tasks.choosing import LabelFlags

        flags = {own.name: getattr(self, own.name) for own in fields(LabelFlags)}
        flags["label"] = self._labels
        return LabelFlags(**flags).targets if self._labels else None

    @classmethod
    def load(cls, path: str | Path, **overrides: Any) -> "Config":
        """Reads a TOML file, whose paths are relative to itself. `overrides` win over it."""
        settings = {key.replace("-", "_"): own for key, own in read_toml(Path(path)).items()}
        require_known(settings, cls.__dataclass_fields__, str(path), "setting")
        for name in settings.keys() & _PATHS:
            settings[name] = checked(cls.__annotations__[name], settings[name], FLAGS, name)
        return cls.restored(_rebased(settings, Path(path).parent), overrides, path)

    @classmethod
    def restored(
        cls, stored: Mapping[str, Any], given: Mapping[str, Any], origin: object
    ) -> "Config":
        """Settings from a file, under those that the user has `given`."""
        config = cls(**{**stored, **given})
        if config.model not in NETWORKS and "model" not in given:
            raise InputError(
                f"{origin} names the network {config.model!r}, and no file may choose code to "
                "import. If you trust that code, give it again with --model."
            )
        return config

    def portable(self) -> dict[str, Any]:
        """The settings with absolute paths and no `out`, so that they repeat a run anywhere."""
        return _rebased(vars(replace(self, out=None)), Path.cwd())

    def to_toml(self) -> str:
        lines = [
            f"{name} = {json.dumps(value, ensure_ascii=False)}\n"
            for name, value in self.portable().items()
            if value not in (None, ())
        ]
        return "".join(lines).replace("\x7f", "\\u007f")


def shown_flag(name: str, value: object) -> str:
    flag = flag_of(name)
    if value is None or isinstance(value, bool):
        return flag if value else f"no {flag}"
    return f"{flag} {','.join(map(str, value)) if isinstance(value, tuple) else value}"


def _rebased(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    def rebase(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(rebase, value))
        return value if not value or scheme_of(value) else str(folder / as_path(value))

    return {name: rebase(value) if name in _PATHS else value for name, value in settings.items()}
