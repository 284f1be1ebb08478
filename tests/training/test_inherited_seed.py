"""An update takes the seed of its run only if it is given none."""

from longtail.training import Config, train
from longtail.training.inheriting import inherited


def test_a_seed_of_zero_wins_over_that_of_the_run(tmp_path):
    log, run = tmp_path / "log.csv", str(tmp_path / "run")
    log.write_text("user,click\n" + "".join(f"u{n % 7},{n % 2}\n" for n in range(200)))
    train(Config(files=(str(log),), label="click", epochs=1, seed=5, out=run))
    assert inherited(Config(init=run)).seed == 5
    assert inherited(Config(init=run, seed=0)).seed == 0
    assert type(Config(label="click").seed) is int
