"""Every tile of a product that the back end can launch, found by running it without values.

Nothing here lists tiles or schemes, so a new one is compiled as soon as the back end has it.
"""

import functools
from dataclasses import dataclass
from itertools import product

import torch

from fastgen._backends.operands import Carver, Experts, Routes
from fastgen._quantized.rounding import quantize
from tests.backends.cuda.shapes import CARDS, hollow_backend
from tests.backends.cuda.standins import launches

META = torch.device("meta")
# The fewest tokens that round up to each power of two, from the shortest tile to a whole step.
TOKENS = [1, *(2**power + 1 for power in range(4, 12))]
# A product of so few rows is cut into parts, but only if it has enough inputs.
ROWS, FEW_INPUTS, DIM = 1024, 896, 4096
EXPERTS, CHOSEN = 8, 2
PRODUCTS = ("_multiply", "_multiply_pairs")


@dataclass(frozen=True)
class Launch:
    kernel: object
    run: object
    args: tuple
    kwargs: dict

    @functools.cached_property
    def named(self):
        return dict(zip(self.kernel.arg_names, self.args, strict=False)) | self.kwargs

    @property
    def tile(self):
        """What decides its loop, and so its shared memory."""
        names = ("SCHEME", "TOKENS", "HEIGHT", "STEP", "IN_TURN", "num_warps", "num_stages")
        settings = {name: self.named.get(name, False) for name in names}
        return {"kernel": self.kernel.__name__, "dtype": str(self.named["x"].dtype)} | settings

    def compile(self):
        return self.run(*self.args, **self.kwargs, warmup=True)


def recorded(work):
    """The launches that `work` makes. None of them runs."""
    found = []
    with launches(lambda *launch: found.append(Launch(*launch))):
        work()
    return found


def tiles_of(found):
    """The first launch of each tile."""
    first = {}
    for launch in found:
        if launch.kernel.__name__ in PRODUCTS:
            first.setdefault(tuple(launch.tile.values()), launch)
    return first


def dtypes_of(card):
    """float16 takes the same tiles and bytes as bfloat16."""
    return torch.bfloat16 if CARDS[card].capability >= (8, 0) else torch.float16, torch.float32


def product_launches(card, dtype, scheme):
    ops = hollow_backend(META, card, dtype)

    def matrix(rows, cols, gated=False, zeros=None):
        like = None if scheme == "dense" else quantize(torch.zeros(1, cols), scheme)
        return ops.new_matrix(rows, cols, gated, like, zeros)

    def multiply():
        for cols in (DIM, FEW_INPUTS):
            weight = matrix(ROWS, cols)
            for tokens in TOKENS:
                out, x = ops.zeros((tokens, ROWS), dtype), ops.zeros((tokens, cols), dtype)
                for ops.deterministic, addend in product((False, True), (None, out)):
                    ops.linear(out, x, weight, addend)

    def mix():
        pool = ops.zeros((EXPERTS, 1 << 28), torch.uint8)
        carve = Carver(pool[0])
        gate_up, down = matrix(2 * DIM, DIM, True, carve), matrix(DIM, DIM, False, carve)
        experts = Experts(pool, EXPERTS, gate_up, down)
        for tokens in TOKENS:
            x = ops.zeros((tokens, DIM), dtype)
            routes = Routes(*(ops.zeros((tokens, CHOSEN), t) for t in (torch.int32, torch.float32)))
            ops.experts(x, x, experts, routes, None)

    return list(tiles_of(recorded(multiply) + recorded(mix)).values())
