"""The run folder. Every later release must open what this one writes; see docs/command.md.

run.json        the format's version, the schema, the model's design, the weights' checksums
weights-N/      dense.safetensors, and the tables' files that run.json names: f0.safetensors, ...
                and for each join, its rows: j0.safetensors, ...
                and to recommend, users.safetensors and items.safetensors
                and for a table whose rows have changed since, f0.patch.safetensors
config.toml     the settings, for repeating the run
metrics.jsonl   a line for each epoch
curves.png      if asked for
checkpoint/     all that training needs in order to go on
"""

import hashlib
import json
import re
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from longtail.core.errors import InputError
from longtail.core.settings import Within, is_count, stored_as
from longtail.data.schema.columns import Label, Schema
from longtail.models.design import NETWORKS, Design
from longtail.runs.checksums import Section, content_digest
from longtail.runs.weights import PATCH, damaged

if TYPE_CHECKING:
    from longtail.tasks.retrieval import Retrieval
    from longtail.tasks.task import Objective, Task

FORMAT, VERSION = "longtail-run", 2
MANIFEST = "run.json"
EXTRAS = CONFIG, METRICS, PLOT = "config.toml", "metrics.jsonl", "curves.png"
DENSE, CHECKPOINT = "dense", "checkpoint"

WEIGHTS = re.compile(r"weights-(\d+)")
_FIRST_COLUMN_KEYS = "name", "role", "separator", "date_format", "scaling", "unit"
# What decides the scores. People may annotate the rest.
_SUMMED = ("weights", "dtype", "model", "tables", "schema")
_SUMMED_IF_ANY = ("dims", "patches", "delta")
_EVENT_FILES = ["users", "items"]
FILE_NAME = rf"({DENSE}|{'|'.join(_EVENT_FILES)}|[fj]\d+)({re.escape(PATCH)})?"
_FileName = Annotated[str, Within("a file's name", re.compile(FILE_NAME).fullmatch)]


@dataclass(frozen=True)
class TableFile:
    file: Annotated[str, Within("a name such as f0", re.compile(r"f\d+").fullmatch)]
    """Its name is ours, so users' text never names a file."""
    features: tuple[str, ...]


@dataclass(frozen=True)
class DeltaBase:
    """The model that a delta changes."""

    model_version: str
    kept: Mapping[_FileName, str]
    """The digests of its files that stay as they are."""


@dataclass(frozen=True)
class _UnreadObjective:
    entries: Mapping[str, Any]

    def stored(self) -> Mapping[str, Any]:
        return self.entries


