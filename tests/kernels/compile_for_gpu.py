"""Drives the public module with every Triton launch replaced by a compilation for a given card.

Run as a script, with the interpreter off. It prints each kernel's name and its binary's size.
"""

import json
import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

import longtail as lt
from longtail.embeddings import operator
from longtail.kernels.cuda.backend import CudaKernels
from longtail.kernels.interface import STRIP


class AbsentCard:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(capability):
    binaries, run = {}, JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        binaries[self.__name__] = run(self, *args, grid=grid, warmup=True, **kwargs)

    triton.runtime.driver.set_active(AbsentCard(capability))
    JITFunction.run = compile_only
    operator.kernels_for = CudaKernels
    return binaries


def use_every_kernel(tables, rule, weighted, output_dtype):
    embeddings = lt.Embeddings(tables, rule, output_dtype=output_dtype)
    bags = {name: torch.ones(600, 2, dtype=torch.int64) for t in tables for name in t.features}
    weights = {name: torch.ones(600, 2, requires_grad=True) for name in bags} if weighted else None
    sum(part.sum() for part in embeddings(lt.Ids.from_dict(bags, weights)).values()).backward()
    if weighted:
        lt.clip_grad_norm_(embeddings, 1.0)
        embeddings._engine.pending.probe.grad.fill_(1)  # The norm was never computed.
    embeddings.optimizer.step()
    kernels = embeddings._engine.operator.kernels
    kernels.copy_strips(torch.ones(2), torch.ones(2), np.ones(1, STRIP))


if __name__ == "__main__":
    binaries = compile_instead_of_launching(int(sys.argv[1]))
    narrow = torch.bfloat16
    rule = lt.rules.PartialRowwiseLAMB(0.1, momentum1_dtype=narrow, momentum2_dtype=narrow)
    features = {"a": "mean", "b": None}
    use_every_kernel(
        [lt.Table("a", 10, features=features, dtype=torch.float16, track_usage=True)],
        rule,
        True,
        narrow,
    )
    use_every_kernel([lt.Table("a", 128, rows=9)], lt.rules.Adagrad(0.1), False, torch.float32)
    print(json.dumps({name: len(binary.asm["cubin"]) for name, binary in binaries.items()}))
