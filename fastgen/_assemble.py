"""Loads the weights, sizes the cache, and puts an engine together."""

import logging
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fastgen import _choose
from fastgen._adapters import Adapter, stack
from fastgen._backends.base import Backend
from fastgen._backends.selfcheck import Shape
from fastgen._batch import Batch, Feed, State
from fastgen._engine import warmup
from fastgen._engine.loop import Engine, may_replay
from fastgen._engine.runner import Runner
from fastgen._host import show
from fastgen._offload import load_offloaded
from fastgen._options import Options
from fastgen._quantizing import quantized
from fastgen._ranks import Ranks
from fastgen._scheduling.drafter import Drafter
from fastgen._scheduling.pages import PagePool
from fastgen._scheduling.scheduler import Scheduler
from fastgen._sharding import shard_of
from fastgen._source import Source
from fastgen._weights import load_weights
from fastgen.errors import ConfigError
from fastgen.model import Transformer

log = logging.getLogger("fastgen")
# Logits take more memory than any other activation, so scoring yields only this many rows a step.
SCORED_ROWS = 128
# Up to about this many rows a step waits for the weights, so a guess adds little to its time.
CHEAP_ROWS_ON_CPU, CHEAP_ROWS_ON_GPU = 16, 64
USUAL_LENGTH = 768  # of a prompt and its answer, for sizing the batch


@dataclass(frozen=True)
class Assembly:
    engine: Engine
    context: int  # the longest sequence that fits
    remedy: str  # for a longer one


def start(
    source: Source,
    options: Options,
    device: torch.device,
    progress: bool = False,
    adapters: Sequence[Adapter] = (),
) -> Assembly:
    """An engine for `source`, on all the ranks that have joined."""
    args, ranks = source.args, Ranks.current(options.rank_timeout)
    source = ranks.together(partial(quantized, source, options.quantize))
    dtype = ranks.together(lambda: _choose.pick_dtype(options, device, source.dtype))
    scheme = source.schemes.get("layers.0.attention.wq")
    ranks.check_equal(
        zlib.crc32(
            repr((device.type, dtype, args, scheme, replace(options, threads=None))).encode()
        ),
        "the ranks differ in model, back end or settings: start each with the same ones",
    )
    shard = shard_of(args, ranks.rank, ranks.size)
    shape = Shape(
        dim=args.dim,
        heads=len(shard.heads),
        kv_heads=len(shard.kv_heads),
        head_dim=args.head_dim,
        ffn=len(shard.neurons),
        vocab=args.vocab_size,
        ids=len(shard.ids),
        context=options.max_seq_len or args.max_seq_len,
        int8_cache=options.kv_dtype == "int8",
        deterministic=options.deterministic,
    )
    ops = _choose.pick_backend(options, device, dtype, shape, ranks)
    with ops.scope():
        parts = assemble(source, ops, options, progress, adapters)
    if ranks.rank == 0:
        log.info(
            "%.1fM parameters in %s; %s%s; a context of %s tokens, and a cache of %s",
            args.n_params / 1e6,
            scheme or str(dtype).removeprefix("torch."),
            f"{ranks.size} ranks, each with the " * (ranks.size > 1),
            ops.describe(),
            f"{parts.context:,}",
            f"{parts.engine.scheduler.pool.size * ops.page_size:,}",
        )
    return parts


