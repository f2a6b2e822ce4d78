"""Weights in the layouts that the kernels read: panels of 16 outputs."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgen._backends.cpu.compiler import BUILDS
from fastgen._backends.operands import LowRank, Matrix
from fastgen._quantized.packed import GROUP, Packed

LANES = 16
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3, torch.int16: 4}
SCHEMES = {
    "int8": 0,
    "int4": 1,
    "nf4": 2,
    "q4": 4,
    "q5": 5,
    "q6": 6,
    "q8_fine": 7,
    "q8": 8,
    "iq4": 9,
    "fp8": 10,
}
SCHEMES |= {f"q{bits}_zp": bits for bits in (4, 5, 6, 8)}
INT8_BY_BYTES = 3
ACTIVATIONS = {None: 0, "silu": 1, "gelu": 2, "relu": 3, "gelu_erf": 4}


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def has(isa: str, feature: str) -> bool:
    """DOT or BF16, as in simd.h."""
    return any(f"-DHAS_{feature}" in flags for flags in BUILDS[isa][1].values())


def cache_dtype(dtype: torch.dtype, isa: str) -> torch.dtype:
    """float16 keeps three more bits of a key than bfloat16. VNNI multiplies int16 twice as fast."""
    if dtype == torch.float32:
        return dtype
    return torch.int16 if "-DHAS_DOT" in BUILDS[isa][1].get("attention", ()) else torch.float16


def cached_bytes(head_dim: int, dtype: torch.dtype) -> int:
    """Of one key or value. Integers have a float32 scale."""
    return round_up(head_dim, LANES) * dtype.itemsize + 4 * (not dtype.is_floating_point)


def scheme_of(weights: Packed, isa: str) -> int:
    """The number that schemes.h knows it by."""
    return INT8_BY_BYTES if weights.rotated and has(isa, "DOT") else SCHEMES[weights.scheme]


def units(block: Packed, isa: str) -> list[Tensor]:
    """Its tensors, viewed so that an element is what a panel keeps together of one output."""
    in_pairs = scheme_of(block, isa) in (SCHEMES["int8"], SCHEMES["fp8"])
    unit = torch.float16 if in_pairs else torch.float32
    zeros = [t.view(torch.int8) if t.itemsize == 1 else t for t in block.tensors[2:]]
    return [block.codes.contiguous().view(unit), block.scales, *zeros]


def groups_of(weights: Packed) -> int:
    """In each row of a matrix that is in panels."""
    return weights.scales.shape[1] // LANES


def staged_floats(matrix: Matrix) -> int:
    """The room that a row of its inputs takes. Once rounded, they are `Inputs` in quantized.cpp."""
    if isinstance(data := matrix.data, Packed):
        inputs_to_a_float = 1 if data.scheme == "fp8" else 2
        return groups_of(data) * (GROUP[data.scheme] // inputs_to_a_float + 3)
    return round_up(matrix.cols, LANES)


def low_rank_panels(weights: LowRank) -> LowRank:
    def panels(rows: Tensor) -> Tensor:
        return F.pad(rows, (0, 0, 0, -rows.shape[1] % LANES)).unflatten(1, (-1, LANES)).mT

    up = torch.cat([panels(part) for part in weights.up.split(weights.sizes, dim=1)], dim=1)
    return replace(weights, down=panels(weights.down).contiguous(), up=up.contiguous())
