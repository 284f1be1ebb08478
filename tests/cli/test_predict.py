import csv
import gzip
import runpy
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn import metrics


def rows_of(path, opener=open, **dialect):
    with opener(path, "rt", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, **dialect))


def save(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.fixture
def scores(longtail, clicks, tmp_path):
    """Scores a file, and reads the output as another program would."""

    def scores(path, *flags, run=clicks.run):
        longtail("predict", run, path, "--out", tmp_path / "scores.csv", *flags)
        return [float(row["score"] or "nan") for row in rows_of(tmp_path / "scores.csv")]

    return scores


def test_evaluate_agrees_with_scikit_learn_on_the_scores(longtail, clicks, scores):
    before = {path: path.stat().st_mtime_ns for path in [clicks.run, *clicks.run.rglob("*")]}
    predicted, labels = scores(clicks.test), [int(row["click"]) for row in rows_of(clicks.test)]
    result = longtail("evaluate", clicks.run, clicks.test, "--json").json
    assert result["auc"] == pytest.approx(metrics.roc_auc_score(labels, predicted), abs=1e-5)
    assert result["log_loss"] == pytest.approx(metrics.log_loss(labels, predicted))
    assert result["auc"] > 0.65
    assert {path: path.stat().st_mtime_ns for path in before} == before


def test_scores_follow_the_rows_whatever_the_columns_order(clicks, scores, tmp_path):
    names = ["price", "device", "item_id", "user_id"]
    rows = [{name.upper(): row[name] for name in names} for row in rows_of(clicks.test)]
    expected = scores(clicks.test)
    assert scores(save(tmp_path / "a.csv", rows[::-1])) == pytest.approx(expected[::-1], abs=1e-6)
    assert scores(save(tmp_path / "a.csv", rows[:1])) == pytest.approx(expected[:1], abs=1e-6)


def test_ids_never_seen_are_harmless(clicks, scores, tmp_path):
    row = rows_of(clicks.test)[0]
    rows = [row | {"user_id": user} for user in ("new", "-5", str(2**63 - 1), "")]
    first, *others = scores(save(tmp_path / "a.csv", rows))
    assert 0 < first < 1
    assert others == pytest.approx([first] * 3)


def test_a_column_of_ids_spelt_otherwise_is_pointed_out(longtail, clicks, tmp_path):
    assert "Warning" not in longtail("evaluate", clicks.run, clicks.test).err
    rows = [row | {"device": row["device"].upper()} for row in rows_of(clicks.test)]
    said = longtail("evaluate", clicks.run, save(tmp_path / "a.csv", rows)).err
    assert said.count("Warning") == said.count("column 'device' has almost no id") == 1


def test_inspect_tells_of_units_totals_and_files_that_differ(longtail, tmp_path):
    (tmp_path / "a.csv").write_text("shop,paid\na,$5\nb,$7\nTotal,$12\n")
    (tmp_path / "b.csv").write_text("shop,city\na,Oslo\n")
    found = longtail("inspect", tmp_path, "--json").json
    assert [(c["role"], c["unit"]) for c in found["columns"]] == [("id", None), ("number", "$")]
    assert found["totals_row"].endswith("a.csv, line 4")
    assert "b.csv has no column 'paid'" in found["mismatch"]


def test_bad_rows_stop_or_keep_their_place(longtail, clicks, scores, tmp_path):
    lines = clicks.test.read_text().splitlines()
    lines[3], lines[7] = "1,2,phone,cheap,0", "1,2"
    (path := tmp_path / "bad.csv").write_text("\n".join(lines))
    expected = scores(clicks.test)
    out, before = tmp_path / "scores.csv", (tmp_path / "scores.csv").read_bytes()
    refused = longtail("predict", clicks.run, path, "--out", out, code=1).err
    assert "bad.csv, line 4, column 'price': 'cheap'" in refused
    assert out.read_bytes() == before
    assert {entry.name for entry in tmp_path.iterdir()} == {"bad.csv", "scores.csv"}
    expected[2] = expected[6] = np.nan
    np.testing.assert_allclose(scores(path, "--skip-bad-rows"), expected, atol=1e-6)
    done = longtail("evaluate", clicks.run, path, "--skip-bad-rows", "--json")
    assert (done.json["rows"], done.json["bad_rows"]) == (998, 2)
    assert "line 8: expected 5 fields" in done.err


def test_kept_text_stays_text(longtail, clicks, tmp_path):
    notes = ["=1+1", "@SUM(A1)", "-2+3", "-1.5", "007", 'a "b", c\nd', "é", ""]
    rows = [row | {"=note": note} for row, note in zip(rows_of(clicks.test), notes, strict=False)]
    command = ["predict", clicks.run, save(tmp_path / "a.csv", rows), "--keep", "user_id,=note"]
    for name in ("b.csv", "b.tsv.gz", "b.parquet"):
        longtail(*command, "--out", tmp_path / name)
    text, typed = rows_of(tmp_path / "b.csv"), pq.read_table(tmp_path / "b.parquet")
    assert [row["'=note"] for row in text] == [f"'{note}" for note in notes[:3]] + notes[3:]
    assert [row["user_id"] for row in text] == [row["user_id"] for row in rows]
    assert rows_of(tmp_path / "b.tsv.gz", gzip.open, delimiter="\t") == text
    assert typed["=note"].to_pylist() == notes
    assert typed["score"].to_pylist() == [float(row["score"]) for row in text]


def test_predict_destroys_neither_input_nor_model(longtail, clicks):
    for out in (clicks.test, clicks.run / "run.json", next(clicks.run.rglob("f0.*"))):
        done = longtail("predict", clicks.run, clicks.test, "--out", out, code=1)
        assert "would destroy" in done.err


def test_without_a_header_only_the_label_may_be_absent(longtail, clicks, scores, tmp_path):
    rows = [[row["click"], row["device"], row["price"]] for row in rows_of(clicks.test)]
    paths = [tmp_path / f"{first}.csv" for first in range(3)]
    for first, path in enumerate(paths):
        path.write_text("".join(",".join(row[first:]) + "\n" for row in rows))
    longtail("train", paths[0], "--label", "c0", "--epochs", 1, "--out", run := tmp_path / "run")
    assert scores(paths[1], run=run) == scores(paths[0], run=run)
    assert (
        "has 1 columns" in longtail("predict", run, paths[2], "--out", tmp_path / "x", code=1).err
    )


def test_one_class_has_an_undefined_auc(longtail, clicks, tmp_path):
    path = save(tmp_path / "a.csv", [row for row in rows_of(clicks.test) if row["click"] == "0"])
    assert longtail("evaluate", clicks.run, path, "--json").json["auc"] is None
    flags = ["--label", "click", "--valid", path, "--epochs", 1, "--out", tmp_path / "run"]
    lines = longtail("train", clicks.train, *flags).out.splitlines()
    assert ["AUC", "undefined"] in [line.split() for line in lines]


def test_exports_are_smaller_and_score_alike(longtail, clicks, scores, tmp_path):
    expected, sizes = scores(clicks.test), []
    for dtype, tolerance in (("float32", 0), ("float16", 1e-4), ("int8", 2e-3)):
        out = tmp_path / dtype
        sizes.append(longtail("export", clicks.run, "--out", out, "--dtype", dtype, "--json").json)
        np.testing.assert_allclose(scores(clicks.test, run=out), expected, rtol=0, atol=tolerance)
    assert sizes[0]["bytes"] > sizes[1]["bytes"] > sizes[2]["bytes"]
    longtail("export", tmp_path / "int8", "--out", tmp_path / "back")
    assert scores(clicks.test, run=tmp_path / "back") == scores(clicks.test, run=tmp_path / "int8")
    done = longtail("export", clicks.run, "--out", clicks.run, "--overwrite", code=1)
    assert "would replace the run" in done.err


def test_inspect_shows_a_files_roles_and_a_runs_rows(longtail, clicks):
    columns = longtail("inspect", clicks.train, "--label", "click", "--json").json["columns"]
    assert [column["role"] for column in columns] == ["id", "id", "id", "number", "label"]
    held = longtail("inspect", clicks.run, "--json").json
    assert (held["model"], held["epochs"]) == ("deepfm", 2)
    assert held["columns"][2] == {"name": "device", "role": "id", "table_rows": 4}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("run.json", lambda data: data.replace(b'"version": 2', b'"version": 99'), "Upgrade"),
        ("run.json", lambda data: data[:50], "run.json is damaged"),
        ("run.json", lambda data: data.replace(b'"weights-', b'"../weights-'), "elsewhere"),
        ("run.json", lambda data: data.replace(b'"dim": 16', b'"dim": 8'), "do not fit"),
        ("run.json", lambda data: b"[]", "is not a run"),
        ("f0.safetensors", lambda data: data[:-9], "f0.safetensors is damaged"),
    ],
)
def test_a_damaged_run_is_refused(longtail, clicks, tmp_path, name, change, message):
    run = shutil.copytree(clicks.run, tmp_path / "run")
    path = next(run.rglob(name))
    path.write_bytes(change(path.read_bytes()))
    assert message in longtail("evaluate", run, clicks.test, code=1).err


