"""Each op as a native launch. Arguments follow the order of the op's struct in csrc/."""

import math
import mmap
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from fastgen._backends.base import Attend, Graph, Zeros
from fastgen._backends.cpu import matrices
from fastgen._backends.cpu.exchange import SLOT_SIZE, Exchange
from fastgen._backends.cpu.graph import HostCall, LaunchGraph, can_fuse, with_only_views
from fastgen._backends.cpu.library import SMALL, Launch, Pool
from fastgen._backends.cpu.matrices import ACTIVATIONS, DTYPES, LANES, round_up
from fastgen._backends.layout import Batch, Column, State
from fastgen._backends.operands import (
    PLAIN,
    Carver,
    Experts,
    LowRank,
    Masks,
    Matrix,
    Norm,
    QKNorm,
    Routes,
    Scores,
)
from fastgen._backends.reference import Backend
from fastgen._base import host
from fastgen._distributed.ranks import Ranks
from fastgen._quantized.packed import GROUP, SCHEMES, Packed, levels_of

ARENA_BYTES = 256 << 20
# Python is slow in caches that a product has just swept, so an eager step runs many ops at once,
# but no more than these multiply-adds: Ctrl-C waits for them.
QUEUED_WORK = 1 << 35
PART_KEYS = 256  # as in attention.cpp
PARTS_FLOATS = 1 << 22  # a sequence whose parts find no room takes them in turn
DENSE_BLOCK, PACKED_BLOCK = 256, 64  # BLOCK_ROWS of linear.cpp and of quantized.cpp


