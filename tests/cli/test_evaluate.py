"""Figures within groups, the columns' importance, and their picture."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from longtail.data.formats.memory import TableSource
from longtail.data.formats.reading import Reading
from longtail.data.schema.columns import Column, Schema
from longtail.data.schema.encode import Encoder
from longtail.data.schema.rows import EncodedRows
from longtail.serving import Predictor, sampling
from longtail.serving.importance import shuffled_columns
from longtail.training import Config, train
from tests.cli.test_labels import MODEL

ROWS, PRICE = 1500, r"$\frac price$"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """The item decides clicks, and the price decides spending. `team` is no input."""
    folder, rng = tmp_path_factory.mktemp("evaluate"), np.random.default_rng(0)
    item, noise, price = rng.integers(8, size=(3, ROWS))
    frame = pd.DataFrame({"noise_id": noise % 2, "item_id": item, PRICE: price / 2})
    frame["click"] = (rng.random(ROWS) < (item + 1) / 12).astype(int)
    frame["spend"] = np.where(rng.random(ROWS) < 0.7, price + rng.integers(3, size=ROWS), np.nan)
    frame["w"] = rng.integers(4, size=ROWS) * 0.5
    frame["team"] = np.where(rng.random(ROWS) < 0.1, np.nan, rng.geometric(0.03, ROWS))
    log = SimpleNamespace(frame=frame, file=folder / "a.csv", one=folder / "1", two=folder / "2")
    frame.to_csv(log.file, index=False)
    settings = {"files": [log.file], "model": MODEL, "epochs": 2, "batch_size": 64}
    train(Config(**settings, label="click", ignore=["team", "spend", "w"], out=log.one))
    train(Config(**settings, label="click,spend", ignore=["team"], weight="w", out=log.two))
    return log


@pytest.fixture
def evaluate(longtail):
    return lambda *arguments, code=0: longtail("evaluate", *arguments, "--model", MODEL, code=code)


def within_teams(frame, label, figure):
    rows = frame[frame.w > 0].dropna(subset=label)
    teams = [team for _, team in rows.groupby("team") if team[label].nunique() > 1]
    mean = np.average([figure(team) for team in teams], weights=[team.w.sum() for team in teams])
    return pytest.approx([mean, len(teams), sum(map(len, teams))])


def auc(rows):
    return metrics.roc_auc_score(rows.click, rows.score, sample_weight=rows.w)


def correlation(rows):
    if rows.score.nunique() == 1:
        return 0
    covariance = np.cov(rows.score, rows.spend, aweights=rows.w)
    return covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1])


def counted(figures, name):
    return [figures[name], figures["groups_counted"], figures["rows_counted"]]


@pytest.mark.parametrize("rate", [None, 0.25])
def test_auc_within_groups_agrees_with_pandas(evaluate, log, tmp_path, rate):
    frame = log.frame.assign(score=Predictor(log.one, MODEL).predict(log.frame))
    frame["w"] = np.where(frame.click, 1, 1 / (rate or 1))
    # A team is the same in both files, as 7.0 and as 7.
    log.frame[:700].to_csv(tmp_path / "a.csv", index=False)
    log.frame[700:].astype({"team": "Int64"}).to_parquet(tmp_path / "b.parquet")
    flags = ["--by", "Team", "--json", *(["--negative-rate", rate] if rate else [])]
    result = evaluate(log.one, tmp_path / "a.csv", tmp_path / "b.parquet", *flags).json
    assert counted(result, "group_auc") == within_teams(frame, "click", auc)
    assert result["groups_counted"] < result["groups"] == frame.team.nunique()


def test_each_label_is_measured_within_groups_by_its_weights(evaluate, log):
    clicks, spends = Predictor(log.two, MODEL).predict(log.frame).T
    result = evaluate(log.two, log.file, "--by", "team", "--json").json
    assert result["weighted_by"] == "w"
    assert counted(result["labels"]["click"], "group_auc") == within_teams(
        log.frame.assign(score=clicks), "click", auc
    )
    assert counted(result["labels"]["spend"], "group_correlation") == within_teams(
        log.frame.assign(score=spends), "spend", correlation
    )


def test_a_joined_column_makes_groups(evaluate, log, tmp_path):
    teams = pd.DataFrame({"team": range(1, 60)})
    teams = teams.assign(city=[f"c{at % 9}" for at in teams.team], size=teams.team % 4 / 2)
    teams.to_csv(tmp_path / "teams.csv", index=False)
    settings = {"label": "click", "ignore": ["spend", "w"], "model": MODEL, "epochs": 1}
    train(Config(files=[log.file], join=[tmp_path / "teams.csv"], out=tmp_path, **settings))
    frame = log.frame.assign(score=Predictor(tmp_path, MODEL).predict(log.frame), w=1)
    frame = frame.merge(teams)
    for name in ("city", "size"):
        result = evaluate(tmp_path, log.file, "--by", name, "--json").json
        expected = within_teams(frame.assign(team=frame[name]), "click", auc)
        assert counted(result, "group_auc") == expected


def test_groups_with_one_class_count_for_nothing(evaluate, log, tmp_path):
    result = evaluate(log.one, log.file, "--by", "click", "--plot", tmp_path / "a.png", "--json")
    assert counted(result.json, "group_auc") == [None, 0, 0]


def test_importance_is_the_harm_of_shuffling_a_column(evaluate, log):
    result = evaluate(log.two, log.file, "--importance", "--json").json
    clicks, spends = (result["labels"][name]["importance"] for name in ("click", "spend"))
    assert (clicks[0]["column"], spends[0]["column"]) == ("item_id", PRICE)
    assert max(abs(own["auc_fall"]) for own in clicks[1:]) < 0.03
    predictor, frame, rng = Predictor(log.two, MODEL), log.frame, np.random.default_rng(1)
    shuffled = (frame.assign(item_id=rng.permutation(frame.item_id)) for _ in range(5))
    before, *after = (
        np.array([auc(frame.assign(score=own)), metrics.log_loss(frame.click, own)])
        for own in (predictor.predict(rows)[:, 0] for rows in (frame, *shuffled))
    )
    expected = np.abs(np.mean(after, axis=0) - before)
    assert [clicks[0]["auc_fall"], clicks[0]["log_loss_rise"]] == pytest.approx(expected, rel=0.3)
    assert evaluate(log.two, log.file, "--importance", "--json").json == result
    assert evaluate(log.two, log.file, "--importance", "--seed", 1, "--json").json != result


def encoded(schema, frame):
    parts = Encoder(schema, Reading()).read_source(TableSource(frame))
    return EncodedRows.joined([part.rows for part in parts])


def test_all_that_comes_of_a_column_is_shuffled_together():
    rng, roles = np.random.default_rng(0), ["vector", "both", "weighted", "time", "list", "number"]
    schema = Schema(tuple(Column(role, role, width=3 * (role == "vector")) for role in roles))
    columns = {
        "vector": rng.random((50, 3)).tolist(),
        "both": rng.integers(99, size=50).tolist(),
        "weighted": [[f"{at}:{at + k}" for k in range(at % 3)] for at in range(50)],
        "time": (1_600_000_000 + rng.integers(10**7, size=50)).tolist(),
        "list": [[at << 30] * (at % 4) for at in range(50)],
        "number": rng.random(50).tolist(),
    }
    order = rng.permutation(50)
    made = dict(shuffled_columns(schema, encoded(schema, columns), order))
    assert list(made) == roles
    for name, rows in made.items():
        expected = encoded(schema, columns | {name: [columns[name][at] for at in order]})
        np.testing.assert_array_equal(rows.compact(), expected.compact())


@pytest.mark.parametrize(("limit", "value"), [("MOST_ROWS", 500), ("_MOST_WORDS", 1500)])
def test_the_sample_is_bounded_and_even_however_the_rows_are_cut(monkeypatch, limit, value):
    monkeypatch.setattr(sampling, limit, value)
    rows, drawn = encoded(Schema((Column("row", "id"),)), {"row": np.arange(20_000)}), []
    for size in (77, 20_000):
        sample = sampling.RowSample(np.random.default_rng(0))
        for start in range(0, len(rows), size):
            sample.add(rows[start : start + size])
        drawn.append(sample.rows().bags().values.tolist())
    assert drawn[0] == drawn[1]
    assert len(set(drawn[0])) == 500
    assert np.histogram(drawn[0], 4, (0, 20_000))[0] == pytest.approx([125] * 4, abs=35)


def test_the_text_and_the_picture_keep_names_as_they_are(evaluate, log, tmp_path):
    import matplotlib

    flags = ["--by", PRICE, "--importance", "--plot", tmp_path / "new" / "a.svg"]
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        said = evaluate(log.two, log.file, *flags).out
    drawn = (tmp_path / "new" / "a.svg").read_text()
    assert drawn.count(f">{PRICE}</text>") == 2
    for title in ("AUC within groups", "correlation within groups", "fall in AUC", "rise in RMSE"):
        assert title in said
        assert title in drawn


def test_what_cannot_be_measured_is_refused(evaluate, log, tmp_path):
    log.frame.drop(columns="w").to_csv(plain := tmp_path / "plain.csv")
    log.frame.assign(tags=[[1]] * ROWS).to_parquet(lists := tmp_path / "lists.parquet")
    assert "rows count alike" in evaluate(log.two, plain).err
    for arguments, message in (
        ([log.file, plain], "Give it to both"),
        ([log.file, "--by", "teams"], "Did you mean 'team'?"),
        ([lists, "--by", "tags"], "make no groups"),
        ([log.file, "--plot", tmp_path / "a.gif"], "end its name in .png"),
        ([log.file, "--negative-rate", 0.5], "is for one label"),
        ([log.file, "--negative-rate", 2], "at most 1"),
    ):
        assert message in evaluate(log.two, *arguments, code=1).err
