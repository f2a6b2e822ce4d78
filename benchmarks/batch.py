"""Runs a job, and one with ten times the rows, on a model so tiny that the job's own costs show.

python -m benchmarks.batch [MODEL] [--rows N] [--rounds N]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

FLAGS = ["--max-tokens=2", "--threads=1"]


def measure(model: str, source: Path, rows: int) -> dict[str, float]:
    output = source.with_suffix(".out.jsonl")
    output.unlink(missing_ok=True)
    command = [sys.executable, "-m", "fastgen", "batch", model, str(source), "-o", str(output)]
    start, first, peak = time.perf_counter(), None, 0
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command + FLAGS, stderr=log) as job:
        # The system's own record of a child's peak starts from this process's size.
        process = psutil.Process(job.pid)
        while job.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            if first is None and output.exists() and output.stat().st_size:
                first = time.perf_counter() - start
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        log.seek(0)
        if job.returncode or output.read_bytes().count(b"\n") != rows:
            sys.exit(f"the job failed: {log.read()}")
    return {"peak MB": peak / 1e6, "seconds": seconds, "first result, s": first or seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", help="default: one random layer of width 64")
    parser.add_argument("--rows", type=int, default=20_000, help="of the smaller job")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--json", action="store_true", help="print every measurement")
    given = parser.parse_args()
    results: dict[int, dict[str, list[float]]] = {given.rows: {}, 10 * given.rows: {}}
    with tempfile.TemporaryDirectory() as folder:
        if given.model is None:
            from tests import tiny

            tiny.build_hf(folder, num_hidden_layers=1)
        for rows in results:
            lines = (json.dumps({"id": f"q{i}", "prompt": f"{i % 1000:03}"}) for i in range(rows))
            Path(folder, f"{rows}.jsonl").write_text("\n".join(lines))
        for rows in [*results] * given.rounds:
            found = measure(given.model or folder, Path(folder, f"{rows}.jsonl"), rows)
            for name, value in found.items():
                results[rows].setdefault(name, []).append(value)
    if given.json:
        print(json.dumps(results))
        return
    for rows, figures in results.items():
        cells = (
            f"{name}: {statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"
            for name, values in figures.items()
        )
        print(f"{rows:>9,} rows", *cells, sep="   ")


if __name__ == "__main__":
    main()
