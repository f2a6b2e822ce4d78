"""The lines of the output."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from fastgen._engine.messages import Update
from fastgen._jobs.job import Task
from fastgen._jobs.readers.objects import plain
from fastgen.config import GenArgs

Renames = Mapping[str, str] | None
_PLAIN_FIELDS = (
    *("id", "sample", "text", "token_ids", "finish_reason", "prompt_tokens", "error"),
    *("logprob", "logprobs", "top_logprobs"),
)
_OWN_FIELDS = {*_PLAIN_FIELDS, "custom_id", "response"}
_ADDED_BY = {
    "parsed": "json_schema",
    "choice_probs": "choices",
    "choice_mass": "choices",
    "reasoning_content": "separate_reasoning",
    "tool_calls": "tools",
}
_strict = json.JSONEncoder(allow_nan=False).encode


def of(task: Task, args: GenArgs, sample: int, result: Update, rename: Renames) -> bytes:
    """A sample's line, or that of a scored continuation."""
    piece, scores = result.scores or result.piece, result.scores
    text = task.continuation if scores else piece.text
    row: dict[str, Any] = {
        "id": task.id,
        "sample": sample,
        "text": text if isinstance(text, str) else None,
        "token_ids": piece.token_ids,
        "finish_reason": None if scores else piece.finish_reason,
        "prompt_tokens": result.prompt_tokens - len(scores.token_ids if scores else ()),
    }
    if scores:
        row |= {"logprobs": scores.logprobs, "logprob": math.fsum(scores.logprobs or ())}
    elif piece.logprobs is not None:
        row |= {"logprobs": piece.logprobs, "top_logprobs": piece.top_logprobs}
    if args.choices is not None:
        row |= {"choice_probs": piece.choice_probs, "choice_mass": piece.choice_mass}
    if args.separate_reasoning:
        row["reasoning_content"] = piece.reasoning_content
    if not scores and (piece.tool_calls or task.chat_fields.get("tools")):
        row["tool_calls"] = [*map(asdict, piece.tool_calls)] if piece.tool_calls else None
    if args.json_schema is not None and piece.finish_reason == "stop":
        # A stop string may have cut it, and 1e999 is JSON that no reader's numbers hold.
        with suppress(ValueError, RecursionError):
            row["parsed"] = plain(json.loads(piece.text))
    return encode(row | task.kept, rename)


def starts(rename: Renames) -> tuple[bytes, ...]:
    """Every line begins with one of these. OpenAI's are never renamed."""
    return tuple(
        b"{%b: " % _strict(name).encode() for name in ("id", (rename or {}).get("id", "id"))
    )


def sample_of(line: bytes) -> tuple[bool, int | None, bool]:
    """Whether a line is its row's first, its `Result.sample`, and whether it is an answer.

    A bad row's line has no sample.
    """
    row = json.loads(line)
    is_answer = not row.get("error")
    if "sample" in row:
        return row["sample"] == 0, row["sample"], is_answer
    last = len(row["response"]["body"]["choices"]) - 1 if is_answer else None
    return True, last, is_answer


def kept(
    names: Iterable[str], given: Mapping[str, Any], asked: Mapping[str, Any]
) -> dict[str, Any]:
    """The copied fields. Some names are the output's own only if a setting in `asked` adds them."""
    own = _OWN_FIELDS | {name for name, setting in _ADDED_BY.items() if asked.get(setting)}
    return {f"input_{name}" if name in own else name: given.get(name) for name in names}


def plain_fields(keep: Iterable[str]) -> list[str]:
    """The names that a line may have, unless it is OpenAI's."""
    copied = kept(keep, {}, {}) | kept(keep, {}, dict.fromkeys(_ADDED_BY.values(), True))
    return list(dict.fromkeys((*_PLAIN_FIELDS, *_ADDED_BY, *copied)))


def encode(row: dict[str, Any], rename: Renames = None) -> bytes:
    """ASCII, so that no reader takes a character in a text for the end of the line."""
    if rename:
        row = {rename.get(name, name): value for name, value in row.items()}
    try:
        return _strict(row).encode() + b"\n"
    except ValueError:  # JSON has no infinity or NaN
        return encode(json.loads(json.dumps(row), parse_constant=lambda _: None))


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:12]
