"""Whatever is done to them, tables behind a tiny cache equal tables in memory, bit for bit."""

import shutil
import tempfile
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import longtail as lt
from tests import reference
from tests.reference import all_rows, assert_same_bits, id_pool, random_grads
from tests.stores import tiers
from tests.stores.tiers import KINDS, NARROW_ADAM, cache_for, storage_of, stored

# Two tables share one cache, and the third has a layout and a cache of its own.
TRACKED = lt.Table("tracked", 10, track_usage=True)
TABLES = [*tiers.TABLES, TRACKED]
POOL = 24
# A batch has at most 4 ids a feature, and the smallest shared cache holds just that.
BATCH = {"batch_size": 2, "longest": 2, "pool_size": POOL}
seeds, tables = st.integers(0, 2**16), st.sampled_from(TABLES)


class Twins(RuleBasedStateMachine):
    def __init__(self, kind, parent):
        super().__init__()
        self.kind, self.folder = kind, Path(tempfile.mkdtemp(dir=parent))
        self.plain, self.cached = lt.Embeddings(TABLES, NARROW_ADAM), self.build(6, seed=0)
        self.prefetched, self.is_pending, self.is_saved = deque(), False, False
        self.train(seed=0, steps=6)  # Every history starts with a full, dirty cache.

    def build(self, rows, seed):
        size = cache_for(2 * rows) + cache_for(rows, TRACKED)
        storage = storage_of(self.kind, self.folder / "live", size)
        return lt.Embeddings(stored(TABLES, storage), NARROW_ADAM, seed=seed)

    def on_both(self, action):
        assert_same_bits(action(self.cached), action(self.plain))

    def next_batch(self, rng):
        if self.prefetched:
            return self.prefetched.popleft()
        return lt.Ids.from_dict(reference.random_bags(rng, TABLES, **BATCH))

    @rule(seed=seeds, batches=st.integers(1, 4))
    def accumulate(self, seed, batches):
        rng = np.random.default_rng(seed)
        for _ in range(batches):
            ids = self.next_batch(rng)
            cached, plain = dict(self.cached.train()(ids)), dict(self.plain.train()(ids))
            assert_same_bits(cached, plain)
            grads = random_grads(rng, plain)
            reference.backward(cached, grads)
            reference.backward(plain, grads)
        self.is_pending = True

    @rule(seed=seeds, steps=st.integers(1, 4))
    def train(self, seed, steps):
        for step in range(steps):
            self.accumulate(seed + step, 1)
            self.finish("step")

    @precondition(lambda self: self.is_pending)
    @rule(how=st.sampled_from(["step", "clip", "drop"]))
    def finish(self, how):
        if how == "clip":
            self.on_both(lambda module: lt.clip_grad_norm_(module, 1.0))
        for module in (self.cached, self.plain):
            if how != "drop":
                module.optimizer.step()
            module.optimizer.zero_grad()
        self.is_pending = False

    @rule(seed=seeds, batches=st.integers(1, 6))
    def prefetch(self, seed, batches):
        rng = np.random.default_rng(seed)
        for _ in range(batches):
            self.prefetched.append(lt.Ids.from_dict(reference.random_bags(rng, TABLES, **BATCH)))
            self.cached.prefetch(self.prefetched[-1])

    @rule(seed=seeds)
    def evaluate(self, seed):
        ids = self.next_batch(np.random.default_rng(seed))
        with torch.no_grad():
            self.on_both(lambda module: dict(module.eval()(ids)))

    @rule(table=tables, seed=seeds, count=st.integers(0, POOL))
    def write_rows(self, table, seed, count):
        rng = np.random.default_rng(seed)
        ids = torch.from_numpy(rng.permutation(id_pool(table, POOL))[:count])
        weight = torch.from_numpy(rng.random((count, table.dim), np.float32))
        for module in (self.cached, self.plain):
            module.write_rows(table.name, ids, weight)

    @rule(limit=st.sampled_from(["min_uses", "max_age"]), steps=st.integers(0, 4))
    def prune(self, limit, steps):
        self.on_both(lambda module: module.prune("tracked", **{limit: steps}))

    @precondition(lambda self: not self.is_pending)
    @rule()
    def save(self):
        lt.save(self.folder / "cached", {"tables": self.cached})
        lt.save(self.folder / "plain", {"tables": self.plain})
        self.is_saved = True

    @precondition(lambda self: self.is_saved)
    @rule(names=st.permutations(["cached", "plain"]))
    def load(self, names):
        for name, module in zip(names, (self.cached, self.plain), strict=True):
            lt.load(self.folder / name, {"tables": module})
        self.is_pending = False

    @precondition(lambda self: self.kind != "host" and not self.is_pending)
    @rule(rows=st.integers(6, 15), seed=seeds)
    def reopen(self, rows, seed):
        self.cached.close()
        self.cached = self.build(rows, seed)

    @rule()
    def read_every_row(self):
        """Not an invariant, because it would push every dirty row out after each rule."""
        self.on_both(lambda module: all_rows(module, POOL))

    @invariant()
    def as_many_rows_are_learnt(self):
        self.on_both(lambda module: [own.rows for own in module.stats().values()])

    def teardown(self):
        with self.cached:
            self.read_every_row()
        shutil.rmtree(self.folder)


@pytest.mark.parametrize("kind", KINDS)
def test_a_tiny_cache_equals_memory_after_any_history(tmp_path, request, kind):
    chosen = settings(
        max_examples=200 if request.config.getoption("--full") else 12,
        stateful_step_count=30,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Twins(kind, tmp_path), settings=chosen)
