"""What quantizing costs in perplexity, and how quantized checkpoints decode beside 16 bits.

python -m benchmarks.quantized perplexity TEXT [VARIANT ...]
python -m benchmarks.quantized speed VARIANT ...

A variant is a scheme, `int8-cache`, or a quantized checkpoint's folder. For perplexity it may also
be llama.cpp's `q8_0` or `q4_0`, which need the peers that `make bench` installs on PYTHONPATH.
"""

import argparse
import math
import os
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.peers.points import Point
from benchmarks.peers.weights import Model
from benchmarks.settings import MODEL, compare, in_process
from fastgen import FastGen, GenArgs, _assemble, _host
from fastgen._checkpoint import locate, open_checkpoint
from fastgen._options import CHOICES, Options
from fastgen._quantized.perplexity import first_windows

VARIANTS = ["int8", "q8_0", "int4", "q4_0", "nf4", "int8-cache"]


def settings(model: str, variant: str) -> tuple[str, dict]:
    if variant in CHOICES["quantize"]:
        return model, {"quantize": variant}
    return (model, {"kv_dtype": "int8"}) if variant == "int8-cache" else (variant, {})


def with_llama_cpp(
    model: str, kind: str, threads: int, windows: list[list[int]]
) -> list[list[float]]:
    from benchmarks.peers.with_llama_cpp import Adapter

    with tempfile.TemporaryDirectory() as scratch:
        peer = Adapter(files := Model(model, Path(scratch)), threads)
        peer.prepare(Point("", "", "prefill", 1, len(windows[0])), {"weights": kind})
        print(f"{kind}: a file of {os.path.getsize(files.gguf(kind)) / 1e6:.1f} MB")
        return [peer.score(window) for window in windows]


def perplexities(given: argparse.Namespace) -> None:
    with FastGen.build(given.model, threads=given.threads) as gen:
        text = given.text.read_text(encoding="utf-8")
        windows = first_windows(gen.tokenizer, text, given.windows, given.tokens)
        base = _perplexity(gen.score(windows))
    print(f"unquantized: {base:.3f}", flush=True)
    for variant in given.variants or VARIANTS:
        if variant in ("q8_0", "q4_0"):
            scores = with_llama_cpp(given.model, variant, given.threads, windows)
        else:
            model, options = settings(given.model, variant)
            with FastGen.build(model, threads=given.threads, **options) as gen:
                scores = gen.score(windows)
        print(
            f"{variant}: {(found := _perplexity(scores)):.3f}, {found / base - 1:+.2%}", flush=True
        )


def _perplexity(scores: list[list[float]]) -> float:
    return math.exp(-fmean(score for window in scores for score in window))


def speeds(given: argparse.Namespace) -> None:
    def start(model: str, options: dict) -> _assemble.Assembly:
        with open_checkpoint(locate(model)) as source:
            chosen = Options(threads=given.threads, **options)
            return _assemble.start(source, chosen, torch.device("cpu"))

    with closing((dense := start(given.model, {})).engine):
        for variant in given.variants:
            with closing((other := start(*settings(given.model, variant))).engine):
                greedy = GenArgs(temperature=0)
                sides = (partial(in_process, parts, greedy, 1, True) for parts in (other, dense))
                compare(f"{variant} over 16 bits, batch 1", 21, *sides)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--threads", type=int, default=_host.usable_cores())
    commands = parser.add_subparsers(required=True)
    (scoring := commands.add_parser("perplexity")).set_defaults(run=perplexities)
    scoring.add_argument("text", type=Path)
    scoring.add_argument("variants", nargs="*")
    scoring.add_argument("--windows", type=int, default=8)
    scoring.add_argument("--tokens", type=int, default=400)
    (timing := commands.add_parser("speed")).set_defaults(run=speeds)
    timing.add_argument("variants", nargs="+")
    given = parser.parse_args()
    given.run(given)


if __name__ == "__main__":
    main()
