"""Every finished line, in a database that takes them in any order and survives a crash.

A line is committed here before it goes to the output. So the output can always be built again, and
a line in it that the ledger does not know is someone else's. Once a job is complete the ledger
keeps only digests, and takes the lines back from the output if the job is run again.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from fastgen._jobs.lines import digest, sample_of
from fastgen.errors import ConfigError

APPLICATION, VERSION = 0x66617374, 1
ERROR = -1  # in place of a sample. An error is not finished work: each run tries the row again.
_SCHEMA = f"""
BEGIN;
PRAGMA application_id = {APPLICATION};
PRAGMA user_version = {VERSION};
CREATE TABLE lines (
    position INTEGER, sample INTEGER, digest BLOB, row_digest BLOB, line BLOB,
    UNIQUE (position, sample, digest)
);
COMMIT;
"""


class Ledger:
    """Writes nothing before `begin`."""

    def __init__(self, path: Path) -> None:
        self._path, self.last = path, -1  # the last position that earlier runs finished work for
        self._db = sqlite3.connect(path if path.exists() else "")
        try:
            marks = [self._one(f"PRAGMA {name}") for name in ("application_id", "user_version")]
            self.absent = not self._one("PRAGMA page_count")
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_NOTADB:
                raise
            marks, self.absent = [], False
        if self.absent:
            self._connect("")  # a nameless file, until `begin`
        elif marks != [APPLICATION, VERSION]:
            self.close()
            raise ConfigError(f"{path} is not from this version of fastgen: move it, or change -o")
        self.last = self._one("SELECT coalesce(max(position), -1) FROM lines WHERE sample >= 0")

    def knows(self, output: Iterable[bytes]) -> bool:
        return all(key is not None for key, _ in self._matched(output))

    def rebuild(self, output: Iterable[bytes], sealed: int) -> None:
        """In place of an absent ledger. Lines after the first `sealed` are no finished work."""
        position = -1
        for index, line in enumerate(output):
            first, sample = sample_of(line) if index < sealed else (True, None)
            position += first
            self.add(position, ERROR if sample is None else sample, b"", line)
            self.last = self.last if sample is None else position

    def adopt(self, position: int, row_digest: bytes) -> None:
        """Completes `rebuild`, since a line does not tell what its row was."""
        query = "UPDATE lines SET row_digest = ? WHERE position = ?"
        self._db.execute(query, (row_digest, position))

    def begin(self, output: Iterable[bytes] | None) -> None:
        """Takes back the lines of `output`. None forgets everything."""
        if output is None:
            self.close()
            for path in (self._path, Path(f"{self._path}-journal")):
                path.unlink(missing_ok=True)
            self._connect(self._path)
            self.last = -1
            return
        restore = "UPDATE lines SET line = ?2 WHERE rowid = ?1 AND line IS NULL"
        self._db.executemany(restore, self._matched(output))
        self._db.execute("DELETE FROM lines WHERE line IS NULL AND sample >= 0")
        self.commit()
        if self.absent:
            with closing(self._db) as rebuilt:
                self._db = sqlite3.connect(self._path)
                rebuilt.backup(self._db)

    def finished(self, position: int) -> dict[int, bytes]:
        """For each sample that an earlier run finished, the digest that its row had."""
        if position > self.last:
            return {}
        query = "SELECT sample, row_digest FROM lines WHERE position = ? AND sample >= 0"
        return dict(self._db.execute(query, (position,)))

    def add(self, position: int, sample: int, row_digest: bytes, line: bytes) -> None:
        values = position, sample, digest(line), row_digest, line
        self._db.execute("INSERT OR REPLACE INTO lines VALUES (?, ?, ?, ?, ?)", values)

    def lines(self, position: int, samples: range) -> Iterator[bytes]:
        query = (
            "SELECT line FROM lines WHERE position = ? AND sample BETWEEN ? AND ? ORDER BY sample"
        )
        return (line for (line,) in self._db.execute(query, (position, samples[0], samples[-1])))

    def error_line(self, position: int, line_digest: bytes) -> bytes:
        query = "SELECT line FROM lines WHERE position = ? AND sample = ? AND digest = ?"
        return self._db.execute(query, (position, ERROR, line_digest)).fetchone()[0]

    def commit(self) -> None:
        self._db.commit()

    def shrink(self) -> None:
        """For when the output is whole, and on disk."""
        self._db.executescript("UPDATE lines SET line = NULL; VACUUM")

    def close(self) -> None:
        self._db.close()

    def _connect(self, path: Path | str) -> None:
        self.close()
        self._db = sqlite3.connect(path)
        self._db.executescript(_SCHEMA)

    def _one(self, query: str) -> int:
        return self._db.execute(query).fetchone()[0]

    def _matched(self, output: Iterable[bytes]) -> Iterator[tuple[int | None, bytes]]:
        """Each line with its key. The output has some of the ledger's lines, in the same order."""
        known = self._db.execute("SELECT rowid, digest FROM lines ORDER BY position, sample")
        for line in output:
            wanted = digest(line)
            yield next((key for key, found in known if found == wanted), None), line
        known.close()
