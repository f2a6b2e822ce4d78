"""What a job is, and the plain data that passes between its driver and its worker."""

import json
import sys
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Protocol

from fastgen._base.options import Options
from fastgen._base.settings import setting
from fastgen._jobs.readers import FORMATS, QUOTINGS
from fastgen.config import GenArgs
from fastgen.stats import Stats

_reading = partial(setting, None, str, changes_results=False)  # the rows themselves are compared


@dataclass(frozen=True, kw_only=True)
class RowSettings:
    """How a file becomes prompts."""

    format: str | None = _reading("of the input (default: by name and content)", choices=FORMATS)
    encoding: str | None = _reading(
        "of the input, such as cp1252 (default: UTF-8, or by its byte-order mark)", metavar="NAME"
    )
    delimiter: str | None = _reading("between a table's cells (default: detected)", metavar="CHAR")
    quoting: str | None = _reading(
        "whether a table's quotes enclose cells or are text (default: detected)", choices=QUOTINGS
    )
    limit: int | None = setting(
        None, int, "answer only the first N rows", 1, sys.maxsize, changes_results=False
    )
    prompt_field: str | None = setting(None, str, "the field that holds the prompt", metavar="NAME")
    id_field: str | None = setting(
        None, str, "the field that names a row; '' is its position (default: id)", metavar="NAME"
    )
    template: str | None = setting(
        None, str, r"a prompt made of fields, such as 'Q: {question}\nA:'", metavar="TEXT"
    )
    template_file: str | None = _reading("a file that holds the template", metavar="FILE")
    chat: bool = setting(False, bool, "send each prompt as a user's message")
    system: str | None = setting(None, str, "a system message, where there is none", metavar="TEXT")
    chat_template_kwargs: str | None = setting(
        None, str, "variables for the chat template, as a JSON object", metavar="JSON"
    )
    keep: tuple[str, ...] = setting(
        (), list, "copy this field to the output; repeatable", metavar="NAME"
    )
    rename: dict[str, str] | None = setting(
        None, dict, "rename an output field, as in text=completion; repeatable", metavar="OLD=NEW"
    )
    truncate: str | None = setting(
        None, str, "cut a prompt that is too long, at this end", choices=("left", "right")
    )
    row_settings: bool | None = setting(
        None,
        bool,
        "whether fields such as n and seed are a row's settings (default: stop at one, and ask)",
        changes_results=False,  # the rows themselves are compared
    )


@dataclass(frozen=True)
class Job(RowSettings):
    """`args.seed` is set, and `template` holds the text of any `template_file`."""

    model: str
    input: str
    args: GenArgs
    engine: Options
    rows_choose_adapter: bool = False  # there are adapters, and no word on which is the default


@dataclass(slots=True)
class Task:
    """The work of one row, in JSON's types alone."""

    position: int
    id: str | int
    kind: Literal["raw", "chat", "infill"]
    prompt: Any  # a text, ids or messages; or a list of those, if `openai` says so
    suffix: Any
    continuation: Any
    settings: dict[str, Any]  # the fields of GenArgs that the row sets, but for `n`
    kept: dict[str, Any]
    openai: dict[str, Any] | None  # the request's url and model, and what its answer shows
    # The lines wanted. One that holds all of a row's samples goes by the index of the last.
    samples: list[int]
    chat: str = ""  # the JSON of its tools and the like: a digest would sort an object's keys
    chat_date: str | None = None  # the job's, in ISO 8601, for a template that writes the date

    @property
    def chat_fields(self) -> dict[str, Any]:
        return json.loads(self.chat) if self.chat else {}

    @property
    def count(self) -> int:
        """Of the samples to generate."""
        return self.samples[0] + 1 if self.openai else len(self.samples)

    @property
    def prompts(self) -> list[Any]:
        return self.prompt if self.openai and self.openai.get("prompts") else [self.prompt]


@dataclass(frozen=True, slots=True)
class Result:
    """A line of the output, or the reason why there is none."""

    position: int
    sample: int
    line: bytes = b""
    error: str | None = None
    alone: bool = False  # whether the error spares the row's other samples


@dataclass(frozen=True, slots=True)
class Report:
    results: list[Result] = field(default_factory=list)
    tokens: int = 0  # generated so far
    hungry: bool = True  # whether the worker wants more tasks


class Worker(Protocol):
    def start(self) -> dict[str, Any]:
        """Loads the model, and describes what it runs on."""
        ...

    def turn(self, tasks: list[Task]) -> Report:
        """Queues `tasks` and works briefly. Each of their samples is in one report, some time."""
        ...

    def stats(self) -> Stats:
        """So far, without a total."""
        ...
