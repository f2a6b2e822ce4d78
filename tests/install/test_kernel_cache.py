"""Compiling on first use, with a one-line source in place of the kernels."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from fastgen._backends.cpu import choice, compiler, library
from fastgen.errors import ConfigError

SOURCE = 'extern "C" __attribute__((visibility("default"))) int answer() { return %d; }'


@pytest.fixture(autouse=True)
def _no_earlier_builds(monkeypatch):
    monkeypatch.setattr(library, "_unsaved", {})


@pytest.fixture
def source(tmp_path, monkeypatch):
    (path := tmp_path / "one.cpp").write_text(SOURCE % 1)
    monkeypatch.setattr(compiler, "SOURCES", tmp_path)
    monkeypatch.setattr(compiler, "library_name", compiler.library_name.__wrapped__)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return path


def test_callers_that_start_together_compile_once(source, caplog):
    with ThreadPoolExecutor(4) as pool:
        assert [loaded.answer() for loaded in pool.map(library.load, ["portable"] * 4)] == [1] * 4
    assert caplog.text.count("compiling") == 1


def test_a_cached_library_needs_no_compiler_until_its_source_changes(source, monkeypatch):
    library.load("portable")
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "absent-compiler")
        assert library.load("portable").answer() == 1
    source.write_text(SOURCE % 2)
    assert library.load("portable").answer() == 2


def test_a_damaged_library_is_compiled_again(source, tmp_path):
    (folder := tmp_path / "cache" / "fastgen").mkdir(parents=True)
    (folder / compiler.library_name("portable")).touch()
    assert library.load("portable").answer() == 1


def test_an_unwritable_cache_still_gives_the_kernels(source, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(source))
    assert library.load("portable").answer() == 1
    assert "set XDG_CACHE_HOME" in caplog.text


@pytest.mark.parametrize(
    ("cxx", "cause"),
    [("absent-compiler", "absent"), ("false", "false failed"), ("'g++", "CXX is not a command")],
)
def test_a_bad_compiler_is_named(source, monkeypatch, cxx, cause):
    monkeypatch.setenv("CXX", cxx)
    with pytest.raises(library.Unavailable, match=cause):
        library.load("portable")


def test_kernels_that_this_cpu_cannot_run_are_refused(monkeypatch):
    monkeypatch.setenv("FASTGEN_CPU_KERNELS", "portable")
    assert choice.choose_isa() == "portable"
    monkeypatch.setenv("FASTGEN_CPU_KERNELS", "mmx")
    with pytest.raises(ConfigError, match="this CPU runs .*portable"):
        choice.choose_isa()
