"""What the page's process and a worker tell each other.

A worker is sent a `Recipe` and answers `Loaded`. Each `Job` is then answered by `Reading`,
`Progress` and one `Ended`, and `STOP` hastens that. A `FastGenError` may take the place of `Loaded`
or `Ended`.
"""

from dataclasses import dataclass
from typing import Any

from fastgen._base.options import Options
from fastgen.config import GenArgs
from fastgen.stats import Stats

MODES = ("none", "layers", "sparse")
STOP = "stop"


@dataclass(frozen=True)
class Recipe:
    model: str
    settings: dict[str, Any]  # keywords of `FastGen.build`

    def for_mode(self, mode: str) -> "Recipe":
        """Without the settings that belong to the other modes."""
        others = {"none": ("weight_budget", "mlp_density"), "layers": ("mlp_density",)}
        kept = {k: v for k, v in self.settings.items() if k not in others.get(mode, ())}
        return Recipe(self.model, kept | {"offload": None if mode == "none" else mode})

    def options(self) -> Options:
        """Raises what `FastGen.build` would for a bad setting, without loading anything."""
        return Options(**self.settings)


@dataclass(frozen=True)
class Loaded:
    summary: str
    context: int
    chats: bool
    budget: str | None  # for people; None without offloading
    exact: bool = False  # whether sparse offload gives this model's own answers at any density
    no_sparse: str | None = None  # why this model cannot run with sparse offload


@dataclass(frozen=True)
class Job:
    prompt: str
    args: GenArgs
    chat: bool = True
    mode: str = "none"
    replay: bool = True
    exact: bool = True  # whether sparse offload, at its density, gives the model's own answers


@dataclass(frozen=True)
class Reading:
    computed: int
    length: int  # of the prompt, in tokens


@dataclass(frozen=True)
class Progress:
    text: str
    tokens: int


@dataclass(frozen=True)
class Ended:
    reason: str  # a finish reason, or `stopped`
    stats: Stats
