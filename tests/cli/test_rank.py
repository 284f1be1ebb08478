"""`rank`, beside the network itself on the expanded rows, as files are read for it."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from longtail.core.errors import InputError
from longtail.data.feed.batches import Batcher
from longtail.data.formats.memory import TableSource
from longtail.data.formats.reading import Reading
from longtail.data.schema.encode import Encoder
from longtail.runs.mapped import open_network
from longtail.serving import Predictor
from longtail.training import Config, export, train

pytestmark = pytest.mark.filterwarnings("ignore:column .* has almost no id")

FORMAT_1 = Path(__file__).parents[1] / "training" / "format_1"
CONTEXT = {"user": "u3", "when": "2024-02-01T03:00:00", "seen": [4, "9", 1], "taste": [0.5, -1.5]}
CANDIDATES = [
    {"item": [at, str(at), f"new{at}", None][at % 4], "price": [at, 0.5, None][at % 3]}
    for at in range(70)
]
SETTINGS = {
    "deepfm": {"dim": 10, "hidden": [40, 7, 33]},
    "hashed": {"buckets": 13, "hidden": [5], "bins": 0, "task": "regression"},
    "labels": {"label": ["click", "like"], "sequences": ["seen:item"], "ignore": []},
    "dlrm": {"model": "dlrm"},
    "own": {"model": "own_network:Attention"},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Trains one when it is first asked for. Items bring shops, and shops bring towns."""
    folder, rng = tmp_path_factory.mktemp("rank"), np.random.default_rng(0)
    user, item = rng.integers(20, size=600), rng.integers(40, size=600)
    tables = {
        "log": {
            "user": [f"u{own}" for own in user],
            "item": item,
            "when": (1_700_000_000 + rng.integers(10**6, size=600)).astype("datetime64[s]"),
            "price": rng.exponential(size=600),
            "seen": [rng.integers(40, size=rng.integers(5)).tolist() for _ in user],
            "taste": rng.normal(size=(600, 2)).tolist(),
            "click": (user + item) % 2,
            "like": user % 3 == 0,
        },
        "users": {"user": [f"u{at}" for at in range(20)], "age": np.arange(20) * 1.5},
        "items": {
            "item": range(40),
            "shop": [f"s{at % 5}" for at in range(40)],
            "tags": [["a", "b", "c"][at % 4 :] for at in range(40)],
        },
        "shops": {"shop": [f"s{at}" for at in range(5)], "town": list("xyxzy")},
    }
    for name, columns in tables.items():
        pd.DataFrame(columns).to_parquet(folder / f"{name}.parquet")
    log, *sides = (folder / f"{name}.parquet" for name in tables)

    def opened(name):
        usual = {"label": "click", "ignore": ["like"], "sparse": ["item"], "valid_fraction": 0}
        if not (folder / name).exists():
            settings = usual | SETTINGS[name]
            train(Config(files=[log], join=sides, out=folder / name, epochs=1, **settings))
        return Predictor(folder / name, SETTINGS[name]["model"] if name == "own" else None)

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples")
        yield opened


@torch.no_grad()
def by_the_network(predictor, records):
    run, encoder = predictor.run, Encoder(predictor.run.schema, Reading(), joined=predictor.joined)
    own = run.design.name if ":" in run.design.name else None
    network, tables = open_network(run, predictor.weights, own)
    (part,) = encoder.read_source(TableSource(records))
    batch = network.prepare(Batcher(run.schema, run.design.buckets).batch(part.rows))
    return run.task.scores(run.task.linked(network(tables, batch).numpy()))


@pytest.mark.parametrize("name", SETTINGS)
def test_scores_are_those_of_the_expanded_rows(runs, name):
    predictor, rows = runs(name), [CONTEXT | own for own in CANDIDATES]
    scores = predictor.rank(CONTEXT, CANDIDATES)
    assert scores.std(axis=0).min() > 1e-4
    np.testing.assert_allclose(scores, by_the_network(predictor, rows), atol=2e-6)
    np.testing.assert_array_equal(scores, predictor.predict(rows))
    np.testing.assert_allclose(scores[:1], predictor.rank(CONTEXT, CANDIDATES[:1]), atol=2e-6)
    assert predictor.rank(CONTEXT, []).shape == (0, *scores.shape[1:])


@pytest.mark.parametrize("dtype", ["float16", "int8", "int4"])
def test_narrow_exports_score_as_their_networks_do(runs, dtype, tmp_path):
    export(runs("deepfm").weights.parent, tmp_path / "export", dtype=dtype)
    predictor, rows = Predictor(tmp_path / "export"), [CONTEXT | own for own in CANDIDATES]
    np.testing.assert_allclose(predictor.predict(rows), by_the_network(predictor, rows), atol=2e-6)


