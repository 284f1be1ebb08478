"""A model that is updated every day with --init: its quality, its size and the time it takes.

    python benchmarks/daily.py [--data FOLDER] [--json] CASE ...

kuairand  Test AUC after a chain of daily runs, beside one run from nothing on the same days. With
          --tuning the last two training days stand in for the test days.
globo     The last day's lists from the first week's model, from daily updates, and from those under
          --max-rows. That also drops histories, so each model is judged with all of them too.
time      The seconds of one update of fixed size, as the tables that it goes on from grow.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from longtail.core.progress import Progress
from longtail.data.formats.reading import Reading
from longtail.serving import scoring
from longtail.training import Config, export, train

KUAI_COLUMNS = ["user_id", "video_id", "duration_ms", "tab", "time_ms", "is_click"]
GLOBO_COLUMNS = {"user": "user_id", "item": "click_article_id", "order_by": "click_timestamp"}
GLOBO_DAYS, WEEK, MILLISECONDS_A_DAY = 16, 7, 86_400_000


def write_days(log: pa.Table, days: np.ndarray, folder: Path) -> list[Path]:
    paths = [folder / f"day-{day:02}.parquet" for day in range(days.max() + 1)]
    for day, path in enumerate(paths):
        pq.write_table(log.filter(days == day), path)
    return paths


def timed(**settings) -> dict:
    """With the CPU's seconds, which other work on the machine changes less."""
    started = time.process_time()
    return train(Config(**settings), overwrite=True) | {"cpu": time.process_time() - started}


def chain(first: Path, days: list[Path], folder: Path, by_export=False, **settings):
    """Yields each day's run and report. Only the latest run is kept."""
    run = first
    for day in days:
        earlier, run = run, folder / f"run-{day.stem}"
        origin = export(earlier, folder / "live", overwrite=True)["out"] if by_export else earlier
        report = timed(files=[day], init=origin, out=run, **settings)
        if earlier != first:
            shutil.rmtree(earlier)
        yield run, report


def kuairand(arguments, folder: Path):
    data = arguments.data / "kuairand"
    log = pq.read_table(data / "log.parquet")
    days = write_days(
        log.select(KUAI_COLUMNS), np.unique(log["date"], return_inverse=True)[1], folder
    )
    days, tests = (days[:-5], days[-5:-3]) if arguments.tuning else (days[:-3], days[-3:])
    task = {"label": "is_click", "join": [data / "users.csv", data / "videos.csv"]}
    rows: dict[str, list] = {}

    def measure(name, run, seconds):
        figures = scoring.evaluate(run, list(map(str, tests)), Reading(), Progress())
        rows.setdefault(name, []).append([figures["auc"], figures["log_loss"], seconds])

    for seed in range(arguments.seeds):
        for name, count in (("from nothing", len(days)), ("first week", WEEK), ("first day", 1)):
            report = timed(files=days[:count], out=(first := folder / "first"), seed=seed, **task)
            measure(name, first, report["seconds"])
            for by_export in {WEEK: [False], 1: [False, True]}.get(count, []):
                runs, reports = zip(*chain(first, days[count:], folder, by_export), strict=True)
                seconds = statistics.mean(own["seconds"] for own in reports)
                measure(f"{name}, then daily{' from exports' * by_export}", runs[-1], seconds)
    for name, own in rows.items():
        yield {"model": name} | dict(
            zip(("auc", "log_loss", "seconds"), np.mean(own, 0), strict=True)
        )


def judged(run: Path, test: Path, history: list[Path]) -> dict:
    from longtail.cli import lists

    with lists.opened(run, {}, None, None, history=list(map(str, history)), items=None) as lister:
        figures = lister.evaluate([str(test)], [10], None)
    return {key: figures[key] for key in ("hit_rate@10", "ndcg@10")}


