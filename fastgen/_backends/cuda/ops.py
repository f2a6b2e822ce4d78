"""The CUDA back end. An op that failed its self-check falls back on the plain torch one."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastgen._backends.base import Attend, Graph, Matrix
from fastgen._backends.cuda import attention, rowwise, sampling
from fastgen._backends.cuda.card import Card, Workspace
from fastgen._backends.cuda.graphs import Graphs
from fastgen._backends.reference import ReferenceBackend
from fastgen._backends.xformers_attention import PAGE_SIZE, XformersAttention
from fastgen._batch import Batch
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
        self._workspace = Workspace(device)
        self._graphs: Graphs | None = None

    def describe(self) -> str:
        return f"cuda back end on {self.card.name}, with {self.attention_kind} attention"

    def close(self) -> None:
        if self._graphs is not None:
            self._graphs.close()
        self._workspace = Workspace(self.device)
        super().close()

    def bucket(self, sequences: int) -> int:
        """Up to 16 rows, a product costs the same. Beyond, padding wastes at most a third."""
        step = 1 << (sequences - 1).bit_length()
        if sequences > 16:
            step = min(step // 4, 32)
        return -(-sequences // step) * step

    def capture(self, step: Callable[[], None]) -> Graph:
        self._graphs = self._graphs or Graphs()
        return self._graphs.capture(step)

    def embed(self, out: Tensor, table: Matrix, first_id: int, batch: Batch) -> None:
        if "embed" in self.failed or table.rows == 0 or not isinstance(table.data, Tensor):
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
        if addend is not None or not isinstance(weight.data, Tensor):
            super().linear(out, x, weight, addend)
        elif ("swiglu" if weight.gated else "linear") in self.failed or weight.rows == 0:
            super().linear(out, x, weight)
        elif weight.gated:
            both = self._workspace.take((len(x), weight.rows), x.dtype)
            rowwise.swiglu(out, torch.mm(x, weight.data.T, out=both))
        elif out.dtype == x.dtype:
            torch.mm(x, weight.data.T, out=out)
        elif self.device.type == "cpu":  # only cuBLAS multiplies 16-bit values into float32
            torch.mm(x.float(), weight.data.T.float(), out=out)
        else:  # logits rounded to 16 bits would tie, and skew the log-probabilities
            torch.mm(x, weight.data.T, out_dtype=out.dtype, out=out)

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
