"""Recommending on public logs, with default settings, beside simple baselines and the peers.

python benchmarks/recommending.py --data FOLDER beauty gowalla globo
python benchmarks/recommending.py --data FOLDER beauty --rectools OTHER_ENVIRONMENT/bin/python

Figures are computed here from the lists that each learner writes, by none of longtail's code.
It needs pandas and scipy, and `--als` needs implicit.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from hardware import processor
from scipy import sparse

K = 20


def last_held_out(events):
    events = events.sort_values(["user", "order"], kind="stable")
    is_last = ~events.duplicated("user", keep="last")
    return events[~is_last], events[is_last]


def read(name, folder):
    if name == "gowalla":
        return [pd.read_parquet(folder / name / f"{part}.parquet") for part in ("train", "test")]
    file, columns = {
        "beauty": ("events", ["user", "item", "position"]),
        "globo": ("clicks", ["user_id", "click_article_id", "click_timestamp"]),
    }[name]
    events = pd.read_parquet(folder / name / f"{file}.parquet", columns=columns)
    return last_held_out(events.set_axis(["user", "item", "order"], axis=1))


def figures(lists, test):
    """`lists` has user, rank and item."""
    test = test[["user", "item"]].drop_duplicates()
    wanted, found = test.groupby("user").size(), {}
    for k in (10, K):
        hits = lists[lists["rank"] <= k].merge(test)
        hits = hits.assign(gain=1 / np.log2(hits["rank"] + 1)).groupby("user")["gain"]
        ideal = np.cumsum(1 / np.log2(np.arange(k) + 2))[wanted.clip(upper=k) - 1]
        counts, gains = (
            own.reindex(wanted.index, fill_value=0) for own in (hits.size(), hits.sum())
        )
        found[f"hit_rate@{k}"], found[f"recall@{k}"] = (counts > 0).mean(), (counts / wanted).mean()
        found[f"ndcg@{k}"] = (gains / ideal).mean()
    return found


def unseen(candidates, train):
    """Each user's first `K` rows whose items they have not met."""
    seen = pd.MultiIndex.from_frame(train[["user", "item"]])
    lists = candidates[["user", "item"]].drop_duplicates()
    lists = lists[~pd.MultiIndex.from_frame(lists).isin(seen)]
    return lists.assign(rank=lists.groupby("user").cumcount() + 1).query(f"rank <= {K}")


def first_rows(sizes, starts=0):
    """Each user, so many times, beside the places from their start on."""
    places = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes - starts, sizes)
    return sizes.index.repeat(sizes), np.asarray(places)


def popular(train):
    ranked = train["item"].value_counts().index.to_numpy()
    users, places = first_rows((train.groupby("user").size() + K).clip(upper=len(ranked)))
    return pd.DataFrame({"user": users, "item": ranked[places]})


def followers(train):
    """The items that most often follow the user's latest, and then popular ones."""
    pairs = train.assign(latest=train.groupby("user")["item"].shift()).dropna()
    pairs = pairs.astype({"latest": int}).value_counts(["latest", "item"]).reset_index()
    pairs = pairs.sort_values(["latest", "count"], ascending=[True, False], ignore_index=True)
    latest = train.groupby("user")["item"].last()
    starts, stops = (pairs["latest"].searchsorted(latest, side) for side in ("left", "right"))
    sizes = np.minimum(train.groupby("user").size() + K, stops - starts)
    users, places = first_rows(sizes, starts)
    own = pd.DataFrame({"user": users, "item": pairs["item"].to_numpy()[places]})
    return pd.concat([own, popular(train)])


