"""From a log of events to lists, through the command and `Predictor`."""

import json
import os
import signal
import uuid
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import load_file

from longtail import InputError
from longtail.serving import Predictor
from longtail.training import Config, train
from longtail.training.learner import Learner

ITEMS, SHELF = 60, 12
COLUMNS = ("--user", "who", "--item", "what")


def item(number):
    return f"{number:03d}"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Each user keeps to one shelf of items, and goes round it. Items 60 to 64 are still unsold."""
    folder, rng = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    rows = [
        (f"u{user}", item(user % 5 * SHELF + (first + step) % SHELF), f"2024-03-{step + 10}", step)
        for user, first in enumerate(rng.integers(SHELF, size=300))
        for step in range(6)
    ]
    log = pd.DataFrame(rows, columns=["who", "what", "when", "step"]).sample(frac=1, random_state=0)
    paths = {name: folder / f"{name}.csv" for name in ("train", "test", "items", "users")}
    log[log.step < 5].to_csv(paths["train"], index=False)
    log[log.step == 5].to_csv(paths["test"], index=False)
    shelves = [at // SHELF if at < ITEMS else at - ITEMS for at in range(ITEMS + 5)]
    items = {"what": map(item, range(ITEMS + 5)), "shelf": [f"s{own}" for own in shelves]}
    pd.DataFrame(items).assign(price=rng.random(ITEMS + 5)).to_csv(paths["items"], index=False)
    users = {"who": [f"u{at}" for at in range(300)], "town": [f"t{at % 5}" for at in range(300)]}
    pd.DataFrame(users).to_csv(paths["users"], index=False)
    settings = {"files": [paths["train"]], "user": "who", "item": "what", "dim": 16, "epochs": 3}
    train(Config(**settings, order_by="when", out=folder / "next"))
    train(Config(**settings, join=[paths["items"]], out=folder / "towers"))
    return SimpleNamespace(**paths, log=log, next=folder / "next", towers=folder / "towers")


def read(path):
    return pd.read_csv(path, dtype={"what": str, "similar": str})


def test_lists_are_the_vectors_best_products_and_are_measured_so(longtail, shop, tmp_path):
    longtail("recommend", shop.next, "--k", 3, "--out", tmp_path / "top.csv")
    top, met = read(tmp_path / "top.csv"), shop.log[shop.log.step < 5]
    assert list(top) == ["who", "rank", "what", "score"]
    for side in ("user", "item"):
        longtail("vectors", shop.next, side, "--out", tmp_path / f"{side}.parquet")
    users, items = (pd.read_parquet(tmp_path / f"{side}.parquet") for side in ("user", "item"))
    pairs = users.merge(items, how="cross").merge(met, how="left").query("step.isna()")
    pairs["score"] = (np.stack(pairs.vector_x) * np.stack(pairs.vector_y)).sum(1)
    best = pairs.sort_values(["who", "score"], ascending=[True, False]).groupby("who").head(3)
    top = top.sort_values(["who", "rank"])
    assert top.what.tolist() == best.what.tolist()
    assert top.score.tolist() == pytest.approx(best.score.tolist(), abs=1e-5)

    found = longtail("evaluate", shop.next, shop.test, "--k", "1,3", "--json").json
    ranks = top.merge(shop.log[shop.log.step == 5])["rank"]
    assert found["hit_rate@1"] == pytest.approx((ranks == 1).sum() / 300)
    assert found["ndcg@3"] == pytest.approx((1 / np.log2(ranks + 1)).sum() / 300)
    assert found["hit_rate@1"] > 0.9 > 0.1 > found["popularity"]["hit_rate@1"]
    assert "most popular" in longtail("evaluate", shop.next, shop.test).out
    assert "count as misses" in longtail("evaluate", shop.next, shop.train).err
    leaked = "evaluate", shop.next, shop.test, "--keep-seen"
    assert "flatter" not in longtail(*leaked).err
    assert "flatter" in longtail(*leaked, "--history", shop.test).err

    one = Predictor(shop.next).recommend("u7", 3)
    assert (one.items, one.popular) == (top.query("who == 'u7'").what.tolist(), False)


def test_newer_events_and_unknown_users(longtail, shop, tmp_path):
    predictor, out = Predictor(shop.next), tmp_path / "top.csv"
    assert predictor.recommend(["013", "014", "015"], 1).items == ["016"]
    popular = shop.log.query("step < 5").what.value_counts()
    nobody = predictor.recommend("stranger", 2)
    assert nobody.popular
    assert popular[nobody.items].tolist() == popular.head(2).tolist()

    # The whole log again, a later event of each user, and a new user, latest first.
    new = pd.DataFrame({"who": "new", "what": ["015", "014"], "when": ["2024-04-02", "2024-04-01"]})
    pd.concat([shop.log, new]).to_csv(history := tmp_path / "history.csv", index=False)
    (users := tmp_path / "users.csv").write_text("who\nstranger\nu7\nnew\nu7\n")
    longtail("recommend", shop.next, "--users", users, "--history", history, "--k", 1, "--out", out)
    later = predictor.recommend("u7", 1, history=shop.log.query("who == 'u7' & step == 5").what)
    expected = [
        ["stranger", nobody.items[0], True],
        ["u7", *later.items, False],
        ["new", "016", False],
    ]
    assert read(out)[["who", "what", "popular"]].to_numpy().tolist() == expected
    assert read(out).score[1] == pytest.approx(later.scores[0], abs=1e-5)

    (items := tmp_path / "items.csv").write_text("what\n001\n013\n7\n")
    result = longtail("recommend", shop.next, "--items", items, "--keep-seen", "--out", out)
    assert "lacks 1 of the --items" in result.err
    assert read(out).groupby("who").what.agg(set).tolist() == [{"001", "013"}] * 300


def test_an_item_that_nobody_met_lies_beside_those_with_its_features(longtail, shop, tmp_path):
    (newer := tmp_path / "newer.csv").write_text("what,shelf,price\nfresh,s3,0.5\n")
    longtail("export", shop.towers, "--dtype", "int8", "--out", tmp_path / "export")
    out = tmp_path / "similar.csv"
    longtail("similar", tmp_path / "export", "--join", newer, "--k", 5, "--out", out)
    near = read(out).groupby("what").similar.agg(set)
    assert all(own not in others for own, others in near.items())
    for new, shelf in [("fresh", 3), ("060", 0), ("064", 4)]:
        assert near[new] - {"063"} <= {item(shelf * SHELF + at) for at in range(SHELF)}
    found = longtail("evaluate", shop.towers, shop.test, "--k", 8, "--json").json
    assert found["recall@8"] > 0.9


def weights(run):
    (folder,) = run.glob("weights-*")
    return {(p.stem, key): own for p in folder.iterdir() for key, own in load_file(p).items()}


@pytest.mark.parametrize("model", ["two-tower", "sasrec", "hstu"])
def test_resuming_and_placement_change_nothing(longtail, shop, tmp_path, monkeypatch, model):
    command = ["train", shop.train, *COLUMNS, "--order-by", "when", "--model", model, "--dim", 8]
    command += ["--join", shop.items, "--join", shop.users, "--negatives", 20, "--epochs", 2]
    command += ["--batch-size", 300, "--history-length", 3, "--json"]
    report = longtail(*command, "--out", tmp_path / "plain").json
    expected, step, steps = weights(tmp_path / "plain"), Learner.step, []

    def stopping(self, *batches):
        steps.append(None)
        if len(steps) in (2, 10):  # in the first fit, and in the last
            os.kill(os.getpid(), signal.SIGINT)
        return step(self, *batches)

    monkeypatch.setattr(Learner, "step", stopping)
    on_ssd = ["--ssd", tmp_path / "ssd", "--memory", "1MB", "--out", tmp_path / "stopped"]
    longtail(*command, *on_ssd, code=130)
    longtail(*command, "--resume", "--out", tmp_path / "stopped", code=130)
    longtail(*command, *on_ssd, "--resume")
    np.testing.assert_equal(weights(tmp_path / "stopped"), expected)
    if model != "hstu":
        shared = longtail(*command, "--nproc", 2, "--out", tmp_path / "ranks").json
        assert shared["ndcg@10"] == pytest.approx(report["ndcg@10"], abs=2e-3)
        assert shared["popularity"] == pytest.approx(report["popularity"])
        for name, found in weights(tmp_path / "ranks").items():
            if name != ("dense", "layers.0.parts.1.bias"):  # A key's bias has only noise to learn.
                np.testing.assert_allclose(found, expected[name], atol=2e-4, err_msg=str(name))
        assert not list((tmp_path / "ranks").glob(".*"))


def test_held_out_events_are_history_but_change_no_weight(longtail, shop, tmp_path):
    log = shop.log.query("step < 5")
    swapped = log.assign(what=log.what.where(log.step < 4, "000"))
    for name, own in {"first": log, "second": swapped}.items():
        own.to_parquet(path := tmp_path / f"{name}.parquet")
        flags = ["--order-by", "step", "--no-refit", "--epochs", 1, "--dim", 4, "--batch-size", 256]
        longtail("train", path, *COLUMNS, *flags, "--plot", "--out", tmp_path / name)
    first, second = (weights(tmp_path / name) for name in ("first", "second"))
    differing = {key for key in first if not np.array_equal(first[key], second[key])}
    assert differing == {("users", "history"), ("items", "popularity")}
    assert (tmp_path / "first" / "curves.png").stat().st_size


def test_a_log_of_repeats_says_so_and_keep_seen_learns_them(longtail, tmp_path):
    rows = [(user, (user + step % 2 * 17) % 50, step) for user in range(200) for step in range(4)]
    pd.DataFrame(rows, columns=["who", "what", "at"]).to_csv(
        log := tmp_path / "log.csv", index=False
    )
    command = ["train", log, *COLUMNS, "--epochs", 2, "--no-refit", "--dim", 16, "--overwrite"]
    assert "50% of the events repeat" in longtail(*command, "--out", tmp_path / "run").err
    assert "repeat" not in longtail(*command, "--keep-seen", "--out", tmp_path / "run").err
    predictor = Predictor(tmp_path / "run")
    assert set(predictor.recommend(3, 2).items) == {3, 20}
    assert not {3, 20} & set(predictor.recommend("3", 48, keep_seen=False).items)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--user", "who"], "give both --user and --item"),
        (["--user", "who", "--item", "who"], "a column of its own"),
        ([*COLUMNS, "--model", "sasrec"], "Add --order-by"),
        ([*COLUMNS, "--model", "dlrm"], "scores rows for a --label"),
        (["--label", "step", "--model", "hstu"], "Give --user and --item"),
        (["--label", "step", "--keep-seen"], "--keep-seen is for a run that recommends"),
        ([*COLUMNS, "--weight", "step"], "--weight is for a run with a --label"),
        ([*COLUMNS, "--dense", "step"], "'step' is a column of the log"),
        ([*COLUMNS, "--valid-last"], "needs the events' order"),
        ([*COLUMNS, "--order-by", "when", "--valid-after", "2025-01-01"], "no event to validate"),
        ([*COLUMNS, "--order-by", "step", "--valid-after", "0"], "No user has two events"),
    ],
)
def test_a_mistake_in_training_is_named(longtail, shop, tmp_path, flags, message):
    assert message in longtail("train", shop.train, *flags, "--out", tmp_path / "run", code=1).err


def test_a_mistake_in_using_a_run_is_named(longtail, shop, clicks, tmp_path):
    (holed := tmp_path / "holed.csv").write_text("who,what\nu1,001\nu2,\n")
    out = ["--out", tmp_path / "out.csv"]
    for arguments, message in [
        (["predict", shop.next, shop.test, *out], "Use `recommend`"),
        (["recommend", clicks.run, *out], "Use `predict`"),
        (["evaluate", clicks.run, clicks.test, "--k", 5], "--k is for a run that recommends"),
        (["evaluate", shop.next, shop.test, "--importance"], "is for a run with a label"),
        (["evaluate", shop.next, shop.test, "--k", "10,x"], "lengths such as 10,20"),
        (["evaluate", shop.next, holed], "line 3, column 'what': it has no id"),
        (["vectors", shop.next, "shelf", *out], "for `user` and for `item`"),
        (["recommend", shop.next, "--users", holed, "--out", holed], "would destroy an input"),
    ]:
        assert message in longtail(*arguments, code=1).err
    for arguments in ({"k": 0}, {"history": "001"}, {"history": [None]}, {"items": 3}):
        with pytest.raises(InputError, match=next(iter(arguments))):
            Predictor(shop.next).recommend("u1", **arguments)
    shown = json.loads(longtail("inspect", shop.towers, "--json").out)
    assert [own["role"] for own in shown["columns"][:2]] == ["user", "item"]


def test_ids_may_come_in_a_tensor_or_an_iterator(tmp_path):
    rows = [(user, (user + step) % 9) for user in range(9) for step in range(3)]
    pd.DataFrame(rows, columns=["who", "what"]).to_csv(log := tmp_path / "log.csv", index=False)
    train(Config(files=[log], user="who", item="what", dim=16, epochs=1, out=tmp_path / "run"))
    recommend, ids = Predictor(tmp_path / "run").recommend, torch.tensor([1, 2])
    wanted = recommend([1, 2])
    assert not wanted.popular
    for history in (ids, list(ids), reversed([2, 1]), map(int, "12")):
        assert recommend(history) == wanted
    assert recommend(ids[0]) == recommend(1)
    assert sorted(recommend(5, items=ids).items) == [1, 2]


def test_a_list_of_items_in_each_row_is_refused(longtail, tmp_path):
    log = tmp_path / "baskets.parquet"
    pd.DataFrame({"who": [1, 2, 3], "what": [[1, 2], [2], [3, 1]]}).to_parquet(log)
    refused = longtail("train", log, *COLUMNS, "--out", tmp_path / "run", code=1)
    assert "Column 'what' holds lists" in refused.err


def test_vectors_in_text_are_those_in_parquet(longtail, shop, tmp_path):
    for name in ("items.csv", "items.parquet"):
        assert "Warning" not in longtail("vectors", shop.next, "item", "--out", tmp_path / name).err
    wanted = np.stack(pd.read_parquet(tmp_path / "items.parquet").vector)
    found = read(tmp_path / "items.csv").vector.str.split("|", expand=True).astype(np.float32)
    assert (wanted[:, 0] < 0).any()
    assert np.array_equal(found, wanted)


def test_text_spells_uuids_and_warns_of_the_ids_that_it_alters(longtail, tmp_path):
    users, run = [uuid.UUID(int=n << 100 | 255) for n in range(2)], tmp_path / "run"
    columns = {"who": pa.array([own.bytes for own in users], pa.uuid()), "what": ["@a", "b"]}
    pq.write_table(pa.table(columns), log := tmp_path / "log.parquet")
    train(Config(files=[log], user="who", item="what", dim=16, epochs=1, out=run))
    assert "apostrophe" in longtail("recommend", run, "--out", tmp_path / "top.csv").err
    top = read(tmp_path / "top.csv").set_index("who").what
    assert top.to_dict() == {str(users[0]): "b", str(users[1]): "'@a"}
    assert "apostrophe" not in longtail("recommend", run, "--out", tmp_path / "top.parquet").err


def test_copies_of_an_event_are_not_held_out_together(longtail, tmp_path):
    """Each user meets two items ten times, so a held-out event has copies to be learnt from."""
    pairs = np.random.default_rng(0).integers(200, size=(100, 2))
    log = pd.DataFrame({"who": np.arange(100).repeat(20), "what": pairs.repeat(10)})
    histories = []
    for seed in (0, 1):
        log.sample(frac=1, random_state=seed).to_csv(path := tmp_path / "log.csv", index=False)
        flags = "--keep-seen", "--dim", 8, "--epochs", 1, "--no-refit", "--overwrite"
        longtail("train", path, *COLUMNS, *flags, "--out", tmp_path / "run")
        histories.append(load_file(next(tmp_path.glob("run/weights-*/users.safetensors"))))
    one, other = (own["history"].reshape(100, 20) for own in histories)
    assert (one == other).all()
    assert 9 < (np.diff(one) != 0).sum(1).mean() < 11  # A shuffle of 10 and 10 has 10 changes.


@pytest.mark.parametrize(("side", "flag"), [("item", "--users"), ("user", "--items")])
def test_vectors_refuse_the_other_sides_list(longtail, shop, tmp_path, side, flag):
    words = "vectors", shop.next, side, flag, shop.test, "--out", tmp_path / "vectors.csv"
    assert f"{flag} has no bearing" in longtail(*words, code=1).err
