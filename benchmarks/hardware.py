"""Names the hardware that a figure was measured on."""

import platform
from pathlib import Path

from llvmlite.binding import get_host_cpu_name


def processor():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    # A virtual machine often hides the model, so LLVM's name for the cores goes beside it.
    return f"{next(names, platform.machine())} ({get_host_cpu_name()})"
