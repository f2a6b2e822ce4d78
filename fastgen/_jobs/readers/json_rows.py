"""JSON Lines, objects spread over lines, and a JSON array.

Rows are cut apart here and parsed one by one, so that a faulty or huge one costs only itself.
"""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from fastgen._jobs.readers.record import (
    MAX_ROW_BYTES,
    TOO_DEEP,
    BadRow,
    Names,
    Record,
    plain,
    shown,
)
from fastgen._jobs.readers.text import PIECE, Text
from fastgen.errors import ConfigError

OPENING = re.compile(r'(\[\s*)?\{\s*("[^"]*"\s*:|$)|\[\s*$')
_ARRAY = re.compile(r"\s*\[\s*(\{|$)")
_COMMENTS = ("//", "#", "```")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_TOKEN = re.compile(r'\\.?|["{}\[\],\n]')


def records(text: Text, names: Names, *, array: bool) -> Iterator[Record]:
    """The content decides between lines and an array. `array` settles what could be either."""
    first = _past_comments(text)
    if _ARRAY.match(first) or (array and first.lstrip().startswith("[")):
        for count, (number, row) in enumerate(_elements(text), 1):
            yield _record(f"row {count}", number, row, text, names)
        if array and _past_comments(text):
            raise ConfigError(
                f"more follows the JSON array, on line {text.number}: "
                "keep one array, or write one object a line"
            )
    for number, row in _objects(text):
        if array and row.strip() == "[":
            raise ConfigError(f"an array begins on line {number}: remove what comes before it")
        if not row.lstrip().startswith(_COMMENTS):
            yield _record(f"line {number}", number, row, text, names)


def _past_comments(text: Text) -> str:
    while (line := text.peek(PIECE)).lstrip().startswith(_COMMENTS) and len(line) < PIECE:
        text.read()
    return line


def _objects(text: Text) -> Iterator[tuple[int, str]]:
    """Each line, or the lines of an object that is spread over several."""
    held: list[str] = []
    start = depth = size = indent = 0
    for number, line in text.lines():
        body = line.lstrip()
        if not body and not held:
            continue
        # An object that is indented no further begins a new row, even if the last is unfinished.
        if depth and body.startswith("{") and len(line) - len(body) <= indent:
            if held:
                yield start, "".join(held)
            held, depth = [], 0
        if not depth:
            start, size, indent = number, 0, len(line) - len(body)
            if not body.startswith("{") or len(line) > MAX_ROW_BYTES:
                yield number, line
                continue
        bare = _STRING.sub("", line)
        depth = max(0, depth + bare.count("{") - bare.count("}"))
        if number == start and not bare.endswith("\n"):  # cut off within a string
            depth = 0
        if size <= MAX_ROW_BYTES:
            held.append(line)
            size += len(line)
            if not depth or size > MAX_ROW_BYTES:
                yield start, "".join(held)
                held = []
    if held:
        yield start, "".join(held)


def _elements(text: Text) -> Iterator[tuple[int, str]]:
    """Each element of an array, and the line that it begins on."""
    held: list[str] = []
    size = depth = 0
    quoted = False
    start = number = text.number
    piece = text.read(PIECE).partition("[")[2]
    while True:
        begin, carry = 0, ""
        for token in _TOKEN.finditer(piece):
            mark, at = token[0], token.start()
            if mark == "\\" and token.end() == len(piece):  # its other half is in the next piece
                piece, carry = piece[:-1], mark
            elif mark in '"\n':  # no string goes on past its line
                quoted = mark == '"' and not quoted
            elif quoted or mark[0] == "\\":
                continue
            elif mark in "{[":
                depth += 1
            elif depth > 1 or (depth and mark == ","):
                depth -= mark != ","
            else:
                closes = depth or mark == "}"
                row = "".join(held) + piece[begin : at + 1 if closes else at]
                if size <= MAX_ROW_BYTES and row.strip():
                    yield start if held else number, row
                if mark == "]" and not closes:
                    text.unread([piece[at + 1 :]])
                    return
                held, size, depth, begin = [], 0, 0, at + 1
        rest = piece[begin:]
        if size <= MAX_ROW_BYTES and (held or rest.strip()):
            start = start if held else number
            held.append(rest)
            size += len(rest)
            if size > MAX_ROW_BYTES:
                yield start, "".join(held)
                held = []
        number = text.number
        if not (piece := text.read(PIECE)):
            where = f"the row on line {start}" if size else "the JSON array"
            raise ConfigError(
                f"{where} never closes: the file is cut off, or lacks a quote or a bracket"
            )
        piece = carry + piece


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise BadRow(f"the key {shown(key)} is there twice: remove one")
        fields[key] = value
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_unique)


def _record(where: str, number: int, row: str, text: Text, names: Names) -> Record:
    try:
        value = _DECODER.decode(text.checked(row.removesuffix("\n")))
        if not isinstance(value, dict):
            raise BadRow('the row is not a JSON object: write it like {"prompt": "..."}')
        fields = {}
        for name, item in zip(names.spell(list(value)), value.values(), strict=True):
            # Python writes NaN for a table's empty cell, which is no fault in an unused field.
            unused = isinstance(item, float) and not math.isfinite(item) and not names.matters(name)
            fields[name] = None if unused else item
            try:
                plain(name)
                plain(fields[name])
            except BadRow as error:
                raise BadRow(f"in {shown(name)}, {error}") from None
        return Record(where, fields)
    except BadRow as error:
        cause = str(error)
    except json.JSONDecodeError as error:
        cause = (
            f"not valid JSON ({error.msg.removesuffix(' at')} near "
            f"{shown(error.doc[max(0, error.pos - 20) : error.pos + 20].strip())}"
            f", line {number + error.lineno - 1}): mend the row"
        )
    except RecursionError:
        cause = TOO_DEEP
    except ValueError:
        cause = "a number has too many digits: put it in quotes"
    return Record(where, {}, cause)
