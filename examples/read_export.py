"""Scores a CSV file from an export with plain PyTorch, as a service without longtail would.

python examples/read_export.py EXPORT FILE.csv

It takes the built-in models of one label, in any dtype, after any deltas, and ids however they are
spelt. It needs the training file's column names, plain numbers and ISO times. docs/exports.md
describes the files.
"""

import csv
import json
import math
import re
import sys
import unicodedata
from datetime import UTC, datetime
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn.functional import linear

MISSING_ID, MASK = -(2**63), 2**64 - 1
MISSING_WORDS = ("", "?", "-", "na", "n/a", "nan", "null", "none", "\\n", "#n/a", "<na>")
TRUTHS = {"false": 0, "true": 1}
BLANKS = "".join(map(chr, range(33)))


def trimmed(cell):
    """Nothing, if the cell is missing."""
    cell = unicodedata.normalize("NFC", cell).lstrip(BLANKS).rstrip(BLANKS + "\xa0")
    return "" if cell.lower() in MISSING_WORDS else cell


def to_number(cell):
    number = float(TRUTHS.get(cell.lower(), cell or "nan"))
    return number if math.isfinite(number) else math.nan


def to_id(cell):
    """An integer is its own id, also as 7.0, 1e+05 or true. Other text is hashed by FNV-1a."""
    if not cell:
        return MISSING_ID
    if cell.lower() in TRUTHS:
        return TRUTHS[cell.lower()]
    if whole := re.fullmatch(r"(-?(0|[1-9][0-9]*))(\.0+)?", cell):
        cell = whole[1]
        if len(cell) <= 20 and abs(int(cell)) < 2**63:
            return int(cell)
    elif re.fullmatch(r"-?[0-9](\.[0-9]*)?[eE]\+[0-9]{2}", cell):
        if abs(float(cell)) >= 1e11:
            raise SystemExit(f"The id {cell} has been rounded.")
        if float(cell).is_integer():
            return int(float(cell))
    state = 0xCBF29CE484222325
    for byte in cell.encode():
        state = (state ^ byte) * 0x100000001B3 & MASK
    return state - (state >> 63 << 64)


def to_bucket(id_, buckets):
    """SplitMix64's finalizer."""
    mixed = id_ & MASK
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 & MASK
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB & MASK
    return (mixed ^ mixed >> 31) % buckets


def place_in(ids, id_):
    """The ids ascend."""
    place = torch.searchsorted(ids, torch.tensor(id_)).item()
    return place if place < len(ids) and ids[place].item() == id_ else None


