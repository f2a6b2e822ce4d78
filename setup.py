"""Adds the native CPU kernels to the build. The metadata is in setup.cfg."""

import os
import runpy
import sys
import tempfile
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

PACKAGE = Path("fastgen/_backends/cpu")


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode or os.name != "posix":
            return  # a checkout compiles its kernels when it first runs, and after each change
        compiler = runpy.run_path(str(PACKAGE / "compiler.py"))
        folder = Path(self.build_lib, PACKAGE)
        for stale in folder.glob("*.so"):
            stale.unlink()
        with tempfile.TemporaryDirectory() as objects:
            for isa in compiler["machine_isas"]():
                try:
                    compiler["compile_library"](isa, folder, objects=Path(objects))
                except (compiler["CompileError"], OSError) as error:
                    print(f"warning: the {isa} kernels were not built: {error}", file=sys.stderr)


class ForAnyPython(bdist_wheel):
    """The kernels belong to a platform, but link to neither Python nor torch."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


class WithNativeCode(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(
    cmdclass={"build_py": BuildWithKernels, "bdist_wheel": ForAnyPython}, distclass=WithNativeCode
)
