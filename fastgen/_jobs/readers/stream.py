"""The bytes of a file or pipe, unpacked, and handed on as soon as they arrive."""

import io
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import IO, Any

from fastgen.errors import ConfigError

_CHUNK = 1 << 16
_GZIP = b"\x1f\x8b"
_ENOUGH = re.compile(rb"(?s)..[\n\r]|^[^\0]\n|^\x1f\x8b")
_FOREIGN = {
    rb"PK\x03\x04": "a workbook or a ZIP archive: save the sheet as CSV UTF-8, or unpack it",
    rb"\xd0\xcf\x11\xe0": "an Excel or Word document: save it as CSV UTF-8 or as plain text",
    rb"\x28\xb5\x2f\xfd|\xfd7zXZ|BZh[1-9]1AY&|7z\xbc\xaf": "not packed with gzip: unpack it",
    rb"\x1f\x8b": "gzipped twice: unpack it",
    rb"(?s).{257}ustar[\0 ][0 ][0\0]": "a tar archive: unpack it",
    rb"ARROW1\0|\xff\xff\xff\xff": "an Arrow file: save it as Parquet or JSON Lines",
    rb"%PDF-\d|\{\\rtf|\x89PNG|\xff\xd8\xff|\x80[\x04\x05]\x95|\x93NUMPY|SQLite format 3\0": (
        "not plain text: save the prompts as JSON Lines, CSV or plain text"
    ),
    rb"version https://git-lfs": "a Git LFS pointer: fetch the file with `git lfs pull`",
}


class Source(io.RawIOBase):
    """Chunks as a file that never waits to fill a read. `head` is how they begin."""

    def __init__(self, chunks: Iterator[bytes], file: IO[bytes] | None = None) -> None:
        self.file = file  # the same bytes, if they can be read out of order
        self.head = b""
        # Enough to know the kind of file by, unless a slow pipe has a whole line to give.
        for chunk in chunks:
            self.head += chunk
            if len(self.head) >= 512 or _ENOUGH.search(self.head):
                break
        self.is_parquet = re.match(rb"PAR1[\0-\x08\x15]", self.head) is not None
        self._chunks = chunks
        self._left = self.head

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        if size < 0:
            return self.readall()
        self._left = self._left or next(self._chunks, b"")
        part, self._left = self._left[:size], self._left[size:]
        return part


@contextmanager
def open_bytes(path: str) -> Iterator[Source]:
    if path == "-" and sys.stdin is None:
        raise ConfigError("it is closed: pipe the rows in, or name a file")
    file: Any
    with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
        whole = file.seekable() and file.tell() == 0
        source = Source(_chunks(file.read1), file if whole else None)
        if source.head.startswith(_GZIP):
            source = Source(_gunzip(_chunks(source.read)))
        for magic, what in _FOREIGN.items():
            if re.match(magic, source.head):
                raise ConfigError(f"this is {what}")
        yield source


def _chunks(read: Callable[[int], bytes]) -> Iterator[bytes]:
    return iter(lambda: read(_CHUNK), b"")


def _gunzip(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Unpack one gzip member after another, a bounded amount at a time."""
    member = zlib.decompressobj(wbits=31)
    for data in chunks:
        while True:
            if member.eof:
                if not (data := data.lstrip(b"\0")):  # padding
                    break
                member = zlib.decompressobj(wbits=31)
            try:
                out = member.decompress(data, _CHUNK)
            except zlib.error:
                raise ConfigError("the gzip data is damaged: fetch or pack it again") from None
            data = member.unused_data if member.eof else member.unconsumed_tail
            if out:
                yield out
            elif not data:
                break
    if not member.eof:
        raise ConfigError("the gzip data is cut off: fetch or pack it again")
