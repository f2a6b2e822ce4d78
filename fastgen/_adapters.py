"""LoRA adapters, stacked so that each token of a batch can pick its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastgen._backends.base import Backend, LowRank
from fastgen._model_args import ModelArgs
from fastgen._sharding import Cut, Shard, layer_cuts

RANK_STEP = 16  # ranks are padded with zeros to a multiple of this, which changes no result


@dataclass(frozen=True, eq=False)
class Adapter:
    """Each adapted weight gains B A. `pairs` has A [rank, in] and the scaled B [out, rank]."""

    pairs: Mapping[str, tuple[Tensor, Tensor]]
    salt: bytes  # new at each loading, so that no other model's pages are taken for its own


def stack(
    seats: Sequence[Adapter | None], args: ModelArgs, shard: Shard, ops: Backend
) -> list[dict[str, LowRank]]:
    """This rank's share: for each layer, the matrices that some adapter changes."""

    def matrix(prefix: str, cut: Cut) -> LowRank | None:
        found = [
            (seat, part, rows, pair)
            for seat, adapter in enumerate(seats)
            for part, (name, rows) in enumerate(cut.parts.items())
            if adapter and (pair := adapter.pairs.get(prefix + name))
        ]
        if not found:
            return None
        sizes = tuple(map(len, cut.parts.values()))
        rank = -(-max(len(a) for *_, (a, _) in found) // RANK_STEP) * RANK_STEP
        down = torch.zeros(len(seats), len(sizes) * rank, len(cut.cols), dtype=ops.dtype)
        up = torch.zeros(len(seats), sum(sizes), rank, dtype=ops.dtype)
        for seat, part, rows, (a, b) in found:
            down[seat, part * rank :][: len(a)] = a[:, cut.cols.start : cut.cols.stop]
            up[seat].split(sizes)[part][:, : len(a)] = b[rows.start : rows.stop]
        return ops.place_low_rank(LowRank(down, up, sizes))

    cuts = layer_cuts(args, shard).items()
    return [
        {field: low for field, cut in cuts if (low := matrix(f"layers.{i}.", cut))}
        for i in range(args.n_layers)
    ]
