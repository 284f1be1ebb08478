"""Files of events, in any order of rows, to histories.

Memory grows with the users and the items. The events stay on disk: they are dealt into groups of
users, and each group is sorted by itself.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from longtail.core.errors import InputError
from longtail.core.progress import Progress
from longtail.data.events import bags
from longtail.data.events.log import EventLog
from longtail.data.events.vocabulary import GrowingVocabulary, Vocabulary
from longtail.data.feed.hashing import scrambled
from longtail.data.formats import names
from longtail.data.formats.cells import MISSING_ID
from longtail.data.formats.files import no_rows
from longtail.data.formats.location import File
from longtail.data.formats.raw import BadRows, Fault, RawRows, Source
from longtail.data.formats.reading import Reading
from longtail.data.formats.sources import open_source
from longtail.data.schema.columns import Join, Schema
from longtail.data.schema.encode import Encoder
from longtail.data.schema.events import log_schema
from longtail.data.schema.ids import IdReader
from longtail.data.schema.joined import key_ids
from longtail.data.schema.order import Order
from longtail.data.schema.rows import Bags, Int64s
from longtail.data.schema.sample import take_sample
from longtail.data.schema.side_files import SideFiles

_EVENT = np.dtype([("user", np.int64), ("item", np.int64), ("moment", np.complex128)])


def read_events(
    files: Sequence[File],
    schema: Schema,
    reading: Reading,
    order: Order | None,
    folder: Path | None,
    progress: Progress,
    *,
    in_row_order: bool = False,
) -> tuple[EventLog, BadRows]:
    """Its arrays lie in temporary files in `folder`.

    With no `order`, events have none, or `in_row_order` come after all others as they are listed.
    """
    events, schema = schema.events, log_schema(schema)
    assert events is not None
    encoder, count = Encoder(schema, reading, order=order), 0
    columns = {events.user: "user", events.item: "item"}
    vocabularies = {name: GrowingVocabulary() for name in columns}
    fragments, rows = encoder.fragments(files), 0
    progress.start("Reading")
    with tempfile.TemporaryFile(dir=folder) as spill, closing(encoder.read(fragments)) as source:
        for part in source:
            own, good = np.zeros(len(part.rows), _EVENT), np.flatnonzero(part.good)
            for column, ids in zip(schema.inputs, part.rows.unpack()[0], strict=True):
                own[columns[column.name]] = ids
                if len(good):
                    vocabularies[column.name].add(Vocabulary.of(ids, part.block, column.name, good))
            if part.moments is not None:
                own["moment"] = part.moments
            elif in_row_order:
                own["moment"].real, own["moment"].imag = np.inf, count + np.arange(len(own))
            spill.write(own.tobytes())
            count += len(own)
            progress.update(part.block.share, rows := rows + len(part.block))
        if not count and encoder.bad_rows.count:
            raise InputError(f"Every row is bad. The first: {encoder.bad_rows.examples[0]}")
        if not count:
            raise no_rows(files)
        users, items = (own.whole() for own in vocabularies.values())
        return _sorted(spill, users, items, folder, progress), encoder.bad_rows


def order_in(files: Sequence[File], schema: Schema, reading: Reading) -> Order | None:
    """That of a run's events, if these files have its column."""
    assert schema.events is not None
    if (name := schema.events.order) is None:
        return None
    block = take_sample(files, reading).block
    own = {names.key(own): cells for own, cells in block.columns.items()}.get(names.key(name))
    if own is None:
        return None
    block = RawRows(block.origin, {name: own}, block.places)
    return Order.of(block, name, reading.date_format or schema.events.date_format)


def ids_in(
    source: Source, name: str, schema: Schema, column: str, bad_rows: BadRows | None = None
) -> Iterator[tuple[Int64s, Callable[[], Vocabulary]]]:
    """The cells of the source's column `name`, read as those of the schema's `column` are."""
    own = replace(next(own for own in schema.columns if own.name == column), name=name)
    reader, bad_rows = IdReader(is_legacy=False), bad_rows or BadRows()
    for fragment in source.fragments({name: name}):
        for block in fragment.blocks():
            ids, fault = reader.singles(block, own, Counter())
            absent = Fault(ids == MISSING_ID, lambda _: "it has no id.", name)
            if len(rows := np.flatnonzero(bad_rows.settle(block, [*block.faults, fault, absent]))):
                yield ids[rows], partial(Vocabulary.of, ids[rows], block, name, rows)


