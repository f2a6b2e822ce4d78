"""What passes between the service and the engine: plain data, which may cross processes."""

import json
from dataclasses import dataclass
from typing import Any

from fastgen._text.prompts import Prompt
from fastgen.config import GenArgs
from fastgen.results import Piece


@dataclass(frozen=True)
class Submit:
    """`args.n` samples of each prompt. Everything in it has been checked."""

    job: int
    prompts: list[Prompt]
    args: GenArgs
    spare_seed: int  # for `args` without one
    stream: bool  # else a sample has a single update, at its end
    score: bool  # the prompts too


@dataclass(frozen=True)
class Cancel:
    job: int


Command = Submit | Cancel


@dataclass(frozen=True)
class Update:
    job: int
    index: int  # of the sample, prompt by prompt
    piece: Piece
    cached_tokens: int
    scores: Piece | None  # of the prompt after its first token, with a sample's first update


@dataclass(frozen=True)
class Load:
    running: int = 0
    waiting: int = 0
    pages: int = 0
    pages_used: int = 0
    preemptions: int = 0
    generated: int = 0  # tokens, since the start
    moved: int = 0  # bytes of offloaded weights, likewise
    needed: int = 0


@dataclass(frozen=True)
class Report:
    """What one turn of the engine came to."""

    updates: list[Update]
    refusals: dict[int, str]  # by job
    load: Load
    busy: bool


def to_json(commands: list[Command]) -> str:
    return json.dumps(commands, default=lambda x: sorted(x) if type(x) is frozenset else vars(x))


def from_json(text: str) -> list[Command]:
    return [_submit(**item) if "prompts" in item else Cancel(**item) for item in json.loads(text)]


def _submit(prompts: list[Any], args: dict[str, Any], **rest: Any) -> Submit:
    args = {name: tuple(value) if type(value) is list else value for name, value in args.items()}
    if args["logit_bias"]:
        args["logit_bias"] = {int(index): bias for index, bias in args["logit_bias"].items()}
    made = [Prompt(p["ids"], frozenset(p["stop_ids"]), p["kind"]) for p in prompts]
    return Submit(prompts=made, args=GenArgs(**args), **rest)
