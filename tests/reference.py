"""Tables in plain float64, one id at a time, written from the equations and not from the source."""

import hashlib
import struct

import numpy as np
import torch

import longtail as lt

MASK_64, MASK_32 = 2**64 - 1, 2**32 - 1


def _mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK_64
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK_64
    return x ^ x >> 31


def _bits(key, column):
    x = (key + column * 0x9E3779B9) & MASK_32
    x = ((x ^ x >> 16) * 0x21F0AAAD & MASK_32) ^ key >> 32
    x = (x ^ x >> 15) * 0x735A2D97 & MASK_32
    return x ^ x >> 15


def _row_key(table, seed, id_):
    text = (seed & MASK_64).to_bytes(8, "little") + table.name.encode()
    table_key = struct.unpack("<Q", hashlib.blake2b(text, digest_size=8).digest())[0]
    return _mix(table_key + id_ * 0x9E3779B97F4A7C15 & MASK_64)


def is_admitted(table, seed, id_, steps_before):
    key = _row_key(table, seed, id_) + (4 * steps_before + 3) * 0x9E3779B97F4A7C15
    return _mix(key & MASK_64) % table.admit_after == 0


def first_row(table, seed, id_):
    key = _row_key(table, seed, id_)
    spacing = float(np.float32((table.init.high - table.init.low) / 2**24))
    values = [table.init.low + (_bits(key, column) >> 8) * spacing for column in range(table.dim)]
    return torch.tensor(values, dtype=torch.float64).float().to(table.dtype).double().numpy()


def updated(rule, row, g, t):
    """The row's fields after step `t` with the summed gradient `g`."""
    kind, norm = type(rule).__name__, np.linalg.norm
    w, decay, new = row["weight"], rule.weight_decay, {}
    if kind == "SGD":
        w = w - rule.lr * (g + decay * w)
    elif kind.endswith("Adagrad"):
        if getattr(rule, "decoupled", False):
            w = w * (1 - rule.lr * decay)
        else:
            g = g + decay * w
        s = new["momentum1"] = row["momentum1"] + (g**2 if kind == "Adagrad" else np.mean(g**2))
        w = w - rule.lr * g / (np.sqrt(s) + rule.eps)
    elif kind == "LARS":
        ratio = norm(w) / (norm(g) + decay * norm(w)) if norm(w) and norm(g) else 1
        push = rule.lr * rule.eta * ratio * (g + decay * w)
        new["momentum1"] = rule.momentum * row["momentum1"] + push
        w = w - new["momentum1"]
    else:
        beta1, beta2 = rule.betas
        square = np.mean(g**2) if kind.startswith("Partial") else g**2
        m = new["momentum1"] = beta1 * row["momentum1"] + (1 - beta1) * g
        v = new["momentum2"] = beta2 * row["momentum2"] + (1 - beta2) * square
        u = m / (1 - beta1**t) / (np.sqrt(v / (1 - beta2**t)) + rule.eps) + decay * w
        ratio = norm(w) / norm(u) if kind.endswith("LAMB") and norm(w) and norm(u) else 1
        w = w - rule.lr * ratio * u
    if rule.max_norm is not None and norm(w) > rule.max_norm:
        w = w * rule.max_norm / norm(w)
    return {"weight": w, **new}


