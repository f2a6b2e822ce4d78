"""Loads one rank's share of a checkpoint into a back end's layout, a block at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from fastgen._backends.base import Backend, Matrix
from fastgen._model_args import ModelArgs
from fastgen._quantized.packed import BITS, Packed
from fastgen._sharding import Cut, Shard, layer_cuts, shard_of
from fastgen._source import Source
from fastgen.errors import CheckpointError, ConfigError

BLOCK_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Matrix
    out: Matrix
    ffn_norm: Tensor
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Weights:
    args: ModelArgs
    shard: Shard
    embedding: Matrix
    layers: list[Layer]
    norm: Tensor
    head: Matrix


def load_weights(source: Source, ops: Backend, progress: bool = False) -> Weights:
    args = source.args
    shard = shard_of(args, ops.ranks.rank, ops.ranks.size)
    cuts = layer_cuts(args, shard)
    tables = ["tok_embeddings"] + ["output"] * (not args.tied_output)

    def bytes_of(name: str, elements: int) -> int:
        scheme = source.schemes.get(name)
        return int(elements * (BITS[scheme] / 8 if scheme else ops.dtype.itemsize))

    size = sum(bytes_of(name, len(shard.ids) * args.dim) for name in tables) + sum(
        bytes_of(f"layers.{i}.{name}", len(rows) * len(cut.cols))
        for i in range(args.n_layers)
        for cut in cuts.values()
        for name, rows in cut.parts.items()
    )
    free = ops.free_memory()
    ops.ranks.gather_ints(0)  # a host's ranks all look before any of them takes its share
    if size > free:
        raise ConfigError(
            f"the weights need {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free: "
            "use --quantize, a smaller model or --dtype, or more ranks on more devices"
        )

    def vector(name: str) -> Tensor:
        assert isinstance(values := source.read(name), Tensor)
        return values.to(ops.device, torch.float32, copy=True)

    def stack(prefix: str, cut: Cut) -> Matrix:
        height, width = sum(map(len, cut.parts.values())), len(cut.cols)
        step = max(1, BLOCK_ELEMENTS // (args.head_dim * width)) * args.head_dim
        matrix, filled = None, 0
        for name, rows in cut.parts.items():
            for start in range(0, len(rows), step):
                block = source.read(prefix + name, rows[start : start + step], cut.cols)
                like = block if isinstance(block, Packed) else None
                matrix = matrix or ops.new_matrix(height, width, cut.gated, like)
                if _layout(matrix.data) != _layout(block):
                    raise CheckpointError(
                        f"{prefix + name} is quantized unlike {next(iter(cut.parts))}, which has "
                        "the same input: use a checkpoint in which they share a scheme and groups"
                    )
                ops.write_rows(matrix, filled, block)
                filled += len(block)
                bar.update(bytes_of(prefix + name, len(block) * width))
        return matrix or ops.new_matrix(0, width)

    def layer(prefix: str) -> Layer:
        return Layer(
            attention_norm=vector(prefix + "attention_norm"),
            ffn_norm=vector(prefix + "ffn_norm"),
            **{field: stack(prefix, cut) for field, cut in cuts.items()},
        )

    with tqdm(desc="loading", total=size, unit="B", unit_scale=True, disable=not progress) as bar:
        ends = [stack("", Cut({name: shard.ids}, range(args.dim))) for name in tables]
        layers = [layer(f"layers.{i}.") for i in range(args.n_layers)]
        return Weights(args, shard, ends[0], layers, vector("norm"), ends[-1])


def _layout(data: Tensor | Packed) -> object:
    if isinstance(data, Tensor):
        return None
    return data.scheme, None if data.order is None else data.order.tolist()
