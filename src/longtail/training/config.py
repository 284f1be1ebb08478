"""Every setting of a training run. Each field is a flag of `longtail train`, and a TOML key."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from longtail.core.errors import InputError
from longtail.core.sizes import parse_bytes
from longtail.core.storage import SsdEngine
from longtail.data.options import Reading, as_path
from longtail.data.schema import Label, Role

# Each rule's learning rate and weight decay for a few features and rows; see `recipe.make_rule`.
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
MODELS = ("deepfm", "dlrm", "dcnv2")
DEFAULT_CACHE = "1GB"

_CHOICES = {"model": MODELS, "rule": tuple(RULES), "dense_optimizer": tuple(DENSE_OPTIMIZERS)}
_ROLES: dict[str, Role] = {
    "sparse": "id",
    "dense": "number",
    "lists": "list",
    "times": "time",
    "ignore": "ignored",
}
_MAX_WIDTH, _MAX_BINS, _MAX_RANKS = 16_384, 1024, 256
_PATHS = ("files", "valid", "out", "ssd", "tensorboard")
_NOUNS = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}


@dataclass(frozen=True, kw_only=True)
class Config(Reading):
    """See docs/command.md. A setting left as `None` is chosen to suit the data."""

    files: Sequence[str] = ()
    out: str | None = None
    label: str | None = None
    task: Literal["binary", "regression"] = "binary"
    threshold: float | None = None
    positive: str | None = None

    sparse: Sequence[str] = ()
    dense: Sequence[str] = ()
    lists: Sequence[str] = ()
    times: Sequence[str] = ()
    ignore: Sequence[str] = ()

    valid: Sequence[str] = ()
    valid_fraction: float | None = None
    valid_last: bool = False

    model: str = "deepfm"
    dim: int = 16
    hidden: Sequence[int] = (64, 32)
    bottom: Sequence[int] | None = None
    bins: int | None = None
    buckets: int | None = None

    rule: str = "rowwise-adagrad"
    lr: float | None = None
    weight_decay: float | None = None
    state_dtype: Literal["float32", "bfloat16"] = "float32"
    dense_optimizer: str = "adam"
    dense_lr: float | None = None

    epochs: int | None = None
    patience: int = 2
    batch_size: int | None = None
    seed: int = 0
    device: str = "cpu"
    cuda_graph: bool = False
    checkpoint_every: float = 600.0  # seconds

    memory: str | None = None
    ssd: str | None = None
    ssd_engine: SsdEngine | None = None
    nproc: int | None = None
    compress: Literal["powersgd"] | None = None

    plot: bool = False
    tensorboard: str | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            kind = Literal[_CHOICES[field.name]] if field.name in _CHOICES else field.type
            object.__setattr__(
                self, field.name, _typed(field.name, getattr(self, field.name), kind)
            )
        super().__post_init__()
        for name in ("dim", "buckets", "epochs", "patience", "batch_size", "lr", "dense_lr"):
            self._require(name, getattr(self, name) is None or getattr(self, name) > 0, "above 0")
        for name in ("hidden", "bottom"):
            if (widths := getattr(self, name)) is not None:
                self._require(name, min(widths, default=0) > 0, "widths such as 64,32")
                self._require(name, max(widths) <= _MAX_WIDTH, f"at most {_MAX_WIDTH:,}")
        self._require("bins", 0 <= (self.bins or 0) <= _MAX_BINS, f"from 0 to {_MAX_BINS:,}")
        self._require("dim", self.dim <= _MAX_WIDTH, f"at most {_MAX_WIDTH:,}")
        self._require("weight_decay", (self.weight_decay or 0) >= 0, "0 or more")
        self._require("seed", 0 <= self.seed < 2**63, "from 0 to 2^63 - 1")
        self._require("valid_fraction", 0 <= (self.valid_fraction or 0) < 1, "from 0 to below 1")
        self._require("checkpoint_every", self.checkpoint_every >= 0, "0 or more seconds")
        ranks_fit = self.nproc is None or 1 <= self.nproc <= _MAX_RANKS
        self._require("nproc", ranks_fit, f"from 1 to {_MAX_RANKS}")
        self._require("memory", self.memory is None or _is_size(self.memory), "a size such as 8GB")
        device = re.fullmatch(r"cpu|cuda(:\d{1,2})?", self.device)
        self._require("device", device is not None, "cpu, cuda, or a GPU such as cuda:1")
        if [self.threshold, self.positive].count(None) + (self.task == "binary") < 2:
            raise InputError("Give only one of --threshold, --positive and --task regression.")
        if self.bottom is not None and self.model != "dlrm":
            raise InputError(
                "Only DLRM has a bottom network. Add --model dlrm, or leave out --bottom."
            )
        if self.valid and (self.valid_fraction is not None or self.valid_last):
            raise InputError("With --valid, leave out --valid-fraction and --valid-last.")
        named = [column for name in _ROLES for column in set(getattr(self, name))]
        for column in named:
            if named.count(column) > 1:
                flags = " and ".join(
                    f"--{name}" for name in _ROLES if column in getattr(self, name)
                )
                raise InputError(f"Column {column!r} is in {flags}. Give it one role.")

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise _wrong(name, getattr(self, name), wanted)

    @property
    def roles(self) -> dict[str, Role]:
        return {column: role for name, role in _ROLES.items() for column in getattr(self, name)}

    @property
    def target(self) -> Label | None:
        if self.label is None:
            return None
        return Label(
            name=self.label, task=self.task, threshold=self.threshold, positive=self.positive
        )

    @classmethod
    def load(cls, path: str | Path, **overrides: Any) -> "Config":
        """Reads a TOML file, whose paths are relative to itself. `overrides` win over it."""
        path = Path(path)
        try:
            stored = tomllib.loads(path.read_text("utf-8-sig"))
        except (tomllib.TOMLDecodeError, UnicodeError) as error:
            raise InputError(f"{path} is not TOML in UTF-8: {error}.") from error
        kinds = {field.name: field.type for field in fields(cls)}
        settings = {}
        for key, value in stored.items():
            name = key.replace("-", "_")
            if name not in kinds:
                close = difflib.get_close_matches(name, kinds, n=1)
                hint = f"Did you mean {close[0]!r}?" if close else "The keys are the flags' names."
                raise InputError(f"{path}: there is no setting {key!r}. {hint}")
            settings[name] = _typed(name, value, kinds[name])
        return cls(**_rebased(settings, path.parent) | overrides)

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


def _is_size(text: str) -> bool:
    try:
        return parse_bytes(text) > 0
    except InputError:
        return False


def _rebased(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    def rebase(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(rebase, value))
        return value and str(folder / as_path(value))

    return {name: rebase(value) if name in _PATHS else value for name, value in settings.items()}


def _typed(name: str, value: Any, kind: Any) -> Any:
    """`value` as a plain value of the annotated type."""
    if get_origin(kind) in (UnionType, Union):
        kind = next(option for option in get_args(kind) if option is not NoneType)
        return None if value is None else _typed(name, value, kind)
    if get_origin(kind) is Sequence:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_typed(name, item, get_args(kind)[0]) for item in items)
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise _wrong(name, value, f"one of {', '.join(get_args(kind))}")
        return value
    if name in ("positive", "memory") and isinstance(value, Real):
        return str(value)
    if kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    accepted: type = {int: Integral, float: Real}.get(kind, kind)
    fits = isinstance(value, accepted) and isinstance(value, bool) == (kind is bool)
    if not fits or (kind in (int, float) and not abs(value) < 1e38):
        raise _wrong(name, value, _NOUNS[kind])
    return kind(value)


def _wrong(name: str, value: object, wanted: str) -> InputError:
    return InputError(f"--{name.replace('_', '-')} must be {wanted}, not {value!r}.")
