"""A short use of every kind of kernel and of storage. Each function returns what was learnt."""

import contextlib
import dataclasses
import sys

import pyarrow.csv
import torch
from safetensors.torch import load_file

import longtail as lt
from longtail.cli import main
from longtail.data.synthetic import click_log, event_log
from longtail.serving import Predictor
from tests.stores import tiers

SHAPES = [
    (1, torch.float32, lt.rules.SGD(0.1)),
    (50, torch.float16, lt.rules.RowwiseAdagrad(0.1)),
    (300, torch.bfloat16, lt.rules.LAMB(0.01)),
]
IDS = 6000  # Their rows outgrow a first mapping.


def train(embeddings, steps):
    for step in steps:
        ids = torch.randint(IDS, (250, 4), generator=torch.Generator().manual_seed(step))
        embeddings(lt.Ids.from_dict({"t": ids})).pooled.sub(1).square().sum().backward()
        embeddings.optimizer.step()
    return embeddings.read_rows("t", range(IDS))["weight"]


def shapes():
    learnt = {}
    for dim, dtype, rule in SHAPES:
        table = lt.Table("t", dim, dtype=dtype, admit_after=2)
        learnt[f"dim {dim}"] = train(lt.Embeddings([table], rule), range(3))
    return learnt


def storages(folder):
    """Each engine trains, is opened again, and hands a checkpoint on to tables in memory."""
    table, rule, learnt = lt.Table("t", 10), tiers.NARROW_ADAM, {}
    learnt["memory"] = train(lt.Embeddings([table], rule), range(12))
    for engine in ("rocksdb", "log"):
        ssd = lt.SSD(folder / engine, cache=tiers.cache_for(1200), engine=engine)
        for steps in (range(4), range(4, 8)):
            with lt.Embeddings([dataclasses.replace(table, storage=ssd)], rule) as embeddings:
                train(embeddings, steps)
                lt.save(folder / "checkpoint", {"tables": embeddings})
        lt.load(folder / "checkpoint", {"tables": (embeddings := lt.Embeddings([table], rule))})
        learnt[engine] = train(embeddings, range(8, 12))
    return learnt


def longtail(line):
    sys.argv = ["longtail", *line.split()]
    try:
        main()
    except SystemExit as end:
        if end.code:
            raise


def commands(folder):
    folder.mkdir(exist_ok=True)
    with contextlib.chdir(folder):
        clicks = click_log(1000, seed=0)[0]
        zones = ["2024-01-31T01:00:00+02:00", "2024-01-31 23:00:00-03", "2024-02-01 09:00:00+0530"]
        clicks = clicks.append_column("time", [[zones[row % 3] for row in range(len(clicks))]])
        pyarrow.csv.write_csv(clicks, "clicks.csv")
        pyarrow.csv.write_csv(event_log(400, seed=0), "events.csv")
        once, events = "--epochs 1 --no-refit", "--user user_id --item item_id --order-by step"
        longtail(f"train clicks.csv --label click --times time {once} --out deepfm")
        longtail(f"train clicks.csv --label click --model dlrm --buckets 50 {once} --out dlrm")
        longtail(f"train events.csv {events} {once} --out next")
        longtail("export deepfm --dtype int4 --out small")
        longtail("predict small clicks.csv --out scores.csv")
        longtail("recommend next --out top.csv")
        learnt = {
            name: torch.tensor(pyarrow.csv.read_csv(name)["score"].to_pylist())
            for name in ("scores.csv", "top.csv")
        }
        learnt["call"] = torch.tensor(Predictor("deepfm").predict(clicks[:5].to_pylist()))
    return learnt | load_file(next(folder.glob("dlrm/weights-*/dense.safetensors")))


def everything(folder):
    return shapes() | storages(folder) | commands(folder)
