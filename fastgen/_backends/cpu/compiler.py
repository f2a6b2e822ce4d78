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
_AVX2 = ["-mavx2", "-mfma", "-mf16c", "-DISA_avx2"]
_AVX512 = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c", "-DISA_avx512"]
_NEON = ["-DISA_neon"]
VNNI_SOURCES = ("quantized", "attention", "rope")
_VNNI = dict.fromkeys(VNNI_SOURCES, ["-mavx512vnni", "-DHAS_DOT"])
# Each build's flags, and more of them for single sources. So builds share most of their objects.
BUILDS: dict[str, tuple[list[str], dict[str, list[str]]]] = {
    "avx512bf16": (_AVX512, _VNNI | {"linear": ["-mavx512bf16", "-DHAS_BF16"]}),
    "avx512vnni": (_AVX512, _VNNI),
    "avx512": (_AVX512, {}),
    "avxvnni": (_AVX2, dict.fromkeys(VNNI_SOURCES, ["-mavxvnni", "-DHAS_DOT"])),
    "avx2": (_AVX2, {}),
    "neondot": (_NEON, {"quantized": ["-march=armv8.2-a+dotprod", "-DHAS_DOT"]}),
    "neon": (_NEON, {}),
    "portable": ([], {}),
}


class CompileError(Exception):
    """There is no compiler, or it failed."""


def machine_isas() -> list[str]:
    """The builds that belong to this architecture, best first."""
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        return ["avx512bf16", "avx512vnni", "avx512", "avxvnni", "avx2", "portable"]
    return ["neondot", "neon", "portable"] if machine in ("aarch64", "arm64") else ["portable"]


@functools.cache
def library_name(isa: str) -> str:
    """A name that changes with the sources, so that a stale library is never loaded."""
    return f"kernels-{isa}-{_digest(BUILDS[isa], '*.cpp')}.so"


def _digest(settings: object, sources: str) -> str:
    digest = hashlib.sha256(repr((platform.machine(), FLAGS, settings)).encode())
    for path in sorted([*SOURCES.glob(sources), *SOURCES.glob("*.h")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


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


def compile_library(
    isa: str, folder: Path, compiler: list[str] | None = None, objects: Path | None = None
) -> Path:
    """Builds one library in `folder`, and keeps its `objects` for other builds.

    Each file appears whole or not at all, so processes may race.
    """
    common, more = BUILDS[isa]
    command, objects = (
        [*(compiler or find_compiler()), *FLAGS, *common],
        objects or folder / "objects",
    )
    for each in (folder, objects):
        each.mkdir(parents=True, exist_ok=True)

    def make(target: Path, arguments: list[str]) -> Path:
        with tempfile.TemporaryDirectory(dir=target.parent) as work:
            _run([*command, *arguments, "-o", f"{work}/made"])
            return Path(work, "made").replace(target)

    def compiled(source: Path) -> str:
        flags = more.get(source.stem, [])
        target = objects / f"{source.stem}-{_digest((command, flags), source.name)}.o"
        return str(target if target.exists() else make(target, [*flags, "-c", str(source)]))

    with ThreadPoolExecutor(os.cpu_count()) as pool:  # the largest first, since they take longest
        sources = sorted(SOURCES.glob("*.cpp"), key=lambda path: (-path.stat().st_size, path))
        return make(folder / library_name(isa), ["-shared", *pool.map(compiled, sources)])


def _run(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise CompileError(f"{command[0]} failed: {cause}")
