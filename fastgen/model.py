"""Llama's forward pass: the only one, for prompts, decoding and scoring on every back end."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fastgen._backends.base import Backend, LowRank, Matrix
from fastgen._batch import RESULT_WIDTH, Batch
from fastgen._model_args import ModelArgs
from fastgen._weights import Weights

__all__ = ["ModelArgs", "Transformer"]


@dataclass(frozen=True)
class _Buffers:
    """Every activation of a step. They are made once, so a graph's addresses stay valid."""

    residual: Tensor  # [tokens, dim], always float32
    normed: Tensor  # [tokens, dim]
    delta: Tensor  # [tokens, dim]
    qkv: Tensor  # [tokens, (heads + 2 kv_heads) * head_dim]
    mixed: Tensor  # [tokens, heads * head_dim]
    neurons: Tensor  # [tokens, ffn]
    addend: Tensor  # flat, with room for any product's rows
    picked_mixed: Tensor  # [outputs, heads * head_dim]
    picked_residual: Tensor  # [outputs, dim]
    own_logits: Tensor  # [outputs, ids_per_rank], float32
    logits: Tensor  # [outputs, ranks * ids_per_rank], float32
    results: Tensor  # [outputs, RESULT_WIDTH], int32


class Transformer:
    """One rank's part of the model. `FastGen.build` makes it; only `args` is public."""

    def __init__(self, weights: Weights, ops: Backend, max_seq_len: int, max_outputs: int) -> None:
        self.args = args = weights.args
        self._weights, self._ops = weights, ops
        self._low_ranks: list[dict[str, LowRank]] = [{}] * args.n_layers  # by layer and product
        self._angles = _rope_angles(args, max_seq_len).to(ops.device)
        shard, tokens, dtype = weights.shard, ops.step_tokens, ops.activation_dtype
        heads, kv_heads, ranks = len(shard.heads), len(shard.kv_heads), ops.ranks.size
        widest = max(args.dim, (heads + 2 * kv_heads) * args.head_dim, 2 * len(shard.neurons))
        own = ops.zeros((max_outputs, shard.ids_per_rank), torch.float32)
        self._buffers = _Buffers(
            residual=ops.zeros((tokens, args.dim), torch.float32),
            normed=ops.zeros((tokens, args.dim), dtype),
            delta=ops.zeros((tokens, args.dim), dtype),
            qkv=ops.zeros((tokens, (heads + 2 * kv_heads) * args.head_dim), dtype),
            mixed=ops.zeros((tokens, heads * args.head_dim), dtype),
            neurons=ops.zeros((tokens, len(shard.neurons)), dtype),
            addend=ops.zeros((tokens * widest,), dtype),
            picked_mixed=ops.zeros((max_outputs, heads * args.head_dim), dtype),
            picked_residual=ops.zeros((max_outputs, args.dim), torch.float32),
            own_logits=own,
            logits=ops.zeros((max_outputs, ranks * own.shape[1]), own.dtype) if ranks > 1 else own,
            results=ops.zeros((max_outputs, RESULT_WIDTH), torch.int32),
        )

    def _forward(self, batch: Batch, cache: Tensor) -> None:
        """Runs one step over `cache` [layers, ...], from token ids to the rows of results."""
        ops, weights, buffers, eps = self._ops, self._weights, self._buffers, self.args.norm_eps
        tokens, outputs = len(batch.positions), len(batch.output_tokens)
        residual, x, delta = (
            buffers.residual[:tokens],
            buffers.normed[:tokens],
            buffers.delta[:tokens],
        )
        qkv, mixed, neurons = buffers.qkv[:tokens], buffers.mixed[:tokens], buffers.neurons[:tokens]
        qkv_heads, mixed_heads = (t.view(tokens, -1, self.args.head_dim) for t in (qkv, mixed))
        kv_heads, slots = len(weights.shard.kv_heads), batch.token_slots

        def linear(out: Tensor, x: Tensor, product: str) -> None:
            """One of the current layer's products, and what each row's adapter adds to it."""
            weight, addend = getattr(layer, product), None
            if low_rank := self._low_ranks[i].get(product):
                addend = buffers.addend[: len(x) * weight.rows].view(len(x), weight.rows)
                ops.low_rank(addend, x, low_rank, batch.state, slots)
            if isinstance(weight, Matrix):
                ops.linear(out, x, weight, addend)
            else:
                weight.multiply(out, x, addend, batch)

        attend = ops.attention(batch)
        ops.embed(delta, weights.embedding, weights.shard.ids.start, batch)
        ops.all_reduce(delta)
        for i, layer in enumerate(weights.walk()):
            pages, last = cache[i], i == len(weights.layers) - 1
            ops.add_norm(x, residual, delta, layer.attention_norm, eps, accumulate=i > 0)
            linear(qkv, x, "qkv")
            ops.rope_cache(qkv_heads, pages, kv_heads, self._angles, batch)
            if last and outputs == 0:
                return
            attend(mixed_heads, qkv_heads, pages)
            if last and outputs < tokens:  # all keys are stored, so only rows with logits go on
                x, delta, neurons = x[:outputs], delta[:outputs], neurons[:outputs]
                mixed = self._pick(buffers.picked_mixed, mixed, batch)
                residual = self._pick(buffers.picked_residual, residual, batch)
                slots = batch.output_slots
            linear(delta, mixed, "out")
            ops.all_reduce(delta)

            ops.add_norm(x, residual, delta, layer.ffn_norm, eps)
            linear(neurons, x, "gate_up")
            linear(delta, neurons, "down")
            ops.all_reduce(delta)

        ops.add_norm(x, residual, delta, weights.norm, eps)
        own, logits = buffers.own_logits[:outputs], buffers.logits[:outputs]
        ops.linear(own[:, : len(weights.shard.ids)], x, weights.head)
        ops.all_gather(logits, own)
        ops.sample(buffers.results[:outputs], logits[:, : self.args.vocab_size], batch)

    def _pick(self, buffer: Tensor, x: Tensor, batch: Batch) -> Tensor:
        self._ops.take_rows(picked := buffer[: len(batch.output_tokens)], x, batch.output_tokens)
        return picked


def _rope_angles(args: ModelArgs, positions: int) -> Tensor:
    """[positions, head_dim] in float32: each position's cosines, then its sines."""
    exponents = torch.arange(0, args.head_dim, 2, dtype=torch.float64) / args.head_dim
    frequencies = args.rope_theta**-exponents
    if (scaling := args.rope_scaling) is not None:
        kept = torch.zeros_like(frequencies)
        if scaling.kind == "llama3":  # fast waves stay, slow ones stretch, the rest are blended
            turns = scaling.original_context * frequencies / (2 * math.pi)
            low, high = scaling.low_freq_factor, scaling.high_freq_factor
            kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    angles = torch.outer(torch.arange(positions, dtype=torch.float64), frequencies)
    return torch.cat([angles.cos().float(), angles.sin().float()], dim=1)
