"""The routes. They take the raw request, so that limits come before any reading or parsing."""

import logging
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from longtail.core.errors import InputError
from longtail.serving.server import bodies
from longtail.serving.server.admission import Admission
from longtail.serving.server.bodies import Refusal
from longtail.serving.server.live import LiveModel, Served
from longtail.serving.server.metrics import ServerMetrics
from longtail.serving.server.settings import ServerSettings

_ROUTES: dict[str, tuple[Any, Any]] = {
    "/v1/predict": (bodies.PredictBody, bodies.ScoresAnswer),
    "/v1/rank": (bodies.RankBody, bodies.ScoresAnswer),
    "/v1/recommend": (bodies.RecommendBody, bodies.ItemsAnswer),
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_LONGEST_DETAIL = 600
_FOR_FILES_ONLY = " To leave out such rows, use --skip-bad-rows."

_log = logging.getLogger(__name__)
_Responder = Callable[[Request], Awaitable[Response]]


class _ShortcutApp(FastAPI):
    """Scoring routes use nothing of FastAPI's layers, which cost more than a small call."""

    shortcuts: dict[str, _Responder]

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope.get("method") == "POST" and (respond := self.shortcuts.get(scope["path"])):
            await (await respond(Request(scope, receive)))(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)


def make_app(live: LiveModel, settings: ServerSettings) -> FastAPI:
    """The caller refreshes `live`."""
    admission, metrics = Admission(settings), ServerMetrics(live)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        admission.close()

    async def no_route(_: Request, error: Any) -> Response:
        detail = f"{error.detail}. POST to {', '.join(_ROUTES)}, or see /docs."
        metrics.count("other", error.status_code, 0, 0)
        return _json(
            bodies.ErrorAnswer(detail, live.served.version), error.status_code, error.headers
        )

    app = _ShortcutApp(
        title="longtail",
        version="1",
        description=f"A body may have {settings.max_body:,} bytes and {settings.max_rows:,} rows, "
        f"and k may be {settings.max_k:,}.",
        lifespan=lifespan,
        redirect_slashes=False,  # which would copy the request's Host into a header
        exception_handlers={404: no_route, 405: no_route},
    )

    def endpoint(route: str, kind: Any) -> _Responder:
        async def respond(request: Request) -> Response:
            started, scores = time.perf_counter(), 0
            try:
                admission.check_token(request)
                content = await admission.body(request)
                response, scores = await admission.in_turn(
                    lambda: _answer(live.served, kind, content, settings), len(content)
                )
            except Refusal as refusal:
                response = _refusal(refusal, live.served)
            metrics.count(route, response.status_code, time.perf_counter() - started, scores)
            return response

        return respond

    secured: dict[str, Any] = {"security": [{"token": []}]} if settings.token else {}
    app.shortcuts = {route: endpoint(route, kind) for route, (kind, _) in _ROUTES.items()}
    for route, (kind, answer) in _ROUTES.items():
        app.post(
            route,
            name=route.removeprefix("/v1/"),
            description=kind.__doc__,
            responses={200: _described(answer), "default": _described(bodies.ErrorAnswer)},
            openapi_extra={"requestBody": {"required": True, **_described(kind)}, **secured},
        )(app.shortcuts[route])

    @app.get("/healthz", responses={200: _described(bodies.HealthAnswer)})
    async def health() -> Response:
        """Needs no token, and never waits for scoring."""
        return _json(bodies.HealthAnswer("ok", live.served.version, live.is_stale))

    @app.get("/metrics", name="metrics", response_class=Response, openapi_extra=secured)
    async def figures(request: Request) -> Response:
        """In Prometheus's text format."""
        try:
            admission.check_token(request)
        except Refusal as refusal:
            return _refusal(refusal, live.served)
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    if settings.token:
        schemes = {"token": {"type": "http", "scheme": "bearer"}}
        app.openapi().setdefault("components", {})["securitySchemes"] = schemes
    return app


def _answer(
    served: Served, kind: Any, content: bytes, limits: ServerSettings
) -> tuple[Response, int]:
    """And how many scores it has."""
    try:
        answer = bodies.decoded(content, kind).answer(served.predictor, served.version, limits)
        return _json(answer), len(answer.scores)
    except InputError as error:
        return _refusal(error, served), 0
    except Exception as error:  # Its text is left out of the log, as it may quote the request.
        place = traceback.extract_tb(error.__traceback__)[-1]
        _log.error("Error: %s at %s:%s.", type(error).__name__, place.filename, place.lineno)
        return _refusal(Refusal(500, "The model failed. See the server's log."), served), 0


def _refusal(error: InputError, served: Served) -> Response:
    status = error.status if isinstance(error, Refusal) else 422
    detail = str(error).removesuffix(_FOR_FILES_ONLY).replace(str(served.folder), "the model")
    if len(detail) > _LONGEST_DETAIL:
        detail = f"{detail[: _LONGEST_DETAIL // 2]}...{detail[-_LONGEST_DETAIL // 2 :]}"
    return _json(bodies.ErrorAnswer(detail, served.version), status, _HEADERS.get(status))


def _json(answer: msgspec.Struct, status: int = 200, headers: Any = None) -> Response:
    return Response(msgspec.json.encode(answer), status, headers, "application/json")


def _described(kind: Any) -> dict[str, Any]:
    (schema,) = msgspec.json.schema_components([kind])[1].values()
    return {"description": kind.__doc__, "content": {"application/json": {"schema": schema}}}
