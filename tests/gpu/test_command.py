"""The command on a GPU: a step's waits, and its model and scores beside the CPU's."""

import json
import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from longtail import InputError
from longtail.serving import Predictor
from longtail.training import Config, train
from longtail.training.graph import GraphedStep
from longtail.training.learner import Learner
from tests.cli.conftest import longtail  # noqa: F401
from tests.stand_in_gpu import ENTER

SMALL = {"dim": 4, "epochs": 1, "valid_fraction": 0}
CLICKS = SMALL | {"label": "click", "batch_size": 16, "ignore": ["like", "seen"]}
EVENTS = SMALL | {"user": "user", "item": "item", "batch_size": 16, "negatives": 4}
EVENTS |= {"ignore": ["like", "seen", "click", "price"]}
ORDERED = EVENTS | {"order_by": "price", "ignore": ["like", "seen", "click"]}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("log")
    frame = pd.DataFrame(
        {
            "user": [f"u{at % 8}" for at in range(56)],
            "item": [f"i{own}" for own in rng.integers(12, size=56)],
            "price": rng.random(56),
            "seen": [[f"i{own}" for own in rng.integers(12, size=at % 4)] for at in range(56)],
            "click": rng.integers(2, size=56),
            "like": rng.integers(2, size=56),
        }
    )
    frame.to_parquet(folder / "log.parquet")
    terms = (f"{at % 2} 0:{at % 5}:0.5 0:{5 + at % 7}:2 1:{at % 3}:1\n" for at in range(56))
    (folder / "log.ffm").write_text("".join(terms))
    return SimpleNamespace(frame=frame, file=folder / "log.parquet", terms=folder / "log.ffm")


def weights_of(run):
    (folder,) = run.glob("weights-*")
    return {path.name: load_file(path) for path in folder.iterdir()}


def assert_same_model(run, other):
    torch.testing.assert_close(weights_of(run), weights_of(other), rtol=1e-3, atol=2e-4)