def test_a_repeated_flag_never_drops_a_value_in_silence(longtail, clicks, tmp_path):
    first, last = tmp_path / "a.csv", tmp_path / "b.csv"
    flags = [f"--out={first}", "--keep", "price", "--keep", "device", "--header", 1, "--header", 1]
    said = longtail("predict", clicks.run, clicks.test, *flags, "--out", last).err
    assert said.count("Warning") == said.count(f"{str(first)!r} is dropped") == 1
    assert list(tmp_path.iterdir()) == [last]
    assert list(rows_of(last)[0]) == ["price", "device", "score"]


def test_the_example_reads_ids_however_they_are_spelt(longtail, scores, tmp_path):
    ids = ["7", "7.0", " 7.00 ", "7.", "07", "-0", "0", "-3.0", "1e+05", "100000", "1.5e+00", "7.5"]
    ids += ["TRUE", "1", "NA", "", "null", "e\u0301", "\xe9\xa0", str(2**64), f"{2**64}.0", "a"]
    numbers = ["1", "2.5", "NA", "inf", " 3"]
    rows = [
        {"id": own, "tags": f"a| {own}|b", "x": numbers[at % 5], "y": at % 3 == 0}
        for at, own in enumerate(ids)
    ]
    path, run = save(tmp_path / "rows.csv", rows * 5), tmp_path / "run"
    roles = ["--sparse", "id", "--lists", "tags", "--dense", "x"]
    longtail("train", path, "--label", "y", *roles, "--valid-fraction", 0, "--out", run)
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "read_export.py")
    found = list(map(example["Export"](run).score, rows))
    np.testing.assert_allclose(found, scores(path, run=run)[: len(rows)], rtol=1e-5)
