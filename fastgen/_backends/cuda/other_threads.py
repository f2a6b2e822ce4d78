"""Keeps a capture and the process's other threads, such as a trainer's, out of each other's way."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

# What lies under `torch.cuda.synchronize`, `empty_cache` and their like. Each waits for the whole
# card, which CUDA forbids while any stream captures: both the call and the capture would fail.
DEVICE_WAITS = (
    "_cuda_synchronize",
    "_cuda_emptyCache",
    "_host_emptyCache",
    "_accelerator_synchronizeDevice",
    "_accelerator_emptyCache",
    "_accelerator_emptyHostCache",
)
CAPTURES_HOLD_RANDOM_STATE = torch.__version__ < "2.13"  # which compares as a version

_capturing = threading.RLock()


@contextmanager
def held_back() -> Iterator[None]:
    """Surrounds a capture. Other captures, and waits for the whole card, pause until it ends.

    So does the garbage collector, which might destroy an abandoned generator's graphs.
    """
    with _capturing:
        waits = {name: getattr(torch._C, name) for name in DEVICE_WAITS if hasattr(torch._C, name)}
        collecting = gc.isenabled()
        try:
            gc.disable()
            for name, wait in waits.items():
                setattr(torch._C, name, partial(_after_the_capture, wait))
            yield
        finally:
            for name, wait in waits.items():
                setattr(torch._C, name, wait)
            if collecting:
                gc.enable()


def _after_the_capture(wait: Callable[..., Any], *args: Any) -> Any:
    with _capturing:
        return wait(*args)


@contextmanager
def spare_random_state() -> Iterator[None]:
    """Surrounds the start of a capture, which in older torch takes hold of the random state.

    That refuses a random number to any other thread, and for good if the capture fails. No step
    uses the state, so the capture is given a copy. Only a draw at this very moment meets the copy.
    """
    if not CAPTURES_HOLD_RANDOM_STATE:
        yield
        return
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    shared = generator.graphsafe_get_state()
    try:
        generator.graphsafe_set_state(generator.clone_state())
        yield
    finally:
        generator.graphsafe_set_state(shared)
