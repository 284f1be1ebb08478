"""The server: its routes and updates in this process, and its signals in real ones."""

import asyncio
import http.client
import json
import logging
import shutil
import signal
import socket
import threading
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient

from longtail.runs import mapped
from longtail.serving import Predictor, apply
from longtail.serving.server import admission
from longtail.serving.server.app import make_app
from longtail.serving.server.live import LiveModel
from longtail.serving.server.running import open_warning
from longtail.serving.server.settings import ServerSettings
from longtail.training import Config, export, train

TOKEN = "s3cret-word"
RANK = {"context": {"user": "u1", "price": 2}, "candidates": [3, "4", 99]}
ROWS = [RANK["context"] | {"item": own} for own in RANK["candidates"]]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("serve"), np.random.default_rng(0)
    user, item = rng.integers(20, size=400), rng.integers(30, size=400)
    log = {"user": [f"u{own}" for own in user], "item": item, "price": rng.exponential(size=400)}
    pd.DataFrame(log | {"click": item % 2, "like": user % 2}).to_csv(
        folder / "log.csv", index=False
    )
    pd.DataFrame({"item": range(30), "shop": list("abc") * 10}).to_csv(
        folder / "items.csv", index=False
    )
    scoring = {"label": "click", "ignore": ["like"], "sparse": ["item"]}
    settings = {
        "first": scoring,
        "second": scoring | {"seed": 1},
        "labels": {"label": ["click", "like"], "sparse": ["item"], "join": [folder / "items.csv"]},
        "lists": {"user": "user", "item": "item"},
    }
    for name, own in settings.items():
        train(Config(files=[folder / "log.csv"], out=folder / name, epochs=1, **own))
    return SimpleNamespace(**{name: folder / name for name in settings})


@pytest.fixture
def served(monkeypatch):
    monkeypatch.setattr(logging.getLogger("longtail.serving.server"), "propagate", True)
    with ExitStack() as stack:

        def client(folder, **given):
            settings = ServerSettings(folder=folder, **given)
            live = LiveModel(settings)
            own = stack.enter_context(TestClient(make_app(live, settings)))
            own.live = live
            return own

        yield client


def answer_of(run):
    predictor = Predictor(run)
    return {"scores": predictor.rank(**RANK).tolist(), "model_version": predictor.run.model_version}


def test_the_routes_give_the_predictors_scores_and_its_version(served, runs):
    client, expected = served(runs.first), answer_of(runs.first)
    columns = {name: [row[name] for row in ROWS] for name in ROWS[0]}
    assert client.post("/v1/rank", json=RANK).json() == expected
    assert client.post("/v1/predict", json={"rows": ROWS}).json() == expected
    assert client.post("/v1/predict", json={"rows": columns}).json() == expected
    assert client.post("/v1/predict", json={"rows": []}).json()["scores"] == []
    strangers = client.post("/v1/predict", json={"rows": [ROWS[0] | {"user": "U1"}] * 30}).json()
    assert "'user' has almost no id" in strangers["warnings"][0]


def test_several_labels_are_named_and_newer_joined_rows_are_used(served, runs, tmp_path):
    (tmp_path / "newer.csv").write_text("item,shop\n3,c\n")
    answer = served(runs.labels, join=(str(tmp_path / "newer.csv"),)).post("/v1/rank", json=RANK)
    rows = [row | {"shop": shop} for row, shop in zip(ROWS, ["c", "b", None], strict=True)]
    assert answer.json()["labels"] == ["click", "like"]
    assert answer.json()["scores"] == Predictor(runs.labels).predict(rows).tolist()


