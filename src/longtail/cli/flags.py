"""The flags, each declared once. One that is not given is `None`, so that a config can set it."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from longtail.data.schema import BINS
from longtail.training.config import DEFAULT_CACHE, DENSE_OPTIMIZERS, MODELS, RULES, Config


def _flag(panel: str, name: str, metavar: str, text: str, default: object = None) -> Any:
    """Shows `default`, or else the config's."""
    default = default or getattr(Config, name.replace("-", "_"))
    shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
    if shown not in (None, "") and shown is not False:
        text += f" Default: {shown}."
    return Option(
        f"--{name}", metavar=metavar, help=text, rich_help_panel=panel, show_default=False
    )


Text = str | None
Texts = list[str] | None
Integer = int | None
Number = float | None
Switch = bool | None

_FILES = "CSV, TSV or Parquet files, folders or globs."
Files = Annotated[list[str], Argument(metavar="FILE...", help=_FILES, show_default=False)]
OptionalFiles = Annotated[Texts, Argument(metavar="FILE...", help=_FILES, show_default=False)]
Run = Annotated[Path, Argument(metavar="RUN", help="A run or an export.", show_default=False)]
Json = Annotated[bool, Option("--json", metavar="", help="Print the result as JSON.")]
Overwrite = Annotated[
    bool, Option("--overwrite", metavar="", help="Replace a run that --out already holds.")
]
Resume = Annotated[
    bool, Option("--resume", metavar="", help="Go on from the checkpoint that --out holds.")
]
ConfigFile = Annotated[
    Path | None, Option("--config", metavar="FILE", help="Settings in TOML. Flags override them.")
]

Plot = Annotated[Switch, _flag("Charts", "plot", "", "Draw learning curves and calibration.")]
TensorBoard = Annotated[Text, _flag("Charts", "tensorboard", "FOLDER", "Write TensorBoard events.")]

Label = Annotated[Text, _flag("Label", "label", "COLUMN", "The column to predict.")]
Threshold = Annotated[Number, _flag("Label", "threshold", "X", "A label of X or more is positive.")]
Positive = Annotated[Text, _flag("Label", "positive", "VALUE", "The positive class.")]
Task = Annotated[Text, _flag("Label", "task", "NAME", "binary or regression.")]

_ROLES = "Column roles (comma-separated names; inferred by default)"
Sparse = Annotated[Texts, _flag(_ROLES, "sparse", "COLUMNS", "Ids or categories.")]
Dense = Annotated[Texts, _flag(_ROLES, "dense", "COLUMNS", "Numbers.")]
Lists = Annotated[Texts, _flag(_ROLES, "lists", "COLUMNS", "Lists of ids, such as a|b|c.")]
Times = Annotated[Texts, _flag(_ROLES, "times", "COLUMNS", "Dates or times.")]
Ignore = Annotated[Texts, _flag(_ROLES, "ignore", "COLUMNS", "Columns to leave out.")]

_READING = "Reading (worked out from each file by default)"
Separator = Annotated[Text, _flag(_READING, "separator", "TEXT", "Such as ';', '::' or tab.")]
Header = Annotated[Integer, _flag(_READING, "header", "LINE", "The header's line, or 0 for none.")]
Encoding = Annotated[Text, _flag(_READING, "encoding", "NAME", "Such as cp1251 or utf-16-le.")]
Decimal = Annotated[Text, _flag(_READING, "decimal", "MARK", "The decimal mark: '.' or ','.")]
DateFormat = Annotated[Text, _flag(_READING, "date-format", "FORMAT", "Such as %d/%m/%Y.")]
SkipBadRows = Annotated[Switch, _flag(_READING, "skip-bad-rows", "", "Count bad rows and go on.")]

Valid = Annotated[Texts, _flag("Validation", "valid", "FILE", "Validate on this. May be repeated.")]
ValidFraction = Annotated[
    Number, _flag("Validation", "valid-fraction", "X", "The share of rows to hold out.", 0.1)
]
ValidLast = Annotated[
    Switch, _flag("Validation", "valid-last", "", "Hold out the last rows, not random ones.")
]
Patience = Annotated[
    Integer, _flag("Validation", "patience", "N", "Stop after N epochs with no better loss.")
]

Model = Annotated[Text, _flag("Model", "model", "NAME", f"{', '.join(MODELS)}.")]
Dim = Annotated[Integer, _flag("Model", "dim", "N", "The width of each embedding.")]
Hidden = Annotated[Text, _flag("Model", "hidden", "WIDTHS", "The top network's layers.")]
Bottom = Annotated[
    Text,
    _flag("Model", "bottom", "WIDTHS", "DLRM's layers from numbers to --dim.", "the top's first"),
]
Bins = Annotated[
    Integer, _flag("Model", "bins", "N", "Embed each number by its quantile; 0 for none.", BINS)
]
Buckets = Annotated[
    Integer, _flag("Model", "buckets", "N", "Hash ids into tables of N rows. They grow otherwise.")
]

Epochs = Annotated[Integer, _flag("Training", "epochs", "N", "The most passes over the rows.", 30)]
BatchSize = Annotated[
    Integer, _flag("Training", "batch-size", "N", "Rows in a step.", "by the number of rows")
]
Rule = Annotated[Text, _flag("Training", "rule", "NAME", f"For the tables: {', '.join(RULES)}.")]
Lr = Annotated[Number, _flag("Training", "lr", "X", "The tables' learning rate.", "by rule")]
WeightDecay = Annotated[
    Number, _flag("Training", "weight-decay", "X", "The tables' weight decay.", "by rule")
]
StateDtype = Annotated[
    Text, _flag("Training", "state-dtype", "NAME", "Of the rule's state: float32 or bfloat16.")
]
DenseOptimizer = Annotated[
    Text, _flag("Training", "dense-optimizer", "NAME", f"{' or '.join(DENSE_OPTIMIZERS)}.")
]
DenseLr = Annotated[
    Number, _flag("Training", "dense-lr", "X", "The network's learning rate.", "by optimizer")
]
Seed = Annotated[
    Integer, _flag("Training", "seed", "N", "Of the split, order and first values.", "0")
]
Device = Annotated[Text, _flag("Training", "device", "NAME", "cpu, cuda or cuda:N.")]
CudaGraph = Annotated[
    Switch,
    _flag("Training", "cuda-graph", "", "Replay steps from a CUDA graph; needs --buckets."),
]
CheckpointEvery = Annotated[
    Number,
    _flag("Training", "checkpoint-every", "SECONDS", "Checkpoint this often within an epoch.", 600),
]

_SCALE = "Large tables and many processes"
Memory = Annotated[
    Text,
    _flag(_SCALE, "memory", "SIZE", "The tables' memory, such as 8GB. The rest goes on disk."),
]
Ssd = Annotated[
    Text,
    _flag(
        _SCALE,
        "ssd",
        "DIR",
        f"Keep the tables here, behind a cache of --memory or {DEFAULT_CACHE}.",
    ),
]
SsdEngine = Annotated[
    Text,
    _flag(
        _SCALE, "ssd-engine", "NAME", "log or rocksdb. By default log, if its index fits --memory."
    ),
]
Nproc = Annotated[Integer, _flag(_SCALE, "nproc", "N", "Split the work over N processes.", 1)]
Compress = Annotated[
    Text, _flag(_SCALE, "compress", "NAME", "powersgd shrinks the dense gradients between them.")
]