def als(train):
    """The best of a few settings on a tenth of the events, fitted again to all of them."""
    from implicit.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    def fitted(events, alpha, regularization):
        (rows, users), (columns, items) = events["user"].factorize(), events["item"].factorize()
        matrix = sparse.csr_matrix((np.ones(len(events), "f4"), (rows, columns)))
        with threadpool_limits(1, "blas"):  # as implicit asks
            model = AlternatingLeastSquares(128, regularization, alpha, random_state=0)
            started = time.perf_counter()
            model.fit(matrix, show_progress=False)
            seconds = time.perf_counter() - started
        top = model.recommend(np.arange(len(users)), matrix, K)[0]
        ranks = np.tile(np.arange(K) + 1, len(users))
        lists = pd.DataFrame({"user": users.repeat(K), "rank": ranks, "item": items[top.ravel()]})
        return lists, seconds

    if "order" in train:
        rest, held = last_held_out(train)
    else:
        held = train.sample(frac=0.1, random_state=0)
        rest = train.drop(held.index)
    grid = [(10, 10), (40, 40), (40, 160)]
    best = max(grid, key=lambda own: figures(fitted(rest, *own)[0], held)["ndcg@10"])
    return fitted(train, *best)


def longtail(*arguments):
    command = [sys.executable, "-m", "longtail", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def ours(folder, test, flags):
    """The time is the whole command's, with its start."""
    started, run = time.perf_counter(), folder / "run"
    trained = longtail("train", folder / "train.parquet", *flags, "--out", run, "--overwrite")
    seconds = time.perf_counter() - started
    longtail("recommend", run, "--k", K, "--out", folder / "lists.parquet")
    lists = pd.read_parquet(folder / "lists.parquet")
    reported = longtail("evaluate", run, folder / "test.parquet", "--k", f"10,{K}")
    for name, value in figures(lists, test).items():
        assert abs(reported[name] - value) < 1e-4, (name, reported[name], value)
    log = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return lists, seconds, log, seconds - trained["seconds"]


def beside_rectools(python, folder, test, log, overhead, minutes):
    """Both are timed to the end of an epoch's validation, which is on the same events."""
    script = Path(__file__).with_name("rectools_sasrec.py")
    subprocess.run([python, script, folder, str(minutes)], check=True)
    theirs = json.loads((folder / "rectools.json").read_text())
    show("RecTools' SASRec", pd.read_parquet(folder / "rectools.parquet"), test, theirs["seconds"])
    times = overhead + np.cumsum([epoch["seconds"] for epoch in log])
    reached = [
        at for at, epoch in zip(times, log, strict=True) if epoch["ndcg@10"] >= theirs["ndcg"]
    ]
    state = "had converged" if theirs["converged"] else f"had not converged in {minutes} minutes"
    print(f"  It {state}. Its best validation NDCG@10 was {theirs['ndcg']:.4f}.")
    print(f"  longtail reached that in {reached[0]:.0f} s." if reached else "  longtail did not.")


def show(learner, lists, test, seconds=None):
    found = figures(lists, test)
    shown = (
        f"{name} {found[name]:.4f}" for name in ("hit_rate@10", "ndcg@10", "recall@20", "ndcg@20")
    )
    print(
        f"  {learner:32}",
        *shown,
        "" if seconds is None else f"{seconds:.0f} s",
        sep="  ",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", choices=["beauty", "gowalla", "globo"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--flags", default="", help="for longtail train, in place of its defaults")
    parser.add_argument("--als", action="store_true")
    parser.add_argument("--rectools", metavar="PYTHON", help="of an environment that has it")
    parser.add_argument("--minutes", type=float, default=30, help="for RecTools")
    given = parser.parse_args()
    print(processor())
    for name in given.logs:
        print(name)
        train, test = read(name, given.data)
        flags = ["--user", "user", "--item", "item", *given.flags.split()]
        flags += ["--order-by", "order"] if "order" in train else []
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            train.sample(frac=1, random_state=0).to_parquet(folder / "train.parquet", index=False)
            test.to_parquet(folder / "test.parquet", index=False)
            show("Popularity", unseen(popular(train), train), test)
            if "order" in train:
                show("Followers of the latest", unseen(followers(train), train), test)
            if name == "beauty":  # The published protocol never fits the validation events.
                lists, seconds, log, overhead = ours(folder, test, [*flags, "--no-refit"])
                show("longtail --no-refit", lists, test, seconds)
                if given.rectools:
                    beside_rectools(given.rectools, folder, test, log, overhead, given.minutes)
            lists, seconds, *_ = ours(folder, test, flags)
            show("longtail", lists, test, seconds)
            if given.als:
                lists, seconds = als(train)
                show("implicit's ALS", lists, test, seconds)


if __name__ == "__main__":
    main()