@dataclass(frozen=True, kw_only=True)
class Run:
    schema: Schema
    design: Design
    objective: "Objective"
    tables: Mapping[str, TableFile] = field(default_factory=dict)
    dtype: str = "float32"  # of the tables' weights
    training: Mapping[str, Any] = field(default_factory=dict)  # a report, for people only
    lineage: Mapping[str, Any] = field(default_factory=dict)  # for `train --init`
    checksums: Mapping[str, tuple[Section, ...]] = field(default_factory=dict)
    """By file. The first release wrote none."""
    dims: Mapping[str, int] = field(default_factory=dict)
    """By file, in int4, whose bytes do not show whether a row's length is odd."""
    patches: Mapping[str, str | None] = field(default_factory=dict)
    """The files that have one, each with the digest of the two merged, if that is known."""
    delta: DeltaBase | None = None
    """Set if the folder holds only what has changed since another."""

    @cached_property
    def model_version(self) -> str:
        """Twelve hex digits that name all that decides the scores. No weights are read for it."""
        if all(self.digests.values()):
            return self.version_with(self.digests)
        layers = {name: content_digest(own) for name, own in self.checksums.items()}
        return self.version_with(layers or self.training)

    def version_with(self, contents: object) -> str:
        stored = self.manifest("")
        return hashlib.sha256(_canonical([contents, *map(stored.get, _SUMMED)])).hexdigest()[:12]

    @cached_property
    def digests(self) -> dict[str, str | None]:
        """By file, of what a whole one would hold. Only reading tells those that are `None`."""
        known: dict[str, str | None] = {
            name: content_digest(own) for name, own in self.checksums.items()
        }
        known |= self.patches if known else {}
        known |= self.delta.kept if self.delta else {}
        return {name: known.get(name) for name in self.files}

    @property
    def task(self) -> "Task":
        self.require_labels()
        return cast("Task", self.objective)

    def require_labels(self) -> tuple[Label, ...]:
        if not self.schema.labels:
            raise InputError(
                "This run recommends, and has no label to score rows for. Use `recommend`, whose "
                "--users and --items narrow its lists."
            )
        return self.schema.labels

    @property
    def retrieval(self) -> "Retrieval":
        if not self.schema.events:
            raise InputError(
                "This run scores rows for a label, and makes no lists. Use `predict`, or train "
                "with --user and --item in place of --label."
            )
        return cast("Retrieval", self.objective)

    @property
    def files(self) -> list[str]:
        """Their names, without those of patches."""
        return [DENSE, *self.data_files, *self.table_files]

    @property
    def table_files(self) -> list[str]:
        return [table.file for table in self.tables.values()]

    @property
    def data_files(self) -> list[str]:
        """What it keeps of its input."""
        return self.join_files + (_EVENT_FILES if self.schema.events else [])

    @property
    def join_files(self) -> list[str]:
        return list(map(join_file, range(len(self.schema.joins))))

    def manifest(self, weights: str) -> dict[str, Any]:
        """It is marked with the first version that could open it."""
        schema = asdict(self.schema)
        design = asdict(self.design)
        for record, name in [
            *product([schema], ("weight", "joins", "events")),
            (design, "history"),
        ]:
            if not record[name]:
                del record[name]
        if len(self.schema.labels) == 1:
            schema["label"] = label_entries(self.schema.labels[0])
            del schema["labels"]
        if self.schema.is_legacy:
            del schema["reading_version"]
            schema["columns"] = [
                {key: own[key] for key in _FIRST_COLUMN_KEYS} for own in schema["columns"]
            ]
        files = {name: list(map(asdict, own)) for name, own in self.checksums.items()}
        dims, delta = self.dtype == "int4" and self.dims, self.delta and asdict(self.delta)
        newer = zip(_SUMMED_IF_ANY, (dims, self.patches, delta), strict=True)
        layers = {key: own for key, own in newer if own}
        is_first = self.schema.is_legacy and self.design.name in NETWORKS and not layers
        stored = {
            "format": FORMAT,
            "version": 1 if is_first else 2,
            "weights": weights,
            "dtype": self.dtype,
            "model": {**design, **self.objective.stored()},
            "tables": {name: asdict(table) for name, table in self.tables.items()},
            **layers,
            "training": self.training,
            **({"lineage": self.lineage} if self.lineage else {}),
            "schema": schema,
        }
        return stored | {"checksums": {MANIFEST: _checksum(stored, files), "files": files}}

    @classmethod
    def of(cls, stored: dict[str, Any], with_objective: bool = True) -> "Run":
        entries, model = {"reading_version": 1} | stored["schema"], dict(stored["model"])
        if "events" not in entries:
            entries["labels"] = entries.get("labels") or [entries.pop("label")]
        schema: Schema = stored_as(Schema, entries)
        if not all(column.scaling for column in schema.numbers):
            raise ValueError("a number has no scaling")
        for column in schema.vectors:
            fit = column.vector_scaling
            if not (fit and len(fit.means) == len(fit.deviations) == column.width > 0):
                raise ValueError("a vector has no scaling")
        design = {key: model.pop(key) for key in Design.__dataclass_fields__ if key in model}
        objective = _objective(schema, model) if with_objective else _UnreadObjective(model)
        # The first release named each file as its feature.
        named = {own.name: TableFile(own.name, (own.name,)) for own in schema.features}
        files = stored["checksums"]["files"] if "checksums" in stored else {}
        return cls(
            schema=schema,
            design=stored_as(Design, design),
            objective=cast("Objective", objective),
            tables=stored_as(dict[str, TableFile], stored.get("tables", named)),
            dtype=stored["dtype"],
            training=stored_as(dict[str, Any], stored["training"]),
            lineage=stored_as(dict[str, Any], stored.get("lineage", {})),
            checksums=stored_as(dict[_FileName, tuple[Section, ...]], files),
            dims=stored_as(dict[str, int], stored.get("dims", {})),
            patches=stored_as(dict[_FileName, str | None], stored.get("patches", {})),
            delta=stored_as(DeltaBase, stored["delta"]) if "delta" in stored else None,
        )


