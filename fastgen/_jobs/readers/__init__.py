"""A job's input file, as a stream of records.

How a row reads depends only on what comes before its end, so rows added later never change it.
"""

from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import PurePath

from fastgen._jobs.readers import json_rows, parquet, stream, table
from fastgen._jobs.readers.record import MAX_ROW_BYTES, BadRow, Names, Record
from fastgen._jobs.readers.text import PIECE, Text
from fastgen.errors import ConfigError

__all__ = ["FORMATS", "MAX_ROW_BYTES", "Record", "read_records"]

FORMATS: tuple[str, ...] = ("jsonl", "json", "csv", "tsv", "parquet", "text")
_SUFFIXES = {f".{name}": name for name in FORMATS} | {
    ".ndjson": "jsonl",
    ".tab": "tsv",
    ".pq": "parquet",
    ".txt": "text",
}


def read_records(
    path: str,
    *,
    format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    wanted: Collection[str] = (),
) -> Iterator[Record]:
    """Yield each row of `path` ("-" is stdin). A fault of the whole file raises ConfigError.

    `wanted` names the fields that the caller looks for. They mark a table's header, and lend
    their spelling to names that differ only in case, spaces or what joins their words.
    """
    if format is not None and format not in FORMATS:
        raise ConfigError(f"--format must be one of {', '.join(FORMATS)}, not {format!r}")
    names = Names(wanted)
    label = "standard input" if path == "-" else path
    suffix = PurePath(path.lower().removesuffix(".gz")).suffix
    try:
        with stream.open_bytes(path) as source:
            kind = format or ("parquet" if source.is_parquet else _SUFFIXES.get(suffix))
            if source.is_parquet and kind != "parquet":
                raise ConfigError("this is a Parquet file: leave out --format")
            if delimiter is not None and kind not in (None, "csv", "tsv"):
                raise ConfigError(
                    f"--delimiter does not apply to {kind}: leave it out, or pass --format csv"
                )
            if kind == "parquet":
                if encoding is not None:
                    raise ConfigError("--encoding does not apply to parquet: leave it out")
                yield from parquet.records(source, names)
                return
            with closing(Text(source, encoding, label)) as text:
                if format is None:
                    kind = _recognise(text, kind or (None if delimiter is None else "csv"), names)
                if kind in ("csv", "tsv"):
                    yield from table.records(text, names, delimiter, tabs=kind == "tsv")
                elif kind == "text":
                    yield from _prompts(text)
                else:
                    yield from json_rows.records(text, names, array=kind == "json")
    except ConfigError as error:
        raise ConfigError(f"{label}: {error}") from None
    except OSError as error:
        raise ConfigError(f"cannot read {label}: {error.strerror or error}") from None


def _recognise(text: Text, named: str | None, names: Names) -> str:
    """The format, from the one that the file's name implies and from its first line."""
    if named in ("json", "jsonl"):
        return named
    first = text.peek(PIECE).lstrip()
    if named is None and (first.startswith(("{", "[")) or not first):
        return "jsonl"
    if json_rows.OPENING.match(first):
        seen = "jsonl"
    elif named in (None, "text") and table.is_header(first, names):
        seen = "csv"
    elif named is None:
        raise ConfigError(f"the format is not clear: pass --format ({', '.join(FORMATS)})")
    else:
        return named
    if named is not None:
        raise ConfigError(
            f"the name says {named}, but the first line looks like {seen}: "
            f"pass --format {seen} or --format {named}"
        )
    return seen


def _prompts(text: Text) -> Iterator[Record]:
    for number, line in text.lines():
        try:
            if (prompt := text.checked(line.removesuffix("\n"))).strip():
                yield Record(f"line {number}", {"prompt": prompt})
        except BadRow as error:
            yield Record(f"line {number}", {}, str(error))
