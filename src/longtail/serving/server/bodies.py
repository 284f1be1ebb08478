"""What requests and answers hold, as JSON. OpenAPI's pages are made from these."""

import json
import math
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from longtail.core.errors import InputError
from longtail.data.formats.names import quoted
from longtail.serving.predictor import Predictor
from longtail.serving.server.settings import ServerSettings

MOST_SHARED_CELLS = 20_000_000  # a context's ids and characters, times the candidates

_ID = int | str
_Version = Annotated[str, Meta(description="Of the one model that gave all of this answer.")]


class Refusal(InputError):
    """Of a request, with its HTTP status."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class ScoresAnswer(Struct, omit_defaults=True):
    """A score for each row, in order. With several labels, each row has a list."""

    scores: list[float | list[float]]
    model_version: _Version
    labels: Annotated[list[str], Meta(description="In the scores' order, if several.")] = []
    warnings: Annotated[list[str], Meta(description="Of ids that may be misspelt.")] = []


class ItemsAnswer(Struct):
    """The best items first."""

    items: list[_ID]
    scores: list[float]
    popular: Annotated[bool, Meta(description="Whether no history was known, so all get these.")]
    model_version: _Version


class ErrorAnswer(Struct):
    """What was wrong, and in which field."""

    detail: str
    model_version: str


class HealthAnswer(Struct):
    """`stale` means that the folder holds a newer model, which cannot be used."""

    status: str
    model_version: str
    stale: bool


class PredictBody(Struct, forbid_unknown_fields=True):
    """Scores rows."""

    rows: Annotated[
        list[Any] | dict[str, list[Any]],
        Meta(
            description="Records, or a list for each column. null is a missing value.",
            examples=[[{"user": "ann", "item": 31}, {"user": "bob", "item": 7}]],
        ),
    ]

    def answer(self, predictor: Predictor, version: str, limits: ServerSettings) -> ScoresAnswer:
        _count(self.rows, "rows", limits)
        if isinstance(self.rows, list) and self.rows and not isinstance(self.rows[0], dict):
            raise Refusal(422, f"rows, row 1: {quoted(self.rows[0])} is not a record.")
        return _scored(predictor, version, None, self.rows, "rows")


class RankBody(Struct, forbid_unknown_fields=True):
    """Scores candidates in one context."""

    context: Annotated[
        dict[str, Any],
        Meta(description="The columns that all candidates share.", examples=[{"user": "ann"}]),
    ]
    candidates: Annotated[
        list[Any] | dict[str, list[Any]],
        Meta(
            description="The other columns, as `rows`; or plain ids, if there is only one other.",
            examples=[[{"item": 31}, {"item": 7}], [31, 7]],
        ),
    ]

    def answer(self, predictor: Predictor, version: str, limits: ServerSettings) -> ScoresAnswer:
        size = sum(len(own) for own in self.context.values() if isinstance(own, list | str))
        if size * _count(self.candidates, "candidates", limits) > MOST_SHARED_CELLS:
            raise Refusal(
                413,
                f"context has {size:,} ids and characters. Times the candidates, that is over the "
                f"limit of {MOST_SHARED_CELLS:,}. Send fewer of either.",
            )
        return _scored(predictor, version, self.context, self.candidates, "candidates")


class RecommendBody(Struct, forbid_unknown_fields=True):
    """Lists the best items for a user, a history, or both."""

    user: Annotated[_ID | None, Meta(examples=["ann"])] = None
    history: Annotated[
        list[_ID] | None, Meta(description="Items met since training, with the latest last.")
    ] = None
    k: Annotated[int, Meta(ge=1, description="The length of the list.")] = 10
    items: Annotated[list[_ID] | None, Meta(description="The only ones that may be listed.")] = None
    keep_seen: Annotated[
        bool | None, Meta(description="Whether items that were met may be. Default: as trained.")
    ] = None

    def answer(self, predictor: Predictor, version: str, limits: ServerSettings) -> ItemsAnswer:
        if not predictor.run.schema.events:
            raise Refusal(400, "This model scores rows for a label. Use /v1/rank or /v1/predict.")
        if self.user is None and self.history is None:
            raise Refusal(422, "Give user, history or both. An empty history gives popular items.")
        if self.k > limits.max_k:
            raise Refusal(422, f"k is over the limit of {limits.max_k:,}. Ask for fewer items.")
        for name in ("history", "items"):
            _count(getattr(self, name) or [], name, limits)
        found = predictor.recommend(
            self.user, self.k, history=self.history, items=self.items, keep_seen=self.keep_seen
        )
        return ItemsAnswer(found.items, found.scores, found.popular, version)


Body = TypeVar("Body", PredictBody, RankBody, RecommendBody)


def decoded(content: bytes, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(content, type=kind)
    except RecursionError:
        raise Refusal(400, "The body is nested too deeply. Send flat records.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        if (field := _first_infinite(content)) is not None:
            remedy = "Send null for a missing value."
            raise Refusal(422, f"{quoted(field)} is not a finite number. {remedy}") from None
        if isinstance(error, msgspec.ValidationError):
            raise Refusal(422, f"{error}.") from None
        raise Refusal(400, f"The body is not JSON: {error}.") from None


def _first_infinite(content: bytes) -> str | None:
    """Its path. Python writes NaN, which is no JSON, and the decoder then names only a byte."""
    found: list[float] = []

    def number(text: str) -> float:
        if not math.isfinite(value := float(text)):
            found.append(value)
        return value

    def path(value: Any) -> list[Any] | None:
        if not isinstance(value, dict | list):
            return [] if value is found[0] else None
        for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
            if (rest := path(inner)) is not None:
                return [step, *rest]
        return None

    with suppress(ValueError, RecursionError):
        parsed = json.loads(content, parse_float=number, parse_constant=number)
        if found and (steps := path(parsed)):
            parts = (f"[{own}]" if isinstance(own, int) else f".{own}" for own in steps)
            return "".join(parts).removeprefix(".")
    return None


def _count(table: list[Any] | dict[str, list[Any]], name: str, limits: ServerSettings) -> int:
    rows = len(table) if isinstance(table, list) else max(map(len, table.values()), default=0)
    if rows > limits.max_rows:
        raise Refusal(
            413, f"{name} has {rows:,} entries, over the limit of {limits.max_rows:,}. Send fewer."
        )
    return rows


def _scored(
    predictor: Predictor, version: str, context: Any, table: Any, name: str
) -> ScoresAnswer:
    if not (labels := predictor.run.schema.labels):
        raise Refusal(400, "This model recommends, and has no label. Use /v1/recommend.")
    scores, doubts = predictor.scores_and_doubts(context, table, name)
    names = [label.name for label in labels] if labels[1:] else []
    return ScoresAnswer(scores.tolist(), version, names, doubts)
