"""A request's constraint as llguidance's grammar, a JSON text. Nothing is compiled here."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from fastgen._base.checks import brief
from fastgen._text.gbnf.lark import to_lark
from fastgen.config import GenArgs
from fastgen.errors import RequestError

# With free white space, a weak model pads without end, and hardly any token is forced.
_COMPACT = {"whitespace_flexible": False}
# llguidance's time grows with the square of each of these.
MAX_PATTERN, MAX_PROPERTIES, MAX_RULES = 4096, 1000, 1000
_EXACT = 2**53  # it holds numbers as doubles


@dataclass(frozen=True)
class Grammar:
    source: str  # llguidance's JSON
    # For an answer that has reasoning or calls too: the grammar of its text alone, or free text.
    text: "Grammar | Literal['free'] | None" = None


def of_settings(args: GenArgs) -> Grammar | None:
    """For checked `args`. None if they have no constraint."""
    if isinstance(args.json_schema, str):
        return _of_schema_text(args.json_schema)
    if args.regex is not None:
        return _of_regex(args.regex)
    if args.choices is not None:
        return _of_choices(tuple(args.choices))
    return None if args.grammar is None else _of_rules(args.grammar)


def of_schema(schema: dict[str, Any], **options: Any) -> Grammar:
    """`options` are llguidance's, such as `item_separator`."""
    if (own := schema.get("x-guidance", {})) not in ({}, _COMPACT, {"whitespace_flexible": True}):
        raise RequestError(f"x-guidance is {brief(own)}: give only whitespace_flexible")
    _check_schema(schema)
    schema = schema | {"x-guidance": _COMPACT | options | own}
    return Grammar(json.dumps({"grammars": [{"json_schema": schema}]}))


def composed(rules: str, **parts: Grammar) -> Grammar:
    """Lark's `rules`, in which `@name` stands for the grammar that is given under that name."""
    grammars = [{"lark_grammar": rules}]
    for name, part in parts.items():
        first, *others = json.loads(part.source)["grammars"]
        grammars += [first | {"name": name}, *others]
    return Grammar(json.dumps({"grammars": grammars}))


def literal(text: str) -> str:
    """In Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


@lru_cache(maxsize=32)
def _of_schema_text(text: str) -> Grammar:
    return of_schema(json.loads(text))


@lru_cache(maxsize=32)
def _of_regex(pattern: str) -> Grammar:
    from llguidance import regex_to_lark

    _check_length("regex", pattern)
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise RequestError("regex ends in a lone backslash: double it, or drop it")
    return composed(f"start: /{regex_to_lark(pattern, use_ascii='d')}/")


@lru_cache(maxsize=32)
def _of_choices(choices: tuple[str, ...]) -> Grammar:
    _check_length("a choice", max(choices, key=len))
    return composed(f"start: CHOICE\nCHOICE: {' | '.join(map(literal, choices))}")


@lru_cache(maxsize=32)
def _of_rules(text: str) -> Grammar:
    _check_length("a line of the grammar", max(lines := text.splitlines(), key=len))
    if sum(bool(line.strip()) for line in lines) > MAX_RULES:
        raise RequestError(f"the grammar has over {MAX_RULES:,} lines: shorten it")
    is_gbnf = re.search(r"(?m)^[ \t]*[\w-]+\s*::=", text)
    return composed(to_lark(text) if is_gbnf else text)


def _check_length(what: str, text: str) -> None:
    if len(text) > MAX_PATTERN:
        raise RequestError(f"{what} has {len(text):,} characters: give up to {MAX_PATTERN:,}")


def _check_schema(schema: dict[str, Any]) -> None:
    """Refuses what llguidance would take too long over, or would get wrong in silence."""
    left: list[tuple[str, Any, bool]] = [("", schema, False)]  # the last: whether it is spelt out
    while left:
        key, value, spelt = left.pop()
        if isinstance(value, dict):
            if key == "properties" and len(value) > MAX_PROPERTIES:
                raise RequestError(
                    f"the schema has over {MAX_PROPERTIES:,} properties in one object: nest them"
                )
            if (
                value.get("exclusiveMaximum") == 0
                and value.get("type") != "integer"
                and type(value["exclusiveMaximum"]) is not bool
            ):
                raise RequestError(
                    "an exclusiveMaximum of 0 would admit -0: give a maximum below 0"
                )
            names = key in ("properties", "$defs", "definitions")
            left += [
                (k, v, spelt or (not names and k in ("const", "enum"))) for k, v in value.items()
            ]
        elif isinstance(value, list):
            left += [(key, item, spelt) for item in value]
        elif isinstance(value, str):
            if spelt or key == "pattern":
                _check_length(f"a {key} in the schema", value)
        elif isinstance(value, int | float) and abs(value) > _EXACT:
            inward = (
                ("minimum", "exclusiveMinimum") if value > 0 else ("maximum", "exclusiveMaximum")
            )
            if spelt or key in inward:
                raise RequestError(f"{key} has {brief(value)}, which is past 2^53: use a string")
