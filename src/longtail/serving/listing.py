"""A run that recommends, over files: top lists, similar items, vectors and metrics."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from longtail.core.errors import InputError
from longtail.core.progress import Progress
from longtail.data.events import bags
from longtail.data.events.log import EventLog
from longtail.data.events.reading import listed_ids, order_in, read_events
from longtail.data.events.vocabulary import Vocabulary
from longtail.data.formats import names
from longtail.data.formats.files import find_files
from longtail.data.formats.raw import BadRows, are_nearly_all
from longtail.data.formats.reading import Reading
from longtail.data.formats.writing import alters
from longtail.data.schema.rows import Bags, Float32s, Int64s
from longtail.data.schema.side_files import SideFiles
from longtail.serving.approximate import index_of, sampled_rows
from longtail.serving.opening import opened, writing
from longtail.serving.retrieval import USERS_AT_ONCE, Choice, Comparison
from longtail.serving.search import TopLists

_LISTED_AT_ONCE = 1 << 20
_MANY_SEEN = 0.05


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The files that a command reads beside its run. The fields are as the flags."""

    reading: Reading
    model: str | None = None
    join: Sequence[str] = ()
    history: Sequence[str] = ()
    users: Sequence[str] = ()
    items: Sequence[str] = ()
    approximate: bool = False
    device: str = "cpu"


