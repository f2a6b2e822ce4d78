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
from dataclasses import replace
from itertools import count

from fastgen._engine.messages import Ask, Cancel, Command, Report, Submit, Update
from fastgen._openai.model import Model, Refusal
from fastgen._serve.metrics import Metrics
from fastgen.errors import FastGenError, RequestError

log = logging.getLogger("fastgen")
MAX_SEQUENCES = 1024  # in one request
IDLE_TURN_SECONDS = 1.0
BURST = 64  # updates


class Job:
    """One request's samples. Updates wait here for as long as its client takes."""

    def __init__(self, command: Submit) -> None:
        self.id, self.stream = command.job, command.stream
        self.unfinished = sum(ask.args.n for ask in command.asks)
        self.submitted, self.heard = time.perf_counter(), False
        # Its updates, and then what ended it: an error, or None.
        self.news: asyncio.Queue[Update | FastGenError | None] = asyncio.Queue()

    async def updates(self) -> AsyncIterator[list[Update]]:
        """Yields what has come since the last time."""
        while True:
            items = [await self.news.get()]
            items += [self.news.get_nowait() for _ in range(min(self.news.qsize(), BURST - 1))]
            if updates := [item for item in items if isinstance(item, Update)]:
                yield updates
            if isinstance(items[-1], FastGenError):
                raise items[-1]
            if items[-1] is None:
                return
            await asyncio.sleep(0)  # a client that is catching up must not stall the rest

    async def results(self) -> list[Update]:
        """Each sample's one update, in order, if the job is not a stream."""
        results = [update async for updates in self.updates() for update in updates]
        return sorted(results, key=lambda update: update.index)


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

    def submit(self, asks: list[Ask], stream: bool) -> Job:
        """Takes what `Model.asks` gave. The caller must cancel the job when it leaves."""
        self.admit(len(asks) * asks[0].args.n)
        command = Submit(next(self._ids), asks, secrets.randbits(63), stream)
        self._jobs[command.job] = job = Job(command)
        self._queued += job.unfinished
        self._idle.clear()
        self._commands.put(command)
        self.metrics.prompt_tokens.inc(sum(len(ask.prompt.ids) for ask in asks))
        return job

    def cancel(self, job: Job) -> None:
        """Does nothing to a job that has ended."""
        if job.id in self._jobs:
            self._commands.put(Cancel(job.id))
            self._end(job, "cancelled")

    def stop(self, reason: str = "the server is shutting down: try again later") -> None:
        """Takes no more requests. Those under way go on."""
        self.closed = self.closed or reason
        self.stopping.set()

    def abort(self, reason: str) -> None:
        """Takes no more requests, and fails those under way."""
        self.closed = reason
        self.stopping.set()
        for job in list(self._jobs.values()):
            self._commands.put(Cancel(job.id))
            self._end(job, "failed", Refusal(503, reason))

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
                self._end(job, "failed", RequestError(message))
        for update in report.updates:
            if not (job := self._jobs.get(update.job)):  # it was cancelled during the turn
                continue
            if update.error:
                self._fail(job, update)
                continue
            if job.stream and not job.heard:
                self.metrics.first_token.observe(time.perf_counter() - job.submitted)
            job.news.put_nowait(update)
            ended = update.piece.finish_reason is not None
            job.heard, job.unfinished, self._queued = (
                True,
                job.unfinished - ended,
                self._queued - ended,
            )
            if not job.unfinished:
                self.metrics.duration.observe(time.perf_counter() - job.submitted)
                self._end(job, "finished")

    def _fail(self, job: Job, update: Update) -> None:
        """Clients take any reply with status 200 for an answer, so one sample fails its request.

        They repeat a request after a status of 500, which would only fail again.
        """
        if job.stream and update.piece.token_ids:
            before = replace(update.piece, finish_reason=None, error=None)
            job.news.put_nowait(replace(update, piece=before))
        self._commands.put(Cancel(job.id))
        self._end(job, "failed", Refusal(422, str(update.error), code="generation_failed"))

    def _end(self, job: Job, outcome: str, error: FastGenError | None = None) -> None:
        job.news.put_nowait(error)
        del self._jobs[job.id]
        self._queued -= job.unfinished
        self.metrics.jobs.labels(outcome).inc()
        if not self._jobs:
            self._idle.set()
