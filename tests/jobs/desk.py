"""A folder with an input, an output and the command that leads from one to the other."""

import json
import sys
import time
from dataclasses import dataclass

from fastgen._cli.main import main
from tests.distributed.launch import PATIENCE

USUAL = ("--threads=1", "--max-tokens=6", "--temperature=1")


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str


class Desk:
    def __init__(self, model, folder, capsys):
        self.model, self.folder, self._capsys = model, folder, capsys
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.ledger = folder / ".out.jsonl.ledger"
        self.manifest_path = folder / ".out.jsonl.manifest.json"
        self.flags = ()  # for every run

    def write(self, rows):
        """A row that is a string goes in as it is."""
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        self.input.write_text("".join(f"{line}\n" for line in lines))

    def arguments(self, *flags):
        files = self.model, self.input, "-o", self.output
        return list(map(str, ["batch", *files, *USUAL, *self.flags, *flags]))

    def command(self, *flags):
        return [sys.executable, "-m", "fastgen", *self.arguments(*flags)]

    def run(self, *flags):
        """In this process."""
        self._capsys.readouterr()
        return Outcome(main(self.arguments(*flags)), *self._capsys.readouterr())

    def answers(self, rows, *flags, status=0):
        self.write(rows)
        done = self.run("--overwrite", *flags)
        assert done.status == status, done.err
        return self.rows

    def undisturbed(self, *flags):
        """The bytes of a new job on the same input."""
        other = self.folder / "undisturbed.jsonl"
        done = self.run(*flags, "-o", other, "--overwrite")
        assert done.status in (0, 1), done.err
        return other.read_bytes()

    def refused(self, *flags):
        """The message of a run that must exit 2, and touch nothing."""
        before = self._files()
        done = self.run(*flags)
        assert (done.status, self._files()) == (2, before), done.err
        return done.err.splitlines()[-1]

    @property
    def rows(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    @property
    def manifest(self):
        return json.loads(self.manifest_path.read_text())

    @property
    def computed(self):
        return self.manifest["runs"][-1]["computed"]

    def wait_for(self, size, process):
        """Until the output has `size` bytes."""
        deadline = time.monotonic() + PATIENCE
        while not (self.output.exists() and self.output.stat().st_size >= size):
            assert time.monotonic() < deadline and process.poll() is None, process.stderr.read()
            time.sleep(0.005)

    def _files(self):
        files = (path for path in self.folder.iterdir() if path.is_file())
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def interrupt():
    raise KeyboardInterrupt


def nothing():
    pass


def prompts(count):
    return [{"prompt": f"row number {index}"} for index in range(count)]


def user(text):
    return {"role": "user", "content": text}