class Reference:
    """Takes `bags` as `{feature: [[id, ...], ...]}`, and `weights` shaped alike."""

    def __init__(self, tables, rule, seed=0):
        self.tables, self.rule, self.seed, self.steps = tables, rule, seed, 0
        self.rows = {table.name: {} for table in tables}
        self.grads = {}

    def row(self, table, id_):
        first = {"weight": first_row(table, self.seed, id_), "momentum1": 0.0, "momentum2": 0.0}
        return self.rows[table.name].get(id_, first)

    def _occurrences(self, bags, weights):
        """Yields table, feature, row of output, id, weight, and the bag's divisor."""
        for table in self.tables:
            for feature, pooling in table.features.items():
                position = 0
                for sample, bag in enumerate(bags[feature]):
                    for place, id_ in enumerate(bag):
                        weight = weights[feature][sample][place] if weights else 1.0
                        divisor = len(bag) if pooling == "mean" else 1
                        yield table, feature, sample if pooling else position, id_, weight / divisor
                        position += 1

    def forward(self, bags, weights=None, training=True):
        out = {
            feature: np.zeros((len(bags[feature]) if how else sum(map(len, bags[feature])), t.dim))
            for t in self.tables
            for feature, how in t.features.items()
        }
        for table, feature, at, id_, factor in self._occurrences(bags, weights):
            learns = training and table.trainable and (table.rule or self.rule)
            if learns or table.rows is not None or id_ in self.rows[table.name]:
                out[feature][at] += factor * self.row(table, id_)["weight"]
        return out

    def backward(self, bags, grads, weights=None):
        for table, feature, at, id_, factor in self._occurrences(bags, weights):
            if table.trainable:
                grad = factor * grads[feature][at].double().cpu().numpy()
                self.grads[table, id_] = self.grads.get((table, id_), 0) + grad

    def step(self):
        self.steps += 1
        for (table, id_), grad in self.grads.items():
            rule = table.rule or self.rule
            self.rows[table.name][id_] = updated(rule, self.row(table, id_), grad, self.steps)
        self.grads = {}


def id_pool(table, size=12):
    """The ids that random batches draw on: few, so that they repeat, and some of them extreme."""
    if table.rows is not None:
        return sorted({0, table.rows - 1, *(at * 7 % table.rows for at in range(size))})
    return [0, -1, 2**63 - 1, -(2**63), *(at * 2**40 - 5 for at in range(1, size))]


def random_bags(rng, tables, batch_size, longest=4, pool_size=12):
    bags = {}
    for table in tables:
        pool = id_pool(table, pool_size)
        for feature in table.features:
            lengths = rng.integers(0, longest + 1, batch_size)
            bags[feature] = [[pool[at] for at in rng.integers(0, len(pool), n)] for n in lengths]
    return {feature: bags[feature] for feature in rng.permutation(list(bags)).tolist()}


def random_weights(rng, bags):
    return {
        feature: [rng.uniform(-1, 2, len(bag)).astype(np.float32).tolist() for bag in own]
        for feature, own in bags.items()
    }


def random_grads(rng, out):
    return {
        feature: torch.from_numpy(rng.normal(size=part.shape)).to(part)
        for feature, part in out.items()
    }


def backward(out, grads):
    torch.autograd.backward([out[feature] for feature in grads], list(grads.values()))


def train(embeddings, steps, seed=0, batch_size=8, **shape):
    """Steps on seeded batches and gradients, which are the same for any module with its tables."""
    rng = np.random.default_rng(seed)
    for _ in range(steps):
        out = embeddings(lt.Ids.from_dict(random_bags(rng, embeddings.tables, batch_size, **shape)))
        backward(out, random_grads(rng, out))
        embeddings.optimizer.step()
        embeddings.optimizer.zero_grad()


def all_rows(embeddings, pool_size=12):
    return {
        (table.name, field): values.cpu()
        for table in embeddings.tables
        for field, values in embeddings.read_rows(table.name, id_pool(table, pool_size)).items()
    }


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_matches(embeddings, reference, rtol=2e-4, atol=2e-5):
    for table in reference.tables:
        ids = sorted({*id_pool(table), *reference.rows[table.name]})
        for field, values in embeddings.read_rows(table.name, ids).items():
            for id_, value in zip(ids, values.double().cpu().numpy(), strict=True):
                expected = reference.row(table, id_)[field]
                np.testing.assert_allclose(
                    value, expected, rtol, atol, err_msg=f"{field} of {table.name}[{id_}]"
                )
