"""Models of two public libraries, unchanged, before and after `lt.convert`; and `lookup` alone.

pip install deepctr-torch==0.3.0 torch-rechub==0.9.0
"""

import argparse
import contextlib
import copy
import json
import sys
import tempfile
import types
import warnings

import numpy as np
import torch
from hardware import processor
from torch import nn
from torch.nn.functional import binary_cross_entropy
from workloads import LR, print_table, race, zipf_ids

import longtail as lt

FIELDS, DIM, HISTORY, EPS = 8, 16, 20, 1e-6
NAMES = [f"c{at}" for at in range(FIELDS)]

# DeepCTR-Torch would ask the network for its latest version when it is imported.
sys.modules["deepctr_torch.utils"] = types.SimpleNamespace(check_version=lambda _: None)


def deepctr(kind, rows, penalty=False):
    from deepctr_torch import inputs, models

    columns = [inputs.SparseFeat(name, rows, DIM) for name in NAMES]
    history = inputs.SparseFeat("hist_c0", rows, DIM, embedding_name="c0")
    options = {} if penalty else {"l2_reg_embedding": 0}
    if kind == "DIN":
        columns.append(inputs.VarLenSparseFeat(history, HISTORY, length_name="length"))
        model = models.DIN(columns, ["c0"], **options)
    else:
        model = models.DeepFM(columns, columns, **options, l2_reg_linear=1e-5 * penalty)

    def loss_of(model, batch):
        ids, history, labels = batch
        lengths = torch.full((len(ids), 1), HISTORY)
        scores = model(torch.cat([ids, history, lengths], 1).float())[:, 0]
        return (
            binary_cross_entropy(scores, labels, reduction="sum") + model.get_regularization_loss()
        ) / len(ids)

    return model, loss_of


def rechub(kind, rows):
    from torch_rechub.basic.features import SequenceFeature, SparseFeature
    from torch_rechub.models import ranking

    columns = [SparseFeature(name, rows, DIM) for name in NAMES]
    history = SequenceFeature("history", rows, DIM, pooling="concat", shared_with="c0")
    if kind == "DIN":
        model = ranking.DIN(columns[1:], [history], columns[:1], {"dims": [256, 128]}, {})
    else:
        model = ranking.DeepFM(columns, columns, {"dims": [256, 128]})

    def loss_of(model, batch):
        ids, history, labels = batch
        given = {**dict(zip(NAMES, ids.T, strict=True)), "history": history}
        return binary_cross_entropy(model(given), labels)

    return model, loss_of


MODELS = {
    "DeepCTR-Torch DeepFM": lambda rows: deepctr("DeepFM", rows),
    "DeepCTR-Torch DIN": lambda rows: deepctr("DIN", rows),
    "torch-rechub DeepFM": lambda rows: rechub("DeepFM", rows),
    "torch-rechub DIN": lambda rows: rechub("DIN", rows),
    "DeepCTR-Torch DeepFM, with its penalty": lambda rows: deepctr("DeepFM", rows, penalty=True),
}


def batches(rows, size, count):
    """The label mostly follows the first two ids, so there is something to learn."""
    rng = np.random.default_rng(0)
    ids = torch.from_numpy(zipf_ids(rng, rows, 1.05, (count, size, FIELDS + HISTORY)))
    chance = 0.1 + 0.4 * (ids[..., 0] % 2 + ids[..., 1] % 2)
    labels = (torch.from_numpy(rng.random(chance.shape)) < chance).float()
    return list(zip(ids[..., :FIELDS], ids[..., FIELDS:], labels, strict=True))


def stepper(model, loss_of, how, **options):
    """Adagrad throughout. Returns a function that takes a step, and any tables to close."""
    model, tables = copy.deepcopy(model), contextlib.nullcontext()
    if how == "converted":
        tables = lt.convert(model, lt.rules.Adagrad(LR, eps=EPS), **options)
    for module in model.modules():
        if how == "sparse" and isinstance(module, nn.Embedding):
            module.sparse = True
    optimizer = torch.optim.Adagrad(model.parameters(), LR, eps=EPS)
    if how == "converted":
        optimizer = lt.optim.combine(optimizer, tables.optimizer)

    def step(batch, _=None):
        loss = loss_of(model, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step, tables


def losses(options):
    """The mean of the last 20 steps. The cache holds about a tenth of the rows."""
    rows, steps = 20_000, batches(20_000, 256, 200)
    for name, build in MODELS.items():
        torch.manual_seed(0)
        model, result = build(rows), {"model": name}
        for place in ("plain", "RAM", "log", "rocksdb"):
            with tempfile.TemporaryDirectory() as folder:
                on_ssd = place in ("log", "rocksdb")
                storage = lt.SSD(folder, cache="3MB", engine=place) if on_ssd else None
                how = "plain" if place == "plain" else "converted"
                step, tables = stepper(*model, how, storage=storage)
                with tables:
                    own = [step(batch) for batch in (steps[:40] if "penalty" in name else steps)]
            result |= {"first": f"{own[0]:.5f}", place: f"{np.mean(own[-20:]):.5f}"}
        assert result["RAM"] == result["log"] == result["rocksdb"], result
        assert abs(float(result["RAM"]) - float(result["plain"])) < 2e-3, result
        yield result


def speed(options):
    steps = batches(options.rows, options.batch, 6)
    for name, build in MODELS.items():
        model = build(options.rows)
        calls = {how: stepper(*model, how)[0] for how in ("plain", "sparse", "converted")}
        ms = race(calls, steps[: 2 if "penalty" in name else None], None, options.rounds, untimed=1)
        ratios = {f"{how} x": ms[how] / ms["converted"] for how in ("plain", "sparse")}
        yield {"model": name, **ms, **ratios}


def lookup(options):
    rng, rows = np.random.default_rng(0), options.rows
    for dim in (16, 50, 64, 128):
        for name in ("Zipf 1.05", "uniform"):
            shape = 16, 256, 50
            ids = (
                rng.integers(0, rows, shape)
                if name == "uniform"
                else zipf_ids(rng, rows, 1.05, shape)
            )
            plain = nn.Embedding(rows, dim, sparse=True)
            adagrad = torch.optim.Adagrad(plain.parameters(), LR)
            ours = lt.Embeddings([lt.Table("t", dim, rows=rows)], lt.rules.Adagrad(LR))

            def with_torch(ids, grad, plain=plain, adagrad=adagrad):
                plain(ids).backward(grad)
                adagrad.step()
                adagrad.zero_grad()

            def with_lookup(ids, grad, ours=ours):
                ours.lookup("t", ids).backward(grad)
                ours.optimizer.step()
                ours.optimizer.zero_grad()

            calls, grad = {"torch": with_torch, "lookup": with_lookup}, torch.randn(256, 50, dim)
            ms = race(calls, list(torch.from_numpy(ids)), grad, options.rounds, untimed=4)
            yield {"dim": dim, "ids": name, **ms, "x": ms["torch"] / ms["lookup"]}


def main():
    parts = {"losses": losses, "speed": speed, "lookup": lookup}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rows", type=int, default=1_000_000, help="of each table")
    parser.add_argument("--batch", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    torch.sparse.check_sparse_tensor_invariants.disable()
    warnings.filterwarnings("ignore", "The loss reads the whole weight")
    results = {part: list(parts[part](options)) for part in options.parts}
    if options.json:
        print(json.dumps({"processor": processor(), **results}))
    else:
        for part, rows in results.items():
            print_table(f"{part}; {processor()}; times are ms a step", rows)


if __name__ == "__main__":
    main()