def test_lists_are_the_predictors(served, runs):
    client, predictor = served(runs.lists, max_k=5, max_rows=4), Predictor(runs.lists)
    for body, popular in [
        ({"user": "u1"}, False),
        ({"user": "new"}, True),
        ({"history": []}, True),
        ({"user": "new", "history": [1, "2"], "items": [2, 5, 6], "keep_seen": True}, False),
    ]:
        expected = vars(predictor.recommend(k=3, **body))
        answer = client.post("/v1/recommend", json=body | {"k": 3}).json()
        assert answer == expected | {"model_version": predictor.run.model_version}
        assert (len(answer["items"]), answer["popular"]) == (3, popular)
    for body, status, words in [
        ({"k": 3}, 422, "Give user, history or both"),
        ({"user": "u1", "k": 6}, 422, "k is over the limit of 5"),
        ({"user": "u1", "k": 0}, 422, "$.k"),
        ({"user": ["u1"], "k": 1}, 422, "$.user"),
        ({"history": [1, ""], "k": 1}, 422, "row 2, column 'history'"),
        ({"history": [1] * 5, "k": 1}, 413, "history has 5 entries"),
    ]:
        answer = client.post("/v1/recommend", json=body)
        assert (answer.status_code, words in answer.json()["detail"]) == (status, True), answer.text
    assert "Use /v1/recommend" in client.post("/v1/rank", json=RANK).json()["detail"]


def test_a_bad_request_is_told_its_field_in_few_words(served, runs, caplog):
    client, long = served(runs.first, max_rows=3, max_body=100_000), "x\x1b" * 5000
    for route, body, status, words in [
        ("predict", b"", 400, "not JSON"),
        ("predict", b'{"rows": [{"user": "\xff"}]}', 400, "not JSON"),
        ("predict", b'{"rows": ' + b"[" * 90_000, 400, "nested too deeply"),
        ("predict", b'{"rows": [{}, {"price": NaN}]}', 422, "rows[1].price"),
        ("rank", b'{"context": {"price": -1e999}, "candidates": []}', 422, "context.price"),
        ("predict", [], 422, "Expected `object`"),
        ("predict", {}, 422, "`rows`"),
        ("predict", {"rows": 3}, 422, "$.rows"),
        ("predict", {"rows": [3]}, 422, "rows, row 1: 3 is not a record"),
        ("predict", {"rows": [{"user": "u1", "item": 1}]}, 422, "rows has no column 'price'"),
        ("predict", {"rows": ROWS, long: 1}, 422, "unknown field"),
        ("predict", {"rows": [ROWS[0] | {"price": long}]}, 422, "row 1, column 'price'"),
        ("predict", {"rows": [ROWS[0] | {"item": {"a": 1}}]}, 422, "row 1, column 'item'"),
        ("predict", {"rows": ROWS * 2}, 413, "rows has 6 entries, over the limit of 3"),
        ("rank", RANK | {"candidates": {"item": [1] * 4}}, 413, "candidates has 4 entries"),
        ("rank", RANK | {"candidates": ROWS}, 422, "'user' is in both"),
        ("rank", b" " * 100_001, 413, "limit of 100,000 bytes"),
        ("recommend", {"user": "u1"}, 400, "Use /v1/rank"),
        ("other", {}, 404, "/v1/predict"),
    ]:
        content = body if isinstance(body, bytes) else json.dumps(body)
        answer = client.post(f"/v1/{route}", content=content)
        assert (answer.status_code, words in answer.json()["detail"]) == (status, True), answer.text
        assert len(answer.json()["detail"]) < 700
        assert answer.json()["model_version"] == client.live.served.version
    counts = client.get("/metrics").text
    assert 'longtail_requests_total{route="/v1/rank",status="413"} 2.0' in counts
    assert "/v1/other" not in counts
    assert not [record for record in caplog.records if record.name.startswith("longtail")]


