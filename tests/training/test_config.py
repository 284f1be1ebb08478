import inspect
from dataclasses import fields, replace

import pytest

from longtail import rules
from longtail.cli.commands import train
from longtail.core.errors import InputError
from longtail.training.config import RULES, Config


def test_every_setting_is_a_flag_and_every_rule_a_choice():
    flags = set(inspect.signature(train).parameters) - {"config", "json", "overwrite", "resume"}
    assert flags == {field.name for field in fields(Config)}
    assert set(RULES) == set(rules.BY_NAME)


def test_toml_round_trips_any_text(tmp_path):
    odd = 'a "b" \\ \n\x7f\x1b é 😀'
    config = Config(files=[tmp_path / "a"], out="run", label=odd, sparse=[odd], lr=1e-7, header=0)
    (tmp_path / "a.toml").write_text(config.to_toml(), "utf-8")
    assert Config.load(tmp_path / "a.toml") == replace(config, out=None)


def test_paths_are_relative_to_the_file_and_overrides_win(tmp_path):
    (tmp_path / "a.toml").write_text('files = "day_*"\nbatch-size = 8\ndim = 4\npositive = 1\n')
    expected = Config(files=[tmp_path / "day_*"], batch_size=8, dim=2, positive="1")
    assert Config.load(tmp_path / "a.toml", dim=2) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "did you mean 'epochs'"),
        ('dim = "wide"', "--dim must be a whole number"),
        ("dim = true", "--dim must be a whole number"),
        ("files = [1]", "--files must be text"),
        ("valid_fraction = 1", "from 0 to below 1"),
        ("label = click", "is not TOML"),
    ],
)
def test_a_bad_config_is_refused(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        Config.load(tmp_path / "a.toml")
