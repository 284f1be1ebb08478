import json
import zlib

import numpy as np
import torch
from torch import nn

import longtail as lt
from tests import reference

ADAM = lt.rules.Adam(lr=0.05)
NARROW_ADAM = lt.rules.PartialRowwiseAdam(
    lr=0.05, momentum1_dtype=torch.bfloat16, momentum2_dtype=torch.bfloat16
)
ROWWISE = lt.rules.RowwiseAdagrad(lr=0.1)


def tables(track_usage=False, **settings):
    return [
        lt.Table("item", 10, rows=101, **settings),
        lt.Table("user", 10, track_usage=track_usage, **settings),
    ]


def embeddings(rule=ADAM, seed=3, device=None, **settings):
    return lt.Embeddings(tables(**settings), rule, seed=seed, device=device)


def trained(rule=ADAM, steps=3, **settings):
    module = embeddings(rule, **settings)
    reference.train(module, steps)
    return module


def rows(module, pool_size=40):
    """Trained rows, and absent ones too."""
    return reference.all_rows(module, pool_size)


def weights(module):
    return {key: value for key, value in rows(module).items() if key[1] == "weight"}


def assert_equal_now_and_later(actual, expected, **shape):
    """Training both further shows a wrong step count, seed or setting."""
    reference.assert_same_bits(rows(actual), rows(expected))
    for module in (actual, expected):
        reference.train(module, 3, seed=77, **shape)
    reference.assert_same_bits(rows(actual), rows(expected))


class Box:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Model(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables
        self.top = nn.Sequential(nn.Linear(20, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))

    def forward(self, ids):
        return self.top(self.tables(ids).pooled)


class Run:
    """A model with all that trains it."""

    def __init__(self, rule=ADAM, seed=3, device="cpu", **settings):
        torch.manual_seed(seed)
        self.model = Model(embeddings(rule, seed, device, **settings)).to(device)
        self.dense = torch.optim.Adam(self.model.top.parameters(), lr=0.01)
        self.optimizer = lt.optim.combine(self.dense, self.model.tables.optimizer)
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 5], gamma=0.5)
        self.objects = {"model": self.model, "dense": self.dense, "schedule": self.schedule}

    def train(self, start, stop):
        for step in range(start, stop):
            bags = reference.random_bags(np.random.default_rng(step), self.model.tables.tables, 8)
            (self.model(lt.Ids.from_dict(bags)) - 1).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.schedule.step()
        return self

    def everything(self):
        state = {
            "rows": rows(self.model.tables),
            "top": self.model.top.state_dict(),
            "dense": self.dense.state_dict()["state"],
            "rates": [group["lr"] for group in self.optimizer.param_groups],
            "epoch": self.schedule.last_epoch,
        }
        return torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, state)


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in sorted(folder.rglob("*"))
    }


def manifest(folder):
    return json.loads((folder / "checkpoint.json").read_text())


def generation(folder):
    return folder / manifest(folder)["generation"]


def rewrite_manifest(folder, change):
    """Edits the manifest, and gives it the checksum that the documentation describes."""
    content = manifest(folder)
    del content["crc32"]
    change(content)
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    content["crc32"] = zlib.crc32(text.encode())
    (folder / "checkpoint.json").write_text(json.dumps(content))


def flip_a_bit(path, fraction=0.5):
    data = bytearray(path.read_bytes())
    data[int((len(data) - 1) * fraction)] ^= 1
    path.unlink()  # RocksDB's files are linked to those of the live table.
    path.write_bytes(data)
