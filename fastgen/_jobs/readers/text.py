"""The bytes of a file or a pipe, unpacked, as numbered lines."""

import codecs
import gzip
import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from typing import Any

from fastgen.errors import ConfigError

MAX_ROW_BYTES, PIECE, HEAD = 16 << 20, 1 << 16, 4 << 20
_PACKED = rb"PK\x03\x04|\xd0\xcf\x11\xe0|\(\xb5/\xfd|\xfd7zXZ|BZh\d1AY|%PDF-|version https://git"
_MARKS = codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE, codecs.BOM_UTF8, codecs.BOM_LE, codecs.BOM_BE
SURROGATE = re.compile("[\ud800-\udfff]")  # what "surrogateescape" makes of an invalid byte
# UTF-16 without a mark can be valid UTF-8, with a NUL beside each line break and ASCII character.
_WIDE = re.compile("^.?\0|\0\n")
_NAME_IT = "pass the file's own --encoding, such as cp1252, cp1250 or utf-16-le"
Lines = Iterator[tuple[int, str]]


def opened(path: str, stack: ExitStack) -> io.BufferedReader:
    """Its `peek` shows the first `HEAD` bytes, or as many as a pipe has had."""
    if path == "-" and sys.stdin is None:
        raise ConfigError("it is closed: pipe the rows in, or name a file")
    raw: Any = io.FileIO(sys.stdin.fileno(), closefd=False) if path == "-" else io.FileIO(path)
    if (stream := io.BufferedReader(stack.enter_context(raw), HEAD)).peek()[:2] == b"\x1f\x8b":
        stream = io.BufferedReader(gzip.GzipFile(fileobj=stream), HEAD)
    if re.match(_PACKED, stream.peek()):
        raise ConfigError("not text: unpack it, save the sheet as CSV, or run `git lfs pull`")
    return stream


def pieces(stream: io.BufferedReader, encoding: str | None) -> Lines:
    """Each line and its number, a long one in several pieces."""
    mark = next(filter(stream.peek().startswith, _MARKS), b"")
    encoding = encoding or json.detect_encoding(mark)  # without a mark, UTF-8
    try:
        file, number = io.TextIOWrapper(stream, encoding, "surrogateescape"), 1
        if mark.decode(encoding, "replace") not in ("", "\ufeff"):
            raise ConfigError(f"its byte-order mark is not that of {encoding}: drop --encoding")
        while (piece := file.readline(PIECE)) not in ("", "\x1a"):  # DOS tools end with Ctrl-Z
            _check_decoded(piece, number, encoding)
            yield number, piece.removeprefix("\ufeff")  # joined files have marks further down
            number += piece.endswith("\n")
    except (LookupError, UnicodeError):
        raise ConfigError(f"it cannot be read as {encoding!r}: pass its true --encoding") from None


def _check_decoded(piece: str, number: int, encoding: str) -> None:
    """One invalid byte puts the whole file in doubt, since other lines may be valid by chance."""
    if not piece.isascii() and (invalid := SURROGATE.search(piece)):
        byte = ord(invalid[0]) & 0xFF
    elif number <= 2 and _WIDE.search(piece):
        byte = 0
    else:
        return
    name = encoding.removesuffix("-sig")
    raise ConfigError(
        f"line {number} has the byte {byte:#04x}, which is not {name} text: mend it, or {_NAME_IT}"
    )


def peek(pieces: Lines, skip: tuple[str, ...] = ()) -> tuple[str, Lines]:
    """The first piece that is not blank and does not begin with `skip`, and all from it on."""
    for number, piece in pieces:
        if piece.strip() and not piece.lstrip().startswith(skip):
            return piece, chain([(number, piece)], pieces)
    return "", pieces


def lines(pieces: Lines) -> Lines:
    """Whole lines. An overlong one is cut, but stays too long for `fault`."""
    for number, piece in pieces:
        parts = [piece]
        while not piece.endswith("\n") and (piece := next(pieces, (0, ""))[1]):
            parts += [piece] if len(parts) <= MAX_ROW_BYTES // PIECE + 1 else []
        yield number, "".join(parts)


def fault(row: str) -> str | None:
    if len(row.removesuffix("\n").encode(errors="replace")) > MAX_ROW_BYTES:
        return "the row is over 16 MiB: shorten it, or split it into several"
    if "\0" in row:
        return "byte 0x00 is not text: remove it, or pass the file's --encoding"
    return None
