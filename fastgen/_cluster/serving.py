"""A server whose sockets and tokenizer are this process's, and whose engine is a replica."""

import gc
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from fastgen._checkpoint import locate, open_checkpoint
from fastgen._cluster import copies
from fastgen._cluster.recipe import Recipe
from fastgen._cluster.start import start
from fastgen._serve.model import Model
from fastgen._serve.ranks import Turn
from fastgen._serve.worker import Worker
from fastgen._text.prompts import Prompter
from fastgen.generate import FastGen

log = logging.getLogger("fastgen")


class _Hosted(Worker):
    def __init__(self, gen: FastGen) -> None:
        super().__init__(gen)
        self._context = gen.max_seq_len
        gc.freeze()  # a full collection would go through all of torch, while every stream waits

    def context(self) -> int:
        return self._context


@contextmanager
def engine(
    address: str, name: str, settings: dict[str, Any], ranks: int
) -> Iterator[tuple[Model, Turn]]:
    """An idle service takes a turn every second, so it hears of a dead rank then too."""
    recipe = Recipe(name, None, _Hosted, settings, ranks).checked()
    folder = locate(name, progress=log.isEnabledFor(logging.INFO) or os.isatty(2))
    with open_checkpoint(folder) as checkpoint:
        args = checkpoint.args
        prompter = Prompter(folder, settings.get("tokenizer_path"), args, checkpoint.eos_ids)
    (replica,) = start(address, copies.matching(recipe, folder))
    with replica:
        context, adapters = replica.call("context"), tuple(settings.get("lora") or ())
        yield (
            Model(name, prompter, args.vocab_size, context, adapters),
            partial(replica.call, "turn"),
        )
