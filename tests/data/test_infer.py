import numpy as np
import pytest

from longtail.data.formats.reading import Reading
from longtail.data.schema.infer import survey
from longtail.tasks.choosing import LabelFlags

ROWS = 2000


def look(path, label="click", roles=None):
    found = survey([path], Reading(), roles or {}, LabelFlags(label=[label]).targets)
    warnings = {name: f.warning for name, f in found.findings.items() if f.warning}
    return {column.name: column.role for column in found.schema.columns}, warnings


def as_csv(columns):
    rows = zip(*columns.values(), strict=True)
    return "\n".join([",".join(columns), *(",".join(map(str, row)) for row in rows)])


@pytest.mark.parametrize("form", [as_csv, dict])
def test_roles(write, form):
    rng = np.random.default_rng(0)
    columns = {
        ("userId", "id"): rng.integers(0, 20, ROWS),
        ("shop", "both"): rng.integers(0, 500, ROWS),
        ("floor", "number"): rng.integers(0, 9, ROWS),
        ("view_count", "number"): rng.integers(0, 500, ROWS),
        ("ratio", "number"): rng.random(ROWS),
        ("area", "id"): rng.choice(["0123", "4567"], ROWS),
        ("colour", "id"): rng.choice(["red", "light blue"], ROWS),
        ("genres", "list"): rng.choice(["a|b", "c"], ROWS),
        ("seen", "list"): rng.choice(["1 22 3", "45"], ROWS),
        ("created_at", "time"): rng.integers(1.6e9, 1.7e9, ROWS),
        ("day", "time"): rng.choice(["2024-01-31", "2024-02-01"], ROWS),
        ("request", "ignored"): np.array([f"r{row}" for row in range(ROWS)]),
        ("row", "ignored"): np.arange(ROWS),
        ("fee", "number"): rng.choice(["$1.50", "$20"], ROWS),
        ("parcel", "id"): rng.choice(["5 kg", "6 kg", "300 g"], ROWS),
        ("network", "id"): rng.choice(["4G", "5G"], ROWS),
        ("price_per_item", "number"): rng.integers(0, 500, ROWS),
        ("rooms", "both"): rng.choice(["1", "2", "3+"], ROWS, p=[0.5, 0.48, 0.02]),
        ("bought", "list"): rng.choice(["1", "2|3"], ROWS, p=[0.96, 0.04]),
        ("born", "id"): rng.choice(["1/2/99", "12/31/01"], ROWS),
        ("unused", "ignored"): np.full(ROWS, ""),
        ("click", "ignored"): rng.integers(0, 2, ROWS),
    }
    path = write(form({name: cells for (name, _), cells in columns.items()}))
    roles, warnings = look(path)
    assert roles == dict(columns.keys())
    assert set(warnings) == {"request", "row", "parcel", "born", "unused"}
    given = {"request": "id", "USERID": "number", "ratio": "ignored", "colour": "list"}
    roles, _ = look(path, roles=given)
    assert [roles[name] for name in ("request", "userId", "ratio", "colour")] == [
        "id",
        "number",
        "ignored",
        "list",
    ]


@pytest.mark.parametrize(
    ("cells", "warned"),
    [
        (["2.50-", "3.25-", "4.5"], True),
        (["(2,50)", "(1.003,25)", "4,5"], True),
        (["(2)", "3", "40"], True),
        (["2-", "3", "40"], True),
        (["10.0.0.1", "10.0.0.2", "10.0.1.2"], False),
        (["2-a", "3", "40"], False),
    ],
)
def test_numbers_with_a_ledgers_sign_are_not_taken_for_ids_in_silence(write, cells, warned):
    roles, warnings = look(write("x;click\n" + "".join(f"{cell};1\n" for cell in cells)))
    assert roles["x"] == "id"
    assert ("looks like numbers" in warnings.get("x", "")) == warned


def test_columns_that_give_the_label_away_are_pointed_out(write):
    rng = np.random.default_rng(0)
    click = rng.integers(0, 2, ROWS)
    columns = {
        "dwell": click * (1 + rng.random(ROWS)),
        "outcome": np.where(click, rng.choice(["bought", "saved"], ROWS), "left"),
        "clicked_at": np.where(click, "2024-01-31", ""),
        "helpful": click + rng.normal(size=ROWS),
        "user": rng.integers(0, 1500, ROWS),
        "click": click,
    }
    _, warnings = look(write(columns))
    assert set(warnings) == {"dwell", "outcome", "clicked_at"}
    assert all("gives the label away" in warning for warning in warnings.values())


def test_raw_criteo(write):
    rng = np.random.default_rng(0)

    def line():
        counts = [str(n) for n in rng.integers(0, 900, 13)]
        ids = [f"{n * 2654435761 % 2**32:08x}" for n in rng.integers(0, 50, 26)]
        cells = [cell if rng.random() < 0.8 else "" for cell in counts + ids]
        return "\t".join([str(rng.integers(2)), *cells])

    roles, _ = look(write("\n".join(line() for _ in range(300))), label="c0")
    assert list(roles.values()) == ["ignored"] + ["number"] * 13 + ["id"] * 26


def test_the_ids_of_a_long_sorted_file_are_not_taken_for_amounts(write):
    text = "".join(f"{row // 5000},{row % 2}\n" for row in range(120_000))
    assert look(write(text), label="c1")[0]["c0"] == "both"
