"""CUDA graphs that share one memory pool."""

import atexit
import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from fastgen._backends.base import Graph


class Graphs:
    """Sharing a pool is safe here: replays never overlap, and no tensor in it outlives a step."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        # NCCL waits for every graph that holds a collective before it lets a process group go, so
        # `close` in the back end, or the exit hook below, must come first.
        self._finalizer = weakref.finalize(self, _reset, self._graphs)
        atexit.register(self._finalizer)  # hooks run last in, first out

    def warm_up(self, step: Callable[[], None]) -> None:
        """Compiles kernels, connects NCCL and gives cuBLAS its workspace for the capture's stream.

        None of that may happen during a capture.
        """
        current = torch.cuda.current_stream()
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            step()
        current.wait_stream(self._stream)

    def capture(self, step: Callable[[], None]) -> Graph:
        # Kept even if the capture is interrupted: dropping a graph may free the pool, and the
        # cuBLAS workspace of its stream, which the other graphs use.
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        # NCCL's watchdog thread queries events, which the default mode would count as an error.
        capture = torch.cuda.graph(graph, self._pool, self._stream, "thread_local")
        # If a capture fails, torch leaves its stream current. The outer context puts ours back.
        with torch.cuda.stream(torch.cuda.current_stream()), _no_garbage_collection(), capture:
            step()
        return graph

    def forget(self) -> None:
        """Destroys all graphs at once, with their pool and their hold on NCCL. No rank waits."""
        _reset(self._graphs)
        # torch refuses a pool whose last graph is gone. The stream stays: each new one would cost
        # another cuBLAS workspace.
        self._pool = torch.cuda.graph_pool_handle()

    def close(self) -> None:
        self._finalizer()
        atexit.unregister(self._finalizer)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Collecting an abandoned generator destroys its graphs, which would void a capture."""
    enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if enabled:
            gc.enable()


def _reset(graphs: list[torch.cuda.CUDAGraph]) -> None:
    while graphs:
        graphs.pop().reset()
