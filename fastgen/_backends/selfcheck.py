"""Runs each op of a back end on a small input, and compares it with the reference op on the CPU."""

import importlib.metadata
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fastgen._backends.base import Backend, LowRank, Matrix
from fastgen._backends.reference import ReferenceBackend
from fastgen._batch import (
    BIAS_IDS,
    BIAS_VALUES,
    RESULT_WIDTH,
    TOP_VALUES,
    Batch,
    Feed,
    Setting,
    State,
)
from fastgen._quantized.packed import GROUP
from fastgen._quantized.rounding import quantize
from fastgen._ranks import Ranks

CONTEXT, VOCAB = 1280, 5000
PROMPTS = [Feed(0, 0, 70, 1), Feed(1, 0, 5, 1)]
MIXED = [Feed(0, 70, 71, 1), Feed(1, 5, 12, 1), Feed(2, 0, 3, 1)]
DECODING = [Feed(1, 12, 13, 1), Feed(0, 71, 72, 1)]


@dataclass(frozen=True)
class Shape:
    """The sizes that kernels are compiled for. The default is a rank's share of a large model."""

    dim: int = 512
    heads: int = 8
    kv_heads: int = 2
    head_dim: int = 128
    int8_cache: bool = False


class _Bench:
    """The same random inputs for any back end, each in that back end's layout."""

    def __init__(self, ops: Backend, shape: Shape) -> None:
        self.ops, self.shape, self._generator = ops, shape, torch.Generator().manual_seed(0)
        table = torch.zeros(State.shape(3, ops.page_size, CONTEXT), dtype=torch.int32)
        state, pages = State(table, ops.page_size, CONTEXT), 128 // ops.page_size
        state.history.copy_(torch.randint(40, state.history.shape, generator=self._generator))
        state.page_table[:3, :pages] = torch.arange(3 * pages, 0, -1).view(pages, 3).T
        self.state = State(table.to(ops.device), ops.page_size, CONTEXT)
        cache_shape = ops.cache_shape(3 * pages + 1, shape.kv_heads, shape.head_dim)
        nan = -1 if shape.int8_cache else torch.nan  # all bits set is a NaN scale
        self.cache = ops.zeros(cache_shape, ops.cache_dtype).fill_(nan)
        self.angles = self.random(CONTEXT, shape.head_dim, dtype=torch.float32).cos()
        self._buffer = ops.zeros((Batch.capacity(4, 128),), torch.int32)

    def random(self, *sizes: int, dtype: torch.dtype | None = None) -> Tensor:
        """Values that every dtype holds exactly."""
        values = torch.randint(-64, 65, sizes, generator=self._generator) / 32
        return values.to(self.ops.device, dtype or self.ops.activation_dtype)

    def batch(self, feeds: list[Feed]) -> Batch:
        encoded = torch.tensor(Batch.encode(feeds), dtype=torch.int32)
        self._buffer[: len(encoded)] = encoded
        return Batch.over(self._buffer, self.state, feeds)

    def matrix(
        self, gated: bool = False, scheme: str = "", cols: int = 0, order: Tensor | None = None
    ) -> Matrix:
        """One with 96 outputs."""
        values = self.random(96 * (1 + gated), cols := cols or self.shape.dim).cpu() / 32
        like = replace(quantize(values, scheme), order=order) if scheme else None
        matrix = self.ops.new_matrix(len(values), cols, gated, like)
        for first in range(0, matrix.rows, 96):
            self.ops.write_rows(matrix, first, (like or values)[first : first + 96])
        return matrix

    def product(
        self, rows: int, matrix: Matrix, dtype: torch.dtype | None = None, add: bool = False
    ) -> Tensor:
        out = self.random(rows, 112, dtype=dtype) / 64
        addend = self.random(rows, matrix.rows) if add else None
        self.ops.linear(out[:, :96], self.random(rows, matrix.cols), matrix, addend)
        return out

    def layer(self, feeds: list[Feed]) -> tuple[Callable[[], None], Tensor, Tensor]:
        """A function that rotates, stores and attends; its input; and its output."""
        shape, batch = self.shape, self.batch(feeds)
        qkv = self.random(len(batch.positions), shape.heads + 2 * shape.kv_heads, shape.head_dim)
        out = self.random(len(qkv), shape.heads, shape.head_dim)

        def run() -> None:
            self.ops.rope_cache(qkv, self.cache, shape.kv_heads, self.angles, batch)
            self.ops.attention(batch)(out, qkv, self.cache)

        return run, qkv, out


