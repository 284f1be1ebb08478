"""Compiles the kernels of a tour for ARM. It prints what each source file's kernels need there.

Run it in a process of its own: a kernel that is already in memory would not be seen.
"""

import collections
import contextlib
import importlib
import json
import pkgutil
import re
import struct
import sys
import tempfile
from pathlib import Path

from llvmlite import binding

import longtail
from longtail.kernel_cache import KernelCache
from longtail.kernels.cpu.compiling import compiled
from tests.systems import tour

# The oldest of each kind, which has the fewest instructions and so the most calls.
PROCESSORS = {"aarch64-unknown-linux-gnu": "generic", "arm64-apple-darwin": "apple-m1"}
LC_SYMTAB = 2
PACKAGE = Path(longtail.__file__).parent


def recorded_kernels():
    """Fills up with the source file and the bitcode of each kernel that is compiled or loaded."""
    kernels, load, save = [], KernelCache.load_overload, KernelCache.save_overload

    def record(cache, result):
        if result is not None:
            source = Path(cache._function.__code__.co_filename).relative_to(PACKAGE)
            kernels.append((str(source), result.library._get_module_for_linking().as_bitcode()))
        return result

    KernelCache.load_overload = lambda cache, *given: record(cache, load(cache, *given))
    KernelCache.save_overload = lambda cache, key, result: save(cache, key, record(cache, result))
    return kernels


def compile_workers():
    """Those that only ranks or a team of threads would call, among others."""
    for found in pkgutil.walk_packages([str(PACKAGE)], "longtail."):
        file = Path(found.module_finder.find_spec(found.name).origin)
        for name in re.findall(r"^def (\w+)\(address: int\) -> None", file.read_text(), re.M):
            compiled(getattr(importlib.import_module(found.name), name))


def needs(module, triple):
    """The symbols that its object file leaves undefined, or else its intrinsics of x86's."""
    if foreign := {own.name for own in module.functions if own.name.startswith("llvm.x86")}:
        return foreign  # LLVM would end the process.
    machine = binding.Target.from_triple(triple).create_target_machine(PROCESSORS[triple], jit=True)
    module.triple, module.data_layout = triple, str(machine.target_data)
    return (_undefined_in_mach_o if "apple" in triple else _undefined_in_elf)(
        machine.emit_object(module)
    )


def _undefined_in_elf(code):
    parts = {own.name(): own.data() for own in binding.ObjectFileRef.from_data(code).sections()}
    symbols = struct.iter_unpack("<I2xH16x", parts[b".symtab"])
    return {_name(parts[b".strtab"], at) for at, section in symbols if at and not section}


def _undefined_in_mach_o(code):
    command = 32  # past the header
    while (head := struct.unpack_from("<II", code, command))[0] != LC_SYMTAB:
        command += head[1]
    start, count, names = struct.unpack_from("<III", code, command + 8)
    symbols = struct.iter_unpack("<IxB2xQ", code[start : start + 16 * count])
    undefined = (at for at, section, common_size in symbols if not section and not common_size)
    return {_name(code, names + at).removeprefix("_") for at in undefined}


def _name(strings, start):
    return strings[start : strings.index(0, start)].decode()


def main():
    kernels = recorded_kernels()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        tour.everything(Path(folder))
    compile_workers()
    found = {triple: collections.defaultdict(set) for triple in PROCESSORS}
    for source, bitcode in kernels:
        for triple in PROCESSORS:
            found[triple][source] |= needs(binding.parse_bitcode(bitcode), triple)
    print(json.dumps(found, default=sorted))


binding.initialize_all_targets()
binding.initialize_all_asmprinters()
if __name__ == "__main__":
    main()
