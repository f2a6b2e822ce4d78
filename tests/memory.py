"""Memory whose coming and going the resident size must show."""

import mmap
from contextlib import contextmanager


@contextmanager
def resident(size):
    """New pages. A tensor may instead reuse what earlier tests left free in malloc's heap."""
    with mmap.mmap(-1, size, access=mmap.ACCESS_COPY) as pages:
        pages[:: mmap.PAGESIZE] = b"\1" * -(-size // mmap.PAGESIZE)
        yield
