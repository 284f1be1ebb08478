"""Time an eager step of longtail's ASGD against torch's.

    python benchmarks/asgd.py [--device cuda] [--dtype bfloat16] [--json]

The two take turns on the same parameters, so that a change in the machine's speed reaches both.
"""

import argparse
import itertools
import json
import statistics
import time

import torch
from hardware import processor

from longtail.optim import ASGD

# The widths of each model's stacks of linear layers.
MODELS = {
    "small DLRM": [[13, 64, 16], [367, 128, 64, 1]],
    "large DLRM": [[13, 512, 256, 128], [479, 1024, 1024, 512, 256, 1]],
    "100 thin layers": [[32] * 101],
}
MODES = {
    "default": {},
    "foreach": {"foreach": True},
    "single": {"foreach": False},
    "capturable": {"capturable": True},
}
PHASES = {"before t0": 1e9, "averaging": 0}
TURN_SECONDS = 0.01


def make_params(stacks, device, dtype):
    params = []
    for widths in stacks:
        for inputs, outputs in itertools.pairwise(widths):
            params += torch.nn.Linear(inputs, outputs, device=device, dtype=dtype).parameters()
    for param in params:
        param.grad = torch.randn_like(param) * 1e-3
    return params


def seconds_per_step(optimizer, steps, device):
    wait = torch.get_device_module(device).synchronize
    wait(device)
    start = time.perf_counter()
    for _ in range(steps):
        optimizer.step()
    wait(device)
    return (time.perf_counter() - start) / steps


def compare(params, settings, rounds, device):
    optimizers = {
        "torch": torch.optim.ASGD(params, **settings),
        "longtail": ASGD(params, **settings),
    }
    for optimizer in optimizers.values():
        seconds_per_step(optimizer, 5, device)
    steps = max(3, round(TURN_SECONDS / seconds_per_step(optimizers["torch"], 5, device)))
    times = {name: [] for name in optimizers}
    for turn in range(rounds):
        for name in sorted(optimizers, reverse=turn % 2 == 1):
            times[name].append(seconds_per_step(optimizers[name], steps, device))
    ratios = [ours / theirs for ours, theirs in zip(times["longtail"], times["torch"], strict=True)]
    return {
        "torch_us": statistics.median(times["torch"]) * 1e6,
        "longtail_us": statistics.median(times["longtail"]) * 1e6,
        "ratio": statistics.median(ratios),
    }


def hardware(device):
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{processor()}, {torch.get_num_threads()} threads"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--weight-decay", type=float, default=0.0)
    parser.add_argument("--rounds", type=int, default=21, help="turns that each optimizer takes")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    args = parser.parse_args()

    torch.manual_seed(0)
    # On the CPU, "single" is the default, and torch's capturable step does not run.
    modes = ["default", "foreach"] if args.device.type == "cpu" else list(MODES)
    results = []
    for model, mode, phase in itertools.product(MODELS, modes, PHASES):
        params = make_params(MODELS[model], args.device, getattr(torch, args.dtype))
        settings = {"t0": PHASES[phase], "weight_decay": args.weight_decay, **MODES[mode]}
        timing = compare(params, settings, args.rounds, args.device)
        size = {"tensors": len(params), "values": sum(param.numel() for param in params)}
        results.append({"model": model, **size, "mode": mode, "phase": phase, **timing})

    setup = {
        "hardware": hardware(args.device),
        "torch": torch.__version__,
        "dtype": args.dtype,
        "weight_decay": args.weight_decay,
    }
    if args.json:
        print(json.dumps({**setup, "results": results}, indent=2))
        return
    print("{hardware}; torch {torch}; {dtype}; weight decay {weight_decay}".format(**setup))
    print(f"{'model':17}{'mode':12}{'phase':11}{'torch µs':>10}{'longtail µs':>13}{'ratio':>7}")
    row = "{model:17}{mode:12}{phase:11}{torch_us:10.0f}{longtail_us:13.0f}{ratio:7.2f}"
    for result in results:
        print(row.format(**result))


if __name__ == "__main__":
    main()
