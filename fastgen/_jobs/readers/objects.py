"""Rows whose values have types: JSON Lines, a JSON array, pretty-printed objects, and Parquet."""

import io
import json
import math
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import chain
from typing import Any

from fastgen._jobs.names import DEMANDS
from fastgen._jobs.readers import text
from fastgen._jobs.readers.record import Record, spell
from fastgen.errors import ConfigError

OPENING = re.compile(r'(\[\s*)?\{\s*("[^"]*"\s*:|$)|\[\s*$')
_SCALARS = (int, float, bool, type(None))
_COMMENTS = ("//", "#", "```")
_BETWEEN = re.compile(r"([\s,]+|(//|#|```).*\n)*+")


def of_json(pieces: text.Lines, wanted: frozenset[str], array: bool) -> Iterator[Record]:
    """The content decides between the layouts. `array` settles what could be either."""
    first, pieces = text.peek(pieces, _COMMENTS)
    array = bool(re.match(r"\s*\[" if array else r"\s*\[\s*(\{|$)", first))
    rows = _values(pieces, array) if array or first.strip() == "{" else text.lines(pieces)
    for count, (number, row) in enumerate(rows, 1):
        where = f"row {count}" if array else f"line {number}"
        try:
            if cause := text.fault(row):
                yield Record(where, {}, cause)
            elif row.strip() and not row.lstrip().startswith(_COMMENTS):
                if not isinstance(value := json.loads(row, object_pairs_hook=_unique), dict):
                    raise ConfigError('the row is not a JSON object: write {"prompt": "..."}')
                cells = zip(spell(tuple(value), wanted), value.values(), strict=True)
                yield _record(where, cells, wanted)
        except ConfigError as error:
            yield Record(where, {}, str(error))
        except (ValueError, RecursionError) as error:
            yield Record(where, {}, f"not valid JSON ({error}): mend the row")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ConfigError("a key is there twice: remove one")
    return fields


def _values(pieces: text.Lines, array: bool) -> text.Lines:
    """The text of each value, and the line that it begins on."""
    scan = json.JSONDecoder(strict=False, parse_int=str).raw_decode  # a faulty value has an end too
    number, held = next(pieces)
    at = held.index("[") + 1 if array else 0
    while not held.startswith("]", start := next(_BETWEEN.finditer(held, at)).end()):
        number += held.count("\n", at, start)
        try:
            at = scan(held, start)[1]
            yield number, held[start:at]
            number += held.count("\n", start, at)
        except (json.JSONDecodeError, RecursionError):
            held, at, tried = held[start:], 0, len(held) - start
            for _, piece in pieces if tried <= text.MAX_ROW_BYTES else ():
                held += piece  # a long value waits until it doubles, or the time is quadratic
                if len(held) > max(2 * tried, text.PIECE) or (tried < text.PIECE and "}" in piece):
                    break
            if not array and held in ("", "```"):
                return
            if len(held) == tried:
                cause = f"line {number} is cut off, not valid JSON or over 16 MiB"
                raise ConfigError(f"{cause}: mend it, or write one object a line") from None
    rest = ((number, line) for line in held[start + 1 :].split("\n"))
    if text.peek(chain(rest, pieces), _COMMENTS)[0]:
        raise ConfigError("more follows the JSON array: keep one, or write one object a line")


def of_parquet(stream: io.BufferedReader, wanted: frozenset[str]) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ConfigError("Parquet needs pyarrow: pip install 'fastgen-llm[parquet]'") from None
    options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
    # The index is at the end, which a pipe cannot skip to.
    seekable = isinstance(stream.raw, io.FileIO) and stream.seekable()
    source = stream.raw if seekable else io.BytesIO(stream.read())
    try:
        file = pyarrow.parquet.ParquetFile(source, **options)
        names = spell(tuple(file.schema_arrow.names), wanted)
        batches = file.iter_batches(batch_size=32, use_threads=False)
        rows = (cells for batch in batches for cells in zip(*batch.columns, strict=True))
        for number, cells in enumerate(rows, 1):
            record = _record(f"row {number}", zip(names, cells, strict=True), wanted)
            cause = text.fault(json.dumps(record.fields, ensure_ascii=False))
            yield Record(record.where, {}, cause) if cause else record._replace(padded=True)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        cause = f"this is not Parquet, or is damaged or cut off ({str(error)[:60]!r})"
        raise ConfigError(f"{cause}: fetch or write it again") from None


def _record(where: str, cells: Iterable[tuple[str, Any]], wanted: frozenset[str]) -> Record:
    fields = {}
    for name, value in cells:
        try:
            value = value.as_py() if hasattr(value, "as_py") else value
            fields[plain(name)] = plain(value)
        except (ValueError, OverflowError, KeyError) as error:
            is_gap = isinstance(value, float) and name in DEMANDS  # as pandas writes no value
            if (name in wanted and not is_gap) or not wanted or text.SURROGATE.search(name):
                return Record(where, {}, f"in {name!r:.60}, {error}: mend or remove the value")
            fields[name] = None  # an image, say, or NaN for an empty cell, beside the prompt
    return Record(where, fields)


def plain(value: Any, depth: int = 0) -> Any:
    """`value` as strict JSON in UTF-8 can hold it, or a ValueError."""
    if depth > 64:
        raise ValueError("it is nested over 64 levels deep")
    if (kind := type(value)) is float and not math.isfinite(value):
        raise ValueError(f"{value} is not a finite number")
    if kind in _SCALARS or (kind is str and value.isascii()):
        return value
    if isinstance(value, list) and not (value and isinstance(value[0], tuple)):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, dict | list):  # pyarrow gives a map as a list of pairs
        return {str(plain(key)): plain(item, depth + 1) for key, item in dict(value).items()}
    if isinstance(value, Decimal) and value in (int(value), Decimal(repr(float(value)))):
        return int(value) if value == int(value) else float(value)
    if hasattr(value, "isoformat"):  # a date or a time
        return value.isoformat()
    return (value if isinstance(value, bytes) else str(value).encode()).decode()