def test_a_rows_bits_depend_on_no_other_row_or_thread(runs):
    predictor = runs("deepfm")
    scores = predictor.rank(CONTEXT, CANDIDATES * 100).tolist()
    with ThreadPoolExecutor(3) as pool:
        alone = pool.map(lambda own: predictor.rank(CONTEXT, [own])[0], CANDIDATES)
    assert list(alone) * 100 == scores


@pytest.mark.parametrize("shared", [(), ("item",), ("item", "shop"), ("price", "age", "town")])
def test_any_column_may_be_in_the_context_and_a_given_one_wins_over_a_joined_one(runs, shared):
    predictor, row = runs("deepfm"), CONTEXT | {"item": 6, "price": 2}
    row |= {name: {"shop": "s4", "age": 3, "town": "z"}[name] for name in shared if name not in row}
    candidates = [{name: row[name] for name in row if name not in shared} | {"user": "u1"}] * 2
    candidates[1] = candidates[1] | {"user": "u8", "seen": []}
    context = {name: row[name] for name in shared}
    expected = by_the_network(predictor, [context | own for own in candidates])
    np.testing.assert_allclose(predictor.rank(context, candidates), expected, atol=2e-6)


def test_candidates_may_be_records_columns_tables_or_ids(runs):
    predictor, context, ids = runs("deepfm"), CONTEXT | {"price": 2}, [5, 1, 99]
    expected = predictor.predict([context | {"item": own} for own in ids]).tolist()
    assert len(set(expected)) == 3
    columns = {"Item": ids, "unused": [{}, 1, "a"]}
    tables = columns, pd.DataFrame(columns), pa.table({"item": ids})
    plain = ids, tuple(ids), np.int32(ids), pd.Series(ids, [7, 8, 9]), pa.array(ids)
    for form in (*tables, *plain, torch.tensor(ids), [{"item": str(own)} for own in ids]):
        assert predictor.rank(context, form).tolist() == expected
    assert predictor.rank(pd.Series(context), ids).tolist() == expected


def test_a_field_that_some_records_lack_is_missing_in_those(runs):
    scores = runs("deepfm").rank(CONTEXT, [{"item": 1}, {"item": 1, "price": None}, {"price": 9}])
    assert scores[0] == scores[1] != scores[2]


@pytest.mark.parametrize(
    ("context", "candidates", "message"),
    [
        (CONTEXT | {"price": 1}, CANDIDATES, "'price' is in both"),
        (CONTEXT | {"Price": 1}, CANDIDATES, "'price' is in both"),
        (CONTEXT, [{"item": 1, "prise": 2}], "'price' is in neither.* knows no 'prise'"),
        (CONTEXT, [1, 2], "plain ids only if .* lacks 'item', 'price'"),
        (CONTEXT | CANDIDATES[0], [1, 2], "has every column already"),
        (CONTEXT, [CANDIDATES[0], 7], "row 2: 7 is not a record"),
        (CONTEXT, {"item": [1, 2], "price": [1]}, "one length"),
        (CONTEXT, {"item": [1, 2], "price": [1, "free"]}, "candidates, row 2, column 'price'"),
        (CONTEXT, {"item": [1, [2]], "price": [1, 2]}, "row 2, column 'item': expected one value"),
        (CONTEXT | {"user": ["u1"]}, CANDIDATES, "context, row 1, column 'user': expected one"),
        (CONTEXT | {"seen": [1, [2]]}, CANDIDATES, "'seen': expected a flat list"),
        (CONTEXT | {"user": "\ud800"}, CANDIDATES, "'user' has text that is not valid"),
        ([CONTEXT], CANDIDATES, "Give one record"),
        (CONTEXT | {"price": 1}, "abc", "but got str"),
    ],
)
def test_a_bad_call_is_refused(runs, context, candidates, message):
    with pytest.raises(InputError, match=message):
        runs("deepfm").rank(context, candidates)


def test_unknown_candidates_are_pointed_out_once_and_an_unknown_user_never(runs):
    context = CONTEXT | {"user": "new", "price": 1}
    for ids, expected in (range(30), 0), (range(100, 130), 2):
        predictor = runs("deepfm")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            predictor.rank(context, ids)
            predictor.rank(context, ids)
        assert len(caught) == expected
    assert "'item' has almost no id" in str(caught[0].message)
    assert "30 of 30 rows have no match" in str(caught[1].message)
    assert caught[0].filename == __file__


def test_a_run_of_the_first_format_ranks_as_it_scored():
    context = {"user": "ann", "price": 0, "when": "2024-02-01 03:00:00"}
    scores = Predictor(FORMAT_1 / "deepfm").rank(context, [{"tags": "a|b"}])
    stored = json.loads((FORMAT_1 / "scores.json").read_text())["deepfm"]["scores"]
    np.testing.assert_allclose(scores, stored[:1], atol=1e-5)
