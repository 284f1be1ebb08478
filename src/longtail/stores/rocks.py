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
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import rocksdict
import torch
from torch import Tensor

from longtail.core.errors import StorageError
from longtail.core.layout import RowLayout
from longtail.stores.footprint import SSD_WRITE_BUFFER_BYTES, SSD_WRITE_BUFFERS
from longtail.stores.records import from_records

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


os.register_at_fork(after_in_child=_disown_inherited_databases)


def _options(create: bool) -> Any:
    blocks = rocksdict.BlockBasedOptions()
    blocks.set_bloom_filter(10, False)
    blocks.set_block_size(4096)
    blocks.disable_cache()  # Hot rows are in our own cache, and warm ones in the system's.
    # Outside raw mode, rocksdict may unpickle a value.
    options = rocksdict.Options(raw_mode=True)
    options.create_if_missing(create)
    options.set_block_based_table_factory(blocks)
    options.set_compression_type(rocksdict.DBCompressionType.none())
    options.set_write_buffer_size(SSD_WRITE_BUFFER_BYTES)
    options.set_max_write_buffer_number(SSD_WRITE_BUFFERS)
    # Larger files keep a large table within the usual limit on open files.
    options.set_target_file_size_base(256 * _MB)
    # Compaction competes with training for cores. These halve its work, for some more disk.
    options.set_max_bytes_for_level_base(1024 * _MB)
    options.set_max_bytes_for_level_multiplier(5)
    options.set_level_zero_file_num_compaction_trigger(12)
    options.set_level_zero_slowdown_writes_trigger(28)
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


class Database:
    def __init__(
        self, folder: Path, create: bool, shown_as: Path | None = None, compacts: bool = True
    ) -> None:
        self._folder = shown_as or folder
        options = _options(create)
        options.set_disable_auto_compactions(not compacts)
        with _explained(self._folder):
            # On reopening, the table options count only if they are given for the family too.
            self._db = rocksdict.Rdict(str(folder), options, column_families={"default": options})
        # The live folder is never trusted after a crash, so a log would be wasted.
        self._unlogged = rocksdict.WriteOptions()
        self._unlogged.disable_wal = True  # type: ignore[method-assign, assignment]
        _databases.add(self)

    @property
    def sequence(self) -> int:
        """The number of writes that the database has ever taken."""
        return self._db.latest_sequence_number()

    def get(self, prefixes: np.ndarray, ids: np.ndarray, records: np.ndarray) -> np.ndarray:
        found, order = np.zeros(len(ids), bool), np.lexsort((ids, prefixes))
        for start in range(0, len(ids), _ROWS_A_READ):
            places = order[start : start + _ROWS_A_READ]
            with _explained(self._folder):
                values: Any = self._db.get(_keys(prefixes[places], ids[places]))
            places = places[np.fromiter(map(bool, values), bool, len(places))]
            found[places] = True
            records[places] = self._records(filter(None, values), len(places), records.shape[1])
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
        self, prefix: int, width: int, rows_at_once: int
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
                yield ids, self._records(values, len(keys), width)
        finally:
            del cursor  # It would keep the database open for as long as a traceback lives.

    def flush(self) -> None:
        with _explained(self._folder):
            self._db.flush()

    def snapshot(self, folder: Path) -> None:
        """Makes `folder` a copy of the database, of hard links where the file system allows."""
        self.flush()
        checkpoint = rocksdict.Checkpoint(self._db)
        try:
            with _explained(folder):
                checkpoint.create_checkpoint(str(folder))
        finally:
            del checkpoint  # It would hold the database's lock after `close`.

    def close(self) -> None:
        """Whatever had to be kept was flushed before, so a failure here would add nothing."""
        with contextlib.suppress(StorageError), _explained(self._folder):
            self._db.close()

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


class RocksShelf:
    """Implements `Shelf`. `prefixes` and `widths` have an entry for each table."""

    def __init__(
        self, database: Database, prefixes: Mapping[int, int], widths: Mapping[int, int]
    ) -> None:
        self._database, self._widths = database, widths
        self._prefixes = np.array([prefixes.get(table, 0) for table in range(max(prefixes) + 1)])

    def get(self, tables: np.ndarray, ids: np.ndarray, records: np.ndarray) -> np.ndarray:
        return self._database.get(self._prefixes[tables], ids, records)

    def put(self, tables: np.ndarray, ids: np.ndarray, records: np.ndarray) -> None:
        self._database.put(self._prefixes[tables], ids, records)

    def remove(self, table: int, ids: np.ndarray) -> None:
        self._database.remove(int(self._prefixes[table]), ids)

    def clear(self, table: int) -> None:
        self._database.clear(int(self._prefixes[table]))

    def scan(self, table: int, rows_at_once: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return self._database.scan(int(self._prefixes[table]), self._widths[table], rows_at_once)


def scan_snapshot(
    folder: Path, prefix: int, layout: RowLayout, rows_at_once: int
) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """Yields a table's ids and rows from a snapshot, which stays exactly as it is.

    Opening a database writes to its folder, so a scratch folder of links is opened instead.
    """
    with tempfile.TemporaryDirectory(prefix="longtail-") as scratch:
        for file in Path(folder).iterdir():
            if file.suffix == ".sst":
                Path(scratch, file.name).symlink_to(file.resolve())
            elif file.name == "CURRENT" or file.name.startswith("MANIFEST-"):
                shutil.copyfile(file, Path(scratch, file.name))
        database = Database(Path(scratch), create=False, shown_as=folder, compacts=False)
        try:
            chunks = database.scan(prefix, layout.record_offsets[-1], rows_at_once)
            with contextlib.closing(chunks):
                for ids, records in chunks:
                    yield torch.from_numpy(ids), from_records(layout, records)
        finally:
            database.close()
