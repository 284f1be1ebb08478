"""All use of RocksDB, through rocksdict.

A key is a table's 2-byte prefix, then the id with its sign bit flipped, both big-endian, so that
keys sort as ids do. A value is one record.
"""

import collections
import contextlib
import ctypes
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import rocksdict

from longtail.core.disk import contents
from longtail.core.errors import StorageError
from longtail.stores.backing import DiskEngine, Pieces, Widths
from longtail.stores.footprint import ROCKSDB_BUFFER_BYTES, ROCKSDB_BUFFERS
from longtail.stores.records import RowBuffer

_KEY = np.dtype([("prefix", ">u2"), ("id", ">u8")])
_SIGN = np.uint64(1 << 63)
# A write holds the GIL, so each is kept short.
_ROWS_A_WRITE = 512
_ROWS_A_READ = 4096
_MB = 1 << 20
_REMEDIES = {
    "No space left": "Free some space, or use a larger disk.",
    "Too many open files": "Raise the limit on open files, with `ulimit -n`.",
    "Corruption": "The folder's files are damaged or incomplete.",
}

_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()


def _disown_inherited_databases() -> None:
    """Freeing a database flushes it. A forked child would write into its parent's, or hang."""
    for database in _databases:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(database))


if hasattr(os, "register_at_fork"):  # On Windows, a checkpoint's database can still be read.
    os.register_at_fork(after_in_child=_disown_inherited_databases)


def _options(create: bool) -> Any:
    blocks = rocksdict.BlockBasedOptions()
    blocks.set_bloom_filter(10, False)
    # A read copies and checks a whole block. Prefix-coding the index makes room for small ones.
    blocks.set_block_size(2048)
    blocks.set_index_block_restart_interval(16)
    blocks.disable_cache()  # Hot rows are in our own cache, and warm ones in the system's.
    # Outside raw mode, rocksdict may unpickle a value.
    options = rocksdict.Options(raw_mode=True)
    options.create_if_missing(create)
    options.set_block_based_table_factory(blocks)
    options.set_compression_type(rocksdict.DBCompressionType.none())
    options.set_write_buffer_size(ROCKSDB_BUFFER_BYTES)
    options.set_max_write_buffer_number(ROCKSDB_BUFFERS)
    # Larger files keep a large table within the usual limit on open files.
    options.set_target_file_size_base(256 * _MB)
    # Compaction competes with training for cores. Fewer and larger merges cut its work, for some
    # more disk.
    options.set_min_write_buffer_number_to_merge(2)
    options.set_level_zero_file_num_compaction_trigger(12)
    options.set_level_zero_slowdown_writes_trigger(28)
    options.set_max_bytes_for_level_base(2048 * _MB)
    options.set_max_bytes_for_level_multiplier(5)
    options.set_memtable_prefix_bloom_ratio(0.02)
    options.set_memtable_whole_key_filtering(True)
    options.set_keep_log_file_num(2)
    options.set_max_log_file_size(8 * _MB)
    return options


@contextlib.contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeEncodeError:
        raise StorageError(
            f"RocksDB cannot use {str(folder)!a}, which is not UTF-8; rename it, or give another."
        ) from None
    except Exception as error:
        if type(error) is not Exception:  # That bare type is how rocksdict reports everything.
            raise
        remedies = (remedy for cause, remedy in _REMEDIES.items() if cause in str(error))
        raise StorageError(
            f"RocksDB failed in {folder}: {error}. {next(remedies, 'Check the disk.')} "
            "If rows were lost, go on from a checkpoint, with SSD(..., fresh=True)."
        ) from error


def _keys(prefixes: np.ndarray | int, ids: np.ndarray) -> list[Any]:
    keys = np.empty(len(ids), _KEY)
    keys["prefix"], keys["id"] = prefixes, ids.view(np.uint64) ^ _SIGN
    return keys.view(f"V{_KEY.itemsize}").tolist()  # type: ignore[no-any-return]


def _exhaust(calls: Iterator[object]) -> None:
    collections.deque(calls, maxlen=0)