class Lister:
    def __init__(self, run: Path, given: Inputs, progress: Progress) -> None:
        self._run, self._given, self._progress = run, given, progress
        self._sides = [SideFiles.named(own, given.reading) for own in given.join]
        predictor = opened(run, given.model, progress, given.device)
        self._model = model = predictor.recommender(self._sides, progress)
        self._log, self._retriever, self._events = model.log, model.retriever, model.events
        self._newer, self._bad_rows = None, 0
        if given.history:
            self._newer = self._read(given.history, is_history=True)
        self._among = None
        if given.items:
            listed = np.unique(self._listed(given.items, self._events.item)[0])
            self._among = model.places(listed)
            if not len(self._among):
                raise InputError(
                    "The run knows none of the --items. Spell them as the training files do, or "
                    "give their features with --join."
                )
            if unknown := len(listed) - len(self._among):
                progress.note(
                    f"Warning: the run lacks {unknown:,} of the --items, which are left out."
                )

    def recommend(self, out: Path, k: int, keep_seen: bool | None) -> dict[str, Any]:
        choice = self._choice(k, keep_seen)
        (ids, users), rows, popular = self._users(), 0, 0
        headings = self._events.user, "rank", self._events.item, "score", "popular"
        with self._writing(out, headings) as write:
            for part in self._pieces(len(ids), k, "Recommending"):
                lists, are_popular = self._retriever.top(
                    ids[part], self._histories(ids[part]), choice
                )
                owners, columns = self._columns(lists)
                # Only these flags can bring a user who has no history.
                marks = [are_popular[owners]] if self._given.users or self._newer else []
                write([users.spelt(users.find(ids[part])[owners]), *columns, *marks])
                rows, popular = rows + len(owners), popular + int(are_popular.sum())
        self._doubt(popular, len(ids))
        counts = {"users": len(ids), "rows": rows, "without_history": popular}
        return {"out": str(out), **counts, "bad_rows": self._bad_rows}

    def similar(self, out: Path, k: int) -> dict[str, Any]:
        vectors, items, rows = self._retriever.item_vectors, self._log.items, 0
        asked = np.arange(len(items)) if self._among is None else self._among

        def queries(places: Int64s) -> tuple[Float32s, Bags]:
            return vectors[places], Bags(places, np.arange(len(places) + 1))

        sample = partial(queries, asked[sampled_rows(len(asked))])
        choice = Choice(
            k, False, index=index_of(vectors, sample) if self._given.approximate else None
        )
        with self._writing(out, (self._events.item, "rank", "similar", "score")) as write:
            for part in self._pieces(len(asked), k, "Comparing"):
                own, themselves = queries(asked[part])
                owners, columns = self._columns(self._retriever.search(own, themselves, choice))
                write([items.spelt(asked[part][owners]), *columns])
                rows += len(owners)
        return {"out": str(out), "items": len(asked), "rows": rows}

    def vectors(self, out: Path, side: str) -> dict[str, Any]:
        events, rows = self._events, 0
        sides = {"user": events.user, "item": events.item}
        sides |= {names.key(column): column for column in (events.user, events.item)}
        if (column := sides.get(names.key(side))) is None:
            raise InputError(f"There are vectors for `user` and for `item`, not for {side!r}.")
        for flag in ("items",) if column == events.user else ("users", "history"):
            if getattr(self._given, flag):
                raise InputError(f"--{flag} has no bearing on the vectors of {side}. Leave it out.")
        with self._writing(out, (column, "vector")) as write:
            for ids, vectors in (
                self._user_vectors() if column == events.user else self._item_vectors()
            ):
                write([ids, pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])])
                rows += len(ids)
        return {"out": str(out), "rows": rows, "dim": self._retriever.network.design.dim}

    def evaluate(
        self, patterns: Sequence[str], cutoffs: Sequence[int], keep_seen: bool | None
    ) -> dict[str, Any]:
        held, choice = self._read(patterns, is_history=False), self._choice(max(cutoffs), keep_seen)
        comparison, seen = Comparison(self._log.items, cutoffs, choice), 0
        for part in self._pieces(len(held.users), max(cutoffs), "Evaluating"):
            users = held.users.ids[part]
            histories, wanted = self._log.histories_of(users, self._newer), held.histories_of(users)
            comparison.add(self._retriever, users, histories, wanted)
            seen += int(bags.are_in(wanted, histories).sum())
        unknown = int(held.popularity[self._log.items.find(held.items.ids) < 0].sum())
        self._doubt(comparison.without_history, len(held.users))
        if are_nearly_all(unknown, len(held)):
            self._progress.note(
                f"Warning: the run knows almost none of the ids in {self._events.item!r}. Unless "
                "they are new, spell them as the training files do."
            )
        if not choice.keeps_seen and seen >= _MANY_SEEN * len(held):
            self._progress.note(
                f"Warning: {seen / len(held):.0%} of these events have an item that their user had "
                "met, and count as misses. Give events that were not trained on or, if people come "
                "back to items, --keep-seen."
            )
        if choice.keeps_seen and seen == len(held):
            self._progress.note(
                "Warning: each of these events has an item that its user had met. If they were "
                "trained on, or are in --history, the figures flatter the model. Give later ones."
            )
        return {
            "rows": len(held),
            "bad_rows": self._bad_rows,
            "users": len(held.users),
            "without_history": comparison.without_history,
            "unknown_items": unknown,
            **comparison.result(),
        }

    def _choice(self, k: int, keep_seen: bool | None) -> Choice:
        self._progress.start("Indexing the items")
        return self._model.choice(k, keep_seen, self._among, self._given.approximate)

    def _read(self, patterns: Sequence[str], is_history: bool) -> EventLog:
        files, schema, reading = find_files(patterns), self._model.schema, self._given.reading
        order = order_in(files, schema, reading) if is_history else None
        in_row_order = is_history and order is None and self._events.order is not None
        if in_row_order:
            self._progress.note(
                f"Warning: --history has no column {self._events.order!r}, so its rows are taken "
                "to be in order, and all to be new."
            )
        log, bad_rows = read_events(
            files, schema, reading, order, None, self._progress, in_row_order=in_row_order
        )
        self._tell(bad_rows)
        return log

    def _listed(self, patterns: Sequence[str], column: str) -> tuple[Int64s, Vocabulary]:
        bad_rows = BadRows(self._given.reading.skip_bad_rows)
        found = listed_ids(
            find_files(patterns), self._model.schema, column, self._given.reading, bad_rows
        )
        self._tell(bad_rows)
        return found

    def _tell(self, bad_rows: BadRows) -> None:
        self._bad_rows += bad_rows.count
        for note in bad_rows.notes():
            self._progress.note(note)

    def _users(self) -> tuple[Int64s, Vocabulary]:
        """Those of --users, in its order, or else all."""
        if self._given.users:
            return self._listed(self._given.users, self._events.user)
        users = self._log.users
        users = Vocabulary.merged([users, self._newer.users]) if self._newer else users
        return users.ids, users

    def _histories(self, users: Int64s) -> Bags:
        return self._retriever.known(self._log.histories_of(users, self._newer))

    def _user_vectors(self) -> Iterator[tuple[pa.Array, Float32s]]:
        (ids, users), without = self._users(), 0
        for part in self._pieces(len(ids), 1, "Writing vectors"):
            vectors, has_history = self._retriever.user_vectors(
                ids[part], self._histories(ids[part])
            )
            without += int((~has_history).sum())
            yield users.spelt(users.find(ids[part][has_history])), vectors
        if without:
            self._progress.note(f"Warning: {without:,} users have no history, and so no vector.")

    def _item_vectors(self) -> Iterator[tuple[pa.Array, Float32s]]:
        places = np.arange(len(self._log.items)) if self._among is None else self._among
        for part in self._pieces(len(places), 1, "Writing vectors"):
            yield self._log.items.spelt(places[part]), self._retriever.item_vectors[places[part]]

    def _columns(self, lists: TopLists) -> tuple[Int64s, list[Any]]:
        """For each entry its list, and then its rank, item and score."""
        owners, ranks = listed = np.nonzero(lists.places >= 0)
        return owners, [
            ranks + 1,
            self._log.items.spelt(lists.places[listed]),
            lists.scores[listed],
        ]

    def _pieces(self, count: int, k: int, task: str) -> Iterator[slice]:
        self._progress.start(task)
        size = min(4 * USERS_AT_ONCE, _LISTED_AT_ONCE // min(k, len(self._log.items)) + 1)
        for start in range(0, count, size):
            yield slice(start, start + size)
            self._progress.update(min(start + size, count) / count, min(start + size, count))

    def _doubt(self, without_history: int, users: int) -> None:
        if are_nearly_all(without_history, users):
            self._progress.note(
                "Warning: almost no user has a history, so they get popular items. Spell them as "
                "the training files do, or give their events with --history."
            )

    @contextmanager
    def _writing(self, out: Path, headings: Sequence[str]) -> Iterator[Callable[[list[Any]], None]]:
        given, headings = self._given, names.distinct(headings)
        read = find_files([*given.history, *given.users, *given.items])
        is_altered = False

        def write_columns(columns: list[Any]) -> None:
            nonlocal is_altered
            write(table := pa.table(columns, headings[: len(columns)]))
            is_altered = is_altered or alters(table, out.name)

        with writing(out, self._run, read, self._sides) as write:
            yield write_columns
        if is_altered:
            self._progress.note(
                "Warning: ids that a spreadsheet would run as formulas, such as @name, have an "
                "apostrophe before them. To keep them as they are, write Parquet."
            )
