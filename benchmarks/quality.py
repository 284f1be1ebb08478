"""Held-out AUC and log-loss on five public tasks, beside LightGBM and logistic regression.

    python benchmarks/quality.py [--data FOLDER] [--tasks TASK ...] [--json] [CASE ...]

It needs lightgbm, scikit-learn and pandas. The folder holds ml-latest-small/, census-kdd/ and
kuairand/. Nothing is chosen on the test rows: each learner holds out a tenth of the training rows,
and then fits them all. Figures are means over seeds. Every time counts from the training files to a
model, with imports done and kernels compiled. The case `together` is one model for KuaiRand's three
labels.
"""

import argparse
import gzip
import json
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.preprocessing import OneHotEncoder, TargetEncoder

from longtail.serving import Predictor
from longtail.training import Config, train

KUAI_LABELS = ["is_click", "long_view", "is_like"]
KUAI_INPUTS = ["user_id", "video_id", "duration_ms", "tab", "time_ms"]


@dataclass
class Task:
    suffix: str
    settings: dict
    is_positive: object
    joins: list = field(default_factory=list)
    header: object = "infer"

    def frame(self, path):
        """The peers' inputs and labels."""
        if path.suffix == ".parquet":
            rows = pd.read_parquet(path)
        else:
            rows = pd.read_csv(path, header=self.header, skipinitialspace=True)
        rows = rows if self.header else rows.add_prefix("c")
        for side in self.joins:
            rows = rows.merge(pd.read_csv(side), how="left")
        label = self.settings["label"]
        inputs = rows.drop(columns=[label, *self.settings.get("ignore", ())])
        if "time_ms" in inputs:  # as longtail reads it
            times = pd.to_datetime(inputs.pop("time_ms"), unit="ms")
            inputs = inputs.assign(hour=times.dt.hour, weekday=times.dt.day_of_week)
        for name in inputs:
            is_id = name.lower().endswith("id") or inputs[name].dtype.kind not in "iuf"
            inputs[name] = inputs[name].astype(str if is_id else "float64")
        return inputs, self.is_positive(rows[label]).to_numpy(int)


