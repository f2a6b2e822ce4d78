"""Rounds dense weights to codes. Each group is rounded alone, so any slicing gives equal codes."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgen._quantized.packed import GROUP, NF4_LEVELS, ZERO_STEPS, Packed, join_nibbles

PIECE_ELEMENTS = 1 << 17  # the passes over a piece stay in the cache
REFITS = 3


def quantize(weights: Tensor, scheme: str) -> Packed:
    """`weights` is [rows, cols], and begins at the start of a group."""
    cols, group = weights.shape[1], GROUP[scheme]
    pieces = [
        _ROUND[scheme](F.pad(piece.float(), (0, -cols % group)).unflatten(1, (-1, group)))
        for piece in weights.split(max(1, PIECE_ELEMENTS // cols))
    ]
    return Packed(scheme, cols, *(torch.cat(p).flatten(1) for p in zip(*pieces, strict=True)))


def _int8(groups: Tensor) -> tuple[Tensor, ...]:
    scales = _half(groups.abs().amax(-1, keepdim=True) / 127)
    return (groups / scales).round_().clamp_(-127, 127).to(torch.int8), scales


def _int4(groups: Tensor) -> tuple[Tensor, ...]:
    """Starts from each group's range, then fits scale and zero to the codes by least squares."""
    low = groups.amin(-1, keepdim=True).clamp_(max=0)
    scales = _half((groups.amax(-1, keepdim=True).clamp_(min=0) - low) / 15).float()
    zeros, mean = -low / scales, groups.mean(-1, keepdim=True)

    def codes() -> Tensor:
        return torch.addcdiv(zeros, groups, scales).round_().clamp_(0, 15)

    for _ in range(REFITS):
        centred = codes()
        centred -= (middle := centred.mean(-1, keepdim=True))
        slopes = (torch.linalg.vecdot(centred, groups) / centred.square_().sum(-1))[..., None]
        scales = _half(slopes.where(slopes > 0, scales)).float()  # equal codes have no slope
        zeros = ((middle - mean / scales) * ZERO_STEPS).round_().clamp_(0, 255) / ZERO_STEPS
    steps = (zeros * ZERO_STEPS).to(torch.uint8)
    return join_nibbles(codes().to(torch.uint8)), scales.half(), steps


def _nf4(groups: Tensor) -> tuple[Tensor, ...]:
    levels, scales = torch.tensor(NF4_LEVELS), groups.abs().amax(-1, keepdim=True)
    unit = groups * (1 / scales.clamp(min=1e-38))
    codes = torch.bucketize(unit, (levels[1:] + levels[:-1]) / 2, out_int32=True)
    return join_nibbles(codes.to(torch.uint8)), scales


def _half(scales: Tensor) -> Tensor:
    return scales.clamp(2.0**-24, 65504).half()


_ROUND: dict[str, Callable[[Tensor], tuple[Tensor, ...]]] = {
    "int8": _int8,
    "int4": _int4,
    "nf4": _nf4,
}
