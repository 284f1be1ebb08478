"""What is particular to the log engine: its format, its space, and its index."""

import json
import os
import struct
import threading
import zlib

import numpy as np
import pytest
import torch

import longtail as lt
from longtail.stores.log import Log, index
from longtail.stores.records import RowBuffer
from tests.stores.tiers import build


def checksum(record, prefix, id_):
    words = struct.unpack(f"<{len(record) // 4}I", record)
    total = sum(word * ((2 * at + 1) * 0x9E3779B1 % 2**32) for at, word in enumerate(words))
    a, b = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
    x = (total + id_ * a + (prefix + 1) * b) * a % 2**64
    return (x ^ x >> 32) * b % 2**64 >> 32


def live_records(rows):
    """Reads a log as docs/ssd.md describes it."""
    listing = (rows / "SEGMENTS").read_bytes()
    assert zlib.crc32(listing[:-4]) == int.from_bytes(listing[-4:], "little")
    header, _, bitmaps = listing[:-4].partition(b"\n")
    for entry in json.loads(header)["segments"]:
        data = (rows / f"{entry['number']:08}.seg").read_bytes()
        width, count, crc32 = struct.unpack("<III", data[-12:])
        keys = data[count * (width + 4) : -4]
        assert (count, crc32, crc32) == (entry["rows"], entry["crc32"], zlib.crc32(keys))
        live, bitmaps = (
            int.from_bytes(bitmaps[: -(-count // 8)], "little"),
            bitmaps[-(-count // 8) :],
        )
        numbers = struct.unpack_from(f"<{count}q{count}H", keys)
        for row, (record, stored) in enumerate(
            struct.iter_unpack(f"<{width}sI", data[: -len(keys) - 4])
        ):
            assert stored == checksum(record, numbers[count + row], numbers[row])
            if live >> row & 1:
                yield (numbers[count + row], numbers[row]), record
    assert not bitmaps


def put(log, ids, width, value=0):
    log.put(
        np.zeros_like(ids), ids, np.full((len(ids), width // 4), value, np.int32).view(np.uint8)
    )


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_the_files_are_as_documented(tmp_path):
    tables, expected = [lt.Table("b", 3), lt.Table("a", 5, rows=100)], {}
    with build(tmp_path, None, tables, engine="log") as embeddings:
        for turn in range(3):
            for prefix, table in enumerate(tables[::-1]):
                ids = np.arange(turn * 10, 100) * (1 if table.rows else -(2**50))
                weights = np.random.default_rng(turn).normal(size=(len(ids), table.dim))
                embeddings.write_rows(table.name, ids, weights := weights.astype(np.float32))
                expected |= {
                    (prefix, id_): row.tobytes() for id_, row in zip(ids, weights, strict=True)
                }
    assert sorted(live_records(tmp_path / "rows")) == sorted(expected.items())
    manifest = json.loads((tmp_path / "longtail-ssd.json").read_text())
    assert (manifest["version"], manifest["engine"]) == (2, "log")


@pytest.mark.parametrize(("width", "skew"), [(68, 0), (68, 1), (516, 1)])
def test_steady_writing_keeps_the_folder_and_the_writes_in_bounds(
    tmp_path, monkeypatch, width, skew
):
    rows, rng, written, pwrite = 20_000, np.random.default_rng(0), [], os.pwrite
    shares = np.cumsum(np.maximum(np.arange(1.0, rows + 1), 600) ** -skew)
    log, evicted, largest = Log(tmp_path / "rows", {0: width}, create=True), 0, 0
    put(log, np.arange(rows), width)
    for step in range(400):
        if step == 200:  # The folder has long been full.
            monkeypatch.setattr(os, "pwrite", lambda *a: written.append(len(a[1])) or pwrite(*a))
            evicted = 0
        put(log, ids := np.unique(shares.searchsorted(rng.random(600) * shares[-1])), width)
        evicted, largest = evicted + len(ids) * width, max(largest, size_of(tmp_path / "rows"))
    assert largest <= 2 * rows * width
    assert 1.1 * evicted < sum(written) <= 2.5 * evicted


def test_removing_rows_gives_back_their_disk_and_their_index(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_CELLS_MOVED", 1 << 14)
    log, rows = Log(tmp_path / "rows", {0: 64}, create=True), 0
    for ids in np.array_split(np.arange(100_000), 50):
        put(log, ids, 64)
        rows += len(ids)
        assert 13 * rows < log.bytes_in_memory(0) <= 20 * rows
    log.remove(0, np.flatnonzero(np.arange(rows) % 10))
    assert size_of(tmp_path / "rows") <= 2 * 64 * rows / 10
    assert log.bytes_in_memory(0) <= 20 * rows / 10
    assert np.concatenate([ids for ids, _ in log.scan(0, 999, True)]).tolist() == [
        *range(0, rows, 10)
    ]


def test_frequent_snapshots_leave_few_files(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    log = Log(tmp_path / "rows", {0: 64}, create=True)
    for step in range(300):
        put(log, np.array([step]), 64, step)
        log.flush()
    assert len(list((tmp_path / "rows").iterdir())) < 45
    rows = {key[1]: record[:4] for key, record in live_records(tmp_path / "rows")}
    assert rows == {step: struct.pack("<i", step) for step in range(300)}


def test_reads_beside_writing_and_cleaning_see_whole_current_rows(tmp_path):
    log, stop, wrong = Log(tmp_path / "rows", {0: 64}, create=True), threading.Event(), []
    ids, rng = np.arange(4000), np.random.default_rng(0)
    put(log, ids, 64)
    versions = np.zeros(len(ids), np.int32)

    def read():
        try:
            while not stop.is_set():
                least, records = versions.copy(), np.empty((len(ids), 16), np.int32)
                into = RowBuffer.of_records(records.view(np.uint8))
                assert log.get(np.zeros_like(ids), ids, into).all()
                assert (records == records[:, :1]).all()
                assert (records[:, 0] >= least).all()
        except Exception as error:
            wrong.append(error)

    readers = [threading.Thread(target=read) for _ in range(2)]
    for reader in readers:
        reader.start()
    try:
        for version in range(1, 150):
            put(log, chosen := rng.permutation(ids)[:300], 64, version)
            versions[chosen] = version
    finally:
        stop.set()
        for reader in readers:
            reader.join()
    assert not wrong
    assert not (tmp_path / "rows" / "00000001.seg").exists()


def test_cleaning_does_not_pass_a_damaged_row_on(tmp_path):
    log = Log(tmp_path / "rows", {0: 64}, create=True)
    put(log, np.arange(10_000), 64)
    with (tmp_path / "rows" / "00000001.seg").open("r+b") as file:
        file.write(b"\x01")
    with pytest.raises(
        lt.StorageError, match=r"00000001.seg does not match its checksum.*fresh=True"
    ):
        log.remove(0, np.arange(1, 10_000))


@pytest.mark.parametrize("harm", ["cut", "swapped", "deleted", "keys", "listing"])
def test_a_damaged_folder_is_refused_on_opening(tmp_path, harm):
    table = [lt.Table("t", 10)]
    with build(tmp_path, None, table, engine="log", cache="1MB") as embeddings:
        embeddings.write_rows("t", range(2000), torch.ones(2000, 10))
    first, second, *_ = sorted((tmp_path / "rows").glob("*.seg"))
    path = tmp_path / "rows" / "SEGMENTS" if harm == "listing" else first
    data = bytearray(path.read_bytes())
    data[-20] ^= 1
    path.write_bytes({"cut": data[:-50], "swapped": second.read_bytes()}.get(harm, data))
    if harm == "deleted":
        path.unlink()
    with pytest.raises(lt.StorageError, match=rf"{path.name}.*damaged or incomplete.*fresh=True"):
        build(tmp_path, None, table)


def test_a_segment_that_is_cut_short_while_open_is_an_error(tmp_path):
    with build(tmp_path, None, [lt.Table("t", 10)], engine="log") as embeddings:
        embeddings.write_rows("t", range(2000), torch.ones(2000, 10))
        os.truncate(tmp_path / "rows" / "00000001.seg", 100)
        with pytest.raises(lt.StorageError, match=r"00000001.seg is cut short"):
            embeddings.read_rows("t", range(2000))


def test_many_widths_take_few_files_and_no_more_space(tmp_path):
    """Small hot tables lie beside a large one that seldom changes."""
    widths, rng = {prefix: 64 + 4 * prefix for prefix in range(20)}, np.random.default_rng(0)
    log, counts = Log(tmp_path / "rows", widths, create=True), [30_000] + [300] * 19
    put(log, np.arange(counts[0]), 64)
    for _ in range(60):
        for prefix, width in widths.items():
            ids = rng.choice(counts[prefix], 300, replace=False)
            log.put(np.full(300, prefix), ids, np.zeros((300, width), np.uint8))
        assert size_of(tmp_path / "rows") <= 2 * np.dot(counts, list(widths.values()))
        assert len(list((tmp_path / "rows").iterdir())) < 170