def listed_ids(
    files: Sequence[File], schema: Schema, column: str, reading: Reading, bad_rows: BadRows
) -> tuple[Int64s, Vocabulary]:
    """Each once, in the files' order. A file has `column`, or is a bare list with no header."""
    parts, vocabulary = [], GrowingVocabulary()
    for source in (open_source(file, reading, [column]) for file in files):
        if not source.names:
            continue
        is_bare = len(source.names) == 1 and not source.has_header
        name = source.names[0] if is_bare else names.find(column, source.names, source.origin)
        for ids, spelt in ids_in(source, name, schema, column, bad_rows):
            parts.append(ids)
            vocabulary.add(spelt())
    if not parts:
        raise no_rows(files)
    ids = np.concatenate(parts)
    return ids[np.sort(np.unique(ids, return_index=True)[1])], vocabulary.whole()


def listed_keys(side: SideFiles, join: Join) -> list[Vocabulary]:
    """The keys of a joined file, if it has any."""
    keys, reader, parts = GrowingVocabulary(), IdReader(is_legacy=False), 0
    for block in side.blocks(join, ()):
        ids, fault = key_ids(block, join, reader)
        is_bad = np.any([own.rows for own in (fault, *block.faults)], axis=0)
        if len(rows := np.flatnonzero((ids != MISSING_ID) & ~is_bad)):
            keys.add(Vocabulary.of(ids[rows], block, join.key, rows))
            parts += 1
    return [keys.whole()] if parts else []


def on_disk(count: int, dtype: type | np.dtype, folder: Path | None) -> np.ndarray:
    """Zeros in a temporary file, which lasts as long as they do."""
    with tempfile.TemporaryFile(dir=folder) as file:
        # Written out, since a full disk under a sparse mapping would end the process.
        size = max(count, 1) * np.dtype(dtype).itemsize
        for start in range(0, size, 1 << 24):
            file.write(bytes(min(1 << 24, size - start)))
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r+"))[:count]


def _sorted(
    spill: IO[bytes], users: Vocabulary, items: Vocabulary, folder: Path | None, progress: Progress
) -> EventLog:
    progress.start("Sorting the events")
    lengths, popularity = np.zeros(len(users), np.int64), np.zeros(len(items), np.int64)
    for piece in _pieces(spill):
        for counts, vocabulary, key in ((lengths, users, "user"), (popularity, items, "item")):
            ids, repeats = np.unique(piece[key], return_counts=True)
            counts[vocabulary.find(ids)] += repeats
    offsets = bags.offsets_of(lengths)
    count, groups = int(offsets[-1]), list(bags.groups(offsets))
    firsts = np.array([group.start for group in groups])

    cursors = offsets[firsts]
    with tempfile.TemporaryFile(dir=folder) as dealt:
        for piece in _pieces(spill):
            hands = users.ids[firsts].searchsorted(piece["user"], "right") - 1
            sizes = np.bincount(hands, minlength=len(groups))
            for at, own in enumerate(np.split(piece[hands.argsort()], sizes.cumsum()[:-1])):
                dealt.seek(cursors[at] * _EVENT.itemsize)
                dealt.write(own.tobytes())
            cursors += sizes
        spill.truncate(0)
        history, moments = on_disk(count, np.int64, folder), on_disk(count, np.complex128, folder)
        dealt.seek(0)
        for group in groups:
            span = slice(offsets[group.start], offsets[group.stop])
            own = np.frombuffer(dealt.read((span.stop - span.start) * _EVENT.itemsize), _EVENT)
            order = _order_of(own)
            history[span], moments[span] = own["item"][order], own["moment"][order]
            progress.update(span.stop / count, int(span.stop))
    histories = Bags(history, offsets)
    return EventLog(users, items, histories, moments[offsets[1:] - 1], popularity, moments)


def _order_of(events: np.ndarray) -> np.ndarray:
    """Ties fall by a hash: neither the order of the rows nor that of the ids may teach anything."""
    ties = scrambled(scrambled(events["user"]).view(np.int64) ^ events["item"])
    order = _order_by(events, ties)
    is_copy = np.zeros(len(events), bool)
    is_copy[1:] = np.diff(ties[order]) == 0
    if not is_copy.any():
        return order
    # Copies of an event would lie together, and be held out together. Each gets a hash of its own.
    places = np.arange(len(events))
    copies = places - np.maximum.accumulate(np.where(is_copy, 0, places))
    ties[order[is_copy]] = scrambled(ties[order[is_copy]].view(np.int64) ^ copies[is_copy])
    return _order_by(events, ties)


def _order_by(events: np.ndarray, ties: np.ndarray) -> np.ndarray:
    keys = [own for own in (events["moment"].imag, events["moment"].real) if own.any()]
    order = ties.argsort()
    for key in (*keys, events["user"]):
        order = order[key[order].argsort(kind="stable")]
    return order


def _pieces(spill: IO[bytes]) -> Iterator[np.ndarray]:
    spill.seek(0)
    while piece := spill.read(bags.EVENTS_AT_ONCE * _EVENT.itemsize):
        yield np.frombuffer(piece, _EVENT)