def assemble(
    source: Source,
    ops: Backend,
    options: Options,
    progress: bool = False,
    adapters: Sequence[Adapter] = (),
) -> Assembly:
    args, ranks = source.args, ops.ranks
    context = options.max_seq_len or args.max_seq_len
    if context > args.max_seq_len:
        log.warning(
            "max_seq_len is past the model's own %d tokens: expect poor text there",
            args.max_seq_len,
        )
    if options.kv_dtype == "int8":
        ops.cache_dtype = torch.int8
    # A step has room for every request that decodes, and for part of a prompt beside them.
    ops.step_tokens = max(ops.step_tokens, 2 * (options.max_batch or max(ops.max_batches)))
    weights = ranks.together(
        partial(load_offloaded, source, ops, options, progress)
        if options.offload
        else partial(load_weights, source, ops, progress)
    )

    def cache_shape(pages: int) -> tuple[int, ...]:
        return args.n_layers, *ops.cache_shape(pages, len(weights.shard.kv_heads), args.head_dim)

    page_bytes = math.prod(cache_shape(1)) * ops.cache_dtype.itemsize
    max_batch = options.max_batch or _default_max_batch(ops, options, page_bytes, context)
    outputs = min(max(max_batch, SCORED_ROWS), ops.step_tokens)
    model = ranks.together(lambda: Transformer(weights, ops, context, outputs))
    # Before the cache takes the memory that is left.
    model._low_ranks = ranks.together(lambda: stack(adapters, args, weights.shard, ops))
    table = ops.zeros(State.shape(max_batch, ops.page_size, context), torch.int32)
    state = State(table, ops.page_size, context)

    pages_each = -(-context // ops.page_size)
    lighter = " or --weight-budget" * bool(options.offload)
    if options.kv_cache_tokens is None:
        one_page = ops.zeros(cache_shape(1), ops.cache_dtype)
        budget = ops.cache_budget(partial(_largest_step, model, one_page, state, context))
        pages = min(ranks.gather_ints(min(budget // page_bytes, max_batch * pages_each)))
        if pages < 1:
            raise ConfigError(
                f"no memory is left for the KV cache: lower --max-batch{lighter}, or free some"
            )
    else:
        pages = -(-options.kv_cache_tokens // ops.page_size)
        if (free := min(ranks.gather_ints(ops.free_memory() // page_bytes))) < pages:
            raise ConfigError(
                f"a cache of that size needs {show(pages * page_bytes)}, "
                f"and {show(free * page_bytes)} is free: lower --kv-cache-tokens{lighter}"
            )
    cache = ops.zeros(cache_shape(pages + 1), ops.cache_dtype)
    # A host gives memory to a page when it is first written, so there old prefixes are rationed.
    rationed = ops.device.type == "cpu" and options.kv_cache_tokens is None
    pool = PagePool(pages, max(pages // 4, min(pages, pages_each)) if rationed else None)

    cheap_rows = CHEAP_ROWS_ON_CPU if ops.device.type == "cpu" else CHEAP_ROWS_ON_GPU
    drafter = Drafter(options.speculate, cheap_rows)
    scheduler = Scheduler(pool, ops.page_size, max_batch, ops.step_tokens, outputs, drafter)
    scheduler.answers_differ = options.mlp_density not in (None, 1)
    engine = Engine(Runner(model, ops, cache, state, adapters), scheduler)
    if ops.compiles and ops.can_capture and may_replay(ranks):
        warmup.check_replay(engine.runner)
    if (capacity := pages * ops.page_size) < context:
        return Assembly(engine, capacity, "shorten it, or raise --kv-cache-tokens")
    lowered = context < args.max_seq_len
    return Assembly(engine, context, "shorten it" + ", or raise --max-seq-len" * lowered)


def _default_max_batch(ops: Backend, options: Options, page_bytes: int, context: int) -> int:
    """A larger batch shares each read of the weights further, but its logits take memory."""
    tokens = options.kv_cache_tokens or ops.free_memory() // page_bytes * ops.page_size
    room = min(ops.ranks.gather_ints(tokens)) // min(context, USUAL_LENGTH)
    return max((size for size in ops.max_batches if size <= room), default=min(ops.max_batches))


def _largest_step(model: Transformer, cache: Tensor, state: State, context: int) -> None:
    """The most outputs, the longest context and the most tokens at once, on the padding page."""
    slot, outputs = state.padding_slot, len(model._buffers.results)
    feeds = [Feed(slot, 0, 1, 1)] * outputs + [Feed(slot, max(0, context - 2), context, 0)]
    left = len(model._buffers.residual) - outputs - min(context, 2)
    feeds += [Feed(slot, 0, min(context, left - at), 0) for at in range(0, left, context)]
    model._forward(Batch.over(state.table.new_tensor(Batch.encode(feeds)), state, feeds), cache)
    if offload := model._weights.offload:
        offload.traffic()  # or the first call would count this step's
