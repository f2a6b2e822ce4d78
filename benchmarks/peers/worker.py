"""An engine in a process of its own, which is stopped whenever it has not been asked to work."""

import importlib
import multiprocessing
import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.peers.weights import Model

MODULES = {
    "fastgen": "with_fastgen",
    "llama.cpp": "with_llama_cpp",
    "openvino": "with_openvino",
    "transformers": "with_transformers",
}


def parse_engine(label: str) -> tuple[str, dict[str, str]]:
    """Splits `name` or `name:setting=value,...`."""
    name, _, rest = label.partition(":")
    if name not in MODULES:
        raise ValueError(f"no engine is called {name!r}: choose from {', '.join(MODULES)}")
    pairs = [item.partition("=") for item in rest.split(",") if item]
    return name, {key: value for key, _, value in pairs}


class Worker:
    def __init__(self, label: str, model: Model, threads: int) -> None:
        self.label = label
        self.name, self.overrides = parse_engine(label)
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self.name, model, threads))
        self._process.start()
        theirs.close()

    def call(self, method: str, *args: object) -> Any:
        """A thread pool may spin after its work ends, and a stopped one takes no core."""
        assert (pid := self._process.pid) is not None
        try:
            os.kill(pid, signal.SIGCONT)
            self._pipe.send((method, args))
            result = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(3)
            status = self._process.exitcode or 0
            cause = signal.strsignal(-status) if status < 0 else "its error is above"
            raise SystemExit(f"{self.label} failed: {cause}") from None
        os.kill(pid, signal.SIGSTOP)
        return result

    def close(self) -> None:
        if self._process.is_alive() and self._process.pid:
            os.kill(self._process.pid, signal.SIGCONT)
        self._pipe.close()
        self._process.join(3)
        self._process.kill()
        self._process.join()


def _serve(pipe: Connection, name: str, model: Model, threads: int) -> None:
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "USE_HUB_KERNELS": "NO"}
    # OpenVINO reports each import of itself, unless importing this module fails.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    engine = importlib.import_module(f"{__package__}.{MODULES[name]}").Adapter(model, threads)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            method, args = pipe.recv()
            pipe.send(getattr(engine, method)(*args))
