"""A job's worker that deals its tasks out to replicas, and outlives all but the last of them."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from fastgen._jobs.job import Report, Result, Task
from fastgen._jobs.source import kinship
from fastgen.errors import RankError

if TYPE_CHECKING:
    from fastgen._cluster.replica import Replica

log = logging.getLogger("fastgen")
CALLS = 2  # one runs and one is queued, so a replica never waits for the driver
WAIT_SECONDS = 0.05
SUSPECT = 2  # a row that has been on this many replicas as they died runs alone
_FATAL = "three replicas died with this row, and the last had no other: see Ray's logs"


@dataclass(slots=True)
class _Card:
    task: Task
    missing: set[int]  # the samples that have not been reported
    kinship: int  # with the task before it in the queue
    deaths: int = 0


@dataclass(slots=True)
class _Hand:
    """A replica that hosts a `Shift`, and the rows that it holds. Work is counted in samples."""

    number: int
    replica: "Replica"
    seats: int
    cards: dict[int, _Card] = field(default_factory=dict)
    calls: deque[Future[Any]] = field(default_factory=deque)
    held: int = 0
    pace: int = 0  # what a call has lately finished
    tokens: int = 0
    phases: list[tuple[str, int, float]] = field(default_factory=list)
    footprint: dict[str, Any] = field(default_factory=dict)

    @property
    def appetite(self) -> int:
        """A full batch and one to follow it, even after the calls under way have ended."""
        return 2 * self.seats + CALLS * self.pace


class Dealer:
    """An unreported sample is in the queue, among the suspects, or in one living hand."""

    def __init__(self, start: Callable[[], Sequence["Replica"]]) -> None:
        self._start = start
        self._replicas: Sequence[Replica] = ()
        self._hands: list[_Hand] = []
        self._living: list[_Hand] = []
        self._queue: deque[_Card] = deque()
        self._suspects: deque[_Card] = deque()
        self._queued = 0
        self._last_death: RankError | None = None

    def start(self) -> dict[str, Any]:
        self._replicas = self._start()
        for number, replica in enumerate(self._replicas, 1):
            description, seats = replica.call("describe")
            self._hands.append(_Hand(number, replica, seats))
        self._living = list(self._hands)
        return {**description, "replicas": len(self._hands)}

    def step(self, tasks: list[Task]) -> Report:
        for task in tasks:
            kin = kinship(self._queue[-1].task, task) if self._queue else 0
            self._queue.append(_Card(task, set(task.samples), kin))
            self._queued += len(task.samples)
        if not self._living and (self._queue or self._suspects):
            raise RankError(f"no replica is left, since {self._last_death} to resume")
        self._deal()
        if not tasks:  # else the driver may have more to read
            calls = [hand.calls[0] for hand in self._living if hand.calls]
            wait(calls, WAIT_SECONDS, FIRST_COMPLETED)
        results = [result for hand in list(self._living) for result in self._collect(hand)]
        self._deal()
        hungry = self._queued <= sum(hand.appetite for hand in self._living)
        return Report(results, sum(hand.tokens for hand in self._hands), hungry)

    def phases(self) -> list[tuple[str, int, float]]:
        """Sums over the replicas, so each rate is that of one replica."""
        tokens, seconds = Counter[str](), dict[str, float]()
        for name, count, time in (phase for hand in self._hands for phase in hand.phases):
            tokens[name] += count
            seconds[name] = seconds.get(name, 0) + time
        return [(name, tokens[name], time) for name, time in seconds.items()]

    def footprint(self) -> dict[str, Any]:
        """That of the replica which took the most memory."""
        return max(
            (h.footprint for h in self._hands), key=lambda f: f.get("peak_memory", 0), default={}
        )

    def close(self) -> None:
        for replica in self._replicas:
            replica.close()

    def _deal(self) -> None:
        work = self._queued + sum(hand.held for hand in self._living)
        for hand in self._living:
            while len(hand.calls) < CALLS:
                cards = self._draw(hand, -(-work // len(self._living)))
                hand.cards |= {card.task.position: card for card in cards}
                hand.held += sum(len(card.missing) for card in cards)
                if not hand.held:
                    break
                hand.calls.append(hand.replica.submit("work", [card.task for card in cards]))

    def _draw(self, hand: _Hand, share: int) -> list[_Card]:
        """Fills the hand, up to its `share` of all the work, so that none is idle at the end."""
        if hand is self._living[0]:  # the suspects are its to try
            if any(card.deaths >= SUSPECT for card in hand.cards.values()):
                return []
            if self._suspects:
                return [] if hand.held else [self._suspects.popleft()]
        queue, cards = self._queue, list[_Card]()
        room = min(hand.appetite, share) - hand.held
        while queue and room > 0:
            cards.append(queue.popleft())
            room -= len(cards[-1].missing)
        if cards and queue:  # a few more, to part the rows where they have least in common
            links = [card.kinship for card in islice(queue, 1 + min(hand.seats, share // 2))]
            cards += [queue.popleft() for _ in range(links.index(min(links)))]
        self._queued -= sum(len(card.missing) for card in cards)
        return cards

    def _collect(self, hand: _Hand) -> list[Result]:
        results: list[Result] = []
        while hand.calls and hand.calls[0].done():
            try:
                finished, hand.tokens, hand.phases, hand.footprint = hand.calls.popleft().result()
            except RankError as death:
                return results + self._bury(hand, death)
            for result in finished:
                (missing := hand.cards[result.position].missing).remove(result.sample)
                if not missing:
                    del hand.cards[result.position]
            hand.held -= len(finished)
            hand.pace = max(len(finished), hand.pace * 3 // 4)
            results += finished
        return results

    def _bury(self, hand: _Hand, death: RankError) -> list[Result]:
        """Its rows go first in the queue, since the output waits for them."""
        self._living.remove(hand)
        self._last_death, failed = death, list[Result]()
        for card in reversed(hand.cards.values()):
            card.task, card.deaths = (
                replace(card.task, samples=sorted(card.missing)),
                card.deaths + 1,
            )
            if card.deaths > SUSPECT:
                failed += [Result(card.task.position, i, error=_FATAL) for i in card.task.samples]
            elif card.deaths == SUSPECT:
                self._suspects.appendleft(card)
            else:
                self._queue.appendleft(card)
                self._queued += len(card.missing)
        if not self._living and hand.cards:  # if a row was the cause, this is the only clue
            first, last = min(hand.cards) + 1, max(hand.cards) + 1
            rows = f"row {first}" if first == last else f"rows between {first} and {last}"
            log.warning("the last replica died with %s of the input unfinished", rows)
        if self._living:
            log.warning(
                "replica %d is lost (%s): its %d unfinished rows go to the %d left",
                hand.number,
                str(death).removesuffix(", and start again"),
                len(hand.cards),
                len(self._living),
            )
        return failed
