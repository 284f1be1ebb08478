"""Made-up days of a log, and ways to read what a run holds, for the tests of daily updates."""

import hashlib
import json
import signal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.numpy import load_file

from longtail.training.trainer import Trainer


def write_clicks(path, users, **changed):
    """Even users click more. A column that is `changed` to None is left out."""
    rng = np.random.default_rng([len(users), users[0]])
    columns = {
        "user_id": users,
        "item_id": rng.integers(30, size=len(users)),
        "price": rng.lognormal(size=len(users)).round(2),
        "click": (rng.random(len(users)) < 0.7 - 0.5 * (np.asarray(users) % 2)).astype(int),
    }
    pq.write_table(pa.table({k: v for k, v in (columns | changed).items() if v is not None}), path)
    return path


def manifest(run):
    return json.loads((run / "run.json").read_text())


def arrays(run, name):
    return load_file(run / manifest(run)["weights"] / f"{name}.safetensors")


def rows_of(run, table):
    """By id, the bytes of all that a table's file and its patch hold."""
    name, rows = manifest(run)["tables"][table]["file"], {}
    for layer in [name, f"{name}.patch"][: 1 + (name in manifest(run).get("patches", ()))]:
        own = arrays(run, layer)
        for gone in own.pop("removed", ()):
            rows.pop(gone, None)
        ids = own.pop("ids", np.arange(len(own["weight"])))
        rows |= dict(
            zip(ids.tolist(), map(bytes, np.hstack([own[k] for k in sorted(own)])), strict=True)
        )
    return rows


def model_of(run):
    tables = {table: rows_of(run, table) for table in manifest(run)["tables"]}
    return tables | {key: own.tobytes() for key, own in arrays(run, "dense").items()}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {p: (hashlib.sha256(p.read_bytes()).digest(), p.stat().st_mtime_ns) for p in files}


def stop_after(monkeypatch, *steps):
    """SIGTERM comes after so many steps, counted over all commands."""
    taken = []

    def attend(trainer, total, is_last=False, real=Trainer._attend):
        if not is_last:
            taken.append(None)
            trainer._setup.stop.number = signal.SIGTERM * (len(taken) in steps)
        real(trainer, total, is_last)

    monkeypatch.setattr(Trainer, "_attend", attend)
