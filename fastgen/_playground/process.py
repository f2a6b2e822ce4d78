"""A worker, as the page's process sees it."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from fastgen._playground.messages import Loaded, Recipe
from fastgen.errors import FastGenError


class Process:
    def __init__(self, recipe: Recipe) -> None:
        self.loaded: Loaded | None = None
        self._line, theirs = Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "fastgen._playground.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the command, which then ends this
            )
        self.send(recipe)

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def send(self, message: object) -> None:
        with suppress(OSError):  # `receive` tells of a death
            self._line.send(message)

    def receive(self, seconds: float) -> Any:
        """The next message, or None if it is not here in time. An error is raised."""
        try:
            message = self._line.recv() if self._line.poll(seconds) else None
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):  # it may still be printing the cause
                self._child.wait(5)
            self.kill()
            raise FastGenError(f"the engine's process {_fate(self._child.returncode)}") from None
        if isinstance(message, FastGenError):
            raise message
        return message

    def kill(self) -> None:
        if self.alive:
            with suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()

    def close(self) -> None:
        self.kill()
        self._line.close()


def _fate(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory: free some, or offload more"
    cause = signal.strsignal(-status) if status < 0 else f"status {status}"
    return f"ended ({cause}): see its output in the terminal"
