import sys

import pytest

from longtail.kernels.cpu import cores


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, sys.maxsize),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/pod/job", {"pod/cpu.max": "300000 100000", "pod/job/cpu.max": "max 100000"}, 3),
        ("0::/job", {"other/cpu.max": "100000 100000"}, sys.maxsize),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/unseen/in/a/container",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, sys.maxsize),
        (None, {}, sys.maxsize),
    ],
)
def test_the_quota_is_the_tightest_of_this_processs_groups(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.quota(tmp_path) == expected


class Machine:
    """Runs kernels of 1 ms on one thread, or in `shared` seconds on a team, by its own clock."""

    def __init__(self):
        self.now, self._contention = 0.0, cores.Contention()

    def monotonic(self):
        return self.now

    def mean_seconds(self, shared, kernels):
        started = self.now
        for _ in range(kernels):
            if self._contention.is_high():
                self.now += 1e-3
            else:
                self.now += shared
                self._contention.record(shared, busy=1e-3)
        return (self.now - started) / kernels


def test_a_team_that_waits_for_a_core_gives_way_to_one_thread_and_comes_back(monkeypatch):
    monkeypatch.setattr(cores, "time", machine := Machine())
    assert machine.mean_seconds(0.5e-3, 1000) == pytest.approx(0.5e-3)
    machine.mean_seconds(20e-3, 1)  # One hiccup changes nothing.
    assert machine.mean_seconds(0.5e-3, 1000) == pytest.approx(0.5e-3)
    assert machine.mean_seconds(8e-3, 10_000) < 1.03e-3
    machine.mean_seconds(0.5e-3, 2000)
    assert machine.mean_seconds(0.5e-3, 1000) == pytest.approx(0.5e-3)
