"""The model's side of `generate`. It takes and gives plain data, so that a cluster can host it."""

import argparse
from typing import TYPE_CHECKING, Any

from fastgen.results import Completion
from fastgen.stats import Stats

if TYPE_CHECKING:
    from fastgen._text.prompts import Prompt
    from fastgen.generate import FastGen


class Answerer:
    def __init__(self, gen: "FastGen", given: argparse.Namespace) -> None:
        self._gen, self._given = gen, given

    def complete(self, texts: list[str], past: list[Any]) -> list[Completion]:
        return self._gen._complete(texts, lambda text: self._encode(text, past), None)

    def begin(self, text: str, past: list[Any]) -> None:
        self._pieces = self._gen._stream(self._encode(text, past), None)

    def more(self) -> str | None:
        """The next piece of the answer that was begun, or None after the last."""
        return next((piece.text for piece in self._pieces), None)

    def end(self) -> None:
        self._pieces.close()

    def recent(self, text: str, past: list[Any]) -> list[Any]:
        """The latest turns that leave room for `text` and for an answer."""
        gen = self._gen
        room = gen.max_seq_len - min(gen.gen_args.gen_length, gen.max_seq_len // 4)
        while past and len(self._encode(text, past).ids) > room:
            past = past[2:]
        return past

    def stats(self) -> Stats:
        return self._gen.stats

    def _encode(self, text: str, past: list[Any]) -> "Prompt":
        given, prompter = self._given, self._gen._prompter
        if given.suffix is not None:
            return prompter.infill(text, given.suffix, given.suffix_first)
        if given.no_instruction_tags:
            return prompter.raw(text)
        system = [] if given.system is None else [{"role": "system", "content": given.system}]
        return prompter.chat([*system, *past, {"role": "user", "content": text}])
