"""Held-out AUC and log-loss on three public tasks, beside tuned logistic regression.

    python benchmarks/quality.py [--data FOLDER] [--json] [CASE ...]

The folder holds MovieLens's ml-latest-small/ and UCI's census-kdd/census-income.test.gz. Training
never sees the test rows: it stops early on its own validation split. Figures are means over seeds.
"""

import argparse
import csv
import gzip
import json
import statistics
import tempfile
from pathlib import Path

from longtail.core.progress import Progress
from longtail.data.formats.reading import Reading
from longtail.serving.scoring import evaluate
from longtail.training import Config, export, train

RATED = {"label": "rating", "threshold": 4}
TASKS = {
    "ratings": RATED,
    "genres": RATED,
    "census": {"label": "c41", "positive": "50000+.", "ignore": ["c24"]},
}
# AUC and log-loss of one-hot logistic regression with tuned regularization, on the same splits.
BASELINES = {"ratings": (0.7855, 0.5571), "genres": (0.7883, 0.5544), "census": (0.9451, 0.1230)}
CASES = {
    "default": {},
    "dlrm": {"model": "dlrm"},
    "dcnv2": {"model": "dcnv2"},
    "asgd": {"dense_optimizer": "asgd"},
    "adam-float32": {"rule": "partial-rowwise-adam"},
    "adam-bfloat16": {"rule": "partial-rowwise-adam", "state_dtype": "bfloat16"},
}


def write_splits(data: Path, folder: Path) -> None:
    def save(name, rows):
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)

    def load(name):
        with (data / "ml-latest-small" / name).open(encoding="utf-8", newline="") as file:
            return list(csv.reader(file))

    ratings = load("ratings.csv")
    genres = {movie: genres for movie, _, genres in load("movies.csv")}
    joined = [[*row, genres[row[1]]] for row in ratings]
    for task, (header, *rows) in (("ratings", ratings), ("genres", joined)):
        save(f"{task}-train", [header, *(row for i, row in enumerate(rows) if i % 5 != 4)])
        save(f"{task}-test", [header, *rows[4::5]])
    with gzip.open(data / "census-kdd" / "census-income.test.gz", "rt") as file:
        lines = file.readlines()
    cut = len(lines) * 4 // 5
    (folder / "census-train.csv").write_text("".join(lines[:cut]))
    (folder / "census-test.csv").write_text("".join(lines[cut:]))


def measure(folder: Path, task: str, settings: dict, seed: int) -> dict[str, float]:
    run, small, test = folder / "run", folder / "int8", [str(folder / f"{task}-test.csv")]
    files = [folder / f"{task}-train.csv"]
    trained = train(
        Config(files=files, out=run, seed=seed, **TASKS[task], **settings), overwrite=True
    )
    export(run, small, dtype="int8", overwrite=True)
    full, int8 = (evaluate(model, test, Reading(), Progress()) for model in (run, small))
    return {
        "auc": full["auc"],
        "log_loss": full["log_loss"],
        "int8_auc": int8["auc"],
        "epochs": trained["epochs"],
        "seconds": trained["seconds"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}; choose from {list(CASES)}")
    if not arguments.data.is_dir():
        parser.error(f"there is no folder {arguments.data}; name one with --data")
    results = []
    with tempfile.TemporaryDirectory() as name:
        write_splits(arguments.data, folder := Path(name))
        for task in arguments.tasks:
            auc, log_loss = BASELINES[task]
            results.append({"task": task, "case": "logistic", "auc": auc, "log_loss": log_loss})
            for case in arguments.cases or CASES:
                runs = [measure(folder, task, CASES[case], seed) for seed in range(arguments.seeds)]
                means = {key: statistics.mean(run[key] for run in runs) for key in runs[0]}
                results.append({"task": task, "case": case, **means})
    if arguments.json:
        print(json.dumps(results, indent=2))
        return
    print(f"{'task':9}{'case':15}{'AUC':>8}{'log-loss':>10}{'int8 AUC':>10}{'epochs':>8}{'s':>7}")
    for row in results:
        line = f"{row['task']:9}{row['case']:15}{row['auc']:8.4f}{row['log_loss']:10.4f}"
        if "seconds" in row:
            line += f"{row['int8_auc']:10.4f}{row['epochs']:8.1f}{row['seconds']:7.1f}"
        print(line)


if __name__ == "__main__":
    main()
