"""The self-check's inputs: the same random values for any back end, in that back end's layout."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastgen._backends.layout import Batch, Feed, State
from fastgen._backends.operands import ALIGNMENT, PLAIN, Carver, Experts, Matrix, QKNorm, Scores
from fastgen._backends.reference import Backend
from fastgen._quantized.packed import GROUP, Packed
from fastgen._quantized.rounding import quantize

SLOTS, LONG_SLOT, LONG_KEYS = 4, 3, 1024  # the other slots have room for 128 keys
SCHEMES = ("dense", *GROUP, "rotated")
PERIOD = 96  # a matrix repeats this many rows, so that the CPU need not multiply it all
BLOCK_ELEMENTS = 1 << 24
SMALL_MIXTURE = (3, 2, PERIOD)  # for a model that has none


@dataclass(frozen=True)
class Product:
    outputs: int
    inputs: int
    gated: bool = False
    addend: bool = False  # as an adapter gives it


@dataclass(frozen=True)
class Shape:
    """A rank's share of a model, for which kernels are compiled, and what is asked of them."""

    dim: int = 512
    heads: int = 8
    kv_heads: int = 2
    head_dim: int = 128
    ffn: int = 208
    vocab: int = 5000
    ids: int = 96  # this rank's
    context: int = 1280
    int8_cache: bool = False
    deterministic: bool = False
    product: Product | None = None  # to check, in place of one of each kind
    # What is not as in Llama.
    scores: tuple[Scores, ...] = (PLAIN,)
    rotary_dims: tuple[int | None, ...] = (None,)
    qk_norm: str | None = None
    other_norms: bool = False
    activation: str = "silu"
    gated: bool = True
    biased: bool = False
    caps_logits: bool = False
    mixture: tuple[int, int, int] | None = None  # experts, those chosen, and the neurons of one

    @property
    def needs_own_attention(self) -> bool:
        return any(scores.window or scores.cap for scores in self.scores)

    @property
    def products(self) -> list[Product]:
        if self.product:
            return [self.product]
        cut_into_parts = Product(32, 1024, addend=True)
        return [
            Product(self.ffn, self.dim, self.gated),
            Product(self.dim, self.ffn),
            cut_into_parts,
        ]

    def expert_token_counts(self, ops: Backend) -> tuple[int, ...]:
        experts, chosen, _ = self.mixture or SMALL_MIXTURE
        return ops.expert_token_counts(experts, chosen)


