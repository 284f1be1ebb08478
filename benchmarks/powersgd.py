"""Measure PowerSGD on two gloo ranks of one thread each.

    python benchmarks/powersgd.py hook      # step time beside torch's hook, with one bucket
    python benchmarks/powersgd.py quality   # bytes and AUC beside plain all-reduce, on census-kdd
    python benchmarks/powersgd.py link      # training time over a slow link; needs root, ip and tc

Rivals take turns within one run, so that a change in the machine's speed reaches all of them.
"""

import argparse
import csv
import gzip
import itertools
import json
import statistics
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from hardware import processor
from ranks import RANKS, arguments_of, be_rank, launch, positive
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as torch_powersgd
from torch.nn.parallel import DistributedDataParallel
from workloads import print_table

from longtail.distributed.powersgd import PowerSGD

BATCH = 512  # for each rank
MODELS = {
    "512-256 MLP": [512, 512, 256, 1],
    "large MLP": [479, 1024, 1024, 512, 256, 1],
    "50 thin layers": [64] * 51,
}
CENSUS = Path("census-kdd/census-income.test.gz")
CENSUS_NUMBERS = {0, 5, 16, 17, 18, 30, 39}
CENSUS_SURVEY_WEIGHT, CENSUS_LABEL = 24, 41


def mlp(widths):
    layers = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


# The hook's own cost


def with_hook(rival, widths, matrix_rank):
    torch.manual_seed(0)
    model = DistributedDataParallel(mlp(widths), bucket_cap_mb=1024)
    if rival == "longtail":
        PowerSGD(matrix_rank, start_step=2).attach(model)
    elif rival == "torch":
        state = torch_powersgd.PowerSGDState(None, matrix_rank, start_powerSGD_iter=2)
        model.register_comm_hook(state, torch_powersgd.powerSGD_hook)
    return model


def seconds_per_pass(model, x, passes=5):
    dist.barrier()
    start = time.perf_counter()
    for _ in range(passes):
        model.zero_grad()
        model(x).square().mean().backward()
    return (time.perf_counter() - start) / passes


def measure_hook(args):
    for name, widths in MODELS.items():
        rivals = ["all_reduce", "torch", "longtail"]
        models = {rival: with_hook(rival, widths, args.matrix_rank) for rival in rivals}
        torch.manual_seed(dist.get_rank())
        x = torch.randn(32, widths[0])  # A small batch leaves the hook most of the time.
        times = {rival: [] for rival in rivals}
        for turn in range(1 + args.rounds):
            for rival in rivals[:: 1 if turn % 2 else -1]:
                seconds = seconds_per_pass(models[rival], x)
                if turn > 0:
                    times[rival].append(seconds)
        buckets = models["torch"]._get_ddp_logging_data()["num_buckets_reduced"]
        assert buckets == 1, buckets
        pairs = zip(times["longtail"], times["torch"], strict=True)
        yield {
            "model": name,
            "parameters": sum(param.numel() for param in models["torch"].parameters()),
            **{f"{rival}_ms": statistics.median(times[rival]) * 1e3 for rival in rivals},
            "longtail_over_torch": statistics.median(ours / theirs for ours, theirs in pairs),
        }


# Training on census-kdd


def read_census(folder):
    """Return (inputs, labels) for training, then for testing, which takes the last fifth."""
    with gzip.open(folder / CENSUS, "rt") as file:
        columns = list(zip(*csv.reader(file, skipinitialspace=True), strict=True))
    labels = torch.tensor([text == "50000+." for text in columns[CENSUS_LABEL]]).float()
    split = len(labels) * 4 // 5
    parts = []
    for index, column in enumerate(columns):
        if index in CENSUS_NUMBERS:
            values = torch.tensor([float(text) for text in column]).log1p()
            parts.append(((values - values[:split].mean()) / values[:split].std())[:, None])
        elif index not in (CENSUS_SURVEY_WEIGHT, CENSUS_LABEL):
            codes = {text: code for code, text in enumerate(sorted(set(column)))}
            parts.append(torch.eye(len(codes))[torch.tensor([codes[text] for text in column])])
    inputs = torch.cat(parts, dim=1)
    return (inputs[:split], labels[:split]), (inputs[split:], labels[split:])


