import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from longtail import rules
from longtail.cli import main
from longtail.core.settings import read_toml
from longtail.core.table import Table
from longtail.planner import Constraint, Plan, Topology, Workload, plan
from longtail.planner.config import read_config
from longtail.planner.plot import draw
from tests.planner.problems import GB, SGD

EXAMPLES = Path(__file__).parents[2] / "examples"
CONFIG = """
[topology]
hosts = 2
devices_per_host = 2
device = "cuda"
device_memory = "16GB"
inter_host_bandwidth = "5GB/s"

[workload]
batch_size = 512
output_dtype = "table"

[rule]
name = "adam"
momentum1_dtype = "bfloat16"

[defaults]
dim = 16
rows = 1000

[tables.user]
expected_ids = 50_000
sharding = "row_wise"
rule = "sgd"

[tables.item]
dim = 32
dtype = "bfloat16"
features = { item = "sum", history = "sequence" }
ids_per_sample = { history = 20 }
skew = 0.8
"""


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs `longtail plan` in this process, in a folder where `config.toml` holds `config`."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, config=CONFIG, code=0):
        Path("config.toml").write_text(config, encoding="utf-8")
        monkeypatch.setattr(sys, "argv", ["longtail", "plan", *map(str, arguments)])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capsys.readouterr()
        assert exit_info.value.code == code, err
        return SimpleNamespace(out=out, err=err)

    return run


def test_a_config_means_what_the_same_arguments_mean(run):
    printed = run("config.toml", "--json").out
    problem = read_config(read_toml(Path("config.toml")))
    user, item = problem.tables
    assert (user.dim, user.rows, user.rule) == (16, None, rules.SGD(lr=0.01))
    assert (item.dim, item.rows, item.dtype) == (32, 1000, torch.bfloat16)
    assert item.features == {"item": "sum", "history": None}
    assert Plan.from_json(printed) == plan(
        [user, item],
        rules.Adam(lr=0.5, momentum1_dtype=torch.bfloat16),
        Topology(2, 2, "cuda", 16 * GB, inter_host_bandwidth=5 * GB),
        Workload(
            512, {"history": 20}, output_dtype=None, expected_ids={"user": 5e4}, skew={"item": 0.8}
        ),
        {"user": Constraint("row_wise")},
    )


def test_a_saved_plan_prints_as_its_config_does(run):
    Path("plan.json").write_text(run("config.toml", "--json").out)
    assert run("plan.json").out == run("config.toml").out


def test_criteo_fits_a_laptop_by_its_ssd_and_eight_gpus_by_their_memory(run):
    laptop, gpus = (
        Plan.from_json(run(EXAMPLES / name, "--json").out)
        for name in ("criteo-laptop.toml", "criteo-8-gpus.toml")
    )
    assert laptop.tables[20].input_mb == 2048 * 100 * 8 / 2**20
    assert round(sum(table.rows * table.dim * 4 for table in laptop.tables) / GB) == 97
    assert {shard.tier for shard in laptop.shards if shard.rows == 40_000_000} == {"ssd"}
    assert {shard.tier for shard in laptop.shards if shard.rows < 100_000} == {"device"}
    assert {shard.tier for shard in gpus.shards} == {"device"}
    assert gpus.imbalance < 1.1


def test_fastest_gives_up_even_memory_for_time(run):
    config = (EXAMPLES / "criteo-8-gpus.toml").read_text().replace("hosts = 1", "hosts = 8")
    usual, fastest = (
        Plan.from_json(run("config.toml", "--json", *flags, config=config).out)
        for flags in ([], ["--fastest"])
    )

    def fullest(made):
        return max(stats.device_bytes for stats in made.rank_stats())

    assert fastest.step_ms < usual.step_ms < 1.2 * fastest.step_ms
    assert fullest(usual) * usual.step_ms < fullest(fastest) * fastest.step_ms


def test_all_lists_every_rank(run):
    config = CONFIG.replace("hosts = 2", "hosts = 20")
    assert "\n37 " not in run("config.toml", config=config).out.replace("37 (", "")
    assert run("config.toml", "--all", config=config).out.count("\n37 ") == 2


