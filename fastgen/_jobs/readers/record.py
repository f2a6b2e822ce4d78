"""What every reader yields, and the rules for names and values that they share."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

MAX_ROW_BYTES = 16 << 20
MAX_DEPTH = 64
TOO_LARGE = f"the row is over {MAX_ROW_BYTES >> 20} MiB: shorten it, or split it into several"
TOO_DEEP = f"the row is nested over {MAX_DEPTH} levels deep: flatten it"
SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Record:
    where: str  # "line 12", or "row 12" in Parquet and a JSON array
    fields: dict[str, Any]  # plain JSON values; empty if `error`
    error: str | None = None  # this row could not be read: cause and remedy
    textual: bool = False  # CSV and TSV: every value is a str, and empty cells are left out


class BadRow(Exception):
    """One row cannot be read. The next may be."""


def shown(text: str) -> str:
    """A user's text, fit for a one-line message."""
    return repr(text if len(text) <= 60 else text[:60] + "...")


@lru_cache(maxsize=256)
def _fold(name: str) -> str:
    """The same for "max_tokens", "Max Tokens" and "maxTokens", but not for "id" and "_id"."""
    return re.sub(r"(?<=[^\s_-])[\s_-](?=[^\s_-])", "", name.strip().casefold())


class Names:
    """The field names that the caller looks for."""

    def __init__(self, wanted: Collection[str]) -> None:
        self.wanted = frozenset(wanted)
        self._folded = {_fold(name): name for name in sorted(wanted)}

    def match(self, name: str) -> str | None:
        if name in self.wanted:
            return name
        return self._folded.get(_fold(name)) if len(name) < 1000 else None

    def matters(self, name: str) -> bool:
        return name in self.wanted or not self.wanted

    def spell(self, found: Sequence[str]) -> list[str]:
        """`found`, spelled as wanted. An empty name stands for a column to leave out."""
        exact = self.wanted.intersection(found)
        spelled = []
        for name in found:
            match = self.match(name)
            spelled.append(name if match is None or match in exact else match)
        if len(set(spelled)) == len(spelled):
            return spelled
        counts = Counter(spelled)
        for name, count in counts.items():
            if count > 1 and name.strip() and self.matters(name):
                one, two, *_ = (was for was, now in zip(found, spelled, strict=True) if now == name)
                raise BadRow(
                    f"{shown(one)} and {shown(two)} could both be {shown(name)}: rename one"
                )
        return [name if counts[name] == 1 else "" for name in spelled]


def plain(value: Any, depth: int = 0) -> None:
    """Raise BadRow unless `value` can be written again as strict JSON in UTF-8."""
    if isinstance(value, str):
        if not value.isascii() and (half := SURROGATE.search(value)):
            raise BadRow(f"{half[0]!a} is half of a surrogate pair: complete it or remove it")
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise BadRow(f"{value} is not a finite number: write a number, or null")
    elif isinstance(value, dict | list):
        if depth >= MAX_DEPTH:
            raise BadRow(TOO_DEEP)
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            if type(item) is not int:
                plain(item, depth + 1)
