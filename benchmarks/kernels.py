"""longtail's CPU kernels beside FBGEMM and a bare C loop, through the public interface."""

import argparse
import contextlib
import dataclasses
import json
from statistics import geometric_mean

import numpy as np
import torch
from floor import Floor
from hardware import processor
from workloads import (
    LR,
    RULES,
    SHAPES,
    Fbgemm,
    Longtail,
    Shape,
    SparseBags,
    drawn_shapes,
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
# Their dims are replaced.
SWEPT = {
    "bags": Shape(3, 400_000, 1, 1024, 50, None),
    "single": Shape(13, 100_000, 1, 4096, 1, 1.05),
}


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(before)


def fbgemm_calls(shape, rule_name):
    """It has two ways to take sequences."""
    modes = [False, True] if shape.sequences else [False]
    return {f"fbgemm {mode}": Fbgemm(shape, rule_name, bags_of_one=mode).train for mode in modes}


def race_variants(calls, batches, rounds, untimed=UNTIMED):
    """Calls whose names begin with the same word are one contender, and its fastest counts."""
    best = {}
    for name, ms in race(calls, batches, None, rounds, untimed=untimed).items():
        best[name.split()[0]] = min(ms, best.get(name.split()[0], ms))
    return best


def peers(shapes, options):
    for name, shape in shapes.items():
        batches = shape.batches(BATCHES)
        floor = Floor(shape, batches)
        for rule_name, rule in RULES.items():
            calls = {
                "fixed": Longtail(shape, rule).train,
                "growing": Longtail(shape, rule, growing=True).train,
                **floor.variants(),
                **fbgemm_calls(shape, rule_name),
            }
            for count in options.threads:
                with threads(count):
                    ms = race_variants(calls, batches, options.rounds)
                yield {
                    **{"shape": name, "rule": rule_name, "threads": count},
                    **{own: ms[own] for own in ("fbgemm", "fixed", "growing", "floor")},
                    **{f"{own} x": ms["fbgemm"] / ms[own] for own in ("fixed", "growing", "floor")},
                    "fixed / floor": ms["fixed"] / ms["floor"],
                }


def first_sight(options):
    """Growing tables that start empty in each round, so they pay for every row that they make."""
    for name, shape in options.shapes.items():
        batches = shape.batches(BATCHES)
        for rule_name, rule in RULES.items():
            growing = Longtail(shape, rule, growing=True)
            empty = growing.embeddings.state_dict()

            def train_afresh(ids, grad, growing=growing, empty=empty, first=batches[0]):
                if ids is first:
                    growing.embeddings.load_state_dict(empty)
                growing.train(ids, grad)

            calls = {"growing": train_afresh, **fbgemm_calls(shape, rule_name)}
            for count in options.threads:
                with threads(count):
                    ms = race_variants(calls, batches, options.rounds, untimed=0)
                yield {
                    **{"shape": name, "rule": rule_name, "threads": count},
                    **{"fbgemm": ms["fbgemm"], "growing": ms["growing"]},
                    "growing x": ms["fbgemm"] / ms["growing"],
                }


def dims(options):
    """Between each two powers of two: the last dim, one drawn from the seed, and the first."""
    rng, rule = np.random.default_rng(options.seed), RULES["rowwise-adagrad"]
    for power in (4, 8, 16, 32, 64, 128, 256):
        chosen = sorted({power // 2 + 1, int(rng.integers(power // 2 + 1, power)), power - 1})
        for name, shape in SWEPT.items():
            batches, calls = shape.batches(BATCHES), {}
            for dim in (*chosen, power):
                own = dataclasses.replace(shape, dim=dim)
                calls[f"ours-{dim}"] = Longtail(own, rule).train
                calls |= Floor(own, batches).variants(f"floor-{dim}")
            ms = race_variants(calls, batches, options.rounds)
            for dim in chosen:
                yield {
                    **{"shape": name, "dim": dim, "ms": ms[f"ours-{dim}"]},
                    "floor / next power": ms[f"floor-{dim}"] / ms[f"floor-{power}"],
                    "ours / next power": ms[f"ours-{dim}"] / ms[f"ours-{power}"],
                }


def plain_pytorch(options):
    for name, shape in SHAPES.items():
        for rule_name, rule in RULES.items():
            ours, theirs = Longtail(shape, rule), SparseBags(shape, rule_name)
            calls = {"fixed": ours.train, "torch": theirs.train}
            ms = race(calls, shape.batches(BATCHES), None, options.rounds, untimed=UNTIMED)
            yield {"shape": name, "rule": rule_name, **ms, "fixed x": ms["torch"] / ms["fixed"]}


def precisions(options):
    shape, narrow = SHAPES["wide"], torch.bfloat16
    batches = shape.batches(BATCHES)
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
        calls = {name: own.train for name, own in contenders.items()}
        ms = race(calls, batches, None, options.rounds, untimed=UNTIMED)
        ratios = {f"{name} / float32": ms[name] / ms["float32"] for name in list(ms)[1:]}
        yield {"rule": kind.__name__, "bfloat16": what, **ms, **ratios}


def rules(options):
    for shape_name, shape in SHAPES.items():
        batches = shape.batches(BATCHES)
        sgd = Longtail(shape, RULES["sgd"])
        for name, kind in list(lt.rules.BY_NAME.items())[1:]:
            own = Longtail(shape, kind(LR))
            calls = {"ms": own.train, "sgd": sgd.train}
            ms = race(calls, batches, None, options.rounds, untimed=UNTIMED)
            size = own.embeddings.stats()["t0"].bytes / sgd.embeddings.stats()["t0"].bytes
            yield {
                "shape": shape_name,
                "rule": name,
                **ms,
                "time a byte / sgd's": ms["ms"] / ms["sgd"] / size,
            }


PARTS = {
    "peers": lambda options: peers(options.shapes, options),
    "first-sight": first_sight,
    "dims": dims,
    "awkward": lambda options: peers(AWKWARD, options),
    "pytorch": plain_pytorch,
    "precisions": precisions,
    "rules": rules,
}


def print_summary(rows):
    """Of each ratio, over all the rows and then for each rule and number of threads."""
    groups = {"all": rows}
    for key in {"rule", "threads"} & set(rows[0]) if "shape" in rows[0] else ():
        for row in rows:
            groups.setdefault(f"{key} {row[key]}", []).append(row)
    for key in (key for key in rows[0] if key.endswith((" x", "floor", "power")) and " " in key):
        for name, group in groups.items():
            ratios = [row[key] for row in group]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"{key}, {name}: geometric mean {geometric_mean(ratios):.2f}; {spread}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seed", type=int, default=0, help="of the shapes and dims that are drawn")
    parser.add_argument("--only", nargs="+", metavar="SHAPE", help="such as wide, or 'ragged 4'")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    shapes = SHAPES | drawn_shapes(options.seed)
    options.shapes = {name: shapes[name] for name in options.only or shapes}
    results = {"shapes": [{"name": name, "shape": str(shapes[name])} for name in options.shapes]}
    if not options.json:
        print_table(f"{processor()}; tables x rows x dim; batch x ids a bag", results["shapes"])
    for part in options.parts:
        rows = results[part] = list(PARTS[part](options))
        if not options.json:
            print_table(f"{part} (ms a step; x is the peer's time over this one's)", rows)
            print_summary(rows)
    if options.json:
        print(json.dumps({"processor": processor(), **results}, indent=1))


if __name__ == "__main__":
    main()
