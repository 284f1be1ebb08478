import json
import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from longtail.core.errors import InputError
from longtail.data.schema import joined, side_files, side_tables
from longtail.runs.weights import WeightFile
from longtail.serving import Predictor
from longtail.training import Config, train

QUICK = ["--label", "click", "--epochs", 2, "--batch-size", 256]


def left_join(rows, others, left, right):
    """A plain one, on the keys as text."""
    by_key = {str(row[right]): row for row in others if row[right] is not None}
    brought = [name for name in others[0] if name != right]
    return [row | {n: by_key.get(str(row[left]), {}).get(n) for n in brought} for row in rows]


def save(rows, path):
    write = pq.write_table if path.suffix == ".parquet" else pyarrow.csv.write_csv
    write(pa.Table.from_pylist(rows), path)
    return path


def columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A log with users, items and the items' makers, and a run whose joined files are gone."""
    folder, rng = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    users = [
        {
            "User ID": user,
            "age": None if user % 11 == 0 else float(rng.uniform(18, 80)),
            "country": f"c{user % 7}",
            "signed_up": f"2020-01-{1 + user % 28:02} {user % 24:02}:00:00",
        }
        for user in rng.permutation(200).tolist()
    ]
    items = [
        {
            "sku": f"i{item}",
            "title": f"Title{item}x",
            "tags": rng.integers(2**40 if item % 9 == 0 else 30, size=item % 4).tolist(),
            "picture": rng.normal(size=3).tolist(),
            "maker": item % 13,
        }
        for item in range(150)
    ]
    makers = [{"maker": maker, "size": maker * 1.5} for maker in range(11)]
    log = [
        {
            "user_id": None if at % 97 == 0 else int(rng.choice([*range(150), 900, 901])),
            "item": f"i{rng.integers(160)}",
            "price": float(rng.uniform(1, 9)),
            "seen": rng.integers(20, size=at % 3).tolist(),
            "look": rng.normal(size=2).tolist(),
            "click": int(rng.random() < 0.4),
        }
        for at in range(2000)
    ]

    def widened(rows, users=users, items=items):
        rows = left_join(left_join(rows, users, "user_id", "User ID"), items, "item", "sku")
        return left_join(rows, makers, "maker", "maker")

    def flags(at):
        return [
            save(users, at / "users.csv"),
            f"{save(items, at / 'items.parquet')}:item=sku",
            save(makers, at / "makers.csv"),
        ]

    (gone := folder / "gone").mkdir()
    path, run = save(log, folder / "log.parquet"), folder / "run"
    settings = {"label": "click", "epochs": 2, "batch_size": 256, "sparse": ["maker"]}
    report = train(Config(files=[path], join=flags(gone), out=run, **settings))
    shutil.rmtree(gone)
    wide = save(widened(log), folder / "wide.parquet")
    train(Config(files=[wide], out=folder / "wide", **settings))
    return SimpleNamespace(
        **{"log": log, "users": users, "items": items, "widened": widened, "report": report},
        **{"path": path, "run": run, "wide": folder / "wide"},
        command=lambda at: [
            *("train", path, *QUICK, "--sparse", "maker"),
            *(part for own in flags(at) for part in ("--join", own)),
        ],
    )


def test_the_model_is_that_of_the_same_join_done_beforehand(shop, outcome):
    own, wide = outcome(shop.run), outcome(shop.wide)
    assert own["losses"] == wide["losses"]
    assert {name: own["weights"][name] for name in wide["weights"]} == wide["weights"]
    roles = {column.name: column.role for column in Predictor(shop.run).run.schema.columns}
    wanted = {"age": "number", "signed_up": "time", "tags": "list", "picture": "vector"}
    assert roles.items() >= (wanted | {"title": "id", "maker": "id", "size": "number"}).items()
    rows = shop.widened(shop.log)
    assert shop.report["unmatched_rows"] == {
        "users.csv:user_id": sum(row["country"] is None for row in rows),
        "items.parquet:item": sum(row["title"] is None for row in rows),
        "makers.csv:maker": sum(row["size"] is None for row in rows),
    }


def test_scoring_needs_only_the_logs_columns(shop, longtail, tmp_path):
    # Users from 150 on are in no row of the log.
    rows = [row | {"user_id": 150 + at} if at < 50 else row for at, row in enumerate(shop.log)]
    wanted = Predictor(shop.wide).predict(columns(shop.widened(rows)))
    longtail("export", shop.run, "--out", tmp_path / "export")
    for folder in (shop.run, tmp_path / "export"):
        assert np.array_equal(Predictor(folder).predict(columns(rows)), wanted)
    assert Predictor(shop.run).predict(columns(rows[:1])) == pytest.approx(wanted[:1], abs=1e-6)
    path, out = save(rows, tmp_path / "new.parquet"), tmp_path / "scores.parquet"
    result = longtail("predict", shop.run, path, "--out", out, "--json")
    assert np.array_equal(pq.read_table(out)["score"], wanted)
    assert f"{result.json['unmatched_rows']['users.csv:user_id']} of 2,000 rows" in result.err
    assert (
        "from a join"
        in longtail("predict", shop.run, path, "--out", out, "--keep", "age", code=1).err
    )
    wide = save(shop.widened(rows), tmp_path / "wide.parquet")
    measured = longtail("evaluate", shop.run, path, "--json").json
    assert measured.items() >= longtail("evaluate", shop.wide, wide, "--json").json.items()


