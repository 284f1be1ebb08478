"""longtail's GPU kernels beside nn.EmbeddingBag, FBGEMM if installed, and the card's bandwidth."""

import argparse
import dataclasses
import importlib.metadata
import json

import torch
from workloads import (
    RULES,
    SHAPES,
    Fbgemm,
    Longtail,
    SparseBags,
    bandwidth,
    bytes_moved,
    print_table,
    race,
)

import longtail as lt

BATCHES = 4


def has_cuda_fbgemm():
    packages = importlib.metadata.packages_distributions().get("fbgemm_gpu", [])
    return any("cpu" not in name for name in packages)


def graphed(contender, ids, grad):
    static = lt.Ids(ids.features, ids.values.clone(), ids.offsets)
    contender.train(static, grad)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        contender.train(static, grad)

    def replay(ids, grad):
        static.values.copy_(ids.values)
        graph.replay()

    return replay


def measure(shape, rule_name, rounds, speed):
    batches = shape.batches(BATCHES, "cuda")
    grad = torch.randn(shape.batch, shape.tables * shape.dim, device="cuda")
    ours = Longtail(shape, RULES[rule_name], "cuda")
    calls = {
        "forward": ours.infer,
        "eager": ours.train,
        "graph": graphed(ours, batches[0], grad),
        "torch": SparseBags(shape, rule_name, "cuda").train,
    }
    if has_cuda_fbgemm():
        calls["fbgemm"] = Fbgemm(shape, rule_name, "cuda").train
    ms = race(calls, batches * 3, grad, rounds, torch.cuda.synchronize)
    ours.embeddings.check()
    row_bytes = ours.embeddings.stats()["t0"].bytes // shape.rows
    floor = bytes_moved(shape, batches[0], row_bytes) / speed
    ratios = {
        f"{peer} / eager": ms[peer] / ms["eager"] for peer in ("torch", "fbgemm") if peer in ms
    }
    return {**ms, **ratios, "at bandwidth": floor, "share of bandwidth": floor / ms["eager"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, nargs="+", default=[65_536, 4096])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")
    speed = bandwidth("cuda", torch.cuda.synchronize)
    rows = [
        {"shape": name, "batch": batch, "rule": rule}
        | measure(dataclasses.replace(shape, batch=batch), rule, options.rounds, speed)
        for batch in options.batch
        for name, shape in SHAPES.items()
        for rule in RULES
    ]
    card = {"card": torch.cuda.get_device_name(), "GB a second": round(speed / 1e6)}
    if options.json:
        print(json.dumps({**card, "torch": torch.__version__, "results": rows}, indent=1))
    else:
        print_table(f"{card}, torch {torch.__version__} (ms a step)", rows)


if __name__ == "__main__":
    main()
