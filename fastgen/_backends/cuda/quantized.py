"""Products with packed weights.

Few tokens wait for memory, so one kernel widens the codes in registers as it multiplies. Many wait
for the tensor cores, so a block of rows is widened once, and cuBLAS multiplies it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastgen._backends.cuda import rowwise
from fastgen._backends.cuda.card import Card, Workspace
from fastgen._quantized import packed
from fastgen._quantized.packed import GROUP, Packed

# The most tokens that go through `multiply`, with tensor cores and without.
FUSED_TOKENS, SLOW_FUSED_TOKENS = 256, 16
WIDENED_ELEMENTS = 1 << 24
ZERO_STEPS = tl.constexpr(packed.ZERO_STEPS)


def multiply(
    out: Tensor, x: Tensor, weight: Packed, levels: Tensor, addend: Tensor | None,
    card: Card, workspace: Workspace,
) -> None:  # fmt: skip
    """x weight^T + addend, through SwiGLU if `out` is half as wide. `x` is in the codes' order.

    Where there are too few programs to fill the card, each takes a part of the inputs, and a second
    kernel adds the parts in a fixed order.
    """
    (tokens, cols), rows = x.shape, len(weight)
    if not card.has_tensor_cores(x.dtype):
        tile, height, step, stages = 16, 32, 64, 1
    else:
        tile, height = min(max(triton.next_power_of_2(tokens), 16), 64), 64
        step = 256 if tile == 16 and weight.scheme == "int4" else 128
        stages = 4 if card.shared_memory >= 160 << 10 else 2
    grid = triton.cdiv(tokens, tile), triton.cdiv(rows, height)
    splits = card.splits(triton.cdiv(grid[0] * grid[1], 2), cols // 4)
    splits = min(splits, rowwise.MAX_PARTS)
    whole = splits == 1 and out.shape[1] == rows
    parts = out if whole else workspace.take((splits * tokens, rows), torch.float32)
    _multiply[(*grid, splits)](
        parts, x, weight.codes, weight.scales, weight.zeros, levels, addend if whole else None,
        parts.stride(0), tokens, rows, cols, weight.width, weight.scheme, GROUP[weight.scheme],
        tile, height, step, num_stages=stages,
    )  # fmt: skip
    if not whole:
        rowwise.add_parts(out, parts.view(splits, tokens, rows), addend)


def widen(out: Tensor, weight: Packed, levels: Tensor) -> Tensor:
    """Fills `out` [rows, n] with the weights of each row's first n codes."""
    (rows, cols), height, step = out.shape, 16, 256
    _widen[triton.cdiv(cols, step), triton.cdiv(rows, height)](
        out, weight.codes, weight.scales, weight.zeros, levels,
        rows, cols, weight.width, weight.scheme, GROUP[weight.scheme], height, step,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    out: tl.tensor, x: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    levels: tl.tensor, addend: tl.tensor, out_stride: int, tokens: int, rows: int,
    COLS: tl.constexpr, WIDTH: tl.constexpr, SCHEME: tl.constexpr, GROUP: tl.constexpr,
    TOKENS: tl.constexpr, HEIGHT: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    row = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)
    held = tl.minimum(row, rows - 1).to(tl.int64)  # reading the last row again needs no mask
    steps = tl.cdiv(COLS, STEP)
    split, splits = tl.program_id(2), tl.num_programs(2)
    # The weights are the left operand, which alone the tensor cores can take from registers.
    sums = tl.zeros((HEIGHT, TOKENS), tl.float32)
    for step in range(split * steps // splits, (split + 1) * steps // splits):
        column = step * STEP + tl.arange(0, STEP)
        inside = (token < tokens)[None, :] & (column < COLS)[:, None]
        inputs = tl.load(x + token[None, :] * COLS + column[:, None], inside, other=0)
        weights = _weights(codes, scales, zeros, levels, held, step, WIDTH, SCHEME, GROUP, STEP)
        sums = tl.dot(weights.to(inputs.dtype), inputs, sums, input_precision="ieee")
    inside = (token < tokens)[None, :] & (row < rows)[:, None]
    if addend is not None:
        sums += tl.load(addend + token[None, :] * rows + row[:, None], inside).to(tl.float32)
    places = (split * tokens + token).to(tl.int64)[None, :] * out_stride + row[:, None]
    tl.store(out + places, sums.to(out.dtype.element_ty), inside)


@triton.jit
def _widen(
    out: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, levels: tl.tensor,
    rows: int, COLS: tl.constexpr, WIDTH: tl.constexpr, SCHEME: tl.constexpr, GROUP: tl.constexpr,
    HEIGHT: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    step, row = tl.program_id(0), tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)
    held, column = tl.minimum(row, rows - 1).to(tl.int64), step * STEP + tl.arange(0, STEP)
    weights = _weights(codes, scales, zeros, levels, held, step, WIDTH, SCHEME, GROUP, STEP)
    inside = (row < rows)[:, None] & (column < COLS)[None, :]
    tl.store(out + row[:, None] * COLS + column[None, :], weights.to(out.dtype.element_ty), inside)


@triton.jit
def _weights(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, levels: tl.tensor, row: tl.tensor,
    step: int, WIDTH: tl.constexpr, SCHEME: tl.constexpr, GROUP: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """float32 [rows, STEP], equal to `Packed.dequantize`'s. They are zero past WIDTH."""
    shape: tl.constexpr = (row.shape[0], STEP // GROUP, GROUP)
    scale = _piece(scales, row, step, WIDTH // GROUP, STEP // GROUP).to(tl.float32)[:, :, None]
    if SCHEME == "int8":
        weights = tl.reshape(floats_of(_piece(codes, row, step, WIDTH, STEP)), shape) * scale
    else:
        pairs = _piece(codes, row, step, WIDTH // 2, STEP // 2).to(tl.int32)
        code = tl.reshape(tl.join(pairs & 15, pairs >> 4), shape)
        if SCHEME == "nf4":
            # A flat gather reads shared memory, and leaves each value in its thread.
            level = tl.gather(tl.load(levels + tl.arange(0, 16)), tl.ravel(code), 0)
            weights = tl.reshape(level, shape) * scale
        else:
            zero = _piece(zeros, row, step, WIDTH // GROUP, STEP // GROUP).to(tl.float32)
            biased = (code << 19 | 0x41800000).to(tl.float32, bitcast=True)  # 16 + code
            weights = biased * scale - (16 + zero / ZERO_STEPS)[:, :, None] * scale
    return tl.reshape(weights, (row.shape[0], STEP))


@triton.jit
def floats_of(codes: tl.tensor) -> tl.tensor:
    """int8 as float32. A card converts integers slowly, so each is put in a float's mantissa."""
    bits = codes.to(tl.uint8, bitcast=True).to(tl.int32) ^ 0x4B000080  # 2^23 + 128 + code
    return bits.to(tl.float32, bitcast=True) - 8388736.0


@triton.jit
def _piece(
    table: tl.tensor, row: tl.tensor, step: int, LENGTH: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    column = (step * STEP + tl.arange(0, STEP))[None, :]
    places = table + row[:, None] * LENGTH + column
    return tl.load(places, column < LENGTH, other=0) if LENGTH % STEP else tl.load(places)