def globo(arguments, folder: Path):
    log = pq.read_table(
        arguments.data / "globo" / "clicks.parquet", columns=[*GLOBO_COLUMNS.values()]
    )
    log = log.filter(log["user_id"].to_numpy() % arguments.one_user_in == 0)
    moments = log["click_timestamp"].to_numpy()
    days = (moments - moments.min()) // MILLISECONDS_A_DAY
    paths = write_days(log.filter(days < GLOBO_DAYS), days[days < GLOBO_DAYS], folder)
    *paths, test = paths[: -1 if arguments.tuning else None]
    week, most = folder / "week", arguments.max_rows // arguments.one_user_in
    report = timed(files=paths[:WEEK], out=week, epochs=arguments.epochs, **GLOBO_COLUMNS)
    shown = ("table_rows", "rows_added", "rows_removed", "users", "seconds")

    def row(name, day, run, report):
        size = sum(path.stat().st_size for path in run.glob("weights-*/*"))
        return {"model": name, "day": day, **{key: report[key] for key in shown}, "bytes": size}

    def figures(run):
        given = {f"{key} with histories": own for key, own in judged(run, test, paths).items()}
        return judged(run, test, []) | given

    yield row("first week", WEEK, week, report) | figures(week)
    for name, bounds in (("daily", {}), (f"daily, --max-rows {most}", {"max_rows": most})):
        for day, (run, report) in enumerate(chain(week, paths[WEEK:], folder, **bounds), WEEK + 1):
            yield row(name, day, run, report) | (figures(run) if day == len(paths) else {})


def write_clicks(path: Path, users: np.ndarray) -> Path:
    rng = np.random.default_rng(0)
    columns = {"user_id": users, "item_id": rng.integers(1000, size=len(users))}
    pq.write_table(pa.table(columns | {"click": rng.integers(2, size=len(users))}), path)
    return path


def update_time(arguments, folder: Path):
    """The day's rows are of as many users, whatever the table holds."""
    plain = {"epochs": 1, "valid_fraction": 0}
    task = {"label": "click", "model": "dlrm", "dim": 64, "no_average": True, "min_count": 1}
    task["sparse"] = ["user_id"]  # or, as each occurs once, it is taken for the rows' own id
    places = {"memory": {}, "SSD": {"ssd": folder / "ssd", "memory": "1GB", "ssd_engine": "log"}}
    for size in arguments.table_rows:
        rng = np.random.default_rng(1)
        first = write_clicks(folder / "first.parquet", rng.permutation(size))
        users = rng.choice(rng.integers(size, size=arguments.day_rows // 10), arguments.day_rows)
        day = write_clicks(folder / "day.parquet", users)
        for name, place in places.items():
            whole = timed(files=[first], out=folder / "first", **task, **plain, **place)
            update = {"files": [day], "init": folder / "first", "out": folder / "next"}
            reports = [timed(**update, **plain) for _ in range(3)]
            files = (own.stat() for own in (folder / "next").rglob("*") if own.is_file())
            yield {
                "tables": name,
                "table_rows": whole["table_rows"],
                "first_seconds": whole["seconds"],
                "update_seconds": statistics.median(own["seconds"] for own in reports),
                "update_cpu": statistics.median(own["cpu"] for own in reports),
                "new_bytes": sum(own.st_size for own in files if own.st_nlink == 1),
            }
            for run in ("first", "next"):
                shutil.rmtree(folder / run)


CASES = {"kuairand": kuairand, "globo": globo, "time": update_time}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    parser.add_argument("--folder", type=Path, help="for the runs; by default a temporary one")
    parser.add_argument("--tuning", action="store_true", help="leave the test days out")
    parser.add_argument("--seeds", type=int, default=3, help="of kuairand")
    parser.add_argument("--one-user-in", type=int, default=1, metavar="N", help="of globo")
    parser.add_argument("--epochs", type=int, default=3, help="the most for globo's first week")
    parser.add_argument("--max-rows", type=int, default=20_000, help="for all of globo's users")
    parser.add_argument(
        "--table-rows", type=int, nargs="+", default=[500_000, 2_000_000, 8_000_000]
    )
    parser.add_argument("--day-rows", type=int, default=500_000)
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each row")
    arguments = parser.parse_args()
    if set(arguments.cases) - {"time"} and not arguments.data.is_dir():
        parser.error(f"there is no folder {arguments.data}; name one with --data")
    for case in arguments.cases:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            for row in CASES[case](arguments, Path(folder)):
                cells = (
                    f"{key} {own:.4g}" if isinstance(own, float) else f"{key} {own}"
                    for key, own in row.items()
                )
                print(json.dumps(row) if arguments.json else "  ".join(cells), flush=True)


if __name__ == "__main__":
    main()