def _objective(schema: Schema, entries: dict[str, Any]) -> "Objective":
    from longtail.tasks.choosing import stored_task
    from longtail.tasks.retrieval import Retrieval

    if schema.events:
        own = {name: entries.pop(name) for name in Retrieval.__dataclass_fields__}
        objective: Objective = stored_as(Retrieval, own)
    else:
        objective = stored_task(schema.labels, entries.pop("offset"), entries.pop("scale"))
    if entries:
        raise ValueError(f"its model has no setting {next(iter(entries))!r:.80}")
    return objective


def label_entries(label: Label) -> dict[str, Any]:
    """The first release knows no negative rate."""
    return {key: own for key, own in asdict(label).items() if own or key != "negative_rate"}


def join_file(index: int) -> str:
    return f"j{index}"


def open_run(folder: Path, with_objective: bool = True) -> tuple[Run, Path]:
    """A run or an export, and the folder of its weights. Nothing is written.

    Copying files needs no objective, whose imports take longer than applying a delta does.
    """
    run, weights = open_run_or_delta(folder, with_objective)
    if run.delta:
        raise InputError(
            f"{folder} is a delta, which holds only a part of a model. Put it into its export with "
            "`longtail apply DELTA EXPORT`, and give that."
        )
    return run, weights


def using_run(folder: Path, use: Callable[[Run, Path], None]) -> None:
    """Tries again if new weights replace those that it has opened, before `use` has mapped them."""
    while True:
        run, weights = open_run(folder)
        try:
            return use(run, weights)
        except InputError:
            if open_run(folder)[1] == weights:
                raise


def open_run_or_delta(folder: Path, with_objective: bool = True) -> tuple[Run, Path]:
    stored = _manifest(folder)
    if stored is None:
        raise InputError(
            f"{folder} is not a run: it has no {MANIFEST} of longtail's. "
            "Give the folder that `longtail train --out` or `longtail export --out` wrote."
        )
    if is_count(stored.get("version"), VERSION + 1):
        raise InputError(
            f"{folder} is in run format {stored['version']}, and this longtail reads up to "
            f"{VERSION}. Upgrade longtail."
        )
    try:
        if not WEIGHTS.fullmatch(stored["weights"]):
            raise ValueError("its weights lie elsewhere")
        sums = stored.get("checksums")
        if sums is not None and sums[MANIFEST] != _checksum(stored, sums["files"]):
            cause = 'its entries do not fit their checksum; if you edited them, delete "checksums"'
            raise ValueError(cause)
        return Run.of(stored, with_objective), folder / stored["weights"]
    except (KeyError, TypeError, ValueError) as error:
        cause = str(error) if isinstance(error, ValueError) else repr(error)
        raise damaged(folder / MANIFEST, cause) from error


def unsaved_epoch_warning(folder: Path, run: Run) -> str | None:
    """A large model is written when training ends, and until then only the log goes on."""
    with suppress(OSError, ValueError, LookupError, TypeError):  # an export has no log
        last = json.loads((folder / METRICS).read_bytes().splitlines()[-1])
        if (held := run.training["best_epoch"]) < last["best_epoch"]:
            return (
                f"Warning: {folder} holds the model of epoch {held}, not that of its best, epoch "
                f"{last['best_epoch']}. Unless it is still training, finish it with "
                "`longtail train --resume`."
            )
    return None


def is_run(path: Path) -> bool:
    return path.is_dir() and _manifest(path) is not None


def has_checkpoint(folder: Path) -> bool:
    return (folder / CHECKPOINT / "checkpoint.json").is_file()


def _manifest(folder: Path) -> dict[str, Any] | None:
    if not (folder / MANIFEST).is_file():
        return None
    try:
        stored = json.loads((folder / MANIFEST).read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(folder / MANIFEST, str(error)) from error
    if not isinstance(stored, dict):
        return None
    if stored.get("format") != FORMAT and stored.keys() >= set(_SUMMED):
        raise damaged(folder / MANIFEST, f"its format is not {FORMAT!r}")
    return stored if stored.get("format") == FORMAT else None


def _checksum(stored: Mapping[str, Any], files: object) -> str:
    newer = [{key: stored[key]} for key in _SUMMED_IF_ANY if key in stored]
    return f"{zlib.crc32(_canonical([files, *map(stored.get, _SUMMED), *newer])):08x}"


def _canonical(entries: object) -> bytes:
    """The values alone, so that a tool may lay the text out anew, or write 1.0 as 1."""
    text = json.dumps(entries)
    values = json.loads(text, parse_float=lambda x: int(n) if (n := float(x)).is_integer() else n)
    return json.dumps(values, sort_keys=True).encode()
