"""Scores rows with a saved run or export, reading table rows from disk as they are needed."""

import warnings
from collections.abc import Container, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from longtail.core.devices import usable_device
from longtail.core.disk import as_path
from longtail.core.errors import InputError
from longtail.core.progress import Progress
from longtail.data.feed.batches import Batcher
from longtail.data.formats.names import quoted
from longtail.data.formats.raw import Mask, are_nearly_all, unmatched_note
from longtail.data.schema.call_values import CallReader
from longtail.data.schema.calls import CallMatcher
from longtail.data.schema.columns import Join
from longtail.data.schema.joined import JoinedRows
from longtail.data.schema.rows import EncodedRows
from longtail.data.schema.side_files import SideFiles, with_newer_rows
from longtail.data.schema.values import Values
from longtail.runs.mapped import open_network
from longtail.runs.run import Run, using_run
from longtail.runs.side_rows import open_side_rows
from longtail.runs.verifying import check_tables
from longtail.serving.fused import FusedDeepFM
from longtail.serving.recommender import Recommendations, Recommender

_MOST_ROWS, _MOST_WORDS = 4096, 1 << 19  # in a batch, since each id's row is copied
ROWS_TO_JUDGE, _MOST_ROWS_JUDGED = 20, 1024


class Predictor:
    """A trained model. It never writes to its folder, and threads may share it.

    scores = Predictor("runs/clicks").predict(frame)

    Args:
        model: `module:Class`, if the run was trained with a network of the user's own.
        join: Newer rows for the run's joins: a `FILE[:KEY]` or a table, or a list of them.
        device: Where the network and exact search run. The tables stay mapped on the host.
    """

    def __init__(
        self,
        folder: str | Path,
        model: str | None = None,
        *,
        join: Any = (),
        device: torch.device | str = "cpu",
    ) -> None:
        self.device = usable_device(device, "Predictor")
        if self.device == torch.device("cuda"):  # Each thread has a current GPU of its own.
            self.device = torch.device("cuda", torch.cuda.current_device())
        using_run(as_path(folder), partial(self._open, model, join))

    def _open(self, model: str | None, join: Any, run: Run, weights: Path) -> None:
        self.run = run
        self._network, self._tables = open_network(self.run, weights, model, self.device)
        self.weights, self._model = weights.absolute(), model
        self._join = (
            list(join) if isinstance(join, list | tuple) else [] if join is None else [join]
        )
        newer = list(map(SideFiles.of, self._join))
        self.joined = with_newer_rows(open_side_rows(self.run, weights), newer, Progress())
        self._early_rows: list[EncodedRows] | None = []
        self._batcher = Batcher(self.run.schema, self.run.design.buckets)
        self._recommender = self._with_rows(self.joined, newer) if self.run.schema.events else None
        self._matcher, self._reader = CallMatcher(self.joined), CallReader(self.joined)
        is_fused = self.device.type == "cpu" and FusedDeepFM.suits(self._network)
        self._fused = FusedDeepFM(self._network, self._tables) if is_fused else None
        labels = len(self.run.schema.labels)
        self._no_rows = np.empty((0, labels) if labels > 1 else 0)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, or another process, maps the folder again."""
        return partial(type(self), join=self._join, device=self.device), (
            self.weights.parent,
            self._model,
        )

    def recommend(
        self,
        user: Any = None,
        k: int = 10,
        *,
        history: Any = None,
        items: Any = None,
        keep_seen: bool | None = None,
        approximate: bool = False,
    ) -> Recommendations:
        """The best `k` items for a user's id, or for a list of items' ids with the latest last.

        Args:
            history: Items that the user has met since training, or all of an unknown user's.
            items: The only ones that may be listed.
            keep_seen: Whether items that the user has met may be. The default is as in training.
            approximate: Search an index, which the first such call builds.
        """
        return self.recommender((), Progress()).recommend(
            user, k, history, items, keep_seen, approximate
        )

    def recommender(self, newer: Sequence[SideFiles], progress: Progress) -> Recommender:
        if self._recommender and not newer:
            return self._recommender
        return self._with_rows(with_newer_rows(self.joined, newer, progress), newer)

    def _with_rows(self, joined: JoinedRows, newer: Sequence[SideFiles]) -> Recommender:
        return Recommender(self.run, self.weights, self._network, self._tables, joined, newer)

    def predict(self, table: Any) -> NDArray[np.float64]:
        """A score for each row of an Arrow table, a data frame, a dict of columns, or records.

        A score is the probability of the positive class, or the predicted label of a regression.
        With several labels the result is `[rows, labels]`, in the order of `run.schema.labels`.
        It warns if training saw almost none of a column's ids, or if a join matches almost no row.
        """
        return _warning(*self.scores_and_doubts(None, table, "the table"))

    def rank(self, context: Any, candidates: Any) -> NDArray[np.float64]:
        """A score for each candidate, in their order: `predict`'s for it beside the context.

        best = np.argsort(-predictor.rank({"user": "ann"}, [31, 7, 12]))

        Args:
            context: One record, with the columns that all the candidates share.
            candidates: The other columns, as `predict` takes them, or a list of ids if there is
                only one other.
        """
        context = {} if context is None else context
        return _warning(*self.scores_and_doubts(context, candidates, "candidates"))

    def scores_and_doubts(
        self, context: Any, table: Any, origin: str
    ) -> tuple[NDArray[np.float64], list[str]]:
        """As `rank`, or with no context `predict`, but for the warnings. Errors name `origin`."""
        task, call = self.run.task, self._matcher.call(context, table, origin)
        if call is None or not call.rows:
            return self._no_rows.copy(), []
        parts: list[NDArray[np.floating[Any]]] = []
        matches, doubts = [], list[str]()
        # One user, or one list of new items, proves nothing. So `rank` judges only its first rows.
        judges = self._early_rows is not None or (context is None and call.rows >= ROWS_TO_JUDGE)
        among = None if context is None else call.own
        for values, matched in self._reader.read(call):
            if judges and not parts:
                doubts = self.doubts(self._reader.encoded(values), among)
                if context is not None and call.rows >= ROWS_TO_JUDGE:
                    self._early_rows = None
            parts.append(self._outputs_of(values))
            matches.append(matched)
        if judges:
            doubts += _unmatched(matches, among, self.run.schema.joins)
        outputs = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return task.scores(self._finite(task.linked(outputs))), doubts

    def scores(self, rows: EncodedRows) -> NDArray[np.float64]:
        return self.run.task.scores(self.outputs(rows))

    def outputs(self, rows: EncodedRows) -> NDArray[np.float64]:
        """As the task links them."""
        outputs = (
            self._fused.outputs(Values(*rows.unpack())) if self._fused else self._forward(rows)
        )
        return self._finite(self.run.task.linked(outputs))

    def _outputs_of(self, values: Values) -> NDArray[np.floating[Any]]:
        if self._fused:
            return self._fused.outputs(values)
        return self._forward(self._reader.encoded(values))

    @torch.no_grad()
    def _forward(self, rows: EncodedRows) -> NDArray[np.float64]:
        size = min(_MOST_ROWS, _MOST_WORDS * len(rows) // max(len(rows.words), 1) + 1)
        batches = map(self._network.prepare, self._batcher.batches([rows], size))
        outputs = [self._network(self._tables, batch.to(self.device)) for batch in batches]
        if len(outputs) > 1:  # A GPU is waited for once.
            outputs = [torch.cat(outputs)]
        return np.concatenate([self._no_rows, *(own.cpu().numpy() for own in outputs)])

    def _finite(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        if not np.isfinite(values).all():
            raise InputError(
                f"A score is not finite. Either {self.weights.parent} is damaged, which `longtail "
                "inspect --verify` checks, or a row has a value far larger than any in training."
            )
        return values

    def check_tables(self, most_bytes: int) -> int:
        """Against their checksums, the smallest first. Returns how many did not fit the limit."""
        return check_tables(self.run, self.weights, most_bytes)

    def doubts(self, rows: EncodedRows, among: Container[str] | None = None) -> list[str]:
        """New ids are harmless, but a column with nothing else is more likely spelt in another way.

        A few rows prove nothing. So the first small calls are judged together, and no later ones.
        """
        if len(rows) < ROWS_TO_JUDGE:
            if (early := self._early_rows) is None or not len(rows):
                return []
            early.append(rows)
            if sum(map(len, early)) < ROWS_TO_JUDGE:
                return []
            self._early_rows, rows = None, EncodedRows.joined(early.copy())
        shares = self.unknown_shares(rows[:: 1 + len(rows) // _MOST_ROWS_JUDGED])
        return [
            f"column {quoted(name)} has almost no id that training saw, in its first rows. "
            "Unless they are new, spell them as the training files do."
            for name, share in shares.items()
            if share > 0.99 and (among is None or name in among)
        ]

    def unknown_shares(self, rows: EncodedRows) -> dict[str, float]:
        """For each column, the share of these rows' ids that its table has no row for."""
        values, offsets, _ = rows.bags()
        shares: dict[str, float] = {}
        tables = {own: name for name, table in self.run.tables.items() for own in table.features}
        for index, feature in enumerate(self.run.schema.features):
            ids = values[offsets[index * len(rows)] : offsets[(index + 1) * len(rows)]]
            if len(ids) and feature.name in tables:
                share = self._tables.unknown_share(tables[feature.name], ids)
                shares[feature.column.name] = max(share, shares.get(feature.column.name, 0))
        return shares


def _unmatched(
    matches: Sequence[dict[str, Mask]], among: Container[str] | None, joins: Sequence[Join]
) -> list[str]:
    """Of the joins whose keys are `among` these columns, those that almost no row matches."""
    notes = []
    for join in joins:
        if join.name in matches[0] and (among is None or join.key in among):
            matched = np.concatenate([own[join.name] for own in matches])
            if are_nearly_all(unmatched := int(np.count_nonzero(~matched)), len(matched)):
                note = unmatched_note(join.name, unmatched, len(matched))
                notes.append(note.removeprefix("Warning: "))
    return notes


def _warning(scores: NDArray[np.float64], doubts: Sequence[str]) -> NDArray[np.float64]:
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=3)
    return scores
