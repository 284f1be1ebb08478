"""The manual's week in production, command by command."""

import json
import re
import shlex
import shutil
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pyarrow.parquet as pq

from longtail.serving import Predictor
from tests.cli.days import write_clicks

PAGE = Path(__file__).parents[2] / "docs" / "production.md"


def write_week():
    for at, day in enumerate(["history", "tuesday", "wednesday", "thursday", "friday", "saturday"]):
        extra = {"campaign": [1] * 48} if day == "thursday" else {}
        write_clicks(f"{day}.parquet", 4 * at + np.arange(48) % 16, **extra)
    for name, items in {
        "items": range(25),
        "new_items": range(25, 30),
        "all_items": range(30),
    }.items():
        Path(f"{name}.csv").write_text("item_id,kind\n" + "".join(f"{n},k{n % 4}\n" for n in items))


def test_the_week_runs_and_the_server_follows_it(longtail, start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_week()
    script = "".join(re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.S)).replace("\\\n", "")
    url, versions = None, []

    def ask(route, body=None):
        with build_opener(ProxyHandler({})).open(url + route, body and body.encode(), 30) as answer:
            return json.load(answer)

    for program, *words in map(shlex.split, script.splitlines()):
        if program == "rm":
            list(map(shutil.rmtree, words[1:]))
        elif program == "curl":
            assert (
                ask(words[0].removeprefix("localhost:8000"), *words[2:])["model_version"]
                == versions[-1]
            )
        elif words[-1] == "&":  # on a free port
            server = start(*("0" if own == "8000" else own for own in words[:-1]), "--json")
            url = next(
                found[0] for line in server.stdout if (found := re.search(r"http://[\d.:]+", line))
            )
        else:
            longtail(*words)
        if program == "longtail" and words[0] in ("export", "apply") and "--since" not in words:
            versions.append(Predictor("live").run.model_version)
            deadline = time.monotonic() + 60
            while url and ask("/healthz")["model_version"] != versions[-1]:
                assert time.monotonic() < deadline
                time.sleep(0.02)
    assert len(versions) == 7
    assert versions[4] == versions[2]  # rolled back
    assert len(set(versions)) == 6
    assert set(pq.read_table("top.parquet")["user_id"].to_pylist()) == set(range(20))
