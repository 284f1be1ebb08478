"""What a model tells the runs that go on from it. It lies in run.json, so exports have it too."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from longtail.core.settings import Whole, Within, is_count, read_toml, stored_as
from longtail.runs.run import CONFIG, MANIFEST, Run
from longtail.runs.weights import damaged
from longtail.training.config import DEFAULT_CACHE, ROLE_SETTINGS, Config
from longtail.training.recipe import batch_size_for

# Each command says these for itself. No other setting names a path.
_OF_ONE_COMMAND = frozenset(
    (
        *("files", "out", "init", "join", "ssd", "tensorboard", "plot", "checkpoint_every"),
        *("valid", "valid_fraction", "valid_last", "valid_after", "no_refit", "patience", "epochs"),
        *("device", "host_memory", "cuda_graph", "nproc", "compress"),
    )
)
_Count = Annotated[Whole, Within("0 or more", lambda count: count >= 0)]


@dataclass(frozen=True, kw_only=True)
class Lineage:
    settings: dict[str, Any] = field(default_factory=dict)
    rows: _Count = 0  # that it has been fitted to, with those of the runs before it
    steps: _Count = 0  # likewise
    batch_size: _Count = 0
    stamp: str | None = None
    """That of the checkpoints of the fit that made it."""

    @classmethod
    def of(cls, folder: Path, run: Run) -> "Lineage":
        """The first release wrote none, and its config.toml stands in."""
        if run.lineage:
            try:
                return stored_as(cls, run.lineage)  # type: ignore[no-any-return]
            except ValueError as error:
                raise damaged(folder / MANIFEST, f"its lineage is not whole: {error}") from error
        settings = {}
        if written := written_settings(folder):
            unset = {name: None for name in _handed_on() if getattr(Config, name) is None}
            settings = handed_on(unset | written)
        rows: Any = run.training.get("train_rows")
        rows = rows if is_count(rows) else 0
        return cls(settings=settings, rows=rows, batch_size=batch_size_for(rows))


def written_settings(folder: Path) -> dict[str, Any]:
    return read_toml(folder / CONFIG) if (folder / CONFIG).is_file() else {}


def handed_on(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a later run takes over. The schema has the columns' roles."""
    own = {name: settings[name] for name in _handed_on() if name in settings}
    return own | (
        {"memory": DEFAULT_CACHE} if settings.get("ssd") and not own.get("memory") else {}
    )


def _handed_on() -> list[str]:
    left_out = _OF_ONE_COMMAND | ROLE_SETTINGS.keys() - {"ignore"}
    return [name for name in Config.__dataclass_fields__ if name not in left_out]
