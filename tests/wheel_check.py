"""Builds the wheel from the sdist, installs it away from the checkout, and runs the demo there.

Run it with `make wheel-check`. Nothing is downloaded: the new environment gets links to those
installed packages that the wheel's metadata requires, and to no others.
"""

import ast
import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
BUILD_INPUTS = ("pyproject.toml", "MANIFEST.in", "README.md", "LICENSE")
COMES_WITH_CUDA_TORCH = {"triton"}
PR_CAPBSET_DROP, CAP_DAC_OVERRIDE = 24, 1

IMPORT_EVERYTHING = """
import importlib, pkgutil, sys, longtail
need_more = "longtail.kernels.cuda.", "longtail.serving.server."  # Triton, and an extra
for module in pkgutil.walk_packages(longtail.__path__, "longtail."):
    if not module.name.startswith(("longtail.__main__", *need_more)):
        file = importlib.import_module(module.name).__file__
        assert file.startswith(sys.prefix), f"{module.name} came from {file}"
"""
# Every compilation runs Numba's passes, and loading from a cache runs none.
COUNT_PASSES = """
import runpy, sys
from numba.core import event
sys.argv.pop(0)
with event.install_recorder("numba:run_pass") as passes:
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        print(len(passes.buffer), file=sys.stderr)
"""


def require(holds, fault):
    if not holds:
        sys.exit(f"The wheel check failed: {fault}")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    require(done.returncode == 0, f"{done.stdout}{done.stderr}")
    return done


def files_under(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def build(folder):
    """From a copy, since the lists that an earlier build left could hide a missing file."""
    source = folder / "source"
    litter = shutil.ignore_patterns("__pycache__", "*.egg-info", ".*")
    expected = files_under(shutil.copytree(ROOT / "src", source / "src", ignore=litter))
    for name in BUILD_INPUTS:
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-c", "import setuptools.build_meta as b; b.build_sdist('..')", cwd=source)
    (sdist,) = folder.glob("*.tar.gz")
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"
    run(sys.executable, "-m", "pip", "wheel", *offline, sdist, cwd=folder)
    (wheel,) = folder.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        found = {name for name in archive.namelist() if ".dist-info/" not in name}
    require(found == expected, f"src/ and the wheel differ in {sorted(found ^ expected)}")
    return wheel


def check_imports_are_declared(wheel, distribution):
    """Reads the source, so that it also sees the imports inside functions that no demo calls."""
    allowed = {"longtail", *sys.stdlib_module_names, *COMES_WITH_CUDA_TORCH}
    extras = set(distribution.metadata.get_all("Provides-Extra")) - {"dev", "peers"}
    declared = {canonicalize_name(own.name) for own in requirements(distribution, extras)}
    for module, names in metadata.packages_distributions().items():
        if declared.intersection(map(canonicalize_name, names)):
            allowed.add(module)
    with zipfile.ZipFile(wheel) as archive:
        for file in (name for name in archive.namelist() if name.endswith(".py")):
            for node in ast.walk(ast.parse(archive.read(file))):
                names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
                if isinstance(node, ast.ImportFrom) and node.level == 0:
                    names = [node.module]
                for name in names:
                    require(name.split(".")[0] in allowed, f"{file} imports {name}, undeclared")


def requirements(distribution, extras):
    return [
        own
        for own in map(Requirement, distribution.requires or ())
        if not own.marker or any(own.marker.evaluate({"extra": name}) for name in ("", *extras))
    ]


def link_requirements(distribution, packages):
    waiting, seen = requirements(distribution, ()), set()
    while waiting:
        wanted = waiting.pop()
        if (key := (canonicalize_name(wanted.name), *sorted(wanted.extras))) in seen:
            continue
        seen.add(key)
        installed = metadata.distribution(wanted.name)
        waiting += requirements(installed, wanted.extras)
        for name in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not name.endswith(".pth") and not (packages / name).exists():
                (packages / name).symlink_to(installed.locate_file(name))


def obey_permissions():
    """Root writes to read-only folders, unless it gives that capability up."""
    if sys.platform == "linux" and os.geteuid() == 0:
        ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0)


def check(folder):
    wheel = build(folder)
    (info,) = (path for path in zipfile.Path(wheel).iterdir() if path.name.endswith(".dist-info"))
    distribution = metadata.PathDistribution(info)
    check_imports_are_declared(wheel, distribution)

    prefix, home = folder / "environment", folder / "home"
    home.mkdir()
    venv.create(prefix, symlinks=True)
    python, command = prefix / "bin" / "python", prefix / "bin" / "longtail"
    (packages,) = prefix.glob("lib/python*/site-packages")
    link_requirements(distribution, packages)
    bare = {"PATH": os.defpath, "HOME": str(home), "TMPDIR": str(folder)}
    away = {"cwd": home, "env": bare, "preexec_fn": obey_permissions}
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", wheel, **away)

    package = packages / "longtail"
    installed = files_under(package)
    for path in (package, *package.rglob("*")):
        path.chmod(path.stat().st_mode & ~0o222)
    run(python, "-c", IMPORT_EVERYTHING, **away)
    shown = run(python, "-X", "importtime", command, "--help", **away)
    imported = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    require("demo" in shown.stdout and "typer" in imported, f"--help gave {shown.stdout}")
    require("torch" not in imported, "--help imports torch")

    demo = python, "-c", COUNT_PASSES, command, "demo", "--rows", "40000", "--json"
    demos = [run(*demo, **away) for _ in range(2)]
    first, second = (json.loads(demo.stdout) for demo in demos)
    require(0.7 < first["auc"] == second["auc"], f"the demos gave {first} and {second}")
    cold, warm = (int(demo.stderr.split()[-1]) for demo in demos)
    require(cold > 0, "the first demo was not seen to compile")
    require(warm == 0, "the second demo compiled again")
    require(files_under(package) == installed, "the demo wrote into the package's folder")
    print(f"{wheel.name} runs the demo from a read-only folder, and compiles only the first time.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="longtail-wheel-") as scratch:
        check(Path(scratch).resolve())
