"""What each op is given, for its results to be compared with those of the reference op."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from fastgen._backends.layout import (
    BIAS_IDS,
    BIAS_VALUES,
    RESULT_WIDTH,
    TOP_VALUES,
    Column,
    Feed,
    settings_row,
)
from fastgen._backends.operands import LowRank, Masks, Norm, Routes
from fastgen._backends.selfcheck.inputs import LONG_SLOT, PERIOD, SCHEMES, Inputs, Product
from fastgen._quantized.packed import PLANES
from fastgen.config import GenArgs

Check = Callable[[Inputs, tuple[int, ...]], list[Tensor]]  # given the tokens that reach each tile
# On a card, short prompts and long ones have different attentions.
PROMPTS = [Feed(0, 0, 3, 1), Feed(1, 0, 5, 1)]
LONG_CHUNK = [Feed(0, 3, 70, 1), Feed(1, 4, 5, 1)]
MIXED = [Feed(0, 70, 71, 1), Feed(1, 5, 12, 1), Feed(2, 0, 3, 1)]
# On its own, xformers gathers the last two apart, and has another path for such single tokens.
AFTER_A_PREFIX = [Feed(LONG_SLOT, 520, 523, 1), Feed(1, 12, 13, 1), Feed(2, 3, 4, 1)]
DECODING = [Feed(1, 13, 14, 1), Feed(LONG_SLOT, 523, 524, 1), Feed(0, 71, 72, 1)]


def _embed(given: Inputs, counts: tuple[int, ...], scheme: str = "dense") -> list[Tensor]:
    out, table = given.random(11, given.shape.dim), Product(PERIOD, given.shape.dim)
    given.ops.embed(out, given.matrix(table, scheme), 10, given.batch(MIXED))
    return [out]


def _products(given: Inputs, counts: tuple[int, ...], scheme: str) -> list[Tensor]:
    outputs = []
    for product in given.shape.products:
        matrix, logits = given.matrix(product, scheme), given.gives_logits(product)
        matrix = matrix if logits else given.bent(matrix)
        for tokens in counts:
            addend = given.addend(tokens, matrix) if product.addend else None
            x = given.random(tokens, product.inputs)
            outputs.append(given.multiply(x, matrix, logits, addend))
    return outputs


def _linear(given: Inputs, counts: tuple[int, ...]) -> list[Tensor]:
    matrix = given.matrix(Product(PERIOD, dim := given.shape.dim))
    return [given.multiply(given.random(n, dim), matrix, logits=n > 1) for n in (1, 19)]


def _swiglu(given: Inputs, counts: tuple[int, ...]) -> list[Tensor]:
    matrix = given.bent(given.matrix(Product(given.shape.ffn, 64, given.shape.gated)))
    return [given.multiply(given.random(5, 64), matrix)]


def _soft_cap(given: Inputs, counts: tuple[int, ...]) -> list[Tensor]:
    given.ops.soft_cap(logits := given.random(3, 700, dtype=torch.float32) * 40, 30.0)
    return [logits]


def _experts(given: Inputs, counts: tuple[int, ...], scheme: str = "dense") -> list[Tensor]:
    ops, experts, outputs = given.ops, given.experts(scheme), list[Tensor]()
    chosen = given.shape.mixture[1] if given.shape.mixture else 2
    slots = torch.arange(experts.count, dtype=torch.int32, device=ops.device) % 3
    for tokens in counts:
        weights = given.random(tokens, chosen, dtype=torch.float32)
        routes, x = Routes(weights.int(), weights), given.random(tokens, given.shape.dim)
        ops.route(routes, given.random(tokens, experts.count, dtype=torch.float32), tokens > 1)
        ops.experts(out := torch.empty_like(x), x, experts, routes, slots)
        outputs += [*routes, out]
    return outputs


def _order(given: Inputs, counts: tuple[int, ...]) -> list[Tensor]:
    order = torch.arange(128, dtype=torch.int32) * 37 % 128
    matrix = given.matrix(Product(PERIOD, 112), "int4", order.where(order < 112, -1))
    return [given.multiply(given.random(3, 112), matrix)]


def _low_rank(given: Inputs, counts: tuple[int, ...]) -> list[Tensor]:
    ops, dim, out = given.ops, given.shape.dim, given.random(19, 96)
    down, up = (given.random(2, *sizes).to("cpu", ops.dtype) for sizes in ((48, dim), (96, 16)))
    weights = ops.place_low_rank(LowRank(down / 32, up, (64, 16, 16)))
    given.state.table[:3, Column.ADAPTER] = torch.tensor([2, 0, 1])
    slots = torch.arange(19, dtype=torch.int32, device=ops.device) % 3
    ops.low_rank(out, given.random(19, dim), weights, given.state, slots)
    matrices = [given.matrix(Product(PERIOD, dim, gated)) for gated in (False, True)]
    x = given.random(5, dim)
    return [out, *(given.multiply(x, m, addend=given.random(5, m.rows)) for m in matrices)]


def _add_norm(given: Inputs, counts: tuple[int, ...]) -> list[Tensor]:
    dim, outputs = given.shape.dim, []
    residual, weight = (given.random(*sizes, dtype=torch.float32) for sizes in ((3, dim), (dim,)))
    norms = [plain := Norm(weight, 1e-5)] * 2
    if given.shape.other_norms:
        other = weight.flip(0)
        norms += [replace(plain, delta_weight=other), Norm(None, 1e-5, None, other, 0.5)]
        norms += [replace(plain, bias=other, replaces=replaces) for replaces in (False, True)]
    for index, norm in enumerate(norms):
        outputs.append(given.random(3, dim))
        given.ops.add_norm(outputs[-1], residual, given.random(3, dim), norm, index > 0)
    return [*outputs, residual]


def _attention(given: Inputs, counts: tuple[int, ...]) -> list[Tensor]:
    given.ops.step_tokens = min(given.ops.step_tokens, 512)
    given.fill_long_slot(520)
    outputs, shape = [], given.shape
    for scores, rotary_dim in zip_longest(shape.scores, shape.rotary_dims):
        given.scores, given.rotary_dim = scores or given.scores, rotary_dim
        steps = PROMPTS, LONG_CHUNK, MIXED, AFTER_A_PREFIX, DECODING
        outputs += [given.attend(feeds) for feeds in steps]
    return outputs


def _copy_pages(given: Inputs, counts: tuple[int, ...]) -> list[Tensor]:
    """Slot 2 gets the keys of slot 1, which then gets those of slot 0."""
    given.attend([Feed(0, 0, 3, 1), Feed(1, 0, 3, 1)])
    first, second, third = given.state.page_table[:3, 0].tolist()
    given.ops.copy_pages(given.cache[None], [(second, third), (first, second)])
    return [given.attend([Feed(1, 3, 4, 1), Feed(2, 3, 4, 1)])]


def _sample(given: Inputs, counts: tuple[int, ...]) -> list[Tensor]:
    ops, vocab = given.ops, given.shape.vocab
    table, best = torch.zeros(3, BIAS_VALUES + 1, dtype=torch.int32), min(3, vocab)
    floats, filters = table.view(torch.float32), {"top_k": min(30, vocab - 1), "min_p": 0.01}
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 1, "frequency_penalty": 1}
    rows: list[Any] = [{"temperature": 0}, {"temperature": 1, "top_p": 0.7}, filters | penalties]
    for row, args in enumerate(rows):
        table[row, :BIAS_IDS] = torch.from_numpy(settings_row(GenArgs(logprobs=best, **args)))
    table[:, Column.KEY_HIGH], table[2, Column.PROMPT_LENGTH], table[2, Column.BIASES] = -7, 1, 1
    table[2, BIAS_IDS], floats[2, BIAS_VALUES] = 17 % vocab, 5.0
    given.state.table[:3, : table.shape[1]] = table
    logits = given.random(3, vocab, dtype=torch.float32) ** 3
    logits += (torch.arange(vocab) / vocab).to(ops.device)
    results = ops.zeros((3, RESULT_WIDTH), torch.int32)
    ops.sample(results, logits, given.batch(MIXED))
    logprobs = results.view(torch.float32)[:, [1, *range(TOP_VALUES, TOP_VALUES + best)]]
    found = [results[:, [0, *range(2, 2 + best)]], logprobs, given.state.history[:, :80].clone()]
    bits = torch.tensor([[0x1249], [-0x7FFFFF7E]], dtype=torch.int32).repeat(1, -(-vocab // 32))
    masks = Masks(torch.tensor([1, -1, 0], dtype=torch.int32).to(ops.device), bits.to(ops.device))
    ops.sample(results, logits, given.batch(MIXED), masks)
    return [*found, results[:, 0]]


def _graph(given: Inputs, counts: tuple[int, ...]) -> list[Tensor]:
    """Captures at one length and replays at another, where a baked-in length would show."""
    given.fill_long_slot(520)
    run, qkv, out = given.layer([Feed(1, 0, 1, 1)])
    graph = given.ops.capture(run) if given.ops.can_capture else None
    run, fresh_qkv, fresh_out = given.layer([Feed(LONG_SLOT, 520, 521, 1)])
    if graph is None:
        run()
        return [fresh_out]
    qkv.copy_(fresh_qkv)
    graph.replay()
    return [out]


# Only some runs use these kernels.
OPTIONAL: dict[str, Check] = {
    **{scheme: partial(_products, scheme=scheme) for scheme in SCHEMES if scheme not in PLANES},
    "int8_embed": partial(_embed, scheme="int8"),
    "rotated_embed": partial(_embed, scheme="rotated"),
    "order": _order,
    "low_rank": _low_rank,
}
# Only some models do.
OF_FAMILIES: dict[str, Check] = {
    "soft_cap": _soft_cap,
    "experts": _experts,
    **{
        f"{scheme}_experts": partial(_experts, scheme=scheme)
        for scheme in SCHEMES[1:]
        if scheme not in PLANES
    },
}
# Only GGUF files do.
OF_PLANES: dict[str, Check] = {
    scheme + op: partial(check, scheme=scheme)
    for scheme in PLANES
    for op, check in (("", _products), ("_embed", _embed), ("_experts", _experts))
}
ON_DEMAND = OF_FAMILIES | OPTIONAL | OF_PLANES
CHECKS: dict[str, Check] = {
    "embed": _embed,
    "add_norm": _add_norm,
    "linear": _linear,
    "swiglu": _swiglu,
    "rope_cache": _attention,  # each back end has its own layout, so attention reads it back
    "copy_pages": _copy_pages,
    "attention": _attention,
    "sample": _sample,
    "graph": _graph,
    **ON_DEMAND,
}