def _embed(bench: _Bench, scheme: str = "") -> list[Tensor]:
    out = bench.random(11, bench.shape.dim)
    bench.ops.embed(out, bench.matrix(scheme=scheme), 10, bench.batch(MIXED))
    return [out]


def _quantized(bench: _Bench, scheme: str) -> list[Tensor]:
    """Few tokens with inputs enough to split, more with too few, and a prompt's worth."""
    wide, ragged = bench.matrix(True, scheme), bench.matrix(False, scheme, 208)
    return [bench.product(n, m, add=True) for n, m in ((3, wide), (40, ragged), (260, ragged))]


def _order(bench: _Bench) -> list[Tensor]:
    order = torch.arange(128, dtype=torch.int32) * 37 % 128
    return [bench.product(3, bench.matrix(False, "int4", 112, order.where(order < 112, -1)))]


def _low_rank(bench: _Bench) -> list[Tensor]:
    ops, dim, out = bench.ops, bench.shape.dim, bench.random(19, 96)
    down, up = (bench.random(2, *sizes).to("cpu", ops.dtype) for sizes in ((48, dim), (96, 16)))
    weights = ops.place_low_rank(LowRank(down / 32, up, (64, 16, 16)))
    bench.state.table[:3, Setting.ADAPTER] = torch.tensor([2, 0, 1])
    slots = torch.arange(19, dtype=torch.int32, device=ops.device) % 3
    ops.low_rank(out, bench.random(19, dim), weights, bench.state, slots)
    return [out, bench.product(5, bench.matrix(), add=True)]


def _add_norm(bench: _Bench) -> list[Tensor]:
    dim, outputs = bench.shape.dim, []
    residual, weight = (bench.random(*sizes, dtype=torch.float32) for sizes in ((3, dim), (dim,)))
    for accumulate in (False, True):
        outputs.append(bench.random(3, dim))
        bench.ops.add_norm(outputs[-1], residual, bench.random(3, dim), weight, 1e-5, accumulate)
    return [*outputs, residual]


