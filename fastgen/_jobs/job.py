"""What a job is, and the plain data that passes between its driver and its worker."""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from fastgen.config import GenArgs


@dataclass(frozen=True, kw_only=True)
class Job:
    """`engine` holds the keywords of `FastGen.build`. `args.seed` is set."""

    model: str
    input: str
    args: GenArgs
    engine: dict[str, Any]
    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    prompt_field: str | None = None
    id_field: str | None = None
    template: str | None = None
    chat: bool = False
    system: str | None = None
    keep: tuple[str, ...] = ()
    truncate: str | None = None
    rows_choose_adapter: bool = False  # there are adapters, and no word on which is the default


@dataclass(slots=True)
class Task:
    """The work of one row, in JSON's types alone."""

    position: int
    id: str | int
    kind: Literal["raw", "chat", "infill"]
    prompt: Any  # a text, ids or messages
    suffix: Any
    continuation: Any
    settings: dict[str, Any]  # the fields of GenArgs that the row sets, but for `n`
    kept: dict[str, Any]
    openai: dict[str, Any] | None  # the request's url and model
    # The lines wanted. One that holds all of a row's samples goes by the index of the last.
    samples: list[int]


@dataclass(frozen=True, slots=True)
class Result:
    """A line of the output, or the reason why there is none."""

    position: int
    sample: int
    line: bytes = b""
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Report:
    results: list[Result] = field(default_factory=list)
    tokens: int = 0  # generated so far
    hungry: bool = True  # whether the worker wants more tasks


class Worker(Protocol):
    def start(self) -> dict[str, Any]:
        """Loads the model, and describes what it runs on."""
        ...

    def step(self, tasks: list[Task]) -> Report:
        """Queues `tasks` and works briefly. Each of their samples is in one report, some time."""
        ...

    def phases(self) -> list[tuple[str, int, float]]:
        """Names, tokens and seconds, so far."""
        ...

    def footprint(self) -> dict[str, Any]:
        """The other fields of `Stats`, so far."""
        ...
