import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from safetensors.numpy import load_file

from longtail.core.errors import InputError
from longtail.core.progress import Progress
from longtail.data.feed.hashing import bucket
from longtail.data.formats.reading import Reading
from longtail.serving.scoring import predict
from longtail.training import Predictor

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


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_a_table_larger_than_ram_is_read_from_disk(tmp_path):
    run, rows = shutil.copytree(FORMAT_1 / "dlrm", tmp_path / "run"), 2**38
    manifest = json.loads((run / "run.json").read_text())
    manifest["model"]["buckets"] = rows
    (run / "run.json").write_text(json.dumps(manifest))
    path = next(run.rglob("f0.safetensors"))
    row = load_file(path)["weight"][bucket(np.array([7]), 11)]
    entry = {"dtype": "F16", "shape": [rows, 2], "data_offsets": [0, 4 * rows]}
    header = json.dumps({"weight": entry}).ljust(120).encode()
    with path.open("wb") as file:  # a terabyte of holes, and the one row
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(128 + 4 * rows)
        file.seek(128 + 4 * int(bucket(np.array([7]), rows)[0]))
        file.write(row.tobytes())
    scores = Predictor(run).predict({"user": [7, 8], "price": [1.5, 1.5]})
    path.unlink()
    assert scores[0] == pytest.approx(SCORES["dlrm"]["scores"][1], abs=1e-5)
    assert scores[1] != pytest.approx(scores[0], abs=1e-2)


@pytest.mark.parametrize("rows", [1, 50])
def test_a_column_of_unknown_ids_is_pointed_out(rows, recwarn):
    known = {name: [values[0]] * rows for name, values in COLUMNS.items()}
    known["when"] = np.array(known["when"])
    for table, warnings in ((known, 0), (known | {"user": ["ANN"] * rows}, 1)):
        predictor = Predictor(FORMAT_1 / "deepfm")
        for _ in range(50 // rows):
            predictor.predict(table)
        assert len(recwarn) == warnings
    assert "column 'user' has almost no id" in str(recwarn[0].message)
    assert recwarn[0].filename == __file__


def test_a_predictor_can_be_sent_to_another_process():
    copy = pickle.loads(pickle.dumps(Predictor(FORMAT_1 / "deepfm")))
    np.testing.assert_allclose(copy.predict(COLUMNS), SCORES["deepfm"]["scores"][:3], atol=1e-5)