def _attention(bench: _Bench) -> list[Tensor]:
    outputs = []
    for feeds in (PROMPTS, MIXED, DECODING):
        if feeds is DECODING:  # a short table is not split, so this runs a large batch's kernel
            bench.state.page_table = bench.state.page_table[:, : 128 // bench.ops.page_size]
        run, _, out = bench.layer(feeds)
        run()
        outputs.append(out)
    return outputs


def _sample(bench: _Bench) -> list[Tensor]:
    table = torch.zeros(3, BIAS_VALUES + 1, dtype=torch.int32)
    floats = table.view(torch.float32)
    floats[1:, : Setting.TOP_K] = torch.tensor([[1, 0.7, 0, 1, 0, 0], [0.8, 0.9, 0.01, 1.3, 1, 1]])
    table[:, Setting.LOGPROBS], table[:, Setting.TOP_LOGPROBS], table[:, Setting.KEY_HIGH] = (
        1,
        3,
        -7,
    )
    table[2, Setting.TOP_K : Setting.BIASES + 1] = torch.tensor([30, 1, 1, 1])
    table[2, BIAS_IDS], floats[2, BIAS_VALUES] = 17, 5.0
    bench.state.table[:3, : table.shape[1]] = table
    logits = (
        bench.random(3, VOCAB, dtype=torch.float32) ** 3
        + torch.arange(VOCAB, device=bench.ops.device) / VOCAB
    )
    results = bench.ops.zeros((3, RESULT_WIDTH), torch.int32)
    bench.ops.sample(results, logits, bench.batch(MIXED))
    logprobs = results.view(torch.float32)[:, [1, *range(TOP_VALUES, TOP_VALUES + 3)]]
    return [results[:, [0, 2, 3, 4]], logprobs, bench.state.history[:, :80]]


def _graph(bench: _Bench) -> list[Tensor]:
    """Captures at one length and replays at others, where a baked-in length would show."""
    bench.layer(PROMPTS)[0]()
    run, qkv, out = bench.layer([Feed(1, 5, 6, 1)])
    graph = bench.ops.capture(run) if bench.ops.can_capture else None
    run, fresh_qkv, fresh_out = bench.layer([Feed(0, 70, 71, 1)])
    if graph is None:
        run()
        return [fresh_out]
    qkv.copy_(fresh_qkv)
    graph.replay()
    return [out]


# Only some runs use these kernels.
OPTIONAL: dict[str, Callable[[_Bench], list[Tensor]]] = {
    **{scheme: partial(_quantized, scheme=scheme) for scheme in GROUP},
    "int8_embed": partial(_embed, scheme="int8"),
    "order": _order,
    "low_rank": _low_rank,
}
READ_THE_CACHE = ("rope_cache", "attention", "graph")
CHECKS: dict[str, Callable[[_Bench], list[Tensor]]] = {
    "embed": _embed,
    "add_norm": _add_norm,
    "linear": lambda bench: [
        bench.product(1, bench.matrix()),
        bench.product(19, bench.matrix(), torch.float32),
    ],
    "swiglu": lambda bench: [bench.product(5, bench.matrix(True))],
    "rope_cache": _attention,  # each back end has its own layout, so attention reads it back
    "attention": _attention,
    "sample": _sample,
    "graph": _graph,
    **OPTIONAL,
}


def label_of(label: str, name: str, shape: Shape) -> str:
    """What to call the check of op `name`, which is another check with another cache."""
    return f"int8 {label}" if shape.int8_cache and name in READ_THE_CACHE else label


def versions() -> dict[str, str | None]:
    """Of the packages that a verdict depends on. None where one is not installed."""
    found: dict[str, str | None] = {"torch": str(torch.__version__), "CUDA": torch.version.cuda}
    for name in ("triton", "xformers"):
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            found[name] = None
    return found


def check(ops: Backend, name: str, shape: Shape) -> str | None:
    """What went wrong, or None. Running out of memory is no fault of an op, and is raised.

    With `shape.int8_cache`, this sets `ops` to that cache.
    """
    reference = ReferenceBackend(torch.device("cpu"), torch.float32, Ranks())
    if shape.int8_cache:
        reference.cache_dtype = ops.cache_dtype = torch.int8
    wanted = CHECKS[name](_Bench(reference, shape))
    tolerance = {torch.float32: 1e-4, torch.float16: 8e-3, torch.bfloat16: 5e-2}[ops.dtype]
    if ops.device.type == "cuda":  # the program may allow TF32, which is as coarse as float16
        tolerance = max(tolerance, 8e-3)
    # A code at a tie may round the other way, and the native kernels round these products' inputs.
    if (shape.int8_cache and name in READ_THE_CACHE) or name in (*GROUP, "order"):
        tolerance = max(tolerance, 2e-2)
    try:
        found = [tensor.cpu() for tensor in CHECKS[name](_Bench(ops, shape))]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # compilers and drivers raise anything
        lines = str(error).strip().splitlines() or [""]
        kind = type(error).__name__  # Triton quotes the source first, and gives the cause last
        return f"{kind}: {lines[-1] if 'Compil' in kind else lines[0]}"[:200]
    for ours, theirs in zip(found, wanted, strict=True):
        error_size = float((ours.double() - theirs).abs().max())
        allowed = tolerance * float(theirs.abs().max()) if theirs.is_floating_point() else 0
        if not error_size <= allowed:
            return f"its result is off by {error_size:.3g}"
    return None
