"""The CPU kernels, compiled for Linux on ARM and for Apple silicon on any machine."""

import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding

from longtail.kernels.cpu import gather
from tests.systems.compile_for_arm import PACKAGE, PROCESSORS, needs

# Python's and Numba's own, and those of both C libraries. Numba links none of the C compiler's
# routines, such as __truncsfhf2, and a call to one that is missing jumps to address 0.
EVERYWHERE = r"_?Py\w+|numba_\w+|mem(cpy|move|set)|bzero|(exp|log|log1p|pow)f?"
DEFINES_KERNELS = r"^@(partial\()?kernel\b|\(address: int\) -> None"
# Kernels are shaped by the processor, and this one answers `target_has` as ARM does.
LIKE_ARM = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+f16c,+fma"}
ON_X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")


@pytest.mark.parametrize(
    "shaping", [{}, pytest.param(LIKE_ARM, marks=[pytest.mark.full, ON_X86])], ids=["here", "ARM"]
)
def test_kernels_need_only_what_each_system_has(shaping):
    done = subprocess.run(
        [sys.executable, "-m", "tests.systems.compile_for_arm"],
        cwd=Path(__file__).parents[2],
        env=os.environ | shaping,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    with_kernels = {
        str(path.relative_to(PACKAGE))
        for path in PACKAGE.rglob("*.py")
        if re.search(DEFINES_KERNELS, path.read_text(), re.MULTILINE)
    }
    for triple in PROCESSORS:
        found = json.loads(done.stdout)[triple]
        assert not with_kernels - set(found), "tour.py must come to use these"
        assert "pow" in found["kernels/cpu/update.py"]
        for source, symbols in found.items():
            assert not [own for own in symbols if not re.fullmatch(EVERYWHERE, own)], source


@pytest.mark.parametrize("triple", PROCESSORS)
@pytest.mark.parametrize(
    ("body", "symbol"),
    [
        ("%y = sdiv i128 %a, %b\n ret i128 %y }", "__divti3"),
        ("call void @llvm.x86.sse2.pause()\n ret i128 0 }", "llvm.x86.sse2.pause"),
    ],
    ids=["routine", "intrinsic"],
)
def test_what_arm_would_lack_is_seen(triple, body, symbol):
    declared = "declare void @llvm.x86.sse2.pause()" * ("x86" in body)
    module = binding.parse_assembly(f"{declared}\ndefine i128 @f(i128 %a, i128 %b) {{ {body}")
    assert needs(module, triple) == {symbol}
    assert not re.fullmatch(EVERYWHERE, symbol)


@pytest.mark.filterwarnings("error")
def test_the_table_of_float16_values_is_made_without_arms_warning():
    assert gather.halves.__wrapped__()[0xC100] == -2.5
