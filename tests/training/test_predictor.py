import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from longtail.core.errors import InputError
from longtail.data.options import Reading
from longtail.training import Predictor, export
from longtail.training.progress import Progress
from longtail.training.scoring import predict

# Runs that the first release wrote from made-up rows, and the scores that it gave. Users hold
# runs like these, so never write them again: a new format gets a folder of its own.
FORMAT_1 = Path(__file__).parent / "format_1"
SCORES = json.loads((FORMAT_1 / "scores.json").read_text())

COLUMNS = {
    "user": ["ann", 7, -3],
    "price": [0, 1.5, 1e9],
    "tags": [["a", "b"], ["b", "9", "new"], None],
    "when": np.array(["2024-02-01T03", "2024-01-13T21:10", "2023-11-14T22:13"], "datetime64[s]"),
}


@pytest.mark.parametrize("model", SCORES)
def test_runs_of_the_first_format_score_as_they_did(model, tmp_path):
    rows, out = FORMAT_1 / SCORES[model]["rows"], tmp_path / "scores.csv"
    predict(FORMAT_1 / model, [str(rows)], out, [], Reading(), Progress())
    np.testing.assert_allclose(np.loadtxt(out, skiprows=1), SCORES[model]["scores"], atol=1e-5)


def as_frame(columns):
    return pytest.importorskip("pandas").DataFrame(columns, index=[5, 3, 9])


def as_table(columns):
    return pa.table(columns | {"user": list(map(str, columns["user"]))})


@pytest.mark.parametrize("form", [dict, as_table, as_frame])
def test_tables_in_memory_score_as_files_do(form):
    scores = Predictor(FORMAT_1 / "deepfm").predict(form(COLUMNS))
    np.testing.assert_allclose(scores, SCORES["deepfm"]["scores"][:3], atol=1e-5)


def test_no_rows_give_no_scores():
    assert Predictor(FORMAT_1 / "deepfm").predict(as_table(COLUMNS)[:0]).shape == (0,)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (COLUMNS | {"price": [1, "free", 2]}, "row 2, column 'price': 'free' is not a number"),
        (COLUMNS | {"price": [1]}, "one length"),
        (COLUMNS | {"user": "ann"}, "Put one in a list"),
        ({"user": ["ann"]}, "no column 'price'"),
        ("rows.csv", "Expected an Arrow table"),
    ],
)
def test_a_bad_table_is_refused(table, message):
    with pytest.raises(InputError, match=message):
        Predictor(FORMAT_1 / "deepfm").predict(table)


def test_the_manuals_plain_pytorch_reader_agrees(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "command.md").read_text("utf-8")
    code = next(b for b in re.findall(r"```python\n(.*?)```", manual, re.S) if "load_file" in b)
    monkeypatch.chdir(tmp_path)
    export(FORMAT_1 / "deepfm", "serving", dtype="int8")
    exec(code, names := {})
    stored = Predictor("serving")._tables[0].read(np.array([7, -3, 8]))[:, :2]
    assert stored[:2].all()
    np.testing.assert_array_equal(names["vectors"]("f0", [7, -3, 8]), stored)