def test_a_scored_files_own_column_wins(shop):
    rows = [row | {"age": 30.0 + at % 5, "maker": at % 4} for at, row in enumerate(shop.log[:99])]
    wide = [
        full | row | {"size": row["maker"] * 1.5}
        for row, full in zip(rows, shop.widened(rows), strict=True)
    ]
    wanted = Predictor(shop.wide).predict(columns(wide))
    assert np.array_equal(Predictor(shop.run).predict(columns(rows)), wanted)
    assert np.array_equal(Predictor(shop.run).predict(columns(wide)), wanted)


def test_newer_rows_win_and_the_others_stay(shop, longtail, tmp_path):
    users = [shop.users[at] | {"User ID": user} for at, user in enumerate([900, *range(40)])]
    items = [shop.items[at] | {"sku": f"i{159 - at}"} for at in range(60)]
    wide = shop.widened(shop.log, shop.users + users, shop.items + items)
    wanted = Predictor(shop.wide).predict(columns(wide))
    path = save(items, tmp_path / "new items.parquet")
    predictor = Predictor(shop.run, join=[columns(users), path])
    for own in (predictor, pickle.loads(pickle.dumps(predictor))):
        assert np.array_equal(own.predict(columns(shop.log)), wanted)
    renamed = columns(users)
    renamed["uid"] = renamed.pop("User ID")
    pyarrow.csv.write_csv(pa.table(renamed), tmp_path / "u.csv")
    out, newer = tmp_path / "s.parquet", ["--join", path, "--join", f"{tmp_path}/u.csv:user_id=uid"]
    longtail("predict", shop.run, shop.path, "--out", out, *newer)
    assert np.array_equal(pq.read_table(out)["score"], wanted)
    assert "destroy" in longtail("predict", shop.run, shop.path, "--out", path, *newer, code=1).err
    with pytest.raises(InputError, match=r"users\.csv:user_id.*lacks 'signed_up'"):
        Predictor(shop.run, join={"user_id": [1], "age": [3], "country": ["c1"]})
    with pytest.raises(InputError, match="trained with no --join"):
        Predictor(shop.wide, join=path)


def test_small_pieces_change_nothing(shop, longtail, outcome, tmp_path, monkeypatch):
    monkeypatch.setattr(joined, "_BLOCK_BYTES", 20_000)
    monkeypatch.setattr(side_tables, "_KEYS_AT_ONCE", 7)
    longtail(*shop.command(tmp_path), "--out", tmp_path / "run")
    assert outcome(tmp_path / "run") == outcome(shop.run)


