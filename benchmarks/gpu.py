"""Tests the CUDA back end on this machine's GPU, then times it against transformers.

Quantized weights, the int8 cache and an adapter are each timed against the plain model.

Each part has its own process, since one bad access ends all of a process's work on the card.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import torch

from fastgen import FastGenError, GenArgs, _assemble, _checks, _choose, _host, mp_utils
from fastgen._adapters import Adapter
from fastgen._backends import xformers_attention
from fastgen._bench import files, report
from fastgen._bench.source import shape_of
from fastgen._bench.table import columns
from fastgen._bench.trial import Point, Workload
from fastgen._cli.bench import _sizes
from fastgen._model_args import ModelArgs, tensor_shapes
from fastgen._options import Options
from fastgen._quantized.packed import GROUP, Packed
from fastgen._quantizing import quantized
from fastgen._random_weights import RandomWeights
from fastgen._scheduling.request import Request

ROOT = Path(__file__).parent.parent
TESTS = [*sorted(ROOT.glob("tests/ops/test_*.py")), *sorted(ROOT.glob("tests/cuda/test_*.py"))]
# The markers are named here for a machine without pytest-timeout.
PYTEST = ["-m", "pytest", "-q", "-pno:cacheprovider", "-omarkers=slow\ntimeout", "-mnot slow"]
NO_TESTS = 5  # pytest's status where a file has nothing for CUDA
TARGET_SHARE = 0.8
VARIANTS = ("plain", *GROUP, "int8-cache", "lora", "layers")
LORA_RANK = 16


@dataclass
class Parts:
    """Runs commands within one deadline, and keeps the JSON file up to date after each."""

    path: Path
    deadline: float
    facts: dict[str, Any]
    outcomes: dict[str, dict[str, Any]] = field(default_factory=dict)

    def run(self, arguments: list[str], share: float, fine: Sequence[int] = (0,)) -> dict[str, Any]:
        """Gives Python these arguments, and `share` of the time that is left."""
        start = time.monotonic()
        limit = max(0.0, (self.deadline - start) * share)
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            try:
                status = subprocess.run(
                    [sys.executable, *arguments], cwd=ROOT, stdout=log, stderr=log, timeout=limit
                ).returncode
                failure = None if status in fine else f"exit status {status}"
            except subprocess.TimeoutExpired:
                failure = f"out of time after {limit:.0f} s: raise --seconds"
            log.seek(0)
            output = log.read()[-20_000:]
        return {"failure": failure, "seconds": time.monotonic() - start, "output": output}

    def time(self, arguments: list[str], share: float) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            result = Path(folder, "result.json")
            outcome = self.run([*arguments, f"--json={result}"], share)
            return outcome if outcome["failure"] else outcome | json.loads(result.read_text())

    def keep(self, name: str, outcome: dict[str, Any]) -> None:
        self.outcomes[name] = outcome
        verdict = "ok"
        if outcome["failure"]:
            last = outcome["output"].strip().rpartition("\n")[2]
            verdict = f"FAILED ({outcome['failure']}) {last}"
        print(f"{name}, {outcome['seconds']:.0f} s: {verdict}", file=sys.stderr, flush=True)
        self.save()

    def save(self) -> None:
        with files.writing("--json", self.path):
            self.path.write_text(json.dumps(self.facts | {"parts": self.outcomes}, indent=2) + "\n")


def main(argv: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(argv)
    if given.device != "cpu" and not torch.cuda.is_available():
        print("torch finds no GPU: run this where there is one, with CUDA torch", file=sys.stderr)
        return 2
    try:
        for name in ("prompt_length", "output_length", "rounds", "seconds"):
            _checks.integer("--" + name.replace("_", "-"), getattr(given, name), 1)
        shape, device = shape_of(given.model), _choose.pick_device(given.device, "auto")
        files.make_folder("--json", given.json.parent)
        files.check_file("--json", given.json)
        if given.only:
            timer = _time_transformers if given.only == "transformers" else _time_variant
            given.json.write_text(json.dumps(timer(given, shape, device)))
            return 0
        return _run_all(given, shape, device)
    except FastGenError as error:
        print(error, file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--model", default="llama-3-8b", help="a shape or a config (default: %(default)s)")
    add("--device", default="cuda", help="cpu rehearses the script, on the cpu back end")
    add("--batch-sizes", type=_sizes, default="1,32,256", help="default: %(default)s")
    add("--prompt-length", type=int, default=128, help="default: %(default)s")
    add("--output-length", type=int, default=64, help="default: %(default)s")
    add("--rounds", type=int, default=3, help="default: %(default)s")
    add("--tests", type=Path, nargs="*", default=TESTS, help="files, of which CUDA's tests run")
    add("--variants", nargs="*", choices=VARIANTS[1:], help="default: all, on a GPU")
    add("--seconds", type=int, default=570, help="for all parts together (default: %(default)s)")
    add("--json", type=Path, default=Path("build/gpu.json"), help="default: %(default)s")
    add("--only", choices=("transformers", *VARIANTS), help=argparse.SUPPRESS)
    return parser


def _run_all(given: argparse.Namespace, shape: ModelArgs, device: torch.device) -> int:
    facts = {"format": 1, "hardware": report.hardware(device), "versions": report.versions()}
    parts = Parts(given.json, time.monotonic() + given.seconds, facts)
    parts.save()

    def test(file: Path) -> dict[str, Any]:
        left = max(1e-3, parts.deadline - time.monotonic())
        share = 1 - 0.6 * given.seconds / left  # the rest of the time is kept for the timings
        return parts.run([*PYTEST, "-kcuda", str(file.resolve())], share, (0, NO_TESTS))

    with ThreadPoolExecutor(min(8, _host.usable_cores())) as pool:  # they mostly compile kernels
        for file, outcome in zip(given.tests, pool.map(test, given.tests), strict=True):
            parts.keep(os.path.relpath(file, ROOT), outcome)

    model = os.path.abspath(given.model) if os.path.exists(given.model) else given.model
    shared = [f"--device={device}", f"--rounds={given.rounds}"]
    shared += ["--batch-sizes=" + ",".join(map(str, given.batch_sizes))]
    attentions = _attentions(shape, device, facts)
    asked = VARIANTS[1:] if given.variants is None and device.type == "cuda" else given.variants
    variants = ["plain", *asked] if asked else []
    for index, attention in enumerate(attentions):
        bench = ["-m", "fastgen", "bench", model, "--random-weights", "--temperature=0", *shared]
        bench += [f"--prompt-lengths={given.prompt_length}", f"--attention={attention}"]
        bench += [f"--output-lengths={given.output_length}", "--replay=both"]
        outcome = parts.time(bench, 1 / (len(attentions) - index + (1 + len(variants)) / 2))
        chosen = outcome.get("engine", {}).get("description")
        if chosen and attention != "auto" and f"{attention} attention" not in chosen:
            outcome["failure"] = f"it fell back on the {chosen}"
        parts.keep(f"{attention} attention", outcome)
    peer = ["-m", "benchmarks.gpu", f"--model={model}", *shared]
    peer += [f"--prompt-length={given.prompt_length}", f"--output-length={given.output_length}"]
    for index, name in enumerate(names := ["transformers", *variants]):
        parts.keep(name, parts.time([*peer, f"--only={name}"], min(1, 1.5 / (len(names) - index))))

    facts["comparison"] = comparison = _compare(parts.outcomes)
    parts.save()
    print(_summary(comparison))
    if variants:
        print(_variants_summary({name: parts.outcomes[name] for name in variants}))
    print(f"wrote {given.json}", file=sys.stderr)
    return int(any(outcome["failure"] for outcome in parts.outcomes.values()))


def _attentions(shape: ModelArgs, device: torch.device, facts: dict[str, Any]) -> list[str]:
    if device.type == "cpu":
        return ["auto"]
    capability = torch.cuda.get_device_capability(device)
    if problem := xformers_attention.kernel_problem(shape.head_dim, _dtype(device), capability):
        facts["without_xformers"] = problem
        print(f"leaving xformers attention out: {problem}", file=sys.stderr)
    return ["triton"] if problem else ["triton", "xformers"]


def _dtype(device: torch.device) -> torch.dtype:
    return _choose.pick_dtype(Options(), device, torch.bfloat16)


def _time_transformers(
    given: argparse.Namespace, shape: ModelArgs, device: torch.device
) -> dict[str, Any]:
    """Greedy `generate`, with its defaults. As for fastgen, only decode steps are timed."""
    import transformers

    sizes: dict[str, Any] = {
        "hidden_size": shape.dim,
        "intermediate_size": shape.ffn_dim,
        "num_hidden_layers": shape.n_layers,
        "num_attention_heads": shape.n_heads,
        "num_key_value_heads": shape.n_kv_heads,
        "head_dim": shape.head_dim,
        "vocab_size": shape.vocab_size,
        "max_position_embeddings": shape.max_seq_len,
        "tie_word_embeddings": shape.tied_output,
    }
    config = transformers.LlamaConfig(**sizes, eos_token_id=None, pad_token_id=0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=_dtype(device)).eval()

    def rate(batch: int, steps: int) -> float:
        ticks = []

        def tick(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            ticks.append(time.perf_counter())
            return ids.new_zeros(len(ids), dtype=torch.bool)

        ids = torch.randint(shape.vocab_size, (batch, given.prompt_length), device=device)
        settings = {"max_new_tokens": steps + 1, "do_sample": False, "stopping_criteria": [tick]}
        model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
        return batch * (len(ticks) - 1) / (ticks[-1] - ticks[0])

    rows = []
    for batch in given.batch_sizes:
        rate(batch, 2)
        rates = [rate(batch, given.output_length) for _ in range(given.rounds)]
        rows.append({"batch": batch, "decode_tokens_per_s": median(rates), "decode_rounds": rates})
    return {"version": transformers.__version__, "rows": rows}


class _RandomCodes:
    """Random quantized weights. Rounding billions would take minutes, so a few rows repeat."""

    def __init__(self, shape: ModelArgs, scheme: str | None) -> None:
        self._source = source = quantized(RandomWeights(shape), scheme)
        self.args, self.dtype, self.schemes = shape, source.dtype, source.schemes
        self._shapes = tensor_shapes(shape)

    def read(
        self, name: str, rows: range | None = None, cols: range | None = None
    ) -> torch.Tensor | Packed:
        if name not in self.schemes:
            return self._source.read(name, rows, cols)
        rows = range(self._shapes[name][0]) if rows is None else rows
        few = self._source.read(name, rows[:16], cols)
        return few[torch.arange(len(rows)) % len(few)]


class _Adapted(Workload):
    adapter: Adapter | None = None

    def requests(self, point: Point) -> list[Request]:
        for request in (requests := super().requests(point)):
            request.adapter = self.adapter
        return requests


def _time_variant(
    given: argparse.Namespace, shape: ModelArgs, device: torch.device
) -> dict[str, Any]:
    """Replayed decoding and prefill. All take Triton's attention, which reads either cache."""
    streamed = given.only == "layers"
    options = Options(
        offload="layers" if streamed else None,
        # Half of the weights, or for a tiny model 64 MB.
        weight_budget=max(shape.n_params, 1 << 26) if streamed else None,
        max_batch=max(given.batch_sizes),
        kv_dtype="int8" if given.only == "int8-cache" else None,
        attention="triton" if device.type == "cuda" else "auto",
    )
    mp_utils._join(device)
    source = _RandomCodes(shape, given.only if given.only in GROUP else None)
    assembly = _assemble.start(source, options, device)
    workload, rows = _Adapted(assembly, GenArgs(temperature=0)), []
    with closing(assembly.engine) as engine:
        if given.only == "lora":
            noise = functools.cache(lambda *sizes: torch.randn(sizes) / 100)
            pairs = {
                name: (noise(LORA_RANK, sizes[1]), noise(sizes[0], LORA_RANK))
                for name, sizes in tensor_shapes(shape).items()
                if name.startswith("layers.") and len(sizes) == 2
            }
            workload.adapter = Adapter(pairs, b"")
        for batch in given.batch_sizes:
            workload.check(point := Point(batch, given.prompt_length, given.output_length, True))
            trials = [workload.run(point) for _ in range(1 + given.rounds)][1:]  # one compiles
            rates = [batch * len(trial.steps) / sum(trial.steps) for trial in trials]
            prefills = [batch * given.prompt_length / trial.first_tokens[-1] for trial in trials]
            row = {"batch": batch, "decode_tokens_per_s": median(rates), "decode_rounds": rates}
            rows.append(row | {"prefill_tokens_per_s": median(prefills)})
        if failed := [name for name, failure in engine.runner.ops.verdicts.items() if failure]:
            raise FastGenError(f"{', '.join(failed)} failed the self-check: run `fastgen doctor`")
    return {"rows": rows}