class Database(DiskEngine):
    """With `shown_as`, `folder` stands in for one that is only read."""

    METADATA: ClassVar[tuple[str, ...]] = ("CURRENT", "MANIFEST-*")
    DATA_SUFFIX: ClassVar[str] = ".sst"
    # A multi-get waits for one block after another, so it takes many to keep a disk busy.
    readers = 8

    def __init__(
        self, folder: Path, widths: Widths, create: bool, shown_as: Path | None = None
    ) -> None:
        self._folder, self._widths = shown_as or folder, widths
        options = _options(create)
        if shown_as is not None:
            options.set_disable_auto_compactions(True)
            options.set_max_open_files(64)  # Or opening it would read every file's index.
        with _explained(self._folder):
            # On reopening, the table options count only if they are given for the family too.
            self._db = rocksdict.Rdict(str(folder), options, column_families={"default": options})
        # The live folder is never trusted after a crash, so a log would be wasted.
        self._unlogged = rocksdict.WriteOptions()
        self._unlogged.disable_wal = True  # type: ignore[method-assign, assignment]
        # A batch's keys ascend, so each is looked for from where the last one went.
        self._unlogged.memtable_insert_hint_per_batch = True
        _databases.add(self)

    @property
    def sequence(self) -> int:
        """The number of writes that the database has ever taken."""
        return self._db.latest_sequence_number()

    def get(self, prefixes: np.ndarray, ids: np.ndarray, into: RowBuffer) -> np.ndarray:
        found, order = np.zeros(len(ids), bool), np.lexsort((ids, prefixes))
        for start in range(0, len(ids), _ROWS_A_READ):
            places = order[start : start + _ROWS_A_READ]
            with _explained(self._folder):
                values: Any = self._db.get(_keys(prefixes[places], ids[places]))
            places = places[np.fromiter(map(bool, values), bool, len(places))]
            found[places] = True
            into.fill(places, self._records(filter(None, values), len(places), into.width))
        return found

    def put(self, prefixes: np.ndarray, ids: np.ndarray, records: np.ndarray) -> None:
        order = np.lexsort((ids, prefixes))
        for start in range(0, len(ids), _ROWS_A_WRITE):
            places = order[start : start + _ROWS_A_WRITE]
            values = np.ascontiguousarray(records[places]).view(f"V{records.shape[1]}")[:, 0]
            batch = rocksdict.WriteBatch(raw_mode=True)
            _exhaust(map(batch.put, _keys(prefixes[places], ids[places]), values.tolist()))
            self._write(batch)
            time.sleep(0)  # Hands the GIL to the training thread.

    def remove(self, prefix: int, ids: np.ndarray) -> None:
        for start in range(0, len(ids), _ROWS_A_READ):
            batch = rocksdict.WriteBatch(raw_mode=True)
            _exhaust(map(batch.delete, _keys(prefix, ids[start : start + _ROWS_A_READ])))
            self._write(batch)

    def clear(self, prefix: int) -> None:
        batch = rocksdict.WriteBatch(raw_mode=True)
        batch.delete_range(prefix.to_bytes(2), (prefix + 1).to_bytes(2))
        self._write(batch)

    def scan(
        self, prefix: int, rows_at_once: int, ascending: bool = False
    ) -> Generator[tuple[np.ndarray, np.ndarray], None, None]:
        # `items()` would end early and silently at a damaged block; a cursor has a status.
        with _explained(self._folder):
            cursor, start = self._db.iter(), prefix.to_bytes(2)
            cursor.seek(start)
        try:
            while True:
                keys: list[bytes] = []
                values: list[bytes] = []
                with _explained(self._folder):
                    while len(keys) < rows_at_once and cursor.valid():
                        if not (key := cursor.key()).startswith(start):
                            break
                        keys.append(key)
                        values.append(cursor.value())
                        cursor.next()
                    cursor.status()
                if not keys:
                    return
                stored = self._records(keys, len(keys), _KEY.itemsize).view(_KEY)[:, 0]
                ids = (stored["id"] ^ _SIGN).view(np.int64)
                yield ids, self._records(values, len(keys), self._widths[prefix])
        finally:
            del cursor  # It would keep the database open for as long as a traceback lives.

    def bytes_in_memory(self, prefix: int) -> int:
        return 0

    def flush(self) -> None:
        with _explained(self._folder):
            self._db.flush()

    @contextlib.contextmanager
    def snapshot(self, staging: Path) -> Iterator[list[Path]]:
        """The links in `staging` keep the files that compaction deletes meanwhile."""
        self.flush()
        checkpoint = rocksdict.Checkpoint(self._db)
        try:
            with _explained(self._folder):
                checkpoint.create_checkpoint(str(staging))
            with _opened_unchanged(staging, {}, shown_as=self._folder) as copy:
                if copy.sequence != self.sequence:
                    raise StorageError(
                        f"The MANIFEST file in {self._folder} is damaged. Go on from a checkpoint, "
                        "with SSD(..., fresh=True)."
                    )
            yield contents(staging)
        finally:
            del checkpoint  # It would hold the database's lock after `close`.
            shutil.rmtree(staging, ignore_errors=True)

    def close(self) -> None:
        """Whatever had to be kept was flushed before, so a failure here would add nothing."""
        if self in _databases:
            _databases.discard(self)
            with contextlib.suppress(StorageError), _explained(self._folder):
                self._db.close()

    @staticmethod
    def is_damaged(data_file: Path) -> bool:
        """rocksdict cannot verify a file. But a repair reads every block, and sets aside a file
        that fails, so a scratch folder with a link to this one is repaired."""
        with _links_to([data_file]) as scratch, _explained(data_file.parent):
            rocksdict.Rdict.repair(str(scratch), _options(create=False))
            return not (scratch / data_file.name).exists()

    @staticmethod
    def scan_snapshot(folder: Path, prefix: int, width: int, rows_at_once: int) -> Pieces:
        with (
            _opened_unchanged(folder, {prefix: width}, shown_as=folder) as database,
            contextlib.closing(database.scan(prefix, rows_at_once)) as pieces,
        ):
            yield from pieces

    def _write(self, batch: Any) -> None:
        with _explained(self._folder):
            self._db.write(batch, self._unlogged)

    def _records(self, values: Any, count: int, width: int) -> np.ndarray:
        joined = bytearray().join(values)
        if len(joined) != count * width:
            raise StorageError(
                f"The rows in {self._folder} are not {width} bytes wide, as its manifest says. "
                "Its files were changed or mixed up; go on from an intact checkpoint."
            )
        return np.frombuffer(joined, np.uint8).reshape(count, width)


@contextlib.contextmanager
def _links_to(files: Sequence[Path]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="longtail-") as scratch:
        for file in files:
            Path(scratch, file.name).symlink_to(file.resolve())
        yield Path(scratch)


@contextlib.contextmanager
def _opened_unchanged(folder: Path, widths: Widths, shown_as: Path) -> Iterator[Database]:
    """Opening a database writes to its folder, so a scratch folder of links is opened."""
    with _links_to(list(folder.glob("*.sst"))) as scratch:
        for file in (file for pattern in Database.METADATA for file in folder.glob(pattern)):
            shutil.copyfile(file, scratch / file.name)
        with contextlib.closing(Database(scratch, widths, False, shown_as)) as database:
            yield database
