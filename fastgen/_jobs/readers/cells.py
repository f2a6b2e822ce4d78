"""Cutting a table's text into rows of cells.

The `csv` module cannot do this job: it has one size limit for the whole process, and an unclosed
quote makes it swallow the rows that follow.
"""

import re
from collections.abc import Iterator

from fastgen._jobs.readers.record import MAX_ROW_BYTES, TOO_LARGE, BadRow
from fastgen._jobs.readers.text import PIECE, Text
from fastgen.errors import ConfigError

_QUOTE = "a quote is not closed where its cell ends: close it, and double each quote within a cell"


class Dialect:
    """How cells are written. With one column the delimiter is "\\n". `padded` allows ", "."""

    def __init__(self, delimiter: str, padded: bool = False) -> None:
        self.delimiter = delimiter
        mark, pad = re.escape(delimiter), " ?" if padded else ""
        bare = f'(?!")[^{mark}\n]*'
        if delimiter in "\t\n":  # these are often written with no quoting: "Go," she said
            bare += f'|"[^"{mark}\n]*"[ .:?!][^{mark}\n]*(?<!")'
        self._cell = re.compile(
            rf'(?:(?<={mark}){pad})?+(?:"((?:[^"]++|"")*+)" *|({bare}))({mark}|\Z)'
        )
        self._starts = (delimiter, "\n", *([delimiter + " "] if padded else []))

    def split(self, row: str) -> list[str] | None:
        """The cells, or None if the quotes are wrong."""
        cells, at = [], 0
        while cell := self._cell.match(row, at):
            cells.append(cell[2] if cell[1] is None else cell[1].replace('""', '"'))
            if not cell[3]:
                return cells
            at = cell.end()
        return None

    def scan(self, piece: str, quoted: bool, before: str) -> tuple[bool, str]:
        """Whether a quoted cell is open after `piece`, and the `before` of the next piece."""
        piece = before + piece
        closed = len(before) if before == '"' else -1  # just past the quote that last closed a cell
        at = len(before)
        while at := piece.find('"', at) + 1:
            if quoted:
                quoted, closed = False, at
            else:
                quoted = closed == at - 1 or piece.endswith(self._starts, 0, at - 1)
        return quoted, '"' if closed == len(piece) else piece[-2:]


def rows(text: Text, dialect: Dialect) -> Iterator[tuple[int, list[str] | BadRow]]:
    """Each row that is not blank, and the line that it begins on."""
    reread = 0
    while True:
        number, lines, size = text.number, [], 0
        quoted, before = False, "\n"
        while size <= MAX_ROW_BYTES and (line := text.read()):
            lines.append(line)
            size += len(line)
            quoted, before = dialect.scan(line, quoted, before)
            if not quoted:
                break
        if not lines:
            return
        row = "".join(lines).removesuffix("\n")
        if len(row) > MAX_ROW_BYTES or (quoted and size > MAX_ROW_BYTES):
            yield number, BadRow(TOO_LARGE)
            _skip(text, dialect, number, quoted, before)
        elif (cells := dialect.split(row)) is None:
            yield number, BadRow(_QUOTE)
            # The lines that the quote ran into are rows of their own.
            text.unread(lines[1:])
            reread += len(lines) - 1
            if reread > 4 * (number + len(lines)) + 10_000:  # or the time grows as the square
                raise ConfigError(f"on line {number} and many before it, {_QUOTE}")
        elif any(map(str.strip, cells)):
            try:
                true = text.checked(row)
            except BadRow as error:
                yield number, error
            else:
                if true is not row:
                    cells = dialect.split(true) or []
                if any(map(str.strip, cells)):
                    yield number, cells


def _skip(text: Text, dialect: Dialect, number: int, quoted: bool, before: str) -> None:
    """Pass over the rest of an overlong row, unless it is really many rows after a stray quote."""
    last = ""
    while (quoted or not before.endswith("\n")) and (last := text.read(PIECE)):
        was_quoted = quoted and before.endswith("\n")
        quoted, before = dialect.scan(last, quoted, before)
        if was_quoted and not quoted and last.endswith("\n") and not dialect.split('"' + last[:-1]):
            quoted = True
            break
    if quoted:
        raise ConfigError(f"in the row that begins on line {number}, {_QUOTE}")
