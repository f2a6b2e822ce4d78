"""Compiles the kernels, once per instruction set.

`setup.py` runs this file before anything is installed, so it imports the standard library alone.
"""

import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"
# The compiler must not fuse or reorder arithmetic: batch invariance rests on one fixed order.
FLAGS = ["-std=c++17", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
FLAGS += ["-fPIC", "-fvisibility=hidden", "-pthread", "-Wno-psabi"]
_AVX512 = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c"]
ISA_FLAGS = {
    "avx512vnni": [*_AVX512, "-mavx512vnni", "-DISA_avx512"],
    "avx512": _AVX512,
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
    "neon": [],
    "portable": [],
}


class CompileError(Exception):
    """There is no compiler, or it failed."""


def machine_isas() -> list[str]:
    """The builds that belong to this architecture, best first."""
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        return ["avx512vnni", "avx512", "avx2", "portable"]
    return ["neon", "portable"] if machine in ("aarch64", "arm64") else ["portable"]


@functools.cache
def library_name(isa: str) -> str:
    """A name that changes with the sources, so that a stale library is never loaded."""
    digest = hashlib.sha256(" ".join([platform.machine(), *FLAGS, *ISA_FLAGS[isa]]).encode())
    for path in sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")]):
        digest.update(path.read_bytes())
    return f"kernels-{isa}-{digest.hexdigest()[:12]}.so"


def find_compiler() -> list[str]:
    """The command in `CXX`, else the first C++ compiler on the path."""
    try:
        named = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise CompileError(f"CXX is not a command: {error}") from error
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise CompileError(f"CXX names {named[0]}, which is absent" if named else "no C++ compiler")


def compile_library(isa: str, folder: Path, compiler: list[str] | None = None) -> Path:
    """Builds one library in `folder`. It appears whole or not at all, so processes may race."""
    command = [*(compiler or find_compiler()), *FLAGS, *ISA_FLAGS[isa], f"-DISA_{isa}"]
    folder.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=folder) as work,
        ThreadPoolExecutor(os.cpu_count()) as pool,
    ):
        objects = {path: f"{work}/{path.stem}.o" for path in sorted(SOURCES.glob("*.cpp"))}
        list(pool.map(_run, ([*command, "-c", str(src), "-o", o] for src, o in objects.items())))
        _run([*command, "-shared", *objects.values(), "-o", f"{work}/linked"])
        return Path(work, "linked").replace(folder / library_name(isa))


def _run(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise CompileError(f"{command[0]} failed: {cause}")
