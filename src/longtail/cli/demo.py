"""Ranks a synthetic click log, whose best possible AUC is known, and recommends from events."""

import tempfile
from pathlib import Path
from typing import Any

import pyarrow.csv

from longtail.core.errors import InputError
from longtail.core.progress import Progress
from longtail.data.formats.reading import Reading
from longtail.data.synthetic import click_log, event_log
from longtail.serving.listing import Inputs, Lister
from longtail.serving.scoring import evaluate
from longtail.tasks.binary import BinaryMetrics
from longtail.training.config import Config
from longtail.training.driver import train

_EVENT_FILES = "events.csv", "later_events.csv", "next", "top.csv"
_CLICKS_AN_EVENT, _EPOCHS = 10, 4


def demo(out: Path | None, rows: int, seed: int, progress: Progress) -> dict[str, Any]:
    """Leaves its files and runs in `out`, or nothing anywhere without it."""
    if out is None:
        with tempfile.TemporaryDirectory(prefix="longtail-demo-") as folder:
            return demo(Path(folder), rows, seed, progress) | {"run": None}
    train_file, test_file, run = paths = out / "train.csv", out / "test.csv", out / "run"
    for path in (*paths, *(out / name for name in _EVENT_FILES)):
        if path.exists():
            raise InputError(f"{path} exists. Give the demo another --out.")
    config = Config(files=[str(train_file)], label="click", out=str(run), seed=seed)
    out.mkdir(parents=True, exist_ok=True)
    log, logits = click_log(rows, seed)
    cut = rows - rows // 10
    pyarrow.csv.write_csv(log[:cut], str(train_file))
    pyarrow.csv.write_csv(log[cut:], str(test_file))
    progress.note(f"Wrote a synthetic log of {rows:,} rows, and held out the last tenth.")

    trained = train(config, progress=progress)
    reached = evaluate(run, [str(test_file)], Reading(), progress)
    best = BinaryMetrics()
    best.add(logits[cut:], log["click"][cut:].to_numpy().astype("float32"))
    return {
        "run": str(run),
        "train_rows": trained["train_rows"],
        "test_rows": reached["rows"],
        "auc": reached["auc"],
        "best_auc": best.result()["auc"],
        "log_loss": reached["log_loss"],
        "best_log_loss": best.result()["log_loss"],
        "seconds": trained["seconds"],
        **_recommend(out, rows // _CLICKS_AN_EVENT, seed, progress),
    }


def _recommend(out: Path, rows: int, seed: int, progress: Progress) -> dict[str, Any]:
    (earlier, later, run, top), log = (out / name for name in _EVENT_FILES), event_log(rows, seed)
    is_last = log["step"].to_numpy() == log["step"].to_numpy().max()
    pyarrow.csv.write_csv(log.filter(~is_last), str(earlier))
    pyarrow.csv.write_csv(log.filter(is_last), str(later))
    progress.note(f"Wrote {len(log):,} synthetic events, and held out each user's last.")
    columns: Any = {"user": "user_id", "item": "item_id", "order_by": "step"}
    config = Config(files=[str(earlier)], out=str(run), seed=seed, epochs=_EPOCHS, **columns)
    train(config, progress=progress)
    lister = Lister(run, Inputs(reading=Reading()), progress)
    lister.recommend(top, 10, None)
    found = lister.evaluate([str(later)], [10], None)
    return {name: found[name] for name in (*found["popularity"], "popularity")}
