"""The CUDA back end. An op that failed its self-check falls back on the plain torch one."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastgen._backends.base import Attend, Graph, LowRank, Matrix, Zeros
from fastgen._backends.cuda import attention, low_rank, quantized, rowwise, sampling
from fastgen._backends.cuda.card import Card, Workspace
from fastgen._backends.cuda.graphs import Graphs
from fastgen._backends.reference import ReferenceBackend
from fastgen._backends.xformers_attention import PAGE_SIZE, XformersAttention
from fastgen._batch import Batch, State
from fastgen._quantized.packed import NF4_LEVELS, Packed
from fastgen._ranks import Ranks


class CudaBackend(ReferenceBackend):
    """On a CPU device it runs the same kernels in Triton's interpreter, without graphs."""

    name = "cuda"
    page_size = PAGE_SIZE
    step_tokens = 4096
    default_max_batch = 256
    steps_in_flight = 2

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        ranks: Ranks,
        attention: str = "triton",
        failed: frozenset[str] = frozenset(),
    ) -> None:
        super().__init__(device, dtype, ranks)
        self.card, self.attention_kind, self.failed = Card.of(device), attention, failed
        # The torch versions of attention and sampling read lengths and settings on the host.
        capturable = attention != "torch" and not failed & {"sample", "graph"}
        self.can_capture = capturable and device.type == "cuda"
        self.offloads_to_host = True
        self._workspace = Workspace(device)
        self._graphs: Graphs | None = None
        self._levels = torch.tensor(NF4_LEVELS, dtype=torch.float32, device=device)
        self.passes: Callable[[str], bool] = lambda name: True  # runs a self-check
        self._required: set[str] = set()

    def require(self, *names: str) -> None:
        """Checks kernels that only some runs use. Each rank decides alone: none has collectives."""
        for name in names:
            if name not in self._required and not self.passes(name):
                self.failed |= {name}
            self._required.add(name)

    def describe(self) -> str:
        return f"cuda back end on {self.card.name}, with {self.attention_kind} attention"

    def close(self) -> None:
        if self._graphs is not None:
            self._graphs.close()
        self._workspace = Workspace(self.device)
        self.free_pinned()
        super().close()

    def new_matrix(
        self,
        rows: int,
        cols: int,
        gated: bool = False,
        like: Packed | None = None,
        zeros: Zeros | None = None,
    ) -> Matrix:
        if like is not None:
            self.require(*_kernels(like), *["int8_embed"] * (like.scheme == "int8"))
        return super().new_matrix(rows, cols, gated, like, zeros)

    def place_low_rank(self, weights: LowRank) -> LowRank:
        self.require("low_rank")
        return super().place_low_rank(weights)

    def bucket(self, sequences: int) -> int:
        """Up to 16 rows, a product costs the same. Beyond, padding wastes at most a third."""
        step = 1 << (sequences - 1).bit_length()
        if sequences > 16:
            step = min(step // 4, 32)
        return -(-sequences // step) * step

    def capture(self, step: Callable[[], None]) -> Graph:
        self._graphs = self._graphs or Graphs()
        return self._graphs.capture(step)

    def forget_graphs(self) -> None:
        if self._graphs is not None:
            self._graphs.forget()

    def embed(self, out: Tensor, table: Matrix, first_id: int, batch: Batch) -> None:
        kernel = "int8_embed" if isinstance(table.data, Packed) else "embed"
        if kernel in self.failed or table.rows == 0:
            return super().embed(out, table, first_id, batch)
        return rowwise.embed(out, table.data, first_id, batch)

    def add_norm(
        self,
        out: Tensor,
        residual: Tensor,
        delta: Tensor,
        weight: Tensor,
        eps: float,
        accumulate: bool = True,
    ) -> None:
        op = super().add_norm if "add_norm" in self.failed else rowwise.add_norm
        op(out, residual, delta, weight, eps, accumulate)

    def linear(self, out: Tensor, x: Tensor, weight: Matrix, addend: Tensor | None = None) -> None:
        data = weight.data
        kernels = ["swiglu" if weight.gated else "linear", *["low_rank"] * (addend is not None)]
        kernels += _kernels(data) if isinstance(data, Packed) else []
        if self.failed.intersection(kernels) or weight.rows == 0:
            return super().linear(out, x, weight, addend)
        if isinstance(data, Packed):
            x = x if data.order is None else rowwise.reorder(x, data.order)
            card, workspace = self.card, self._workspace
            fast = card.has_tensor_cores(x.dtype)
            if len(x) <= (quantized.FUSED_TOKENS if fast else quantized.SLOW_FUSED_TOKENS):
                return quantized.multiply(out, x, data, self._levels, addend, card, workspace)
        product = self._workspace.take((len(x), weight.rows), x.dtype) if weight.gated else out
        if isinstance(data, Tensor):
            _multiply(product, x, data, addend)
        else:
            step = max(quantized.WIDENED_ELEMENTS // x.shape[1] // 128, 1) * 128
            room = x.new_empty(min(step, weight.rows), x.shape[1])
            for first in range(0, weight.rows, step):
                rows = slice(first, first + step)
                block = quantized.widen(room[: weight.rows - first], data[rows], self._levels)
                _multiply(product[:, rows], x, block, None if addend is None else addend[:, rows])
        return rowwise.swiglu(out, product) if weight.gated else None

    def low_rank(
        self, out: Tensor, x: Tensor, weights: LowRank, state: State, slots: Tensor
    ) -> None:
        if "low_rank" in self.failed or 0 in (out.numel(), x.numel()):
            return super().low_rank(out, x, weights, state, slots)
        return low_rank.apply(out, x, weights, state, slots, self.card, self._workspace)

    def rope_cache(
        self, qkv: Tensor, cache: Tensor, kv_heads: int, angles: Tensor, batch: Batch
    ) -> None:
        op = super().rope_cache if "rope_cache" in self.failed else rowwise.rope_cache
        op(qkv, cache, kv_heads, angles, batch)

    def attention(self, batch: Batch) -> Attend:
        if self.attention_kind == "triton":
            return attention.prepare(batch, self.card, self._workspace)
        if self.attention_kind == "xformers":
            return XformersAttention(batch, self.card.splits)
        return super().attention(batch)

    def sample(self, results: Tensor, logits: Tensor, batch: Batch) -> None:
        if "sample" in self.failed:
            return super().sample(results, logits, batch)
        return sampling.sample(results, logits, batch, self._workspace)


def _kernels(data: Packed) -> list[str]:
    return [data.scheme, *["order"] * (data.order is not None)]


def _multiply(out: Tensor, x: Tensor, weight: Tensor, addend: Tensor | None) -> None:
    if out.dtype == x.dtype and addend is not None:
        torch.addmm(addend, x, weight.T, out=out)
        return
    if out.dtype == x.dtype:
        torch.mm(x, weight.T, out=out)
    elif x.device.type == "cpu":  # only cuBLAS multiplies 16-bit values into float32
        torch.mm(x.float(), weight.T.float(), out=out)
    else:  # logits rounded to 16 bits would tie, and skew the log-probabilities
        torch.mm(x, weight.T, out_dtype=out.dtype, out=out)
    if addend is not None:
        out += addend