def auc(scores, labels):
    """The share of (positive, negative) pairs in the right order, a tie counting half."""
    positive, negative = scores[labels == 1].numpy(), np.sort(scores[labels == 0].numpy())
    below = sum(np.searchsorted(negative, positive, side).mean() for side in ("left", "right"))
    return float(below / 2 / len(negative))


def train(data, args, seed, compress):
    (inputs, labels), (test_inputs, test_labels) = data
    torch.manual_seed(seed)
    model = DistributedDataParallel(mlp([inputs.shape[1], 512, 256, 1]))
    hook = PowerSGD(args.matrix_rank, seed=seed).attach(model) if compress else None
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    steps = len(labels) // (RANKS * BATCH)
    dist.barrier()
    start = time.perf_counter()
    for _ in range(args.epochs):
        order = torch.randperm(len(labels))[: steps * RANKS * BATCH].view(steps, RANKS, BATCH)
        for rows in order[:, dist.get_rank()]:
            optimizer.zero_grad()
            logits = model(inputs[rows]).squeeze(1)
            nn.functional.binary_cross_entropy_with_logits(logits, labels[rows]).backward()
            optimizer.step()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        scores = model.module(test_inputs).squeeze(1)
    return {"seconds": seconds, "auc": auc(scores, test_labels), **(hook.stats() if hook else {})}


def train_pairs(args):
    data = read_census(args.data)
    for seed in range(args.seeds):
        order = (True, False) if seed % 2 else (False, True)
        runs = {compress: train(data, args, seed, compress) for compress in order}
        yield seed, runs[False], runs[True]


def measure_quality(args):
    for seed, plain, ours in train_pairs(args):
        yield {
            "seed": seed,
            "bytes_before": ours["bytes_before"],
            "bytes_after": ours["bytes_after"],
            "step_ratio": ours["bytes_before"] / ours["bytes_after"],
            "run_ratio": ours["total_bytes_before"] / ours["total_bytes_after"],
            "all_reduce_auc": plain["auc"],
            "longtail_auc": ours["auc"],
        }


def measure_link(args):
    for seed, plain, ours in train_pairs(args):
        yield {
            "seed": seed,
            "mbit_per_s": args.mbit,
            "steps": ours["steps"],
            "all_reduce_s": plain["seconds"],
            "longtail_s": ours["seconds"],
            "speedup": plain["seconds"] / ours["seconds"],
        }


MEASURES = {"hook": measure_hook, "quality": measure_quality, "link": measure_link}


def main():
    data = Path(__file__).resolve().parents[2] / "shared" / "data"
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=MEASURES)
    parser.add_argument("--data", type=Path, default=data, help=f"the folder that holds {CENSUS}")
    parser.add_argument("--matrix-rank", type=positive, default=2)
    parser.add_argument("--rounds", type=positive, default=21, help="turns that each hook takes")
    parser.add_argument("--epochs", type=positive, default=3)
    parser.add_argument("--seeds", type=positive, help="pairs of runs: 3 for quality, 1 for link")
    parser.add_argument("--mbit", type=positive, default=100, help="the link's rate each way")
    args = arguments_of(parser)
    args.seeds = args.seeds or (1 if args.measure == "link" else 3)
    if args.measure != "hook" and not (args.data / CENSUS).exists():
        parser.error(f"{args.data / CENSUS} is missing. Give --data the folder that holds it.")
    if args.rank is not None:
        be_rank(args, MEASURES[args.measure])
        return

    results = launch(args)
    setup = {
        "hardware": f"{processor()}, {RANKS} ranks of 1 thread",
        "torch": torch.__version__,
        "matrix_rank": args.matrix_rank,
    }
    if args.json:
        print(json.dumps({**setup, "results": results}, indent=2))
        return
    title = "{hardware}; torch {torch}; matrix rank {matrix_rank}".format(**setup)
    print_table(
        title,
        [{k: f"{v:.4g}" if isinstance(v, float) else v for k, v in r.items()} for r in results],
    )


if __name__ == "__main__":
    main()
