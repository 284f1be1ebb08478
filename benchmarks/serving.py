"""Ranking: a call beside the first release's, the same over HTTP, and updates under load.

    python benchmarks/serving.py ../shared/data [--only calls http updates] [--model dlrm]

It needs pandas, the extra `serve`, and this repository's history. The folder holds ml-latest-small/
and kuairand/. The first release trains the runs `narrow` and `wide`, so that both can open them,
and scores the expanded rows in a process of its own. `joined` has the columns of `wide` by --join,
so its calls give only the log's. Each request has another user and other candidates.
"""

import argparse
import http.client
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import cycle
from pathlib import Path
from subprocess import PIPE

import numpy as np
import pandas as pd
import pyarrow as pa
from hardware import processor

from longtail.training import Config, Predictor, export, train

RELEASE, ROOT = "dc62f05", Path(__file__).parents[1]
SIZES, REQUESTS, TURNS, UPDATES = (1, 500), 50, 3, 20
LOG = ["user_id", "video_id", "duration_ms", "tab", "time_ms"]


def prepare(data, work, options):
    """The runs, and for each of them and each size, a file of requests."""
    source = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, stdout=PIPE, check=True)
    subprocess.run(["tar", "-x", "-C", work], input=source.stdout, check=True)
    sides = [data / "kuairand" / name for name in ("users.csv", "videos.csv")]
    users, videos = map(pd.read_csv, sides)
    log = pd.read_parquet(data / "kuairand" / "log.parquet")[[*LOG, "is_click"]][: options.rows]
    wide = log.merge(users, how="left").merge(videos, how="left")
    ratings = pd.read_csv(data / "ml-latest-small" / "ratings.csv")[: options.rows]
    cases = {
        "narrow": (ratings.drop(columns="timestamp"), {"label": "rating", "threshold": 4}),
        "wide": (wide, {"label": "is_click"}),
        "joined": (log, {"label": "is_click", "join": list(map(str, sides))}),
    }
    for name, (frame, settings) in cases.items():
        frame.to_parquet(file := work / f"{name}.parquet")
        usual = {"files": [str(file)], "out": str(work / name), "epochs": 1, "valid_fraction": 0}
        settings = usual | settings | {"model": options.model}
        in_a_process(work if name != "joined" else ROOT, "trained", settings)
        table = pa.Table.from_pandas(frame.drop(columns=settings["label"]))
        own = [c for c in table.column_names if c in (*videos, "duration_ms", "movieId")]
        for size in SIZES:
            draws = np.random.default_rng(0).integers(len(table), size=(REQUESTS, 1 + size))
            requests = [
                {
                    "context": table.drop_columns(own).take(rows[:1]).to_pylist()[0],
                    "candidates": table.select(own).take(rows[1:]).to_pydict(),
                }
                for rows in draws
            ]
            (work / f"{name}-{size}.json").write_text(json.dumps(requests))


def in_a_process(tree, function, *arguments):
    """Calls a function of this file, with the longtail of that source tree."""
    command = [sys.executable, __file__, "--call", function, json.dumps(arguments, default=str)]
    environment = os.environ | {"PYTHONPATH": str(tree / "src")}
    return json.loads(subprocess.run(command, env=environment, stdout=PIPE, check=True).stdout)


def trained(settings):
    train(Config(**settings))


def timed(work, names, seconds):
    """The median milliseconds of each case, and its first request's scores."""
    found = {}
    for name in names:
        predictor = Predictor(Path(work, name))
        for size in SIZES:
            requests = json.loads(Path(work, f"{name}-{size}.json").read_text())
            for form, make in ("lists", dict), ("Arrow", pa.table):
                if hasattr(predictor, "rank"):
                    call = predictor.rank
                    given = [(own["context"], make(own["candidates"])) for own in requests]
                else:
                    call = predictor.predict
                    given = [(make(expanded(own, size)),) for own in requests]
                median = statistics.median(latencies(call, given, seconds))
                found[f"{name} {size} {form}"] = median, call(*given[0]).tolist()
    return found


def expanded(request, size):
    return {name: [cell] * size for name, cell in request["context"].items()} | request[
        "candidates"
    ]


def latencies(call, arguments, seconds):
    for own in arguments:
        call(*own)
    times, end = [], time.perf_counter() + seconds
    for own in cycle(arguments):
        if (started := time.perf_counter()) > end:
            return times
        call(*own)
        times.append(1e3 * (time.perf_counter() - started))


def calls(work, options):
    turns = [
        (
            in_a_process(work, "timed", work, ["narrow", "wide"], options.seconds / 10),
            in_a_process(ROOT, "timed", work, ["narrow", "wide", "joined"], options.seconds / 10),
        )
        for _ in range(options.turns)
    ]
    print("\n| Run | Candidates | As | Released, ms | `rank`, ms | Times as fast | Scores differ |")
    for case, (_, scores) in turns[0][1].items():
        peer = case.replace("joined", "wide")
        old = statistics.median(turn[0][peer][0] for turn in turns)
        new = statistics.median(turn[1][case][0] for turn in turns)
        gap = f"{np.abs(np.subtract(scores, turns[0][0][peer][1])).max():.0e}" * (case == peer)
        print(f"| {case.replace(' ', ' | ')} | {old:.3f} | {new:.3f} | {old / new:.1f} | {gap} |")