class CpuBackend(Backend):
    """Weights keep their dtype and activations are float32, which the CPU computes in anyway."""

    name = "cpu"
    page_size = LANES
    can_capture = True
    deterministic = True
    copies_neurons = False

    def __init__(
        self, dtype: torch.dtype, ranks: Ranks, pool: Pool, exchange: Exchange | None = None
    ) -> None:
        super().__init__(torch.device("cpu"), dtype, ranks)
        self.activation_dtype = torch.float32
        self.cache_dtype = matrices.cache_dtype(dtype, pool.isa)
        self._pool, self._exchange = pool, exchange
        self._recording: list[Launch | HostCall] | None = None
        self._patience = math.inf  # the multiply-adds that may still wait in an eager step
        self._arena: mmap.mmap | None = None
        self._arena_used = 0
        # A product reads its inputs from one while its epilogue writes the next one's to the other.
        self._staged = self._spare = torch.empty(0)
        self._kept: dict[str, Tensor] = {}

    def describe(self) -> str:
        threads = f"{self._pool.threads} thread{'s' * (self._pool.threads > 1)}"
        link = f", over {'shared memory' if self._exchange else 'gloo'}" * (self.ranks.size > 1)
        return f"cpu back end, native {self._pool.isa} kernels on {threads}{link}"

    def close(self) -> None:
        self._pool.close()
        if self._exchange:
            self._exchange.close()
        self._arena, self._kept = None, {}
        self._staged = self._spare = torch.empty(0)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Carved from huge pages, since streaming weights through small ones misses the TLB."""
        count = math.prod(shape)
        if count == 0:
            return torch.zeros(shape, dtype=dtype)
        size = round_up(count * dtype.itemsize, 128)
        if self._arena is None or self._arena_used + size > len(self._arena):
            usual = min(ARENA_BYTES, host.free_memory() // 32)  # `ulimit` counts unused pages too
            self._arena = host.map_memory(max(size, usual), huge_pages=True)
            self._arena_used = 0
        offset, self._arena_used = self._arena_used, self._arena_used + size
        return torch.frombuffer(self._arena, dtype=dtype, count=count, offset=offset).view(shape)

    def give_back(self, tensors: list[Tensor]) -> None:
        super().give_back([*tensors, self._staged, self._spare, *self._kept.values()])

    def new_matrix(
        self,
        rows: int,
        cols: int,
        gated: bool = False,
        like: Packed | None = None,
        zeros: Zeros | None = None,
    ) -> Matrix:
        panels, padded = round_up(rows, 2 * LANES) // LANES, round_up(cols, LANES)

        def carve(zeros: Zeros) -> Tensor | Packed:
            if like is None:
                return zeros((panels, padded * LANES), self.dtype)
            units = matrices.units(like, self._pool.isa)
            data = like.with_tensors([zeros((panels, t.shape[1] * LANES), t.dtype) for t in units])
            return replace(data, order=None if like.order is None else like.order.clone())

        if zeros is None:
            carve(counter := Carver())
            zeros = Carver(memory := self.zeros((counter.used,), torch.uint8))
            self._launch("touch", memory, len(memory), floats=len(memory) / 4)
        matrix = Matrix(carve(zeros), rows, cols, gated)
        self._make_room(matrices.staged_floats(matrix))
        return matrix

    def write_rows(self, matrix: Matrix, first: int, block: Tensor | Packed) -> None:
        half, first = divmod(first, matrix.rows // 2) if matrix.gated else (0, first)
        parts = (
            matrices.units(block, self._pool.isa)
            if isinstance(block, Packed)
            else [block.to(self.dtype)]
        )
        for panels, part in zip(matrix.tensors, parts, strict=True):
            part = part if part.stride(1) == 1 else part.contiguous()
            if isinstance(block, Packed) and part.dtype == torch.bfloat16:
                part = part.view(torch.float16)  # `pack` would pair the scales, as it does weights
            shape = (first, *part.shape, part.stride(0), panels.shape[1] * (1 + matrix.gated))
            self._launch("pack", panels[half:], part, DTYPES[part.dtype], *shape)

    def helper(self) -> Self:
        """One thread cannot copy as fast as the others multiply."""
        threads = min(self._pool.threads, max(2, self._pool.threads // 2))
        return type(self)(self.dtype, self.ranks, Pool(self._pool.isa, threads))

    def read_rows(self, out: Tensor, targets: Tensor, file: int, start: int, rows: Tensor) -> None:
        if len(rows):
            self._launch("read_rows", out, targets, rows, len(rows), out[0].nbytes, file, start)

    def place_low_rank(self, weights: LowRank) -> LowRank:
        self._make_room(weights.down.shape[1])
        return matrices.low_rank_panels(weights)

    def cache_shape(self, pages: int, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        width = matrices.cached_bytes(head_dim, self.cache_dtype) // self.cache_dtype.itemsize
        return pages, kv_heads, 2, LANES * width

    def copy_pages(self, cache: Tensor, pairs: list[tuple[int, int]]) -> None:
        pages = cache.numpy()  # torch would wake its own threads, to spin beside the pool's
        for source, target in pairs:
            pages[:, target] = pages[:, source]

    def capture(self, step: Callable[[], None]) -> Graph:
        self._recording, self._patience = [], math.inf
        try:
            with_only_views(step)
            return LaunchGraph(self._pool, self._recording)
        finally:
            self._recording = None

    def run_eagerly(self, step: Callable[[], None]) -> None:
        try:
            self._recording, self._patience = [], QUEUED_WORK
            step()
            self._drain()
        finally:
            self._recording = None

    def on_host(self, call: HostCall) -> None:
        self._submit(call)

    def all_reduce(self, x: Tensor) -> None:
        self._collective("sum_parts", x, x, partial(self.ranks.all_reduce, x))

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        self._collective("join_parts", out, x, partial(super().all_gather, out, x))

    def embed(self, out: Tensor, table: Matrix, first_id: int, batch: Batch) -> None:
        tensors = (batch.state.history, batch.token_slots, batch.positions)
        sizes = (*out.shape, first_id, table.rows, batch.state.stride)
        if isinstance(data := table.data, Packed):
            scheme = SCHEMES[data.scheme]
            levels = levels_of(data.scheme, self.device) if scheme.levels else 0
            planes = (scheme.code_bits * scheme.planes, scheme.group, scheme.middle)
            weights = (data.codes, data.scales, _or_null(data.zeros), levels)
            args = (*weights, *tensors, 0, *sizes, data.codes.itemsize, data.rotated, *planes)
        else:
            args = (data, 0, 0, 0, *tensors, DTYPES[self.dtype], *sizes, 0, False, 0, 0, 0)
        self._launch("embed", out, *args, floats=4 * out.numel())

    def add_norm(
        self, out: Tensor, residual: Tensor, delta: Tensor, norm: Norm, accumulate: bool = True
    ) -> None:
        gains = map(_or_null, (norm.weight, norm.bias, norm.delta_weight))
        how = (accumulate, norm.replaces, float(norm.eps), float(norm.delta_scale))
        self._launch("add_norm", out, residual, delta, *gains, *out.shape, *how, floats=out.numel())

    def linear(self, out: Tensor, x: Tensor, weight: Matrix, addend: Tensor | None = None) -> None:
        self._staged, self._spare = self._spare, self._staged
        self._multiply(out, x, weight, addend, self._staged)

    def route(self, routes: Routes, logits: Tensor, renormalize: bool) -> None:
        sizes = (*logits.shape, chosen := routes.ids.shape[1], renormalize)
        self._launch("route", *routes, logits, *sizes, floats=chosen * logits.numel())

    def experts(
        self, out: Tensor, x: Tensor, experts: Experts, routes: Routes, slots: Tensor | None
    ) -> None:
        pairs, chosen = routes.ids.numel(), routes.ids.shape[1]
        gate_up, down = experts.gate_up, experts.down
        block = min(
            PACKED_BLOCK if isinstance(m.data, Packed) else DENSE_BLOCK for m in (gate_up, down)
        )
        table = self._keep("blocks", 2 * (experts.count + pairs // block + 1))
        sources, rows = self._keep("sources", pairs), self._keep("rows", pairs)
        given = (routes.ids, _or_null(slots), pairs, experts.count, chosen, block)
        self._launch("group_pairs", table, sources, rows, *given, floats=0)

        def multiply(name: str, x: Tensor, weight: Matrix, sources: Tensor | None) -> Tensor:
            size = pairs * (weight.rows >> weight.gated)
            product = self._keep(name, size)[:size].view(pairs, -1)
            staged = self._keep(f"{name} inputs", pairs * matrices.staged_floats(weight))
            blocks = table, experts.pool.shape[1]
            self._multiply(product, x, weight, None, staged, sources, blocks)
            return product

        results = multiply("down", multiply("gate_up", x, gate_up, sources), down, None)
        args = (out, results, rows, routes.weights, *out.shape, chosen)
        self._launch("combine", *args, floats=2 * out.numel())

    def low_rank(
        self, out: Tensor, x: Tensor, weights: LowRank, state: State, slots: Tensor
    ) -> None:
        rank, parts = weights.up.shape[2], len(weights.sizes)
        rows = (state.table[:, Column.ADAPTER], slots, DTYPES[self.dtype], len(x))
        down = (x.shape[1], state.stride, 1, parts * rank, 0, 0)
        up = (rank, state.stride, parts, *weights.sizes, *[0] * (3 - parts))
        self._launch("low_rank", self._staged, x, weights.down, *rows, *down)
        self._launch("low_rank", out, self._staged, weights.up, *rows, *up)

    def choose_neurons(self, gate: Tensor, addend: Tensor | None, keep: int, batch: Batch) -> None:
        tokens = batch.output_tokens if len(gate) < len(batch.positions) else 0
        lengths = batch.state.table[:, Column.PROMPT_LENGTH]
        tensors = (gate, _or_null(addend), lengths, batch.token_slots, batch.positions, tokens)
        self._launch("choose_neurons", *tensors, *gate.shape, keep, batch.state.stride)

    def sparse_up(
        self, out: Tensor, x: Tensor, pool: Tensor, places: Tensor, addend: Tensor | None
    ) -> None:
        sizes = (DTYPES[self.dtype], *x.shape, len(places), 2)
        self._launch("sparse_up", out, x, _or_null(addend), 0, pool, places, *sizes)

    def sparse_down(
        self, out: Tensor, x: Tensor, pool: Tensor, places: Tensor, addend: Tensor | None,
        bias: Tensor | None = None,
    ) -> None:  # fmt: skip
        sizes = (DTYPES[self.dtype], *out.shape, len(places), pool.shape[1])
        self._launch("sparse_down", out, x, _or_null(addend), _or_null(bias), pool, places, *sizes)

    def qk_squares(
        self, out: Tensor, qkv: Tensor, kv_heads: int, shares: tuple[float, float]
    ) -> None:
        tokens, all_heads, head_dim = qkv.shape
        sizes = (tokens, (all_heads - 2 * kv_heads) * head_dim, kv_heads * head_dim)
        self._launch("qk_squares", out, qkv, *sizes, *shares, floats=qkv.numel() / 2)

    def rope_cache(
        self, qkv: Tensor, cache: Tensor, kv_heads: int, angles: Tensor, batch: Batch,
        norm: QKNorm | None = None,
    ) -> None:  # fmt: skip
        (tokens, all_heads, head_dim), state = qkv.shape, batch.state
        tensors = (qkv, cache, angles, state.page_table, batch.token_slots, batch.positions)
        gains = (norm.gains, _or_null(norm.mean_squares)) if norm else (0, 0)
        sizes = (tokens, all_heads - 2 * kv_heads, kv_heads, head_dim, angles.shape[1])
        args = (*tensors, *gains, DTYPES[self.cache_dtype], *sizes, state.stride)
        self._follow(qkv, head_dim, "rope_cache", *args, float(norm.eps if norm else 0))

    def attention(self, batch: Batch) -> Attend:
        layout = (batch.state.page_table, batch.slots, batch.query_starts, batch.key_lengths)
        parts, cleared = -(-batch.state.page_table.shape[1] * LANES // PART_KEYS), False

        def attend(out: Tensor, qkv: Tensor, cache: Tensor, scores: Scores = PLAIN) -> None:
            nonlocal cleared
            (_, heads, head_dim), count = out.shape, len(batch.feeds)
            room = min(count * heads * parts * (round_up(head_dim, LANES) + LANES), PARTS_FLOATS)
            memory = (self._keep("parts", room), done := self._keep("done", count * heads))
            if not cleared:  # a step that failed may have left them counting
                self._launch("clear", done, count * heads, floats=0)
                cleared = True
            sizes = (count, heads, cache.shape[1], head_dim, batch.state.stride, room)
            dtype = DTYPES[self.cache_dtype]
            how = scores.window, float(scores.scale_for(head_dim)), float(scores.cap)
            self._launch("attention", out, qkv, cache, *layout, *memory, dtype, *sizes, *how)

        return attend

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._launch("soft_cap", x, x.numel(), float(cap))

    def take_rows(self, out: Tensor, x: Tensor, index: Tensor) -> None:
        self._launch("take_rows", out, x, index, *out.shape)

    def sample(
        self, results: Tensor, logits: Tensor, batch: Batch, masks: Masks | None = None
    ) -> None:
        state = batch.state
        rows = batch.token_slots, batch.positions, batch.output_tokens
        layout = state.table, state.history, *rows
        sizes = (*logits.shape, logits.stride(0), state.stride)
        args = (results, logits, *layout, *(masks or (0, 0)), *sizes)
        noise: Tensor | int = 0
        if 2 * len(logits) <= self._pool.threads:
            noise = self._keep("noise", len(logits) * round_up(logits.shape[1], LANES))
            self._launch("noise", *args, noise)
        self._launch("sample", *args, noise, floats=0 if len(logits) == 1 else math.inf)

    def _keep(self, name: str, floats: int) -> Tensor:
        """Scratch memory. A graph holds on to the one that it was captured with."""
        if name not in self._kept or len(self._kept[name]) < floats:
            self._kept[name] = self.zeros((1 << (floats - 1).bit_length(),), torch.float32)
        return self._kept[name]

    def _make_room(self, row_floats: int) -> None:
        """For what one launch hands to the next, within an op."""
        if len(self._staged) < self.step_tokens * row_floats:
            size = round_up(self.step_tokens * row_floats, LANES)
            self._staged, self._spare = self.zeros((2, size), torch.float32)

    def _launch(self, name: str, *args: Tensor | int | float, floats: float = math.inf) -> None:
        """An op over few `floats` runs within the barrier of the one before it."""
        self._submit(Launch(name, args, floats <= SMALL))

    def _multiply(
        self, out: Tensor, x: Tensor, weight: Matrix, addend: Tensor | None, staged: Tensor,
        sources: Tensor | None = None, blocks: tuple[Tensor, int] | tuple[()] = (),
    ) -> None:  # fmt: skip
        """Lays the inputs out in `staged`, and multiplies them.

        For experts, row r is row `sources[r]` of `x`, and `blocks` is the table of blocks.h and the
        bytes of a slot.
        """
        rows, inputs, kind = len(out), x.shape[1], "expert_" * bool(blocks)
        given = (staged, x, _or_null(sources), rows, inputs)
        product = (out, _or_null(addend), _or_null(weight.bias), rows, out.shape[1], out.stride(0))
        bend = (weight.gated, ACTIVATIONS[weight.activation])
        if isinstance(data := weight.data, Packed):
            scheme, groups = matrices.scheme_of(data, self._pool.isa), matrices.groups_of(data)
            how = (_or_null(data.order), scheme, data.rotated, groups, *blocks[:1])
            columns = GROUP[data.scheme] if data.order is None else inputs
            self._follow(x, columns, f"{kind}round_inputs", *given, *how)
            name = f"{kind}quantized_linear"
            tensors = (data.codes, data.scales, _or_null(data.zeros))
            operands = [staged, *tensors, scheme, DTYPES[data.scales.dtype], groups]
        else:
            dtype = DTYPES[self.dtype]
            rounds = self.dtype == torch.bfloat16 and matrices.has(self._pool.isa, "BF16")
            if rows > 1 or inputs % LANES or rounds or blocks:
                self._follow(x, LANES, f"{kind}stage", *given, dtype, *blocks[:1])
            else:  # one whole row is staged as it stands
                staged = x
            name, operands = f"{kind}linear", [staged, data, dtype, inputs]
        work = rows * weight.rows * inputs
        if self._recording and work > self._patience:
            self._drain()
        self._patience -= work
        self._launch(name, *product, *bend, *operands, *blocks)

    def _follow(self, x: Tensor, columns: int, name: str, *args: Tensor | int | float) -> None:
        """An op on each run of `columns` of `x`, which the op that writes `x` may take over."""
        alone = x.numel() <= SMALL or len(x) == 1  # whole runs of one row would be too few tasks
        fused = not alone and self._recording and can_fuse(self._recording[-1], x, columns)
        self._submit(Launch(name, args, alone, columns if fused else 0))

    def _submit(self, entry: Launch | HostCall) -> None:
        if self._recording is not None:
            self._recording.append(entry)
        elif callable(entry):
            entry()
        else:
            self._pool.run(self._pool.encode([entry]))

    def _drain(self) -> None:
        queued, self._recording = self._recording, None  # a host call may launch ops of its own
        LaunchGraph(self._pool, queued or []).replay()
        self._recording, self._patience = [], QUEUED_WORK

    def _collective(self, last_op: str, out: Tensor, x: Tensor, over_gloo: HostCall) -> None:
        if self.ranks.size == 1:
            return
        if self._exchange and x.shape[1] <= SLOT_SIZE:
            for launch in self._exchange.launches(last_op, out, x):
                self._submit(launch)
        else:
            self.on_host(over_gloo)


def _or_null(tensor: Tensor | None) -> Tensor | int:
    return 0 if tensor is None else tensor
