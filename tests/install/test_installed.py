"""Installs as a user would, outside the checkout.

Only torch and xformers come from the test's own environment. pip resolves the rest anew, because
the dev extra can hide a dependency that is missing, or whose latest release does not work.
"""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from fastgen._backends.cpu import compiler
from tests.conftest import ROOT, SMOL

pytestmark = pytest.mark.slow
TOP_LEVEL = ["generate", "model", "mp_utils", "sample_utils", "stats", "tokenizer", "tests"]


def run(*command, cwd, **env):
    inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "CXX")}
    done = subprocess.run(command, cwd=cwd, env=inherited | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the work tree, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.stdout.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Copy"]):
        run("git", *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    (packages,) = folder.glob("lib/python*/site-packages")
    for package in importlib.metadata.distributions():
        if package.name.startswith(("torch", "xformers", "nvidia", "cuda")):
            for top in {file.parts[0] for file in package.files} - {"..", *os.listdir(packages)}:
                (packages / top).symlink_to(package.locate_file(top))
    return folder


@pytest.fixture
def install(venv, tmp_path):
    def pip(*args, **env):
        run(venv / "bin/python", "-m", "pip", *args, cwd=tmp_path, **env)

    yield lambda source, **env: pip("install", source, **env)
    pip("uninstall", "--yes", "fastgen-llm")


@pytest.fixture
def generate(venv, smol, tmp_path):
    """Answers a question with no compiler on the path and no cached kernels. Returns the log."""

    def answer():
        flags = ["-p", "What is the capital of France?", "--temperature=0", "--max-tokens=9"]
        env = {
            "PATH": str(venv / "bin"),
            "XDG_CACHE_HOME": str(tmp_path / "cache"),
            "HF_HUB_CACHE": str(smol.parents[2]),
        }
        done = run(
            venv / "bin/fastgen", "generate", SMOL, "--device=cpu", *flags, cwd=tmp_path, **env
        )
        assert "Paris" in done.stdout
        return done.stdout + done.stderr

    return answer


def assert_native(log):
    assert "native" in log and "[graph]" in log
    assert "slow path" not in log and "compiling" not in log


@pytest.mark.timeout(1800)  # it compiles the kernels for every instruction set
def test_from_a_wheel_built_from_the_sdist(repository, venv, install, generate, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, repository, cwd=tmp_path)
    (wheel,) = tmp_path.glob("fastgen_llm-*-py3-none-*.whl")
    assert not wheel.name.endswith("-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        files = [Path(name) for name in archive.namelist() if ".dist-info/" not in name]
    assert {file.parts[0] for file in files} == {"fastgen"}
    libraries = {file.name.split("-")[1] for file in files if file.suffix == ".so"}
    assert libraries == set(compiler.machine_isas())

    install(f"{wheel}[all]")
    assert_native(generate())
    probe = f"import importlib.util as u; print([n for n in {TOP_LEVEL} if u.find_spec(n)])"
    assert run(venv / "bin/python", "-c", probe, cwd=tmp_path).stdout == "[]\n"


def test_from_a_git_url(repository, install, generate):
    install(f"git+{repository.as_uri()}")
    assert_native(generate())


def test_with_no_compiler_at_all(repository, venv, install, generate, tmp_path):
    (tools := tmp_path / "tools").mkdir()
    (tools / "git").symlink_to(shutil.which("git"))
    install(f"git+{repository.as_uri()}", PATH=str(tools))
    assert not list(venv.glob("lib/*/site-packages/fastgen/**/*.so"))
    log = generate()
    assert "no C++ compiler" in log and "slow path" in log
