"""The same tables in memory and behind a cache."""

import dataclasses
import subprocess
import sys

import torch

import longtail as lt
from longtail.kernels.catalog import signature_of
from longtail.stores.footprint import cache_bytes
from tests import processes

BF16 = torch.bfloat16
NARROW_ADAM = lt.rules.PartialRowwiseAdam(0.01, momentum1_dtype=BF16, momentum2_dtype=BF16)
TABLES = [
    lt.Table("fixed", 10, rows=500, features={"a": "sum", "b": None}),
    lt.Table("grows", 10, features={"c": "mean"}),
]


def cache_for(rows, table=TABLES[0], rule=NARROW_ADAM):
    """The bytes of a cache that holds `rows` rows."""
    return cache_bytes(signature_of(table, rule).layout, rows)


def stored(tables, storage):
    return [dataclasses.replace(table, storage=storage) for table in tables]


def storage_of(kind, folder, cache):
    if kind == "host":
        return lt.HostMemory(cache=cache)
    return lt.SSD(folder, cache=cache, engine=kind.split()[0], offload_state=" " not in kind)


def build(folder, rule=NARROW_ADAM, tables=TABLES, seed=0, **options):
    options.setdefault("cache", cache_for(40))
    return lt.Embeddings(stored(tables, lt.SSD(folder, **options)), rule, seed=seed)


def run_script(folder, body, engine, is_fresh=False):
    """Only a fresh process ends by the interpreter's own shutdown."""
    head = (
        "import os, sys, torch, longtail as lt\n"
        f"table = lt.Table('t', 10, storage=lt.SSD(sys.argv[1], cache='64KB', engine={engine!r}))\n"
        "embeddings = lt.Embeddings([table], None)\n"
        "embeddings.write_rows('t', range(2000), torch.ones(2000, 10))\n"
    )
    command = [sys.executable, "-c", head + body, folder]
    if is_fresh:
        return subprocess.run(command, capture_output=True, text=True, timeout=120)
    return processes.run(command)


KINDS = ["rocksdb", "rocksdb without state", "log", "log without state", "host"]
