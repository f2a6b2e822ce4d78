"""Paged causal attention in Triton, for prompts and for decoding.

A row is one query head of one token. The heads that share a KV head are neighbouring rows, so keys
are read once for the group, and even one token's rows go through the tensor cores. Where there are
too few programs to fill the card, each takes a part of the keys and a second kernel joins them.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastgen._backends.base import Attend
from fastgen._backends.cuda.card import MAX_SPLITS, Card, Workspace
from fastgen._backends.cuda.quantized import floats_of
from fastgen._batch import Batch


@dataclass(frozen=True)
class _Tiles:
    rows: int
    keys: int
    warps: int
    stages: int


def _tiles(card: Card, row_bytes: int, exact: bool, decoding: bool) -> _Tiles:
    """The largest tiles that fit shared memory. float32 (`exact`) gets no tensor cores."""
    if exact or row_bytes > 256:
        return _Tiles(16, 32 if row_bytes <= 512 else 16, 4, 1)
    roomy = card.shared_memory >= 160 << 10
    # Looking up the page takes stages of its own, so it takes five to buffer the keys twice.
    if decoding:  # two programs should fit on a processor, to hide each other's waits
        return _Tiles(16, 64, 4, 5 if roomy else 2)
    if roomy and card.capability >= (9, 0):
        return _Tiles(128, 64, 8, 3)
    # Older tensor cores take their operands from registers, where 64 keys would spill.
    return _Tiles(128, 32, 8, 5) if roomy else _Tiles(64, 32, 4, 3)


def prepare(batch: Batch, card: Card, workspace: Workspace) -> Attend:
    state, decoders, count = batch.state, batch.decoders, len(batch.feeds)

    def launch(out: Tensor, qkv: Tensor, cache: Tensor, first: int, stop: int) -> None:
        """Attends for the sequences from `first` to `stop`, whose first token is number `first`."""
        (_, heads, dim), kv_heads, decoding = out.shape, cache.shape[3], stop == decoders
        group, padded = heads // kv_heads, max(triton.next_power_of_2(dim), 16)
        tiles = _tiles(card, padded * out.itemsize, out.dtype == torch.float32, decoding)
        if decoding:  # this may be captured, so the lengths are unknown
            tokens, keys = stop, state.page_table.shape[1] * state.page_size
            blocks = tokens * triton.cdiv(group, tiles.rows)
        else:
            tokens, keys = len(out) - first, max(f.stop for f in batch.feeds[first:]) // 8
            blocks = tokens * group // tiles.rows + stop - first
        splits = card.splits(blocks * kv_heads, keys)
        # Each part's output, then the logarithm of its weight, on a row of aligned length.
        parts = (
            workspace.take((tokens, heads, splits, padded + 4), torch.float32)
            if splits > 1
            else out
        )
        # Given no limit, NVIDIA's assembler spills to stay at 128 registers. That gains nothing,
        # since shared memory already bounds the programs on a processor.
        limit = {"maxnreg": 255} if decoding and not torch.version.hip else {}
        _attend[blocks, kv_heads, splits](
            out, parts, qkv, cache[0], cache[1],
            state.page_table, batch.slots, batch.query_starts, batch.key_lengths,
            state.stride, first, stop, math.log2(math.e) / math.sqrt(dim),
            group, kv_heads, dim, padded, state.page_size, tiles.rows, tiles.keys,
            decoding, splits > 1, num_warps=tiles.warps, num_stages=tiles.stages, **limit,
        )  # fmt: skip
        if splits > 1:
            _join[(tokens * heads,)](out, parts, first * heads, splits, dim, padded, MAX_SPLITS)

    def attend(out: Tensor, qkv: Tensor, cache: Tensor) -> None:
        if decoders:
            launch(out, qkv, cache, 0, decoders)
        if decoders < count:
            launch(out, qkv, cache, decoders, count)

    return attend


@triton.jit(do_not_specialize=["first", "stop"])
def _attend(
    out: tl.tensor, parts: tl.tensor, qkv: tl.tensor, keys: tl.tensor, values: tl.tensor,
    page_table: tl.tensor, slots: tl.tensor, query_starts: tl.tensor, key_lengths: tl.tensor,
    state_stride: int, first: int, stop: int, scale: float,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    PAGE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    DECODING: tl.constexpr, SPLIT: tl.constexpr,
) -> None:  # fmt: skip
    kv_head = tl.program_id(1)
    int8: tl.constexpr = keys.dtype.element_ty == tl.int8
    if DECODING:
        blocks: tl.constexpr = (GROUP + ROWS - 1) // ROWS
        sequence, first_row = tl.program_id(0) // blocks, tl.program_id(0) % blocks * ROWS
        first_token, tokens = sequence, 1
    else:
        # A prompt's last rows see the most keys, so they start first.
        block = tl.num_programs(0) - 1 - tl.program_id(0)
        sequence, beyond = first, stop
        while sequence + 1 < beyond:
            middle = (sequence + beyond) // 2
            reached = _first_block(query_starts, middle, first, GROUP, ROWS) <= block
            sequence, beyond = (
                tl.where(reached, middle, sequence),
                tl.where(reached, beyond, middle),
            )
        first_row = (block - _first_block(query_starts, sequence, first, GROUP, ROWS)) * ROWS
        first_token = tl.load(query_starts + sequence)
        tokens = tl.load(query_starts + sequence + 1) - first_token
        if first_row >= tokens * GROUP:
            return

    rows, columns = first_row + tl.arange(0, ROWS), tl.arange(0, PADDED)
    token, head = (first_token + rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    real = rows < tokens * GROUP
    inside = real[:, None] & (columns < DIM)[None, :]
    starts = (token * (GROUP + 2) * KV_HEADS + head) * DIM
    query = tl.load(qkv + starts[:, None] + columns[None, :], inside, other=0)

    length = tl.load(key_lengths + sequence)
    past = length - tokens
    visible = tl.minimum(past + (first_row + ROWS - 1) // GROUP + 1, length)
    begin, end = 0, visible
    if SPLIT:
        share = tl.cdiv(visible, KEYS * tl.num_programs(2)) * KEYS
        begin = tl.program_id(2) * share
        end = tl.minimum(begin + share, visible)
    # Every row sees every key before `common`, so those tiles need no mask.
    common = tl.maximum(tl.minimum(past + first_row // GROUP + 1, end) // KEYS * KEYS, begin)
    pages = page_table + tl.load(slots + sequence).to(tl.int64) * state_stride
    mixed = tl.zeros((ROWS, PADDED), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    top = tl.full((ROWS,), -1e30, tl.float32)  # finite, or a row that sees no key would be NaN
    for masked in tl.static_range(2):
        for start in range(common if masked else begin, end if masked else common, KEYS):
            page = tl.load(pages + start // PAGE).to(tl.int64)
            page *= PAGE * KV_HEADS * (DIM + 4 if int8 else DIM)
            tile = page + (start % PAGE * KV_HEADS + kv_head) * DIM
            offsets = tl.arange(0, KEYS)[:, None] * (KV_HEADS * DIM) + columns[None, :]
            at = start + tl.arange(0, KEYS)
            if masked or DIM < PADDED:
                used = (at < end)[:, None] & (columns < DIM)[None, :]
                key = tl.load(keys + tile + offsets, used, other=0)
                value = tl.load(values + tile + offsets, used, other=0)
            else:
                key, value = tl.load(keys + tile + offsets), tl.load(values + tile + offsets)
            if int8:  # the codes are multiplied as they are, and their scales go on the scores
                page += PAGE * KV_HEADS * DIM
                entries = (start % PAGE + tl.arange(0, KEYS)) * KV_HEADS + kv_head
                key_scales = _scales(keys + page, entries, at < end)
                value_scales = _scales(values + page, entries, at < end)
                if DECODING:  # faster, but a prompt's tiles have no registers to spare for it
                    key, value = floats_of(key), floats_of(value)
                key, value = (
                    key.to(tl.float32).to(query.dtype),
                    value.to(tl.float32).to(query.dtype),
                )
            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
            if int8:
                scores *= key_scales
            if masked:
                seen = at[None, :] <= tl.minimum(past + rows // GROUP, end - 1)[:, None]
                scores = tl.where(seen, scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, fading = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            total, top = total * fading + tl.sum(weights, 1), new_top
            if int8:
                weights *= value_scales * 128  # or float16 would lose the small ones
            mixed = tl.dot(
                weights.to(value.dtype), value, mixed * fading[:, None], input_precision="ieee"
            )

    total = tl.maximum(total, 1e-30)
    mixed = mixed / (total * 128 if int8 else total)[:, None]
    if SPLIT:
        row = (token - first) * (GROUP * KV_HEADS) + head
        part = parts + (row * tl.num_programs(2) + tl.program_id(2)) * (PADDED + 4)
        tl.store(part[:, None] + columns[None, :], mixed, real[:, None])
        tl.store(part + PADDED, top + tl.log2(total), real)
    else:
        starts = (token * (GROUP * KV_HEADS) + head) * DIM
        tl.store(out + starts[:, None] + columns[None, :], mixed.to(out.dtype.element_ty), inside)


@triton.jit
def _scales(first: tl.tensor, entries: tl.tensor, used: tl.tensor) -> tl.tensor:
    return tl.load(first.to(tl.pointer_type(tl.float32)) + entries, used, other=0)[None, :]


@triton.jit
def _first_block(
    query_starts: tl.tensor, sequence: int, first: int, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """A spare block for each earlier sequence leaves room for the ragged end of each."""
    return (tl.load(query_starts + sequence) - first) * GROUP // ROWS + sequence - first


@triton.jit(do_not_specialize=["first_row", "splits"])
def _join(
    out: tl.tensor, parts: tl.tensor, first_row: int, splits: int,
    DIM: tl.constexpr, PADDED: tl.constexpr, MAX_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    split, columns = tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED)
    part = parts + (row * splits + split) * (PADDED + 4)
    logs = tl.load(part + PADDED, split < splits, other=float("-inf"))
    outputs = tl.load(part[:, None] + columns[None, :], (split < splits)[:, None], other=0)
    weights = tl.exp2(logs - tl.max(logs))
    mixed = tl.sum(outputs * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (first_row + row) * DIM + columns, mixed.to(out.dtype.element_ty), columns < DIM)
