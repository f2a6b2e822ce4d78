"""What every reader yields, and the rules for names that they share."""

import re
from collections import Counter
from functools import lru_cache
from typing import Any, NamedTuple

from fastgen.errors import ConfigError


class Record(NamedTuple):
    where: str  # "line 12", or "row 12" in Parquet and a JSON array
    fields: dict[str, Any]  # plain JSON values; empty if `error`
    error: str | None = None  # this row could not be read: cause and remedy
    textual: bool = False  # CSV and TSV: every value is a str, and empty cells are left out
    padded: bool = False  # Parquet: an object has the keys of all in its column, with nulls
    columns: tuple[str, ...] = ()  # CSV and TSV: the header's names, whichever cells are empty


def fold(name: str) -> str:
    """The same for "max_tokens", "Max Tokens" and "maxTokens", but not for "id" and "_id"."""
    return re.sub(r"(?<=[^\s_-])[\s_-](?=[^\s_-])", "", name.strip().casefold())


@lru_cache(maxsize=16)
def spell(found: tuple[str, ...], wanted: frozenset[str]) -> list[str]:
    """`found`, spelled as wanted. An empty name stands for a column to leave out."""
    missing = {fold(name): name for name in sorted(wanted.difference(found))}
    spelled = [name if name in wanted else missing.get(fold(name), name) for name in found]
    twice = {name for name, count in Counter(spelled).items() if count > 1}
    if twice & wanted:
        raise ConfigError(f"two names could both be {min(twice & wanted)!r}: rename one")
    return ["" if name in twice else name for name in spelled]
