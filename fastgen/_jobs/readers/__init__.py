"""A job's input file, as a stream of records. Each row is handed on as soon as it arrives."""

import gzip
import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import PurePath

from fastgen._jobs.readers import objects, table, text
from fastgen._jobs.readers.record import Record
from fastgen.errors import ConfigError

FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "text")
QUOTINGS = ("csv", "none")
_ALIASES = {"ndjson": "jsonl", "tab": "tsv", "pq": "parquet", "txt": "text"}


def read_records(
    path: str,
    *,
    format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    quoting: str | None = None,
    wanted: Collection[str] = (),
) -> Iterator[Record]:
    """Yields each row of `path` ("-" is stdin), with names spelled as in `wanted`."""
    names, label = frozenset(wanted), "standard input" if path == "-" else path
    suffix = PurePath(path.lower().removesuffix(".gz")).suffix[1:]
    try:
        with ExitStack() as stack:
            stream = text.opened(path, stack)
            if re.match(rb"PAR1[\0-\x08\x15]", stream.peek()) or "parquet" in (format, suffix):
                if encoding or delimiter or quoting or format not in (None, "parquet"):
                    raise ConfigError(
                        "this is Parquet: drop --format, --encoding, --delimiter and --quoting"
                    )
                yield from objects.of_parquet(stream, names)
                return
            first, pieces = text.peek(text.pieces(stream, encoding))
            named = suffix if suffix in FORMATS else _ALIASES.get(suffix, delimiter and "csv")
            if (kind := format or _recognise(first.lstrip(), named, names)) in ("csv", "tsv"):
                yield from table.records(
                    text.lines(pieces), names, delimiter, kind == "tsv", quoting
                )
            elif delimiter is not None or quoting:
                flag = "--quoting" if quoting else "--delimiter"
                raise ConfigError(f"{flag} does not apply to {kind}: pass --format csv")
            elif kind == "text":
                for number, line in text.lines(pieces):
                    if (cause := text.fault(line)) or line.strip():
                        fields = {} if cause else {"prompt": line.removesuffix("\n")}
                        yield Record(f"line {number}", fields, cause)
            else:
                yield from objects.of_json(pieces, names, kind == "json")
    except ConfigError as error:
        raise ConfigError(f"{label}: {error}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise ConfigError(f"{label}: the gzip data is damaged or cut off: fetch it again") from None
    except OSError as error:
        raise ConfigError(f"cannot read {label}: {error.strerror or error}") from None


def _recognise(first: str, named: str | None, wanted: frozenset[str]) -> str:
    """The format, from the one that the file's name implies and from its first line."""
    if named in ("json", "jsonl") or (named is None and first[:1] in "{["):
        return named or "jsonl"
    seen = "csv" if named in (None, "text") and table.is_header(first, wanted) else None
    seen = "jsonl" if objects.OPENING.match(first) else seen
    if len(kinds := [kind for kind in (seen, named) if kind]) != 1:
        raise ConfigError(f"the format is not clear: pass --format {' or '.join(kinds or FORMATS)}")
    return kinds[0]