@pytest.mark.parametrize(
    ("right", "wrong", "wanted"),
    [
        ("device_memory", "device_memroy", "no key 'device_memroy'; did you mean 'device_memory'?"),
        ('"16GB"', '"16GX"', "device_memory is '16GX'"),
        ('"16GB"', "16GB", "line 6"),
        ('"16GB"', '"64KB"', "Table 'user'"),
        ('"5GB/s"', '"40Gb/s"', "not bits"),
        ("[workload]", "[worklod]", "did you mean 'workload'?"),
        ("batch_size = 512", "", "'batch_size' is missing"),
        ('"adam"', '"adma"', "did you mean 'adam'?"),
        ("momentum1_dtype", "momentum_dtype", "[rule]: there is no key 'momentum_dtype'"),
        ("dim = 32", "dims = 32", "table 'item': there is no key 'dims'"),
        ("dim = 32", "dim = 0", "Table 'item': dim is 0"),
        ("dim = 32", 'dim = 32\npooling = "sum"', "both pooling and features"),
        ('\ndtype = "bfloat16"', '\ndtype = "bf16"', "no dtype 'bf16'"),
        ('"row_wise"', '"row-wise"', "table 'user': Constraint: there is no sharding 'row-wise'"),
        ('"row_wise"', '["row_wise"]', "no sharding ['row_wise']"),
        ('"sequence"', '"min"', "no pooling 'min'"),
        ("history = 20", "histroy = 20", "did you mean 'history'?"),
        ("skew = 0.8", 'skew = "high"', "skew of 'item' is 'high'"),
    ],
)
def test_a_mistake_in_the_config_is_named(run, right, wrong, wanted):
    result = run("config.toml", config=CONFIG.replace(right, wrong), code=1)
    assert wanted in result.err
    assert (result.out, result.err.count("\n")) == ("", 1)


def test_unusable_files_are_named(run, monkeypatch):
    assert "absent.toml: No such file" in run("absent.toml", code=1).err
    Path("binary.toml").write_bytes(b"\xff\x00")
    assert "not UTF-8" in run("binary.toml", code=1).err
    assert ".png, .svg, .pdf" in run("config.toml", "--plot", "plan.txt", code=1).err
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install matplotlib" in run("config.toml", "--plot", "plan.png", code=1).err


def test_a_tables_name_stays_text(run):
    config = CONFIG.replace("tables.user", r'tables."[red]$\\x{$\u001b[2J"')
    result = run("config.toml", "--plot", "plan.png", config=config)
    assert r"[red]$\x{$\x1b[2J" in result.out
    assert "\x1b" not in result.out
    assert Path("plan.png").read_bytes().startswith(b"\x89PNG")


def test_the_picture_shows_each_ranks_totals():
    made = Plan.from_json((Path(__file__).parent / "plan-version-1.json").read_text())
    memory, time, host, ssd = draw(made).axes

    def tops(axes):
        return [bar.get_y() + bar.get_height() for bar in axes.containers[-1]]

    ranks = made.rank_stats()
    assert tops(memory) == pytest.approx([stats.total_device_bytes / GB for stats in ranks])
    assert tops(time) == pytest.approx([stats.total_ms for stats in ranks])
    assert [len(tops(host)), len(tops(ssd))] == [2, 2]


def test_the_picture_of_hundreds_of_ranks_has_a_step_for_each():
    made = plan([Table("t", 8, rows=10**6)], SGD, Topology(25, 8, "cuda", "8GB"), Workload(64))
    steps = draw(made).axes[1].patches[-1].get_data().values
    assert steps == pytest.approx([stats.total_ms for stats in made.rank_stats()])


def test_help_does_not_load_torch():
    command = [sys.executable, "-X", "importtime", "-m", "longtail", "plan", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--plot" in result.stdout
    assert "torch" not in result.stderr


def test_the_manuals_config_plans(run):
    manual = (EXAMPLES.parent / "docs" / "planner.md").read_text(encoding="utf-8")
    config = manual.split("```toml\n")[1].split("```")[0]
    made = Plan.from_json(run("config.toml", "--json", config=config).out)
    assert [table.name for table in made.tables] == ["user", "country", "item"]
