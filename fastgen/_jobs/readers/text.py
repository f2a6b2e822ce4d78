"""Bytes as numbered lines of text, in whatever encoding they were saved."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from typing import Any, cast

from fastgen._jobs.readers.record import MAX_ROW_BYTES, SURROGATE, TOO_LARGE, BadRow, shown
from fastgen._jobs.readers.stream import Source
from fastgen.errors import ConfigError

log = logging.getLogger("fastgen")

PIECE = 1 << 16
_MARKS = {  # UTF-32's mark begins with UTF-16's
    name: "\ufeff".encode(name)
    for name in ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
}
_UNMARKED = {  # text that begins with two ASCII characters
    "utf-32-le": rb"([\t-~]\0\0\0){2}",
    "utf-32-be": rb"(\0\0\0[\t-~]){2}",
    "utf-16-le": rb"([\t-~]\0){2}",
    "utf-16-be": rb"(\0[\t-~]){2}",
}
# Other code pages, and stray bytes, seldom look like this when read as Windows-1252.
_WESTERN = re.compile(
    "[\0-\x7fÀ-ÏÑ-ÖØ-Üß-ïñ-öø-üœŒ€£¥¢§©®™°±²³µ·×÷¼½¾ªº¡¿«»„“”‘’´–—…•\xa0\xad]*",
)
_FOREIGN = re.compile("[À-ÿ]{4}|[a-z][À-ÖØ-Þ¡¿£¥]|[³¼½¾±][a-z]|[^\0-\x7f]{6}|â€|[ÂÃ]$")


def _escape(error: Any) -> tuple[str, int]:
    """Like "surrogateescape", but for any byte, so that UTF-16 too can go on after a fault."""
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error("fastgen.escape", _escape)


def _has_wide_line_ends(head: bytes) -> bool:
    """A NUL beside one line end of many is a stray. In UTF-16, some letters hold a "\\n" too."""
    wide, ends = len(re.findall(rb"\0\n|\n\0", head)), head.count(b"\n")
    return wide > 0 and (wide >= ends or wide >= max(2, ends / 4))


def _encoding(head: bytes, asked: str | None) -> str | None:
    """The encoding, or None if the file does not say."""
    marked = next((name for name, mark in _MARKS.items() if head.startswith(mark)), None)
    found = marked or next((name for name in _UNMARKED if re.match(_UNMARKED[name], head)), None)
    if asked is None:
        if found is None and _has_wide_line_ends(head):
            raise ConfigError(
                "this may be UTF-16 with no byte-order mark: "
                "pass --encoding utf-16-le, utf-16-be or utf-8"
            )
        return found
    try:
        name = codecs.lookup(asked).name.removesuffix("-sig")
        b"\xff\n".decode(name, "fastgen.escape")  # refuses codecs that are not for files of text
    except (LookupError, ValueError):
        raise ConfigError(f"--encoding {asked!r} is not known: try utf-8 or cp1252") from None
    if name in ("utf-16", "utf-32"):
        if found is None and head:
            raise ConfigError(f"the byte order is not marked: pass --encoding {name}-le or -be")
        name = found if found and found.startswith(name) else f"{name}-le"
    if marked and marked != name:
        raise ConfigError(f"the byte-order mark says {marked}, not {asked}: leave out --encoding")
    return name


class Text:
    """Lines that end in "\\n", whatever the file's do. Bad bytes wait in them for `checked`."""

    def __init__(self, source: Source, encoding: str | None, label: str) -> None:
        known = _encoding(source.head, encoding)
        self._name = known or "utf-8"
        self._file = io.TextIOWrapper(cast(Any, source), self._name, "fastgen.escape")
        self._label = label
        self._may_be_western = known is None
        self._is_western = False
        self._again: list[str] = []
        self._fresh = True  # at the start of a line
        self.number = 1  # of the line that the next read begins in

    def close(self) -> None:
        self._file.close()

    def read(self, limit: int = MAX_ROW_BYTES + 1) -> str:
        """The rest of the line, or about `limit` characters of it. Empty at the end of the file."""
        piece = self._again.pop() if self._again else self._next(limit)
        if len(piece) < limit and piece and not piece.endswith("\n"):
            piece += self.read(limit - len(piece))
        else:
            self.number += piece.endswith("\n")
        return piece

    def _next(self, limit: int) -> str:
        try:
            piece = self._file.readline(limit)
        except UnicodeError as error:
            raise ConfigError(f"this is not {self._name} ({error}): check --encoding") from None
        fresh, self._fresh = self._fresh, piece.endswith("\n")
        if not fresh:
            return piece
        # Files joined with `cat` have marks further down, and DOS tools end a file with Ctrl-Z.
        return "" if piece == "\x1a" else piece.lstrip("\ufeff")

    def unread(self, pieces: list[str]) -> None:
        self._again += filter(None, reversed(pieces))
        self.number -= sum(piece.endswith("\n") for piece in pieces)

    def peek(self, limit: int) -> str:
        """Pass over blank lines, and show how the next one begins."""
        while (piece := self.read(limit)).isspace():
            pass
        self.unread([piece])
        return piece

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line and its number. An overlong one is cut, but stays too long for `checked`."""
        while True:
            number, line = self.number, self.read()
            if not line:
                return
            yield number, line
            while len(line) > MAX_ROW_BYTES and self.number == number and self.read(PIECE):
                pass

    def checked(self, row: str) -> str:
        """A whole row's true text. Raises BadRow if it is too large or cannot be decoded."""
        if len(row) > MAX_ROW_BYTES // 4 and len(row.encode(errors="replace")) > MAX_ROW_BYTES:
            raise BadRow(TOO_LARGE)
        if "\0" in row:
            raise BadRow("the row holds a NUL byte: remove it, or pass the file's --encoding")
        if row.isascii():
            return row
        bad = SURROGATE.search(row)
        if bad and self._may_be_western and (western := self._western(row)):
            return western
        if bad:
            raise BadRow(
                f"byte 0x{ord(bad[0]) & 0xFF:02x} is not valid {self._name}: "
                "mend the row, or pass the file's --encoding, such as cp1252"
            )
        self._may_be_western = self._is_western  # a file that has shown real UTF-8 is UTF-8
        return row

    def _western(self, row: str) -> str | None:
        """The row as Windows-1252, if it makes sense so."""
        western = row.encode(errors="surrogateescape").decode("cp1252", "replace")
        if "\ufffd" in western:
            return None
        has_utf8 = not SURROGATE.sub("", row).isascii()
        if (
            has_utf8
            or _FOREIGN.search(western)
            or not (self._is_western or _WESTERN.fullmatch(western))
        ):
            self._may_be_western = self._is_western
            return None
        if not self._is_western:
            self._is_western = True
            at = next(index for index, char in enumerate(western) if not char.isascii())
            log.warning(
                "%s is not UTF-8, and is read as Windows-1252: if %s is wrong, pass --encoding",
                self._label,
                shown(western[max(0, at - 20) : at + 40]),
            )
        return western