def test_the_token_guards_all_but_health_and_the_description(served, runs):
    client = served(runs.first, token=TOKEN)
    for header in (b"", b"Bearer", b"Bearer \xff", TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN}x"):
        for method, path in ("POST", "/v1/rank"), ("GET", "/metrics"):
            answer = client.request(method, path, json=RANK, headers={"Authorization": header})
            assert (answer.status_code, answer.headers["www-authenticate"]) == (401, "Bearer")
    assert client.post(
        "/v1/rank", json=RANK, headers={"Authorization": f"bearer {TOKEN}"}
    ).is_success
    assert all(client.get(path).is_success for path in ("/healthz", "/docs"))
    described = client.get("/openapi.json").json()
    rank = described["paths"]["/v1/rank"]["post"]
    assert rank["requestBody"]["content"]["application/json"]["schema"]["required"] == list(RANK)
    assert list(rank["security"][0]) == list(described["components"]["securitySchemes"])


async def status_of(app, receive, headers=()):
    """Of a request whose body comes as `receive` gives it."""
    sent = asyncio.Queue()
    scope = {"type": "http", "method": "POST", "path": "/v1/rank", "query_string": b""}
    await app(scope | {"headers": list(headers)}, receive, sent.put)
    return sent.get_nowait()["status"]


def test_a_body_is_read_no_further_than_its_limits(served, runs, monkeypatch):
    app, reads = served(runs.first, max_body=1000).app, []

    async def endless():
        reads.append(1)
        return {"type": "http.request", "body": b" " * 300, "more_body": True}

    assert asyncio.run(status_of(app, endless, [(b"content-length", b"1001")])) == 413
    assert not reads
    assert (asyncio.run(status_of(app, endless)), len(reads)) == (413, 4)
    monkeypatch.setattr(admission, "SECONDS_FOR_A_BODY", 0.01)
    assert asyncio.run(status_of(app, lambda: asyncio.sleep(60))) == 408


def test_overload_is_refused_while_the_model_is_still_busy(served, runs):
    client, is_free = served(runs.first, max_queue=2), threading.Event()
    predictor = client.live.served.predictor
    score = predictor.scores_and_doubts
    predictor.scores_and_doubts = lambda *given: is_free.wait(60) and score(*given)

    async def whole():
        return {"type": "http.request", "body": json.dumps(RANK).encode()}

    async def burst():
        statuses = []
        for done in asyncio.as_completed([status_of(client.app, whole) for _ in range(5)]):
            statuses.append(await done)
            if len(statuses) == 3:
                is_free.set()
        return statuses

    assert asyncio.run(burst()) == [503, 503, 503, 200, 200]
    assert client.post("/v1/rank", json=RANK).is_success


def by_delta(run, live):
    export(run, live.with_name("delta"), since=live, overwrite=True)
    apply(live.with_name("delta"), live)


def by_export(run, live):
    export(run, live, overwrite=True)


def by_a_new_folder(run, live):
    shutil.rmtree(live)
    export(run, live)


def by_a_link(run, live):
    shutil.rmtree(live, ignore_errors=True)
    live.with_name("next").symlink_to(run)
    live.with_name("next").replace(live)


@pytest.mark.parametrize("update", [by_delta, by_export, by_a_new_folder, by_a_link])
def test_a_new_model_is_taken_up(served, runs, tmp_path, update):
    export(runs.first, live := tmp_path / "live")
    client = served(live)
    for run in (runs.second, runs.first):
        before = client.post("/v1/rank", json=RANK).json()
        update(run, live)
        assert client.post("/v1/rank", json=RANK).json() == before != answer_of(run)
        client.live.refresh()
        assert client.post("/v1/rank", json=RANK).json() == answer_of(run)