@pytest.fixture
def steps(counting, monkeypatch):
    """`steps(**settings)` trains, and gives the waits from each step's start to the next one's."""

    def trained(**settings):
        owner, name = (GraphedStep, "__call__") if settings.get("cuda_graph") else (Learner, "step")
        step, windows, counted = getattr(owner, name), [], []

        def marked(*arguments):
            if windows:
                windows.pop().__exit__(None, None, None)
            windows.append(counting())
            counted.append(windows[0].__enter__())
            return step(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(owner, name, marked)
            try:
                train(Config(**settings, device="cuda"))
            finally:
                for window in windows:
                    window.__exit__(None, None, None)
        return counted[:-1]

    return trained


RUNS = {
    "plain": (CLICKS, 1),
    "buckets": (CLICKS | {"buckets": 16, "model": "dlrm", "dense_optimizer": "asgd"}, 0),
    "ssd": (CLICKS | {"ssd": "ssd", "model": "dcnv2", "admit_after": 2}, 1),
    "sequences": (CLICKS | {"sequences": ["seen:item"], "ignore": ["like"], "buckets": 16}, 0),
    "several labels": (CLICKS | {"label": "click,like", "ignore": ["seen"], "weight": "price"}, 1),
    "terms": (SMALL | {"label": "c0", "batch_size": 16}, 1),
    "two-tower": (EVENTS, 1),
    "sasrec": (ORDERED | {"model": "sasrec", "buckets": 32}, 0),
    "hstu": (ORDERED | {"model": "hstu"}, 1),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_step_waits_as_the_manual_says(steps, log, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings, waits = RUNS[name]
    settings = settings | {"files": [log.terms if name == "terms" else log.file]}
    counted = steps(**settings, out="gpu")
    assert len(counted) >= 2
    assert {len(own) for own in counted} == {waits}, counted
    train(Config(**settings, out="cpu"))
    assert_same_model(tmp_path / "gpu", tmp_path / "cpu")


@pytest.mark.parametrize("name", ["two-tower", "hstu"])
def test_no_sum_of_a_recommender_depends_on_the_order_of_threads(gpu, log, name, tmp_path):
    settings = RUNS[name][0] | {"batch_size": 64}
    train(Config(**settings, files=[log.file], device="cuda", out=tmp_path))
    assert not gpu.unordered_sums


def test_a_graph_is_captured_after_three_full_batches_and_a_short_one(steps, log, tmp_path):
    settings = CLICKS | {"files": [log.file], "buckets": 16, "epochs": 2, "model": "dlrm"}
    counted = steps(**settings, cuda_graph=True, out=tmp_path / "gpu")
    # The fourth step ends an epoch, and the fifth captures.
    assert [len(counted[at]) for at in (0, 1, 2, 5, 6)] == [0] * 5, counted
    train(Config(**settings, out=tmp_path / "cpu"))
    assert_same_model(tmp_path / "gpu", tmp_path / "cpu")


# Each rank notes its steps' waits, and the backends of the team's messages.
_WATCHED = """
import json, os
from longtail.core.team import Team
from longtail.training.learner import Learner

step, largest, seen = Learner.step, Team.largest, {"waits": [], "team": []}

def watched_step(*arguments):
    seen["waits"].append([own.place for own in gpu.waits])
    gpu.waits.clear()
    with open(f"rank-{os.environ['RANK']}.json", "w") as file:
        json.dump(seen, file)
    return step(*arguments)

def watched_largest(*arguments):
    first, result = len(gpu.collectives), largest(*arguments)
    seen["team"] += [backend for _, backend in gpu.collectives[first:]]
    return result

Learner.step, Team.largest = watched_step, watched_largest
"""


@pytest.mark.parametrize("compress", [None, pytest.param("powersgd", marks=pytest.mark.full)])
def test_a_step_on_ranks_waits_once(gpu, forked_ranks, log, tmp_path, monkeypatch, compress):
    monkeypatch.chdir(tmp_path)
    gpu.count, forked_ranks.first = 2, ENTER + _WATCHED
    settings = CLICKS | {"files": [log.file], "model": "dlrm", "nproc": 2, "compress": compress}
    train(Config(**settings, device="cuda", out="gpu"))
    seen = json.loads((tmp_path / "rank-1.json").read_text())
    assert [len(own) for own in seen["waits"][2:]] == [1, 1], seen["waits"]
    assert set(seen["team"]) == {"gloo"}
    train(Config(**settings | {"nproc": 2 if compress else None}, out="cpu"))
    assert_same_model(tmp_path / "gpu", tmp_path / "cpu")


@pytest.fixture(scope="module")
def runs(log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name in ("plain", "sequences", "several labels", "two-tower", "hstu"):
        train(Config(**RUNS[name][0], files=[log.file], out=folder / name))
    return folder


@pytest.mark.parametrize("name", ["plain", "sequences", "several labels"])
def test_scores_are_the_cpus_and_cost_one_wait(counting, runs, log, name):
    predictor = pickle.loads(pickle.dumps(Predictor(runs / name, device="cuda")))
    with counting() as waits:
        scores = predictor.predict(log.frame)
    assert len(waits) == 1, waits
    np.testing.assert_allclose(scores, Predictor(runs / name).predict(log.frame), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("plain", "predict {run} {file} --out {out}"),
        ("sequences", "evaluate {run} {file} --importance"),
        ("two-tower", "recommend {run} --k 20 --out {out}"),
        ("hstu", "evaluate {run} {file} --keep-seen --k 3"),
        ("hstu", "similar {run} --k 3 --out {out}"),
    ],
)
def test_commands_give_what_the_cpu_does(counting, longtail, runs, log, tmp_path, name, command):  # noqa: F811
    def result(device):
        out = tmp_path / "out.csv"
        words = command.format(run=runs / name, file=log.file, out=out).split()
        with counting() as waits:
            printed = longtail(*words, "--device", device, "--json").json
        assert bool(waits) == (device == "cuda")
        return (
            pd.read_csv(out)
            if out.exists()
            else pd.json_normalize(printed.get("importance", printed))
        )

    pd.testing.assert_frame_equal(result("cuda"), result("cpu"), rtol=1e-4, atol=1e-5)


def test_the_server_answers_from_a_gpu(counting, runs):
    from fastapi.testclient import TestClient

    from longtail.serving.server.app import make_app
    from longtail.serving.server.live import LiveModel
    from longtail.serving.server.settings import ServerSettings

    live = LiveModel(settings := ServerSettings(folder=runs / "two-tower", device="cuda"))
    with TestClient(make_app(live, settings)) as client:
        answer = client.post("/v1/recommend", json={"user": "u1", "k": 3}).json()
    expected = Predictor(runs / "two-tower").recommend("u1", 3)
    assert live.served.predictor.device.type == "cuda"
    assert answer["items"] == expected.items
    assert answer["scores"] == pytest.approx(expected.scores, abs=1e-5)


@pytest.mark.parametrize(
    "command",
    [
        "predict {} x.csv --out y.csv",
        "evaluate {} x.csv",
        "recommend {} --out y.csv",
        "serve {} --port 0",
    ],
)
def test_a_missing_gpu_is_named(longtail, runs, command):  # noqa: F811
    words = command.format(runs / "plain").split()
    assert "--device cuda:63 cannot be used" in longtail(*words, "--device", "cuda:63", code=1).err
    assert "--device must be cpu, cuda" in longtail(*words, "--device", "gpu", code=1).err
    with pytest.raises(InputError, match="Use device='cpu'"):
        Predictor(runs / "plain", device="cuda:63")
