"""Results on standard output and progress on standard error. Users' text is never markup."""

import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

from longtail.core.printing import aligned, printable
from longtail.core.progress import Progress
from longtail.core.sizes import format_bytes
from longtail.tasks import LIST_TITLES, metric_titles

if TYPE_CHECKING:
    import rich.progress

_SECONDS_BETWEEN_LINES = 10.0
_FORMATS = {"negative_rate": "g", "threshold": "g", "matched": ".1%"}
_FORMATS |= {"seconds": ".1f", "compression": ".1f", "missing": ".1%", "hit_rate": ".1%"}
_TABLES = "labels", "importance", "joins", "popularity"
_TITLES = {
    "best_auc": "best possible AUC",
    "best_log_loss": "best possible log-loss",
    "out": "wrote",
    "without_history": "users given popular items",
    "unknown_items": "rows with unknown items",
    "importance_rows": "rows shuffled",
    "totals_row": "totals left out",
    "ssd_engine": "SSD engine",
    "ssd_bytes_read": "read from SSD",
    "ssd_bytes_written": "written to SSD",
}


def encodable(text: str, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(message: str) -> None:
    print(encodable(printable(message), sys.stderr), file=sys.stderr, flush=True)


def report(result: Mapping[str, Any], as_json: bool, has_metrics: bool = True) -> None:
    """The metrics' titles come from the tasks, which are slow to import."""
    if as_json:
        print(json.dumps(result, indent=2))
        return
    lines, metrics = [], metric_titles() if has_metrics else {}
    for key, value in result.items():
        if key in _TABLES or "@" in key:
            continue
        if isinstance(value, Mapping):
            parts = (f"{name} {part}" for name, part in value.items() if part not in (None, ()))
            lines.append([_title(key), ", ".join(parts)])
        elif key in metrics and value is None:
            lines.append([_title(key), "undefined"])
        elif not isinstance(value, list) and value is not None and (key, value) != ("bad_rows", 0):
            lines.append([_title(key, metrics), _cell(key, value)])
    _print_table(lines)
    _print_records(
        [
            {"lists": _list_title(key), "model": result[key], "most_popular": value}
            for key, value in result.get("popularity", {}).items()
        ]
    )
    labels = result.get("labels", {})
    for are_groups in (False, True):  # in two tables, since one would be too wide
        records = [
            {key: value for key, value in own.items() if _is_of_groups(key) == are_groups}
            for own in labels.values()
        ]
        if any(records):
            _print_records(
                [{"label": name} | own for name, own in zip(labels, records, strict=True)]
            )
    _print_records(result.get("importance", ()))
    for name, own in labels.items():
        _print_records([{"label": name} | column for column in own.get("importance", ())])
    _print_records([{"join": name, **own} for name, own in result.get("joins", {}).items()])
    if columns := result.get("columns"):
        keys = [key for key in columns[0] if key != "warning"]
        print()
        body = [[_cell(key, column[key]) for key in keys] for column in columns]
        _print_table([[key.replace("_", " ") for key in keys], *body])
    problems = [f"Training would stop: {problem}" for problem in result.get("problems", ())]
    for doubt in [*result.get("warnings", ()), *problems]:
        _print_table([[doubt]])


def _is_of_groups(key: str) -> bool:
    return key.startswith("group_") or key.endswith("_counted")


def _list_title(key: str) -> str:
    name, _, k = key.partition("@")
    return f"{LIST_TITLES[name]}@{k}"


def _title(key: str, metrics: dict[str, str] | None = None) -> str:
    return ((metric_titles() if metrics is None else metrics) | _TITLES).get(
        key, key.replace("_", " ")
    )


def _print_records(records: Sequence[Mapping[str, Any]]) -> None:
    """A table with a column for each key that has a value somewhere."""
    keys = dict.fromkeys(key for own in records for key in own if own[key] is not None)
    if shown := [key for key in keys if key not in _TABLES]:
        print()
        body = [[_cell(key, own.get(key)) for key in shown] for own in records]
        _print_table([list(map(_title, shown)), *body])


def _cell(key: str, value: object) -> str:
    if key.startswith("ssd_bytes") and isinstance(value, int):
        return format_bytes(value)
    if isinstance(value, float):
        return format(value, _FORMATS.get(key, ".4f"))
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    rows = [[encodable(printable(cell), sys.stdout) for cell in row] for row in rows]
    print(*aligned(rows, left=len(rows[0])), sep="\n")


class _Lines(Progress):
    """Plain lines, for a log or a pipe."""

    def start(self, task: str) -> None:
        self._task = task
        self._started = self._said = time.monotonic()

    def update(self, share: float, rows: int) -> None:
        now = time.monotonic()
        if now - self._said >= _SECONDS_BETWEEN_LINES and 0 < share < 1:
            self._said, spent = now, now - self._started
            left = round(spent * (1 - share) / share)
            say(f"{self._task}: {share:.0%}, {rows / spent:,.0f} rows/s, {left:,} s left")

    def note(self, message: str) -> None:
        say(message)


class _Bar(Progress):
    def __init__(self, bar: "rich.progress.Progress") -> None:
        self._bar = bar
        self._task = bar.add_task("Starting", total=None, speed="")

    def start(self, task: str) -> None:
        self._started = time.perf_counter()
        self._bar.reset(self._task, total=1, description=task, speed="")

    def update(self, share: float, rows: int) -> None:
        speed = f"{rows / (time.perf_counter() - self._started):,.0f} rows/s"
        self._bar.update(self._task, completed=share, speed=speed)

    def note(self, message: str) -> None:
        self._bar.console.out(encodable(printable(message), sys.stderr), highlight=False)


@contextmanager
def showing_progress() -> Iterator[Progress]:
    from numba.core import event

    with _progress() as progress:

        class Compiling(event.Listener):  # type: ignore[misc]
            told = False

            def on_start(self, _: object) -> None:
                if not self.told:
                    self.told = True
                    progress.note("Compiling kernels. Later runs will find them ready.")

            def on_end(self, _: object) -> None: ...

        with event.install_listener("numba:compile", Compiling()):
            yield progress


@contextmanager
def _progress() -> Iterator[Progress]:
    import rich.progress
    from rich.console import Console

    console = Console(stderr=True)
    if not (sys.stderr.isatty() and console.is_interactive):
        yield _Lines()
        return
    with rich.progress.Progress(
        "{task.description}",
        rich.progress.BarColumn(),
        "{task.fields[speed]}",
        rich.progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    ) as bar:
        yield _Bar(bar)