def _variants_summary(outcomes: dict[str, dict[str, Any]]) -> str:
    plain = {row["batch"]: row for row in outcomes["plain"].get("rows", [])}
    lines = [["variant", "batch", "decode, tokens/s", "prefill"]]
    for name, outcome in outcomes.items():
        for row in outcome.get("rows", []):
            base = plain.get(row["batch"])
            cells = [
                f"{row[key]:.1f}" + (f" ({row[key] / base[key]:.2f}x plain)" if base else "")
                for key in ("decode_tokens_per_s", "prefill_tokens_per_s")
            ]
            lines.append([name, str(row["batch"]), *cells])
    return columns(lines, left=1)


def _compare(outcomes: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """Decode tokens/s for each attention and batch size that was timed."""
    peer = {r["batch"]: r["decode_tokens_per_s"] for r in outcomes["transformers"].get("rows", [])}
    found = []
    for name, outcome in outcomes.items():
        if name.endswith(" attention") and not outcome["failure"]:
            rows = {(row["batch"], row["replay"]): row for row in outcome["rows"]}
            found += [
                {
                    "attention": name.removesuffix(" attention"),
                    "batch": batch,
                    "replay": row["decode_tokens_per_s"],
                    "eager": rows[batch, False]["decode_tokens_per_s"],
                    "transformers": peer.get(batch),
                    "bandwidth_share": row["decode_bytes_share"],
                }
                for (batch, replay), row in rows.items()
                if replay
            ]
    return found


def _summary(comparison: list[dict[str, Any]]) -> str:
    lines = [["attention", "batch", "replay, tokens/s", "eager", "transformers"]]
    notes = []
    for row in comparison:
        others = (row["eager"], row["transformers"])
        cells = [f"{x:.1f} (replay {row['replay'] / x:.2f}x)" if x else "-" for x in others]
        lines.append([row["attention"], str(row["batch"]), f"{row['replay']:.1f}", *cells])
        if row["batch"] == 1:
            notes.append(
                f"With {row['attention']} attention, batch 1 reads at {row['bandwidth_share']:.0%} "
                f"of the measured bandwidth. The target is {TARGET_SHARE:.0%}."
            )
    return "\n".join([columns(lines, left=1), *notes])


if __name__ == "__main__":
    sys.exit(main())