def write_tasks(data: Path, folder: Path) -> dict[str, Task]:
    ratings = pd.read_csv(data / "ml-latest-small" / "ratings.csv").drop(columns="timestamp")
    ratings[ratings.index % 5 != 4].to_csv(folder / "train-ratings.csv", index=False)
    ratings[4::5].to_csv(folder / "test-ratings.csv", index=False)
    with gzip.open(data / "census-kdd" / "census-income.test.gz", "rt") as file:
        lines = file.readlines()
    (folder / "train-census.csv").write_text("".join(lines[: len(lines) * 4 // 5]))
    (folder / "test-census.csv").write_text("".join(lines[len(lines) * 4 // 5 :]))
    log = pq.read_table(data / "kuairand" / "log.parquet")
    is_late, log = log["date"].to_numpy() > 20220505, log.select(KUAI_INPUTS + KUAI_LABELS)
    pq.write_table(log.filter(~is_late), folder / "train-kuairand.parquet")
    pq.write_table(log.filter(is_late), folder / "test-kuairand.parquet")

    rich = {"label": "c41", "positive": "50000+.", "ignore": ["c24"]}
    tasks = {
        "ratings": Task("ratings.csv", {"label": "rating", "threshold": 4}, lambda own: own >= 4),
        "census": Task("census.csv", rich, lambda own: own == "50000+.", header=None),
    }
    sides = [data / "kuairand" / name for name in ("users.csv", "videos.csv")]
    for label in KUAI_LABELS:
        settings = {"label": label, "ignore": [other for other in KUAI_LABELS if other != label]}
        tasks[label] = Task("kuairand.parquet", settings, lambda own: own == 1, sides)
    return tasks


def with_longtail(task, folder, seed, **settings):
    run, test = folder / "run", folder / f"test-{task.suffix}"
    settings = task.settings | {"join": task.joins, "seed": seed} | settings
    train(Config(files=[folder / f"train-{task.suffix}"], out=run, **settings), overwrite=True)
    if test.suffix == ".parquet":
        return lambda _: Predictor(run).predict(pq.read_table(test))
    rows = pd.read_csv(test, header=task.header, skipinitialspace=True, keep_default_na=False)
    return lambda _: Predictor(run).predict(rows if task.header else rows.add_prefix("c"))


def with_lightgbm(task, folder, seed, encodes):
    """With native categories, or with cross-fitted target encoding."""
    import lightgbm

    inputs, labels = task.frame(folder / f"train-{task.suffix}")
    ids = list(inputs.select_dtypes(exclude="number"))
    if encodes:
        encoder = TargetEncoder(target_type="binary")
        np.random.seed(seed)
        inputs[ids] = encoder.fit_transform(inputs[ids], labels)
    else:
        inputs[ids] = inputs[ids].astype("category")
    held = np.random.default_rng(seed).random(len(labels)) < 0.1
    settings = {"objective": "binary", "learning_rate": 0.05, "verbose": -1, "seed": seed}
    settings |= {"feature_fraction": 0.8 if inputs.shape[1] > 4 else 1, "lambda_l2": 1}
    every = lightgbm.Dataset(inputs, labels, params=settings, free_raw_data=False)
    parts = [every.subset(np.flatnonzero(own)) for own in (~held, held)]
    stop = lightgbm.early_stopping(50, verbose=False)
    rounds = lightgbm.train(settings, parts[0], 5000, parts[1:], callbacks=[stop]).best_iteration
    model = lightgbm.train(settings, every, rounds)

    def predict(test):
        test = test.copy()
        test[ids] = encoder.transform(test[ids]) if encodes else test[ids].astype("category")
        return model.predict(test)

    return predict


def with_logistic(task, folder, seed):
    """One-hot, with numbers in 32 quantiles, and its penalty tuned."""
    inputs, labels = task.frame(folder / f"train-{task.suffix}")
    quantiles = np.linspace(0, 1, 33)
    numbers = inputs.select_dtypes("number")
    edges = {name: np.unique(np.nanquantile(own, quantiles)) for name, own in numbers.items()}

    def binned(rows):
        return rows.assign(
            **{name: np.searchsorted(own, rows[name]) for name, own in edges.items()}
        )

    encoder = OneHotEncoder(handle_unknown="ignore")
    matrix = encoder.fit_transform(binned(inputs))
    held = np.random.default_rng(seed).random(len(labels)) < 0.1

    def loss(strength):
        model = LogisticRegression(C=strength, max_iter=500).fit(matrix[~held], labels[~held])
        return log_loss(labels[held], model.predict_proba(matrix[held]))

    strength = min((0.03, 0.1, 0.3, 1), key=loss)
    model = LogisticRegression(C=strength, max_iter=500).fit(matrix, labels)
    return lambda test: model.predict_proba(encoder.transform(binned(test)))[:, 1]


CASES = {
    "logistic": with_logistic,
    "lightgbm-native": partial(with_lightgbm, encodes=False),
    "lightgbm-encoded": partial(with_lightgbm, encodes=True),
    "default": with_longtail,
    "dlrm": partial(with_longtail, model="dlrm"),
    "dcnv2": partial(with_longtail, model="dcnv2"),
    "lean": partial(with_longtail, no_refit=True, no_average=True),
    "together": partial(with_longtail, label=KUAI_LABELS, ignore=[]),
}


def measure(tasks, name, case, folder, seed):
    """A row for the task, or for each of the labels that were learnt together."""
    started = time.perf_counter()
    predict = CASES[case](tasks[name], folder, seed)
    seconds, names = time.perf_counter() - started, KUAI_LABELS if case == "together" else [name]
    for column, own in enumerate(names):
        inputs, labels = tasks[own].frame(folder / f"test-{tasks[own].suffix}")
        scores = predict(inputs).reshape(len(labels), -1)[:, column]
        figures = {"auc": roc_auc_score(labels, scores), "log_loss": log_loss(labels, scores)}
        yield own, figures | {"calibration": scores.sum() / labels.sum(), "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    names = ["ratings", "census", *KUAI_LABELS]
    parser.add_argument("--tasks", nargs="+", choices=names, default=names)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each row")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}; choose from {list(CASES)}")
    if not arguments.data.is_dir():
        parser.error(f"there is no folder {arguments.data}; name one with --data")
    if not arguments.json:
        print(f"{'task':11}{'case':18}{'AUC':>8}{'log-loss':>10}{'calibration':>13}{'seconds':>9}")
    with tempfile.TemporaryDirectory() as temporary:
        tasks = write_tasks(arguments.data, folder := Path(temporary))
        for name in arguments.tasks:
            for case in arguments.cases or CASES:
                if case == "together" and name != KUAI_LABELS[0]:
                    continue
                if not case.startswith(("logistic", "lightgbm")):
                    CASES[case](tasks[name], folder, 0, epochs=1, no_refit=True)  # loads kernels
                seeds = range(arguments.seeds)
                runs = [dict(measure(tasks, name, case, folder, seed)) for seed in seeds]
                for own, first in runs[0].items():
                    means = {key: statistics.mean(run[own][key] for run in runs) for key in first}
                    line = "{:11}{:18}{:8.4f}{:10.4f}{:13.3f}{:9.1f}".format(
                        own, case, *means.values()
                    )
                    row = {"task": own, "case": case, **means}
                    print(json.dumps(row) if arguments.json else line, flush=True)


if __name__ == "__main__":
    main()
