"""The lines of the output."""

import hashlib
import json
import math
from typing import Any

from fastgen._jobs.job import Task
from fastgen.results import Completion

START = b'{"id": '  # of every line
_OWN_FIELDS = {"id", "sample", "text", "token_ids", "finish_reason", "prompt_tokens", "error"}
_OWN_FIELDS |= {"logprob", "logprobs", "top_logprobs", "custom_id", "response"}
_strict = json.JSONEncoder(allow_nan=False).encode


def sampled(task: Task, index: int, completion: Completion) -> bytes:
    row: dict[str, Any] = {
        "id": task.id,
        "sample": index,
        "text": completion.text,
        "token_ids": completion.token_ids,
        "finish_reason": completion.finish_reason,
        "prompt_tokens": completion.prompt_tokens,
    }
    if completion.logprobs is not None:
        row |= {"logprobs": completion.logprobs, "top_logprobs": completion.top_logprobs}
    return encode(row | task.kept)


def scored(task: Task, token_ids: list[int], logprobs: list[float], prompt_tokens: int) -> bytes:
    row = {
        "id": task.id,
        "sample": 0,
        "text": task.continuation if isinstance(task.continuation, str) else None,
        "token_ids": token_ids,
        "finish_reason": None,
        "prompt_tokens": prompt_tokens,
        "logprobs": logprobs,
        "logprob": math.fsum(logprobs),
    }
    return encode(row | task.kept)


def sample_of(line: bytes) -> tuple[bool, int | None]:
    """Whether a line is the first of its row, and its `Result.sample`. An error has none."""
    row = json.loads(line)
    if row.get("error"):
        return True, None
    if "response" in row:
        return True, len(row["response"]["body"]["choices"]) - 1
    return row["sample"] == 0, row["sample"]


def kept_name(name: str) -> str:
    return f"input_{name}" if name in _OWN_FIELDS else name


def encode(row: dict[str, Any]) -> bytes:
    """ASCII, so that no reader takes a character in a text for the end of the line."""
    try:
        return _strict(row).encode() + b"\n"
    except ValueError:  # JSON has no infinity or NaN
        return encode(json.loads(json.dumps(row), parse_constant=lambda _: None))


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:12]
