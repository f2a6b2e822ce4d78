"""The proof behind `deterministic`: rows alone and in crowds, in pairs that must be equal."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from fastgen._backends.layout import RESULT_WIDTH, Column, Feed, settings_row
from fastgen._backends.operands import LowRank, Matrix, Norm, Routes
from fastgen._backends.selfcheck.inputs import LONG_SLOT, PERIOD, SCHEMES, Inputs, Product
from fastgen.config import GenArgs

Pairs = Iterator[tuple[Tensor, Tensor]]


def _crowds(op: Callable[[int], Tensor], counts: tuple[int, ...]) -> Pairs:
    """`op(n)` takes the last n rows of one input, so a row has another place in each crowd."""
    whole = op(counts[-1])
    for count in counts[:-1]:
        yield op(count), whole[-count:]


def _cancelling(given: Inputs, rows: int, inputs: int, sign: int) -> Tensor:
    """Rows whose second half mirrors the first, in whole groups.

    The products of a row of each sign cancel, which leaves only what their sum lost to rounding.
    So even a 16-bit output shows any change of order.
    """
    values, half = given.noise(rows, inputs), inputs // 128 * 64 or inputs // 2
    values[:, half : 2 * half], values[:, 2 * half :] = sign * values[:, :half].flip(1), 0
    return values


def _placed(given: Inputs, values: Tensor) -> Tensor:
    return values.to(given.ops.device, given.ops.activation_dtype)


def _products(given: Inputs, scheme: str) -> Pairs:
    counts = given.ops.token_counts()
    for product in given.shape.products:
        values = _cancelling(given, PERIOD, product.inputs, 1)
        if product.gated:
            values = torch.cat([given.noise(PERIOD, product.inputs) / product.inputs**0.5, values])
        matrix, logits = given.matrix(product, scheme, None, values), given.gives_logits(product)
        x = _placed(given, _cancelling(given, counts[-1], product.inputs, -1))
        yield from _crowds(partial(_multiply_last, given, x, matrix, logits), counts)


def _multiply_last(given: Inputs, x: Tensor, matrix: Matrix, logits: bool, count: int) -> Tensor:
    return given.multiply(x[-count:].clone(), matrix, logits)


def _low_rank(given: Inputs) -> Pairs:
    ops, dim = given.ops, given.shape.dim
    counts: tuple[int, ...] = (1, 19, 16 * ops.processors + 7)
    down = _cancelling(given, 32, dim, 1).view(2, 16, dim).to(ops.dtype)
    weights = ops.place_low_rank(LowRank(down, given.noise(2, 32, 16).to(ops.dtype), (32,)))
    given.state.table[:3, Column.ADAPTER] = torch.tensor([2, 0, 1])
    x = _placed(given, _cancelling(given, counts[-1], dim, -1))

    def added(count: int) -> Tensor:
        slots = (torch.arange(count - 1, -1, -1, dtype=torch.int32) % 3).to(ops.device)
        ops.low_rank(
            out := given.random(count, 32), x[-count:].clone(), weights, given.state, slots
        )
        return out

    yield from _crowds(added, counts)
    counts, values = ops.token_counts(), _cancelling(given, PERIOD, dim, 1)
    matrix = given.matrix(Product(PERIOD, dim), values=values)
    rows = _placed(given, _cancelling(given, counts[-1], dim, -1))
    addend = _placed(given, given.noise(counts[-1], PERIOD) / 1000)
    yield from _crowds(
        lambda n: given.multiply(rows[-n:].clone(), matrix, addend=addend[-n:].clone()), counts
    )


def _add_norm(given: Inputs) -> Pairs:
    x = _placed(given, given.noise(5, dim := given.shape.dim))
    weight = given.noise(dim).to(given.ops.device)

    def normed(count: int) -> Tensor:
        out, residual = given.random(count, dim), x[-count:].to(torch.float32, copy=True) / 3
        given.ops.add_norm(out, residual, x[-count:].clone(), Norm(weight, 1e-5))
        return out

    return _crowds(normed, (1, 5))


def _experts(given: Inputs, scheme: str) -> Pairs:
    ops, experts = given.ops, given.experts(scheme)
    chosen = given.shape.mixture[1] if given.shape.mixture else 2
    counts = given.shape.expert_token_counts(ops)
    slots = torch.arange(experts.count, dtype=torch.int32, device=ops.device) % 3
    x = _placed(given, given.noise(counts[-1], given.shape.dim))
    logits = given.noise(counts[-1], experts.count).to(ops.device)

    def mixed(count: int) -> Tensor:
        routes = Routes(slots.new_empty(count, chosen), logits.new_empty(count, chosen))
        ops.route(routes, logits[-count:].clone(), True)
        ops.experts(out := torch.empty_like(x[-count:]), x[-count:].clone(), experts, routes, slots)
        return out

    return _crowds(mixed, counts)


def _sample(given: Inputs) -> Pairs:
    ops, settings = given.ops, torch.from_numpy(settings_row(GenArgs(temperature=0.8, logprobs=0)))
    given.state.table[0, : len(settings)] = settings
    logits = given.noise(3, given.shape.vocab).to(ops.device)

    def sampled(count: int) -> Tensor:
        results = ops.zeros((count, RESULT_WIDTH), torch.int32)
        batch = given.batch([Feed(0, at, at + 1, 1) for at in range(3 - count, 3)])
        ops.sample(results, logits[-count:].clone(), batch)
        return results

    return _crowds(sampled, (1, 3))


def _attention(given: Inputs) -> Pairs:
    """Tokens on both sides of a part's end: as one prompt, in chunks, and decoded.

    The many chunks fill the card, so each takes its parts in turn. A lone one shares them out.
    """
    first, count = 510, min(max(given.ops.processors, 4), 256)
    given.fill_long_slot(first)
    qkv = _placed(given, given.noise(count, *given.qkv(0).shape[1:]))

    def attend(spans: list[tuple[int, int]]) -> Tensor:
        feeds = [Feed(LONG_SLOT, first + start, first + stop, 1) for start, stop in spans]
        return given.attend(feeds, torch.cat([qkv[start:stop] for start, stop in spans]))

    whole = attend([(0, count)])
    yield attend([(i, i + 2) for i in range(count - 1)])[1::2], whole[1:]
    yield attend([(i, i + 1) for i in range(count)]), whole
    yield attend([(0, 3)]), whole[:3]
    yield attend([(count - 1, count)]), whole[-1:]


CHECKS: dict[str, Callable[[Inputs], Pairs]] = {
    **{scheme: partial(_products, scheme=scheme) for scheme in SCHEMES},
    **{f"{scheme}_experts": partial(_experts, scheme=scheme) for scheme in SCHEMES[1:]},
    "experts": partial(_experts, scheme="dense"),
    "low_rank": _low_rank,
    "add_norm": _add_norm,
    "attention": _attention,
    "sample": _sample,
}