@pytest.mark.parametrize("name", ["f0.safetensors", "dense.safetensors", "run.json"])
def test_a_damaged_model_is_reported_once_and_taken_up_when_mended(
    served, runs, tmp_path, caplog, monkeypatch, name
):
    monkeypatch.setattr(mapped, "BYTES_ON_OPENING", 0)  # as if its tables were large
    export(runs.first, live := tmp_path / "live")
    client = served(live)
    shutil.rmtree(live)
    shutil.copytree(runs.second, live, ignore=shutil.ignore_patterns("checkpoint"))
    (file,) = live.rglob(name)
    whole = file.read_bytes()
    file.write_bytes(whole[:-2] + bytes([whole[-2] ^ 1]) + whole[-1:])
    for _ in range(4):
        client.live.refresh()
    assert caplog.text.count("is damaged") == 1
    assert client.post("/v1/rank", json=RANK).json() == answer_of(runs.first)
    assert client.get("/healthz").json()["stale"]
    assert "longtail_model_stale 1.0" in client.get("/metrics").text
    file.with_name("mended").write_bytes(whole)
    file.with_name("mended").replace(file)
    client.live.refresh()
    assert client.post("/v1/rank", json=RANK).json() == answer_of(runs.second)
    assert not client.get("/healthz").json()["stale"]


def test_the_command_refuses_what_it_cannot_serve(longtail, runs, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert (
            "Give another --host or --port"
            in longtail("serve", runs.first, "--port", port, code=1).err
        )
    assert "--max-body" in longtail("serve", runs.first, "--max-body", 0, code=1).err
    monkeypatch.setenv("LONGTAIL_TOKEN", "")
    assert "LONGTAIL_TOKEN is empty" in longtail("serve", runs.first, code=1).err
    monkeypatch.setattr("longtail.cli.serve.find_spec", lambda name: name != "uvicorn")
    assert "pip install 'longtail[serve]'" in longtail("serve", runs.first, code=1).err


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "0.0.0.0", "::", "10.1.2.3"])
def test_it_warns_when_open_to_a_network_without_a_token(host):
    assert open_warning(host, TOKEN) is None
    assert (open_warning(host, None) is None) == (host in ("127.0.0.1", "::1"))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_real_server_takes_up_a_model_and_finishes_its_requests(start, runs, tmp_path, workers):
    export(runs.first, live := tmp_path / "live")
    server = start("serve", live, "--port", 0, "--workers", workers, LONGTAIL_TOKEN=TOKEN)
    host, port = server.stdout.readline().split("//")[1].split(":")
    assert host == "127.0.0.1"
    body, headers = json.dumps(RANK).encode(), {"Authorization": f"Bearer {TOKEN}"}

    def connected():
        return closing(http.client.HTTPConnection(host, int(port), timeout=60))

    def asked(connection, method="POST", path="/v1/rank"):
        connection.request(method, path, body, headers)
        return connection.getresponse().read()

    old, new, deadline = answer_of(runs.first), answer_of(runs.second), time.monotonic() + 60
    with connected() as connection:
        answers = [json.loads(asked(connection))]
        by_delta(runs.second, live)
        while answers[-1] == old and time.monotonic() < deadline:
            answers.append(json.loads(asked(connection)))
        assert (answers[0], answers[-1]) == (old, new)
        for _ in range(6):  # of any worker
            with connected() as other:
                counts = asked(other, "GET", "/metrics").decode()
            assert f'{{route="/v1/rank",status="200"}} {len(answers)}.0' in counts
        with socket.create_connection((host, int(port)), timeout=60) as other:
            other.sendall(b"GET /healthz HTTP/1.1\r\nX-Long: ".ljust((64 << 10) + 1, b"a"))
            assert other.recv(100).startswith(b"HTTP/1.1 400")

        connection.putrequest("POST", "/v1/rank")
        for header in (headers | {"Content-Length": len(body), "Expect": "100-continue"}).items():
            connection.putheader(*header)
        connection.endheaders()
        assert connection.sock.recv(100).startswith(b"HTTP/1.1 100")  # so the request has begun
        server.send_signal(signal.SIGTERM)
        time.sleep(0.5 * workers)
        connection.send(body)
        assert json.loads(connection.getresponse().read()) == new
    _, log = server.communicate(timeout=60)
    assert server.returncode == 0
    assert f"Now serving model {new['model_version']}." in log
    assert TOKEN not in log
    assert "Traceback" not in log
