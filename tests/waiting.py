"""Waiting for other threads and processes."""

import time
from contextlib import suppress

import psutil

PATIENCE = 120


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def ask(processes, question):
    """Each process with its answer, leaving out those that end meanwhile."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            yield process, question(process)


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