class Export:
    def __init__(self, folder):
        manifest = json.loads((folder / "run.json").read_text())
        self.model, self.schema = manifest["model"], manifest["schema"]
        if "delta" in manifest:
            raise SystemExit("This is a delta. Give the export that it was applied to.")
        is_plain = "label" in self.schema and not self.schema.get("joins")
        if not is_plain or self.model["name"] not in ("deepfm", "dlrm", "dcnv2"):
            raise SystemExit("This example takes no joins, several labels or networks of your own.")
        files = (folder / manifest["weights"]).glob("*.safetensors")
        self.tables = {file.stem: load_file(file) for file in files}
        self.dense = self.tables.pop("dense")

    def score(self, row):
        bags, numbers = self.encode(row)
        vectors, terms = zip(
            *(self.pool(f"f{at}", bag) for at, bag in enumerate(bags)), strict=True
        )
        output = self.forward(torch.stack(vectors), sum(terms), torch.tensor(numbers))
        output = output * self.model["scale"] + self.model["offset"]
        return (output.sigmoid() if self.schema["label"]["task"] == "binary" else output).item()

    def encode(self, row):
        """A bag of ids for each feature, in column order, and the scaled numbers."""
        bags, numbers, buckets = [], [], self.model["buckets"]
        for column in (column for column in self.schema["columns"] if column["role"] != "ignored"):
            cell, role = trimmed(row[column["name"]]), column["role"]
            if role in ("weighted", "sequence"):
                raise SystemExit("This example does not read sequences, or libsvm's terms.")
            if role == "vector" or column.get("is_wrapped") or column.get("is_binary"):
                raise SystemExit("This example does not read vectors, bytes or lists in brackets.")
            if role in ("id", "both", "list"):
                items = filter(None, map(trimmed, cell.split(column["separator"] or "|")))
                cells = items if role == "list" else [cell]
                bags.append([to_bucket(i, buckets) if buckets else i for i in map(to_id, cells)])
            if role in ("number", "both"):
                scaling, number = column["scaling"], torch.tensor(to_number(cell))
                scaled = number.sign() * number.abs().log1p() - scaling["mean"]
                numbers.append((scaled / scaling["deviation"]).clamp(-8, 8).nan_to_num().item())
                if self.schema.get("bins") != 0:
                    below = sum(edge < number.item() for edge in scaling["edges"])
                    bags.append([len(scaling["edges"]) + 1 if number.isnan() else below])
            if role == "time":
                time = datetime.fromisoformat(cell) if cell else None
                time = time.astimezone(UTC) if time and time.tzinfo else time
                bags += [[time.hour], [time.weekday()]] if time else [[24], [7]]
        return bags, numbers

    def pool(self, feature, bag):
        """The mean of the bag's vectors, and of its linear terms. An unknown id counts as zeros."""
        rows = [row for id_ in bag if (row := self.row(feature, id_))]
        vector = sum((self.vector(row) for row in rows), torch.zeros(self.model["dim"]))
        term = sum((row["linear"][0] for row in rows if "linear" in row), torch.zeros(()))
        return vector / max(len(bag), 1), term / max(len(bag), 1)

    def row(self, feature, id_):
        """A patch has the rows that have changed since its table was written."""
        table, patch = self.tables[feature], self.tables.get(f"{feature}.patch")
        if patch and place_in(patch["removed"], id_) is not None:
            return None
        if patch and place_in(patch["ids"], id_) is not None:
            table = patch
        place = place_in(table["ids"], id_) if "ids" in table else id_
        keys = table.keys() - {"removed"}
        return None if place is None else {key: table[key][place] for key in keys}

    def vector(self, row):
        levels = row["weight"]
        if levels.dtype == torch.uint8:  # int4
            levels = torch.stack([levels & 15, levels >> 4], 1).flatten().float() - 8
        return levels[: self.model["dim"]].float() * row.get("scale", 1)

    def forward(self, vectors, linear_term, numbers):
        flat = torch.cat([vectors.flatten(), numbers])
        if self.model["name"] == "deepfm":
            pairs = (vectors @ vectors.T).triu(1).sum()
            return linear_term + pairs + self.layer("output", self.network("top", flat))
        if self.model["name"] == "dcnv2":
            crossed = flat
            for name in ("cross.0", "cross.1"):
                crossed = crossed + flat * self.layer(f"{name}.1", self.layer(f"{name}.0", crossed))
            return self.layer("output", torch.cat([crossed, self.network("top", flat)]))
        direct = self.network("bottom", numbers) if len(numbers) else vectors.sum(0)
        if len(numbers):
            vectors = torch.cat([direct[None], vectors])
        pairs = (vectors @ vectors.T)[tuple(torch.triu_indices(len(vectors), len(vectors), 1))]
        return self.layer("output", self.network("top", torch.cat([direct, pairs])))

    def layer(self, name, inputs):
        return linear(inputs, self.dense[f"{name}.weight"], self.dense.get(f"{name}.bias"))

    def network(self, name, inputs):
        """Linear layers 0, 2, 4, ..., each followed by a ReLU."""
        index = 0
        while f"{name}.{index}.weight" in self.dense:
            inputs, index = self.layer(f"{name}.{index}", inputs).relu(), index + 2
        return inputs


if __name__ == "__main__":
    if len(sys.argv) != 3:
        raise SystemExit(__doc__)
    export = Export(Path(sys.argv[1]))
    with Path(sys.argv[2]).open(encoding="utf-8", newline="") as file:
        print("score", *map(export.score, csv.DictReader(file)), sep="\n")
