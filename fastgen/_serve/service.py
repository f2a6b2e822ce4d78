"""Submit, stream and cancel, for every protocol.

The engine has a thread of its own, which waits for no client. All else here is the event loop's.
"""

import asyncio
import logging
import queue
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from itertools import count

from fastgen._serve.errors import Refusal
from fastgen._serve.messages import Cancel, Command, Report, Submit, Update
from fastgen._serve.metrics import Metrics
from fastgen._serve.model import Model
from fastgen._text.prompts import Prompt
from fastgen.config import GenArgs
from fastgen.errors import FastGenError, RequestError

log = logging.getLogger("fastgen")
MAX_SEQUENCES = 1024  # in one request
IDLE_TURN_SECONDS = 1.0
BURST = 64  # updates


class Job:
    """One request's samples. Updates wait here for as long as its client takes."""

    def __init__(self, command: Submit) -> None:
        self.id, self.stream = command.job, command.stream
        self.unfinished = len(command.prompts) * command.args.n
        self.submitted, self.heard = time.perf_counter(), False
        self._updates: list[Update] = []
        self._error: FastGenError | None = None
        self._news = asyncio.Event()

    async def started(self) -> None:
        """Waits for the first update, or raises what came in its place."""
        await self._news.wait()
        if self._error and not self._updates:
            raise self._error

    async def updates(self) -> AsyncIterator[list[Update]]:
        """Yields what has come since the last time."""
        while self._updates or self.unfinished:
            await self.started()
            if not self._updates:  # it was cancelled
                return
            updates, self._updates = self._updates, []
            if not self._error:
                self._news.clear()
            for start in range(0, len(updates), BURST):
                if start:
                    await asyncio.sleep(0)  # a client that is catching up must not stall the rest
                yield updates[start : start + BURST]

    async def results(self) -> list[Update]:
        """Each sample's one update, in order, if the job is not a stream."""
        results = [update async for updates in self.updates() for update in updates]
        return sorted(results, key=lambda update: update.index)

    def add(self, update: Update) -> None:
        self._updates.append(update)
        self.unfinished -= update.piece.finish_reason is not None
        self.heard = True
        self._news.set()

    def end(self) -> None:
        self._updates, self.unfinished = [], 0
        self._news.set()

    def fail(self, error: FastGenError) -> None:
        self._error = error
        self._news.set()


class Service:
    """`max_queue` is the most sequences that may run or wait."""

    def __init__(self, model: Model, max_queue: int) -> None:
        self.model, self.metrics, self.max_queue = model, Metrics(), max_queue
        self.closed: str | None = None  # why no more requests are taken
        self.stopping = asyncio.Event()
        self._jobs: dict[int, Job] = {}
        self._ids, self._queued = count(), 0
        self._idle = asyncio.Event()
        self._idle.set()
        self._commands: queue.SimpleQueue[Command | None] = queue.SimpleQueue()

    def admit(self, sequences: int) -> None:
        """Raises unless there is room now. Asking early spares tokenizing what would be refused."""
        if sequences > (most := min(MAX_SEQUENCES, self.max_queue)):
            message = f"prompts times n is {sequences}: ask for up to {most} in one request"
            raise Refusal(400, message, "n")
        if self.closed:
            raise Refusal(503, self.closed)
        if self._queued + sequences > self.max_queue:
            raise Refusal(429, f"the queue of {self.max_queue} sequences is full: try again soon")

    def submit(
        self, prompts: list[Prompt], args: GenArgs, *, stream: bool, score: bool = False
    ) -> Job:
        """Takes what `Model.checked` has passed. The caller must cancel the job when it leaves."""
        self.admit(len(prompts) * args.n)
        command = Submit(next(self._ids), prompts, args, secrets.randbits(63), stream, score)
        self._jobs[command.job] = job = Job(command)
        self._queued += job.unfinished
        self._idle.clear()
        self._commands.put(command)
        self.metrics.prompt_tokens.inc(sum(len(prompt.ids) for prompt in prompts))
        return job

    def cancel(self, job: Job) -> None:
        """Does nothing to a job that has ended."""
        if job.id in self._jobs:
            self._commands.put(Cancel(job.id))
            self._end(job, "cancelled")
            job.end()

    def stop(self, reason: str = "the server is shutting down: try again later") -> None:
        """Takes no more requests. Those under way go on."""
        self.closed = self.closed or reason
        self.stopping.set()

    def abort(self, reason: str) -> None:
        """Takes no more requests, and fails those under way."""
        self.closed = reason
        self.stopping.set()
        for job in list(self._jobs.values()):
            job.fail(Refusal(503, reason))
            self._commands.put(Cancel(job.id))
            self._end(job, "failed")

    async def run(self, turn: Callable[[list[Command]], Report]) -> None:
        """Drives the engine until the service has stopped and is idle. Raises if it dies."""
        closer = asyncio.create_task(self._close_when_done())
        try:
            await asyncio.to_thread(self._take_turns, turn, asyncio.get_running_loop())
        except Exception as error:
            self.abort("the engine has failed: see the server's log, and start it again")
            if isinstance(error, FastGenError):
                raise
            log.exception("the engine failed")
            raise FastGenError(f"the engine failed ({error!r}): start the server again") from error
        finally:
            closer.cancel()
            self._commands.put(None)

    async def _close_when_done(self) -> None:
        await self.stopping.wait()
        await self._idle.wait()
        self._commands.put(None)

    def _take_turns(
        self, turn: Callable[[list[Command]], Report], loop: asyncio.AbstractEventLoop
    ) -> None:
        busy, load = False, None
        while True:
            commands = []
            with suppress(queue.Empty):
                command = self._commands.get(not busy, IDLE_TURN_SECONDS)
                while command is not None:
                    commands.append(command)
                    command = self._commands.get_nowait()
                return
            report = turn(commands)
            if report.updates or report.refusals or report.load != load:
                loop.call_soon_threadsafe(self._receive, report)
            busy, load = report.busy, report.load

    def _receive(self, report: Report) -> None:
        self.metrics.observe(report.load)
        for number, message in report.refusals.items():
            if job := self._jobs.get(number):
                job.fail(RequestError(message))
                self._end(job, "failed")
        for update in report.updates:
            if not (job := self._jobs.get(update.job)):  # it was cancelled during the turn
                continue
            if job.stream and not job.heard:
                self.metrics.first_token.observe(time.perf_counter() - job.submitted)
            job.add(update)
            self._queued -= update.piece.finish_reason is not None
            if not job.unfinished:
                self.metrics.duration.observe(time.perf_counter() - job.submitted)
                self._end(job, "finished")

    def _end(self, job: Job, outcome: str) -> None:
        del self._jobs[job.id]
        self._queued -= job.unfinished
        self.metrics.jobs.labels(outcome).inc()
        if not self._jobs:
            self._idle.set()
