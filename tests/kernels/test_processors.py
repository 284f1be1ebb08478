"""Row operations on processors other than this one."""

import os
import platform
import re
import subprocess
import sys

import pytest
import torch
from llvmlite import binding, ir
from numba.core import cgutils

from longtail.kernels.cpu import vectors
from longtail.kernels.cpu.pointers import F32, I64

# A triple, a processor, the floats in a register, and its multiply-adds: of vectors, and of one.
TARGETS = {
    "avx-512": ("x86_64-linux-gnu", "znver4", 16, r"vfmadd\d+ps", r"vfmadd\d+ss"),
    "avx2": ("x86_64-linux-gnu", "haswell", 8, r"vfmadd\d+ps", r"vfmadd\d+ss"),
    "neon": ("aarch64-linux-gnu", "neoverse-n1", 4, r"fmla\s+v", r"fmadd|fmla\s+s"),
}


def pooling(dim, dtype):
    """`total += factor * row`, for each of some rows' addresses."""
    module, arguments = ir.Module(), [F32.as_pointer(), I64.as_pointer(), I64, F32]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), arguments), "pool")
    total, rows, count, factor = function.args
    builder = ir.IRBuilder(function.append_basic_block())
    with cgutils.for_range(builder, count) as loop:
        row = builder.load(builder.gep(rows, [loop.index]))
        for tile in vectors.tiles(builder, dim):
            terms = tile.load(row, dtype), tile.splat(factor), tile.load_total(total)
            tile.store_total(total, tile.multiply_add(*terms))
    builder.ret_void()
    return binding.parse_assembly(str(module))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("target", TARGETS)
def test_a_row_of_any_dim_takes_the_fewest_vector_instructions(target, dtype):
    triple, processor, lanes, of_vectors, of_one = TARGETS[target]
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(processor, opt=3)
    for dim in (16, 17, 24, 31, 40, 50, 96, 100, 129, 255):
        code = machine.emit_assembly(pooling(dim, dtype))
        whole, single = len(re.findall(of_vectors, code)), len(re.findall(of_one, code))
        assert single <= 1, dim
        # A last tile is a power of two, so it may take one register more than its columns fill.
        assert 0 <= whole + single - -(-dim // lanes) <= 1, dim


FLOAT16 = """
import torch
import longtail as lt

halves = torch.arange(-2**15, 2**15).short().view(torch.float16)
halves = halves[halves.isfinite()].view(-1, 8)
table = lt.Table("t", 8, rows=len(halves), dtype=torch.float16)
embeddings = lt.Embeddings([table], lt.rules.SGD(1.0, stochastic_rounding=False))
ids = torch.arange(len(halves))
embeddings.write_rows("t", ids, halves)
pooled = embeddings(lt.Ids.from_dict({"t": ids})).pooled
assert torch.equal(pooled, halves.float())
# Ties, subnormals and overflow are all among these.
grad = halves.float() * torch.randint(-4096, 4096, halves.shape) / 4096
pooled.backward(grad)
embeddings.optimizer.step()
assert torch.equal(embeddings.read_rows("t", ids)["weight"], (halves.float() - grad).half())
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_float16_is_exact_on_a_processor_that_cannot_convert_it():
    old = {"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": ""}
    subprocess.run([sys.executable, "-c", FLOAT16], env=os.environ | old, check=True)
