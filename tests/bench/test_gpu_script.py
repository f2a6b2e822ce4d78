"""benchmarks/gpu, rehearsed on the CPU."""

import importlib.util
import json
import sys
import time

import pytest
import torch

from benchmarks.gpu import cpu_threads, timing
from benchmarks.gpu.__main__ import main
from benchmarks.gpu.journal import RESULT, Journal
from fastgen._backends import xformers_attention
from tests.conftest import ROOT
from tests.distributed import launch
from tests.waiting import until

SMALL = "--device=cpu --batch-sizes=1,2 --prompt-length=4 --output-length=2 --rounds=1 --crowd=3"
SMALL += " --context=128 --long-length=80 --job-prompts=70 --job-prompt-length=5"
SMALL = [*SMALL.split(), "--job-output-length=3"]


def entries(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().split("\n")[:-1]]


def journal_in(folder, seconds=600):
    journal = Journal(folder, time.monotonic() + seconds)
    journal.add("machine", hardware={"gpu": "A card"})
    return journal


def test_bad_input_gets_a_line(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (tmp_path / "file").touch()
    for flags, told in [([], "no GPU"), (SMALL, "OUT"), ([*SMALL, "--rounds=0"], "--rounds")]:
        assert main([str(tmp_path / "file"), *flags]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert told in line


def test_every_variant_is_checked_timed_and_compared(folder, tmp_path, capsys):
    journal = journal_in(tmp_path)
    for variant in (*timing.VARIANTS, "transformers"):
        assert timing.main([variant, *SMALL, f"--model={folder}"]) == 0
        for line in capsys.readouterr().out.splitlines():
            if line.startswith(RESULT):
                journal.add(variant, **json.loads(line.removeprefix(RESULT)))
    for variant in timing.VARIANTS:
        assert timing.main([variant, "--check-only", *SMALL, f"--model={folder}"]) == 0
    found = {(e["part"], e["point"]): e for e in entries(tmp_path) if "point" in e}
    assert [point for part, point in found if part == "default"] == [
        *(
            "batch 1",
            "job",
            "job, n=16",
            "batch 2",
            "batch 1 after 10",
            "batch 1 after 80",
            "batch 3",
        ),
        *("batch 3, one after 80", "batch 1, eager", "batch 2, eager"),
        *("batch 1, greedy", "batch 2, greedy"),
    ]
    job = found["default", "job"]
    assert job["tokens_per_s"] * job["seconds"] == pytest.approx(70 * 3)
    sampled = found["default", "job, n=16"]
    assert sampled["tokens_per_s"] * sampled["seconds"] == pytest.approx(4 * 16 * 3)
    assert {("experts", "batch 2"), ("wide-heads", "batch 1 after 80"), ("gguf", "batch 1")} < {
        *found
    }
    _, _, targets, table = (tmp_path / "summary.txt").read_text().split("\n\n")
    assert " - " not in targets and table.count("\ntransformers") == 2 and "x)" in table


def test_missing_xformers_and_lack_of_time_are_gaps(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(xformers_attention, "import_problem", lambda: "xformers does not import")
    assert main([str(tmp_path), *SMALL, f"--model={folder}", "--parts", "xformers"]) == 1
    assert "xformers: GAP: xformers does not import" in capsys.readouterr().out
    (journal := journal_in(tmp_path, seconds=0)).run("int4", [], time.monotonic() + 60, [0])
    assert journal.summary().count("GAP") == 2 and journal.incomplete


def test_a_missing_package_is_named_and_the_rest_runs(folder, tmp_path, monkeypatch, capsys):
    find, started = importlib.util.find_spec, []
    lacking = {"gguf", "transformers"}
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n in lacking else find(n))
    monkeypatch.setattr(Journal, "run", lambda self, part, *_: started.append(part))
    monkeypatch.setattr(xformers_attention, "import_problem", lambda: None)
    monkeypatch.setattr("fastgen._base.host.usable_cores", lambda: 3)
    parts = ["--parts", "int4", "transformers", "cpu"]
    assert main([str(tmp_path), *SMALL, f"--model={folder}", *parts]) == 1
    assert "package gguf: GAP: it is not installed" in capsys.readouterr().out
    assert started == ["int4", "cpu"]


@pytest.mark.slow
def test_the_gpu_tests_are_collected_without_the_packages_that_few_need():
    lacking = "gguf", "llguidance", "pydantic", "xformers"
    script = f"import sys, pytest; sys.modules.update(dict.fromkeys({lacking}));"
    script += "sys.exit(pytest.main(['--collect-only', '-q', 'tests/backends']))"
    (done,) = launch.run_together([sys.executable, "-c", script], cwd=ROOT)
    assert done.returncode == 0, done.stdout[-2000:]


def test_the_cpu_is_timed_from_one_thread_to_all(folder, monkeypatch, capsys):
    assert cpu_threads.thread_counts(12) == [1, 2, 4, 8, 12]
    monkeypatch.setattr("fastgen._base.host.usable_cores", lambda: 2)
    assert cpu_threads.main([str(folder)]) == 0
    found = [json.loads(line.removeprefix(RESULT)) for line in capsys.readouterr().out.splitlines()]
    assert [result["point"] for result in found] == [
        f"batch {batch}, {threads} threads" for threads in (1, 2) for batch in (1, 8)
    ]
    assert all(result["tokens_per_s"] > 0 for result in found)


def test_a_part_is_ended_at_its_deadline_with_its_children(tmp_path):
    sleeper = "import subprocess; subprocess.run(['sleep', '900'])"
    (journal := journal_in(tmp_path)).run("slow", ["-c", sleeper], time.monotonic() + 1, [0])
    assert "slow: FAILED: out of time" in journal.summary()


@pytest.mark.slow
def test_killed_halfway_it_leaves_all_that_it_had_finished(folder, tmp_path):
    (tests := tmp_path / "test_it.py").write_text(
        "import time\ndef test_cuda_bad(): assert 1 == 2\ndef test_cuda_slow(): time.sleep(900)"
    )
    flags = [out := tmp_path / "new" / "out", *SMALL, f"--model={folder}", "--tests", tests]
    command = [sys.executable, "-m", "benchmarks.gpu", *flags]
    log = out / "log.txt"
    with launch.started([*command, "--parts", "self-check", "default", "tests"], cwd=ROOT) as run:
        until(lambda: log.exists() and "assert 1 == 2" in log.read_text())
        launch.end_tree(run.pid)
    summary, before = (out / "summary.txt").read_text(), entries(out)
    assert "2 of 3 parts passed" in summary and "test_it.py: UNFINISHED" in summary
    assert sum("point" in entry for entry in before) == summary.count("\ndefault") == 12
    assert "test_cuda_bad" in log.read_text()

    with (out / "results.jsonl").open("a") as file:
        file.write('{"part": "cut sh')
    tests.write_text("def test_cuda(): pass\ndef test_host(): assert False")
    (again,) = launch.run_together([*command, "--parts", "tests", "int4"], cwd=ROOT)
    assert "4 of 4 parts passed" in again.stdout and entries(out)[: len(before)] == before
    assert sorted(path.name for path in out.iterdir()) == [
        "log.txt",
        "results.jsonl",
        "summary.txt",
    ]
