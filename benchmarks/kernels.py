"""longtail's CPU kernels beside FBGEMM and nn.EmbeddingBag, through the public interface."""

import argparse
import dataclasses
import json
from statistics import geometric_mean

import torch
from workloads import (
    LR,
    RULES,
    SHAPES,
    Fbgemm,
    Longtail,
    Shape,
    SparseBags,
    bandwidth,
    bytes_moved,
    print_table,
    race,
)

import longtail as lt

BATCHES, UNTIMED = 16, 4
AWKWARD = {
    "one table": Shape(1, 2_000_000, 64, 4096, 20, 1.05),
    "batch 64": dataclasses.replace(SHAPES["one-hot"], batch=64),
    "200 small tables": Shape(200, 1000, 16, 512, 1, 1.05),
}


def inputs(shape):
    return shape.batches(BATCHES), torch.randn(shape.batch, shape.tables * shape.dim)


def beside_peers(shapes, rounds):
    speed = bandwidth()
    for shape_name, shape in shapes.items():
        batches, grad = inputs(shape)
        for rule_name, rule in RULES.items():
            contenders = {
                "fixed": Longtail(shape, rule),
                "growing": Longtail(shape, rule, growing=True),
                "fbgemm": Fbgemm(shape, rule_name),
                "torch": SparseBags(shape, rule_name),
            }
            calls = {name: contender.train for name, contender in contenders.items()}
            calls["forward"] = contenders["fixed"].infer
            calls["fbgemm forward"] = contenders["fbgemm"].infer
            ms = race(calls, batches, grad, rounds, untimed=UNTIMED)
            row_bytes = contenders["fixed"].embeddings.stats()["t0"].bytes // shape.rows
            yield {
                "shape": shape_name,
                "rule": rule_name,
                **ms,
                "at bandwidth": bytes_moved(shape, batches[0], row_bytes) / speed,
                "fixed x": ms["fbgemm"] / ms["fixed"],
                "growing x": ms["fbgemm"] / ms["growing"],
                "forward x": ms["fbgemm forward"] / ms["forward"],
            }


def first_sight(rounds):
    """Growing tables that start empty in each round, so they pay for every row that they make."""
    for shape_name, shape in SHAPES.items():
        batches, grad = inputs(shape)
        growing = Longtail(shape, RULES["rowwise-adagrad"], growing=True)
        empty = growing.embeddings.state_dict()

        def train_afresh(ids, grad, growing=growing, empty=empty, first=batches[0]):
            if ids is first:
                growing.embeddings.load_state_dict(empty)
            growing.train(ids, grad)

        calls = {"growing": train_afresh, "fbgemm": Fbgemm(shape, "rowwise-adagrad").train}
        ms = race(calls, batches, grad, rounds)
        yield {"shape": shape_name, **ms, "growing x": ms["fbgemm"] / ms["growing"]}


def precisions(rounds):
    shape, narrow = SHAPES["wide"], torch.bfloat16
    batches, grad = inputs(shape)
    cases = [
        ("weights", lt.rules.SGD, narrow, {}),
        ("weights", lt.rules.RowwiseAdagrad, narrow, {}),
        (
            "state",
            lt.rules.PartialRowwiseAdam,
            torch.float32,
            {"momentum1_dtype": narrow, "momentum2_dtype": narrow},
        ),
        (
            "state",
            lt.rules.Adam,
            torch.float32,
            {"momentum1_dtype": narrow, "momentum2_dtype": narrow},
        ),
    ]
    for what, kind, dtype, state in cases:
        contenders = {
            "float32": Longtail(shape, kind(LR)),
            "nearest": Longtail(shape, kind(LR, stochastic_rounding=False, **state), dtype=dtype),
            "stochastic": Longtail(shape, kind(LR, **state), dtype=dtype),
        }
        ms = race(
            {name: own.train for name, own in contenders.items()},
            batches,
            grad,
            rounds,
            untimed=UNTIMED,
        )
        ratios = {f"{name} / float32": ms[name] / ms["float32"] for name in list(ms)[1:]}
        yield {"rule": kind.__name__, "bfloat16": what, **ms, **ratios}


def rules(rounds):
    for shape_name, shape in SHAPES.items():
        batches, grad = inputs(shape)
        sgd = Longtail(shape, RULES["sgd"])
        for name, kind in list(lt.rules.BY_NAME.items())[1:]:
            own = Longtail(shape, kind(LR))
            ms = race({"ms": own.train, "sgd": sgd.train}, batches, grad, rounds, untimed=UNTIMED)
            size = own.embeddings.stats()["t0"].bytes / sgd.embeddings.stats()["t0"].bytes
            yield {
                "shape": shape_name,
                "rule": name,
                **ms,
                "time a byte / sgd's": ms["ms"] / ms["sgd"] / size,
            }


PARTS = {
    "peers": lambda rounds: beside_peers(SHAPES, rounds),
    "first-sight": first_sight,
    "awkward": lambda rounds: beside_peers(AWKWARD, rounds),
    "precisions": precisions,
    "rules": rules,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    results = {}
    for part in options.parts:
        rows = results[part] = list(PARTS[part](options.rounds))
        if not options.json:
            print_table(f"{part} (ms a step; x is FBGEMM's time over ours)", rows)
            for key in (key for key in rows[0] if key.endswith(" x")):
                print(f"geometric mean, {key}: {geometric_mean(row[key] for row in rows):.2f}")
    if options.json:
        print(json.dumps({"threads": torch.get_num_threads(), **results}, indent=1))


if __name__ == "__main__":
    main()