@contextmanager
def serving(run, workers):
    """Gives a function that opens a connection."""
    command = [sys.executable, "-m", "longtail", "serve", run, "--port=0", f"--workers={workers}"]
    environment = {name: own for name, own in os.environ.items() if name != "LONGTAIL_TOKEN"}
    with subprocess.Popen(command, env=environment, stdout=PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split("//")[1].strip()
            yield lambda: closing(http.client.HTTPConnection(address, timeout=120))
        finally:
            server.terminate()


def posted(connection, body):
    connection.request("POST", "/v1/rank", body)
    response = connection.getresponse()
    if response.status != 200:
        raise http.client.HTTPException(response.read())
    return response.read()


def under_load(connect, bodies, clients, seconds):
    """Each client sends its next request when it has the last one's answer."""

    def client(_):
        with connect() as connection:
            return latencies(posted, [(connection, body) for body in bodies], seconds)

    with ThreadPoolExecutor(clients) as pool:
        return np.concatenate(list(pool.map(client, range(clients))))


def over_http(work, options):
    print("\n| Run | Candidates | Clients | Requests/s | p50, ms | p99, ms | The call, ms |")
    for name in ("narrow", "wide", "joined"):
        predictor = Predictor(work / name)
        with serving(work / name, options.workers) as connect:
            for size in SIZES:
                requests = json.loads((work / f"{name}-{size}.json").read_text())
                bodies = [json.dumps(own).encode() for own in requests]
                given = [(own["context"], own["candidates"]) for own in requests]
                call = statistics.median(latencies(predictor.rank, given, options.seconds / 5))
                for clients in (1, options.clients):
                    times = under_load(connect, bodies, clients, options.seconds)
                    rate, (p50, p99) = len(times) / options.seconds, np.percentile(times, [50, 99])
                    figures = f"{rate:,.0f} | {p50:.2f} | {p99:.2f} | {call:.2f}"
                    print(f"| {name} | {size} | {clients} | {figures} |", flush=True)


def updates(work, options):
    """Every answer must be, to the bit, that of the model that it names."""
    from longtail.serving import apply

    log, live, delta = pd.read_parquet(work / "narrow.parquet"), work / "live", work / "delta"
    days = [work / f"day-{day}" for day in range(UPDATES + 1)]
    for seed, day in enumerate(days):
        log.sample(frac=0.2, random_state=seed).to_parquet(file := work / "day.parquet")
        settings = {"label": "rating", "threshold": 4, "epochs": 1, "valid_fraction": 0}
        train(Config(files=[file], out=day, **settings), overwrite=True)
    requests = json.loads((work / f"narrow-{SIZES[-1]}.json").read_text())
    expected = {
        own.run.model_version: [own.rank(**request).tolist() for request in requests]
        for own in map(Predictor, days)
    }
    export(days[0], live, overwrite=True)
    seen, is_done, delays = {version: threading.Event() for version in expected}, False, []

    def client(_):
        counts, times = Counter(), []
        with connect() as connection:
            for at, body in cycle(enumerate(json.dumps(own).encode() for own in requests)):
                if is_done:
                    return counts, times
                started = time.perf_counter()
                try:
                    answer = json.loads(posted(connection, body))
                except (OSError, http.client.HTTPException):
                    counts["failed"] += 1
                    connection.close()
                    continue
                times.append(1e3 * (time.perf_counter() - started))
                counts["mixed"] += answer["scores"] != expected[answer["model_version"]][at]
                seen[answer["model_version"]].set()

    with serving(live, options.workers) as connect, ThreadPoolExecutor(options.clients) as pool:
        clients = [pool.submit(client, at) for at in range(options.clients)]
        try:
            for day, version in zip(days, expected, strict=True):
                if day != days[0]:
                    export(day, delta, since=live, overwrite=True)
                    apply(delta, live)
                started = time.perf_counter()
                if not seen[version].wait(120):
                    raise SystemExit(f"{day.name} was never served.")
                delays.append(time.perf_counter() - started)
        finally:
            is_done = True
    counts, times = zip(*(own.result() for own in clients), strict=True)
    counts, times = sum(counts, Counter()), np.concatenate(times)
    print(
        f"\n{UPDATES} updates under {options.clients} clients: {len(times):,} answers, "
        f"{counts['failed']} failed and {counts['mixed']} mixed; p50 {np.median(times):.2f} ms and "
        f"p99 {np.percentile(times, 99):.2f} ms. A model answered {np.median(delays[1:]):.2f} s "
        f"after `apply` at the median, and {max(delays[1:]):.2f} s at most."
    )


def main():
    parts = {"calls": calls, "http": over_http, "updates": updates}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--model", default="deepfm")
    parser.add_argument("--rows", type=int, help="to train on; by default all")
    parser.add_argument("--seconds", type=float, default=5, help="of each load")
    parser.add_argument("--turns", type=int, default=TURNS)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a folder for the runs, to use them again")
    options = parser.parse_args()
    print(f"{processor()}, {len(os.sched_getaffinity(0))} cores, {options.model}")
    with tempfile.TemporaryDirectory() as temporary:
        work = (options.keep or Path(temporary)) / f"{options.model}-{options.rows or 'all'}"
        if not (work / f"joined-{SIZES[-1]}.json").exists():
            work.mkdir(parents=True)
            prepare(options.data, work, options)
        for name in options.only:
            parts[name](work, options)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "column .* has almost no id")
    if sys.argv[1:2] == ["--call"]:
        print(json.dumps(globals()[sys.argv[2]](*json.loads(sys.argv[3]))))
    else:
        main()