def test_it_resumes_and_repeats(shop, longtail, outcome, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = tmp_path / "run"
    longtail(*shop.command(tmp_path.relative_to(tmp_path)), "--epochs", 1, "--out", run)
    monkeypatch.chdir(shop.run)
    save([row | {"country": "c0"} for row in shop.users], tmp_path / "users.csv")
    assert "not the rows" in longtail("train", "--resume", "--out", run, code=1).err
    save(shop.users, tmp_path / "users.csv")
    longtail("train", "--resume", "--out", run, "--epochs", 2)
    longtail("train", "--config", run / "config.toml", "--out", tmp_path / "again")
    assert outcome(run) == outcome(tmp_path / "again") == outcome(shop.run)


def test_joined_rows_are_written_once(shop, longtail, tmp_path, monkeypatch):
    written, write = [], WeightFile.write
    monkeypatch.setattr(WeightFile, "write", lambda f, at: written.append(f.name) or write(f, at))
    longtail(*shop.command(tmp_path), "--valid-fraction", 0, "--out", tmp_path / "run")
    assert (written.count("dense"), written.count("j0")) == (2, 1)
    assert longtail("inspect", tmp_path / "run", "--verify", "--json").json["weights"] == "verified"


def test_damaged_joined_rows_are_noticed(shop, longtail, tmp_path):
    (path,) = shutil.copytree(shop.run, tmp_path / "run").glob("weights-*/j1.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    with pytest.raises(InputError, match=r"j1\.safetensors is damaged"):
        Predictor(tmp_path / "run")
    manifest = json.loads((tmp_path / "run/run.json").read_text())
    del manifest["checksums"]
    (tmp_path / "run/run.json").write_text(json.dumps(manifest))
    shutil.copy(path.with_name("j0.safetensors"), path)
    assert "does not fit its join" in longtail("inspect", tmp_path / "run", code=1).err


def test_inspect_shows_the_joins(shop, longtail, tmp_path):
    _, path, *flags = shop.command(tmp_path)
    found = longtail("inspect", path, "--label", "click", *flags[len(QUICK) :], "--json").json
    unmatched = shop.report["unmatched_rows"]["users.csv:user_id"]
    assert found["joins"]["users.csv:user_id"] == {
        "keys": 200,
        "matched": (2000 - unmatched) / 2000,
    }
    assert {own["name"]: own["join"] for own in found["columns"]}["size"] == "makers.csv:maker"
    assert [
        warning for warning in found["warnings"] if "'title' says no more than 'item'" in warning
    ]
    shown = longtail("inspect", shop.run).out.splitlines()
    assert ["users.csv:user_id", "200", str(unmatched)] in map(str.split, shown)


@pytest.fixture
def inspected(longtail, tmp_path):
    """What `inspect` says of a small log, with a joined file of this text."""
    rows = "".join(f"{at % 10},{at % 3},{at % 2}\n" for at in range(40))
    (tmp_path / "log.csv").write_text(f"user,friend,click\n{rows}")

    def run(text, *keys, flags=(), name="side.csv", code=0):
        (tmp_path / name).write_text(text)
        joins = [part for key in keys or [""] for part in ("--join", f"{tmp_path / name}{key}")]
        log = tmp_path / "log.csv", "--label", "click"
        result = longtail("inspect", *log, *joins, *flags, "--json", code=code)
        return result.json or result.err

    return run


def test_keys_match_as_ids_do(inspected):
    found = inspected('user,age\n1.0,5\n"2",6\n 3,7\n04,8\n,9\nNA,10\n')
    assert found["joins"] == {"side.csv:user": {"keys": 4, "matched": 0.3}}
    assert not found["problems"]
    assert "40 of 40 rows have no match" in inspected("user,age\n01,5\n02,6\n")["warnings"][0]


@pytest.mark.parametrize("kind", [pa.date32(), pa.timestamp("ms"), pa.string()])
def test_times_match_whatever_their_types(longtail, tmp_path, kind):
    days = pa.array([f"2024-01-{1 + at % 4:02}" for at in range(40)])
    log, side = tmp_path / "log.parquet", tmp_path / "days.parquet"
    pq.write_table(pa.table({"day": days.cast(pa.timestamp("ns"))}), log)
    pq.write_table(pa.table({"day": days[:3].cast(kind), "rain": [0.5, 1, 2]}), side)
    found = longtail("inspect", log, "--join", side, "--json").json
    assert found["joins"] == {"days.parquet:day": {"keys": 3, "matched": 0.75}}


def test_a_repeated_key_is_shown(inspected):
    found = inspected("user,age\n1,5\n77,6\n2,7\n77.0,8\n77,9\n", flags=["--skip-bad-rows"])
    (problem,) = found["problems"]
    assert "side.csv, line 5, column 'user': the key '77' is repeated from" in problem
    assert "side.csv, line 3. In all, 2 rows" in problem


def test_a_bad_joined_row_is_located(inspected):
    text = "user,age\n" + "".join(f"{at},{at}.5\n" for at in range(10)) + "55,old\n"
    assert "side.csv, line 12, column 'age'" in inspected(text)["problems"][0]
    found = inspected(text, flags=["--skip-bad-rows"])
    assert not found["problems"]
    assert "Bad rows skipped: 1. The first:" in found["warnings"]


def test_a_clashing_name_takes_the_keys_as_a_prefix(inspected):
    found = inspected("user,click,age\n1,5,6\n2,7,8\n", ":user", ":friend=user", name="a:b.csv")
    wanted = ["user.click", "age", "friend.click", "friend.age"]
    assert [column["name"] for column in found["columns"][3:]] == wanted


@pytest.mark.parametrize(
    ("text", "key", "flags", "message"),
    [
        ("user,friend\n1,2\n", "", [], "both have 'user', 'friend'. Name the one"),
        ("id,age\n1,2\n", "", [], "side.csv:LEFT=RIGHT"),
        ("user,age\n1,2\n", ":usr", [], "no column 'usr'. Did you mean 'user'?"),
        ("user,age\n1,2\n", ":user=", [], "a column on each side"),
        ("user,age\n1,2\n", "x:user", [], "side.csvx. Check the path"),
        ("user,age\n", "", [], "There are no rows in"),
        ("click,age\n1,2\n", "", [], "'click' is the label, so it cannot be a key"),
        ("user,age\n1,2\n", "", ["--order-by", "age"], "must be in the files that are trained on"),
    ],
)
def test_what_cannot_be_joined_is_explained(inspected, text, key, flags, message):
    assert message in inspected(text, key, flags=flags, code=1)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("s3://b/u.csv?endpoint_override=h:9000", [("s3://b/u.csv?endpoint_override=h:9000", "")]),
        ("s3://b/u?endpoint_override=h:90:a=b", [("s3://b/u?endpoint_override=h:90", "a=b")]),
        ("hdfs://h:8020/u.csv", [("hdfs://h:8020/u.csv", "")]),
        ("s3://b/12:00.csv", [("s3://b/12", "00.csv"), ("s3://b/12:00.csv", "")]),
    ],
)
def test_a_urls_colons_begin_no_key(given, wanted):
    assert side_files._readings(given) == wanted
