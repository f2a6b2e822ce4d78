"""Rounds dense weights to codes. Each group is rounded alone, so any slicing gives equal codes."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgen._quantized.packed import (
    FP8,
    GROUP,
    IQ4_LEVELS,
    NF4_LEVELS,
    PLANES,
    SCHEMES,
    ZERO_STEPS,
    Packed,
    Scheme,
    join_nibbles,
    rotate,
)
from fastgen._quantized.planes import join_planes

PIECE_WEIGHTS = 1 << 19  # the passes over a piece stay in the cache
LARGEST_SCALE = 65504  # of float16; a group that holds infinity gets it
# For the grids that a search starts from, the steps by which a group's range overhangs each end:
# without a zero point, and with one. Nine grids would gain 1% more.
OVERHANGS = (((0, -2), (0, -1), (0, 0), (0, 1)), ((0, 0), (0, 0.5), (0.5, 0), (0.5, 0.5)))


def quantize(
    weights: Tensor, scheme: str, importance: Tensor | None = None, rotated: bool = False
) -> Packed:
    """`weights` is [rows, cols], and begins at the start of a group.

    The schemes that are found by a search weigh each column's squared errors by its `importance`,
    which is positive. int8 may be `rotated`.
    """
    cols, group = weights.shape[1], GROUP[scheme]

    def grouped(x: Tensor) -> Tensor:
        return (F.pad(x, (0, -cols % group)) if cols % group else x).unflatten(-1, (-1, group))

    shares = grouped(torch.ones(cols) if importance is None else importance).T.contiguous()
    shares, rounder = (shares / _fold(shares.clone()))[:, None], _ROUNDERS[scheme]
    pieces = grouped(weights).split(max(1, PIECE_WEIGHTS // cols))
    rounded = (rounder(rotate(p.float()) if rotated else p, shares) for p in pieces)
    codes, scales, *zeros = (torch.cat(parts).flatten(1) for parts in zip(*rounded, strict=True))
    return Packed(scheme, cols, codes, scales, zeros[0] if zeros else None, None, rotated)


def _int8(groups: Tensor, shares: Tensor) -> tuple[Tensor, ...]:
    values = groups.to(torch.float32, copy=True)
    scales = _to_half(values.abs().amax(-1, keepdim=True) / 127)
    return values.div_(scales).round_().clamp_(-127, 127).to(torch.int8), scales.half()


def _int4(groups: Tensor, shares: Tensor) -> tuple[Tensor, ...]:
    codes, scales, zeros = _search(SCHEMES["int4"], groups, shares)
    pairs = codes[::2].add(codes[1::2], alpha=16).to(torch.uint8).permute(1, 2, 0).contiguous()
    return pairs, scales.half(), (zeros * ZERO_STEPS).to(torch.uint8)


def _planes(scheme: Scheme, groups: Tensor, shares: Tensor) -> tuple[Tensor, ...]:
    codes, scales, zeros = _search(scheme, groups, shares)
    planes = join_planes(codes.to(torch.uint8).permute(1, 2, 0).contiguous(), scheme.code_bits)
    return planes, scales.half(), *([(zeros * scales).half()] if scheme.zeros else [])


def _search(scheme: Scheme, groups: Tensor, shares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes [group, rows, groups], with scales and with zero points that count codes.

    Refitting a grid to its codes soon stalls, so several grids start, and the best is refitted.
    """
    (rows, count, size), top = groups.shape, (1 << scheme.code_bits) - 1
    values, pulls, codes, spare = torch.empty(4, size, rows, count)  # torch folds this axis faster
    values.view(size, -1).copy_(spare.view(groups.shape).copy_(groups).view(-1, size).T)
    low, high = values.amin(0).clamp_(max=0), values.amax(0).clamp_(min=0)
    if not scheme.zeros:  # the largest weight gets the farthest level, which is negative
        signs, low = torch.where(high > -low, -1.0, 1.0), low.minimum(-high)
        values, high = values.mul_(signs), low * (1 - top / scheme.middle)

    def total(x: Tensor, factors: Tensor) -> Tensor:
        return _fold(torch.mul(x, factors, out=spare)).clone()

    def recode(scales: Tensor, zeros: Tensor) -> Tensor:
        return torch.mul(values, 1 / scales, out=codes).add_(zeros).round_().clamp_(0, top)

    def storable(zeros: Tensor) -> Tensor:
        if scheme.zeros == torch.uint8:
            return (zeros * ZERO_STEPS).round_().clamp_(0, 255) / ZERO_STEPS
        return zeros if scheme.zeros else torch.full_like(zeros, scheme.middle)

    def start(below: float, above: float) -> tuple[Tensor, Tensor]:
        scales = _to_half((high - low) / (top + below + above))
        return scales, storable(-low / scales - below)

    def refit(scales: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """By least squares. Then comes the error, less a part that every grid has."""
        middle = total(recode(scales, zeros), shares)
        covariance, variance = total(codes.sub_(middle), pulls), total(codes.square_(), shares)
        slopes = (covariance / variance).where((variance > 1e-7) & (covariance > 0), scales)
        zeros = storable(middle - mean / slopes)
        level = middle - zeros  # the scale makes up for the rounding of the zero point
        slopes = (covariance + level * mean) / (variance + level * level)
        scales = _to_half(slopes.where(slopes > 0, scales))
        error = scales * (scales * variance - 2 * covariance) + (scales * level - mean).square_()
        return scales, zeros, error

    def better(one: tuple[Tensor, ...], other: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        wins = other[-1] < one[-1]
        return tuple(new.where(wins, old) for old, new in zip(one, other, strict=True))

    mean = total(values, shares)
    torch.sub(values, mean, out=pulls).mul_(shares)
    # This one stays only where the weights are not finite.
    best: tuple[Tensor, ...] = (*start(0, 0), torch.full_like(low, torch.inf))
    for ends in OVERHANGS[bool(scheme.zeros)]:
        best = better(best, refit(*start(*ends)))
    scales, zeros, _ = better(best, refit(*best[:2]))
    return recode(scales, zeros), scales if scheme.zeros else scales * signs, zeros


def _nf4(groups: Tensor, shares: Tensor) -> tuple[Tensor, ...]:
    values, levels = groups.float(), torch.tensor(NF4_LEVELS)
    scales = values.abs().amax(-1, keepdim=True)
    unit = values * (1 / scales.clamp(min=1e-38))
    codes, above = torch.zeros(2, *unit.shape)
    for middle in ((levels[1:] + levels[:-1]) / 2).tolist():  # twice as fast as `bucketize`
        codes += torch.gt(unit, middle, out=above)
    return join_nibbles(codes.to(torch.uint8)), scales


def _fp8(groups: Tensor, shares: Tensor) -> tuple[Tensor, ...]:
    values = groups.float()
    scales = values.abs().amax(-1, keepdim=True) / torch.finfo(FP8).max
    return (values / scales.clamp(min=1e-38)).to(FP8).view(torch.uint8), scales


def _iq4(groups: Tensor, shares: Tensor) -> tuple[Tensor, ...]:
    """The largest weight gets the farthest level."""
    values, levels = groups.float(), torch.tensor(IQ4_LEVELS)
    low, high = values.aminmax(dim=-1, keepdim=True)
    farthest = low.where(-low > high, high)
    scales = _to_half((farthest / levels[0]).abs()).copysign(-farthest)
    codes = torch.bucketize(values / scales, (levels[1:] + levels[:-1]) / 2)
    return join_planes(codes.to(torch.uint8), 4), scales.half()


# Each takes [rows, groups, group] and each column's share of its group's importance.
_ROUNDERS: dict[str, Callable[[Tensor, Tensor], tuple[Tensor, ...]]] = {
    "int8": _int8,
    "int4": _int4,
    "nf4": _nf4,
    "fp8": _fp8,
    **{name: partial(_planes, SCHEMES[name]) for name in PLANES},
    "iq4": _iq4,
}


def _fold(values: Tensor) -> Tensor:
    """Sums along the first axis in place, in one order. That of `sum` follows the shape."""
    while len(values) > 1:
        values, rest = values.chunk(2)
        values += rest
    return values[0]


def _to_half(scales: Tensor) -> Tensor:
    return scales.clamp(2.0**-24, LARGEST_SCALE).half().float()