class Inputs:
    """A `brief` set has matrices of less than two periods, and gives the same results."""

    def __init__(self, ops: Backend, shape: Shape, brief: bool = False) -> None:
        self.ops, self.shape, self._brief = ops, shape, brief
        self._generator, size = torch.Generator().manual_seed(0), ops.page_size
        context = max(shape.context, LONG_KEYS)
        table = torch.zeros(State.shape(SLOTS, size, context), dtype=torch.int32)
        state, pages = State(table, size, context), 128 // size
        ids = torch.randint(min(40, shape.vocab), (SLOTS, 128), generator=self._generator)
        state.history[:SLOTS, :128] = ids
        state.page_table[:3, :pages] = torch.arange(3 * pages, 0, -1).view(pages, 3).T
        stop = 3 * pages + 1 + LONG_KEYS // size
        state.page_table[LONG_SLOT, : LONG_KEYS // size] = torch.arange(stop - 1, 3 * pages, -1)
        self.state = State(table.to(ops.device), size, context)
        nan = torch.nan if ops.cache_dtype.is_floating_point else -1  # all bits set is a NaN scale
        cache_shape = ops.cache_shape(stop, shape.kv_heads, shape.head_dim)
        self.cache = ops.zeros(cache_shape, ops.cache_dtype).fill_(nan)
        self.angles = self.random(LONG_KEYS, shape.head_dim, dtype=torch.float32).cos()
        self.scores, self.rotary_dim = shape.scores[0], shape.rotary_dims[0]
        self._buffer = ops.zeros((Batch.capacity(LONG_KEYS, LONG_KEYS),), torch.int32)

    def random(self, *sizes: int, dtype: torch.dtype | None = None) -> Tensor:
        """Values that every dtype holds exactly."""
        values = torch.randint(-64, 65, sizes, generator=self._generator) / 32
        return values.to(self.ops.device, dtype or self.ops.activation_dtype)

    def noise(self, *sizes: int) -> Tensor:
        """Values on the host, of such unlike sizes that their sums are rounded."""
        return torch.randn(2, *sizes, generator=self._generator).prod(0)

    def batch(self, feeds: list[Feed]) -> Batch:
        encoded = torch.tensor(Batch.encode(feeds), dtype=torch.int32)
        self._buffer[: len(encoded)] = encoded
        return Batch.over(self._buffer, self.state, feeds)

    def matrix(
        self,
        product: Product,
        scheme: str = "dense",
        order: Tensor | None = None,
        values: Tensor | None = None,
    ) -> Matrix:
        """`values` has a period of the gate's rows, if there is a gate, and then of the others."""
        halves, outputs = 1 + product.gated, product.outputs
        if self._brief and outputs > PERIOD:
            outputs = PERIOD + outputs % PERIOD
        if values is None:
            values = self.random(halves * PERIOD, product.inputs).cpu() / 32
        rows: Tensor | Packed = values
        if scheme != "dense":
            stored = "int8" if scheme == "rotated" else scheme
            rows = replace(quantize(values, stored, rotated=scheme == "rotated"), order=order)
        like = rows if isinstance(rows, Packed) else None
        matrix = self.ops.new_matrix(halves * outputs, product.inputs, product.gated, like)
        step = max(BLOCK_ELEMENTS // product.inputs // PERIOD, 1) * PERIOD
        for half in range(halves):
            block = rows[torch.arange(min(step, outputs)) % PERIOD + half * PERIOD]
            for first in range(0, outputs, step):
                self.ops.write_rows(matrix, half * outputs + first, block[: outputs - first])
        return matrix

    def bent(self, matrix: Matrix) -> Matrix:
        """With a bias if the model has any, and its activation if the matrix may have that."""
        half = matrix.rows >> matrix.gated
        bias = self.random(1 + matrix.gated, PERIOD).repeat(1, -(-half // PERIOD))[:, :half]
        return replace(
            matrix,
            activation=self.shape.activation if matrix.gated == self.shape.gated else None,
            bias=bias.flatten().clone() if self.shape.biased else None,
        )

    def experts(self, scheme: str) -> Experts:
        """Three slots of them, with at most PERIOD neurons each."""
        count, _, width = self.shape.mixture or SMALL_MIXTURE
        sizes = Product(min(width, PERIOD), self.shape.dim, True)
        products = sizes, Product(sizes.inputs, sizes.outputs)
        self._brief = False
        made = [[self.matrix(product, scheme) for product in products] for _ in range(3)]
        size = sum(t.nbytes + ALIGNMENT - t.nbytes % ALIGNMENT for m in made[0] for t in m.tensors)
        pool, placed = self.ops.zeros((3, size), torch.uint8), []
        for carver, matrices in zip(map(Carver, pool), made, strict=True):
            for matrix in matrices:
                views = [carver(tuple(t.shape), t.dtype).copy_(t) for t in matrix.tensors]
                placed.append(matrix.with_tensors(views))
        return Experts(pool, count, *placed[:2])

    def multiply(
        self, x: Tensor, matrix: Matrix, logits: bool = False, addend: Tensor | None = None
    ) -> Tensor:
        """The least and the largest over the whole periods, the rest, and a margin of zeros."""
        outputs, dtype = matrix.rows >> matrix.gated, torch.float32 if logits else x.dtype
        out = torch.zeros(len(x), outputs + 16, dtype=dtype, device=x.device)
        self.ops.linear(out[:, :outputs], x, matrix, addend)
        if not (whole := outputs // PERIOD * PERIOD):
            return out
        return torch.cat(
            [*out[:, :whole].unflatten(1, (-1, PERIOD)).aminmax(dim=1), out[:, whole:]], 1
        )

    def addend(self, tokens: int, matrix: Matrix) -> Tensor:
        """It repeats as the matrix does."""
        half = matrix.rows >> matrix.gated
        periods = self.random(tokens, 1 + matrix.gated, PERIOD).repeat(1, 1, -(-half // PERIOD))
        return periods[..., :half].flatten(1).contiguous()

    def gives_logits(self, product: Product) -> bool:
        return product == Product(self.shape.ids, self.shape.dim)

    def qkv(self, tokens: int) -> Tensor:
        return self.random(tokens, self.shape.heads + 2 * self.shape.kv_heads, self.shape.head_dim)

    def fill_long_slot(self, keys: int) -> None:
        """With plain torch where that knows the layout: Triton's interpreter would take long."""
        kind = type(self.ops) if self.ops.name == "cpu" else Backend
        batch, heads = self.batch([Feed(LONG_SLOT, 0, keys, 0)]), self.shape.kv_heads
        kind.rope_cache(self.ops, self.qkv(keys), self.cache, heads, self.angles, batch)

    def layer(
        self, feeds: list[Feed], qkv: Tensor | None = None
    ) -> tuple[Callable[[], None], Tensor, Tensor]:
        """A function that rotates, stores and attends; its input; and its output."""
        shape, batch = self.shape, self.batch(feeds)
        given = self.qkv(len(batch.positions)) if qkv is None else qkv
        out = self.random(len(given), shape.heads, shape.head_dim)

        norm = squares = None
        if shape.qk_norm == "projection":
            squares = self.random(len(given), 2, dtype=torch.float32)
        if shape.qk_norm:
            gains = self.angles[: shape.heads + shape.kv_heads, :1].repeat(1, shape.head_dim)
            norm = QKNorm(gains.flatten().roll(7).view_as(gains), 1e-5, squares)
        angles, scores = self.angles[:, : self.rotary_dim].contiguous(), self.scores

        def run() -> None:
            if squares is not None:
                self.ops.qk_squares(squares, given, shape.kv_heads, (1e-3, 2e-3))
            self.ops.rope_cache(given, self.cache, shape.kv_heads, angles, batch, norm)
            self.ops.attention(batch)(out, given, self.cache, scores)

        return run, given, out

    def attend(self, feeds: list[Feed], qkv: Tensor | None = None) -> Tensor:
        run, _, out = self.layer(feeds, qkv)
        run()
        return out
