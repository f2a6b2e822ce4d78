"""Continuous batching with chunked prefill: each step computes more of each request's tokens.

The device runs steps in order, and a step writes a layer's keys before it reads any. So a page can
be shared as soon as its tokens are scheduled, and reused as soon as its holder lets go.

Drafts take only the rows and pages that a plan leaves over. They count as computed once they are
confirmed, so a wrong one is never published. A plan with drafts retires before the next is made.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import starmap

from fastgen._scheduling.drafter import Draft, Drafter
from fastgen._scheduling.pages import PagePool, digest
from fastgen._scheduling.queue import Queue
from fastgen._scheduling.request import Request

MOST_SHARES = 8  # more would part the samples of a prompt, which are cheapest together
STREAMING_CHUNKS = 8  # beside a stream, a step reads this many times fewer tokens of prompts


@dataclass
class Plan:
    """One step. Everything but `work` is applied to the device before the step runs."""

    tokens_left: int
    outputs_left: int
    work: list[tuple[Request, int, int, int]] = field(default_factory=list)  # start, stop, outputs
    drafts: list[Draft] = field(default_factory=list)  # a row a token, after those of `work`
    admitted: list[Request] = field(default_factory=list)
    grown: list[tuple[Request, int]] = field(default_factory=list)  # the index of a new page
    copies: list[tuple[int, int]] = field(default_factory=list)  # source and target page
    unwritten: set[bytes] = field(default_factory=set)  # tails that cannot be copied yet
    mask_seconds: dict[object, float] = field(default_factory=dict)  # left to each caller
    unmasked_rows: set[int] = field(default_factory=set)  # they lack their masks, and do not count
    # Rows whose token counts only if this function keeps it. Else it is drawn again.
    trial_rows: dict[int, Callable[[int], bool]] = field(default_factory=dict)


class Scheduler:
    """First come, first served, up to a caller's share of the batch while others wait.

    A step's cost does not depend on how many requests wait.
    """

    def __init__(
        self,
        pool: PagePool,
        page_size: int,
        max_batch: int,
        step_tokens: int,
        step_outputs: int,
        drafter: Drafter | None = None,
    ) -> None:
        self.pool, self.page_size, self.max_batch = pool, page_size, max_batch
        self.step_tokens, self.step_outputs = step_tokens, step_outputs
        self.drafter = drafter or Drafter()
        self.waiting = Queue()
        self.running: list[Request] = []  # oldest first
        self.preemptions = 0
        self.answers_differ = False  # whether tokens have other keys in an answer than in a prompt
        self._slots = list(reversed(range(max_batch)))

    def add(self, request: Request, first: bool = False) -> None:
        """Queues a request, which must fit the pool on its own."""
        self.waiting.add(request, first)

    def remove(self, request: Request) -> None:
        """Takes a request out in any state, and returns its pages."""
        self.waiting.discard(request)
        if request.slot >= 0:
            self._publish(request)
            self.running.remove(request)
            self._slots.append(request.slot)
            self.pool.release(reversed(request.pages))  # so that a prefix is evicted from its end
            request.slot, request.pages = -1, []
        request.digests = []
        self.drafter.forget(request)

    def withdraw(self, request: Request) -> None:
        """Takes a failed request's pages out of the prefix cache, before its removal.

        It cannot tell which are spoilt, so those that it found there go too. Whoever holds one
        already goes on: a page depends only on the tokens up to its end, which are theirs as well.
        """
        pages: list[int | None] = [*request.pages]
        if request.salt is not None and request.slot < 0:  # it was preempted in the meantime
            full = range(len(request.tokens) // self.page_size)
            names = [*(self._digest(request, index) for index in full), self._tail(request)]
            pages = [self.pool.find(name) for name in names if name]
        for page in filter(None, pages):
            self.pool.withdraw(page)
        request.salt = None

    def restart(self, requests: list[Request]) -> None:
        """Forgets the cache and every undelivered result, after a step that was cut short."""
        self.pool = PagePool(self.pool.size, self.pool.idle_limit)
        self._slots = list(reversed(range(self.max_batch)))
        self.running, self.waiting = [], Queue()
        self.drafter.clear()
        for request in requests:
            request.slot, request.pages = -1, []
            request.rewind()
            self.add(request)

    def plan(self) -> Plan:
        plan, in_turn = Plan(self.step_tokens, self.step_outputs), self._make_way()
        if [r for r in self.running if r.streamed and r.computed == r.cursor]:
            chunk = max(1, self.step_tokens // STREAMING_CHUNKS) + 2 * len(self.running)
            plan.tokens_left = min(plan.tokens_left, chunk)
        preemptions = self.preemptions
        for request in self.running:  # preemption shortens the list, behind or at `request`
            if request.computed < request.feedable and self._make_room(request, plan):
                self._feed(request, plan)
        if self.preemptions == preemptions:
            self._admit(plan, in_turn)
        if not plan.admitted and (self.drafter.most or any(r.guide for r in self.running)):
            self._draft(plan)
        # A GPU has one attention for the single tokens at a step's front, and one for short feeds.
        plan.work.sort(key=lambda work: work[2] - work[1])
        return plan

    def has_room(self, request: Request) -> bool:
        """Whether the cache would admit it now."""
        return self._fits(request, self._match(request)[0])

    def can_grow(self, requests: Iterable[Request]) -> bool:
        """Whether each could feed one more token, with nobody preempted."""
        full = (r.computed == len(r.pages) * self.page_size > 0 for r in requests)
        return sum(full) <= self.pool.available

    def would_draft(self) -> bool:
        """Whether the tokens seen so far promise a draft, so that waiting for the rest pays."""
        rows = len(self.running)
        may_force, may_draft = rows < self.drafter.cheap_rows, self.drafter.spare_rows(rows) > 0
        return (
            (may_force or may_draft)
            and all(r.computed == r.cursor and not r.scoring for r in self.running)
            and any(
                (may_force and len(_forced(r)) > r.in_flight)
                or (may_draft and self.drafter.wanted(r, rows))
                for r in self.running
            )
        )

    def confirm(self, request: Request, drafted: int) -> bool:
        """Counts the row of a request's next draft token as computed, if that was its newest."""
        if not request.takes_results or request.tokens[-1] != drafted:
            return False
        request.computed += 1
        request.cursor += 1
        return True

    def settle(self, draft: Draft) -> None:
        """Returns the pages that only rejected tokens needed."""
        request = draft.request
        if not draft.forced:
            self.drafter.learn(draft, accepted=request.computed - draft.start)
        used = -(-request.computed // self.page_size)
        self.pool.release(reversed(request.pages[used:]))
        del request.pages[used:]

    def retract(self, request: Request) -> None:
        """Has the newest position of a request computed again, since its result was no use."""
        request.computed -= 1
        request.cursor -= 1
        self.drafter.forget(request)

    def _draft(self, plan: Plan) -> None:
        """Gives the spare rows of a step that only decodes to forced tokens, then to guesses."""
        if not all(stop - start == 1 == n for _, start, stop, n in plan.work):
            return
        rows, drafter, left = len(plan.work), self.drafter, min(plan.tokens_left, plan.outputs_left)
        current = [r for r, _, stop, _ in plan.work if stop == len(r.tokens)]
        if (spare := min(drafter.cheap_rows - rows, left)) > 0:
            wishes = {r: len(_forced(r)) for r in current}
            for request, count in self._share_rows(plan, wishes, spare):
                plan.drafts.append(
                    Draft(request, len(request.tokens), _forced(request)[:count], True)
                )
                current.remove(request)
        taken = sum(len(draft.tokens) for draft in plan.drafts)
        if (spare := min(drafter.spare_rows(rows), left) - taken) > 0:
            wishes = {r: drafter.wanted(r, rows) for r in current}
            plan.drafts += starmap(drafter.draft, self._share_rows(plan, wishes, spare))

    def _share_rows(
        self, plan: Plan, wishes: dict[Request, int], spare: int
    ) -> Iterator[tuple[Request, int]]:
        """Evenly among those who want some, as far as there are pages for them."""
        wanting = sorted(filter(wishes.get, wishes), key=wishes.__getitem__)
        for served, request in enumerate(wanting):
            room = (len(request.pages) + self.pool.available) * self.page_size - request.computed
            if count := min(wishes[request], room, spare // (len(wanting) - served)):
                while len(request.pages) * self.page_size < request.computed + count:
                    self._grow(request, plan)
                yield request, count
                spare -= count

    def _make_way(self) -> Iterable[Request]:
        """The order of admission. A caller far over its share gives way to one that is under it."""
        while self.waiting.callers:
            running = Counter([request.caller for request in self.running])
            callers = len(self.waiting.callers) + sum(
                c not in self.waiting.callers for c in running
            )
            if callers == 1:
                break
            share = max(1, len(self.running) // min(callers, MOST_SHARES))
            first = next(self.waiting.in_turn(running, share))
            largest, most = max(running.items(), key=lambda item: item[1], default=(None, 0))
            owed = running[first.caller] < share < most and 4 * most > len(self.running)
            if not owed or first.in_flight or (self._slots and self.has_room(first)):
                return self.waiting.in_turn(running, share)
            self._preempt(next(r for r in reversed(self.running) if r.caller is largest))
        return self.waiting

    def _preempt(self, victim: Request) -> None:
        self.remove(victim)
        self.preemptions += 1
        if victim.cursor < victim.limit - 1:  # else its last result is on its way
            self.waiting.add(victim, first=True)

    def _make_room(self, request: Request, plan: Plan) -> bool:
        """Finds the page of the next token, at the cost of the youngest requests if need be."""
        if request.computed < len(request.pages) * self.page_size:
            return True
        while not self.pool.available:
            victim = self.running[-1]
            if victim is request and len(self.running) == 1:
                raise AssertionError("a request outgrew the whole cache")
            self._preempt(victim)
            if victim is request:
                return False
        self._grow(request, plan)
        return True

    def _grow(self, request: Request, plan: Plan) -> None:
        plan.grown.append((request, len(request.pages)))
        request.pages.append(self.pool.allocate())

    def _feed(self, request: Request, plan: Plan) -> None:
        start = request.computed
        stop = min(request.feedable, start + plan.tokens_left, request.cursor + plan.outputs_left)
        if stop <= start:
            return
        outputs = max(0, stop - request.cursor)
        plan.work.append((request, start, stop, outputs))
        plan.tokens_left -= stop - start
        plan.outputs_left -= outputs
        request.computed = stop
        request.cursor += outputs
        if stop // self.page_size > request.published:
            self._publish(request)
        if start < request.prompt_length <= stop:
            self._publish_part(request, request.prompt_length - 1, plan)
        for length in request.forks:
            keys_fit_a_prompt = length <= request.prompt_length or not self.answers_differ
            if start < length <= stop and keys_fit_a_prompt:
                self._publish_part(request, length, plan)

    def _publish_part(self, request: Request, length: int, plan: Plan) -> None:
        name = self._part(request, length)
        if name and self.pool.publish(name, request.pages[length // self.page_size]):
            plan.unwritten.add(name)

    def _admit(self, plan: Plan, in_turn: Iterable[Request]) -> None:
        admitted, free_slots = [], len(self._slots)
        for request in in_turn:
            if not (free_slots and plan.tokens_left and plan.outputs_left) or request.in_flight:
                break
            free_slots -= 1
            shared, tail = self._match(request)
            if tail in plan.unwritten:  # it keeps its slot, and copies that page in the next step
                continue
            if not self._fits(
                request, shared
            ):  # smaller ones must not take each page that is freed
                self.waiting.callers.move_to_end(request.caller, last=False)
                break
            self._start(request, shared, tail, plan)
            admitted.append(request)
        for request in admitted:
            self.waiting.admit(request, turn=self.max_batch)

    def _fits(self, request: Request, shared: list[int]) -> bool:
        """A spare page for each running request keeps the newcomer from being preempted at once."""
        needed = -(-request.feedable // self.page_size) - sum(map(self.pool.is_held, shared))
        return needed + len(self.running) <= self.pool.available

    def _start(self, request: Request, shared: list[int], tail: bytes | None, plan: Plan) -> None:
        fresh = -(-request.feedable // self.page_size) - len(shared)
        source = self.pool.find(tail) if tail else None
        if source is not None:
            self.pool.refresh(source)
        for page in shared:
            self.pool.hold(page)
        request.pages = shared + [self.pool.allocate() for _ in range(fresh)]
        request.computed, request.published = len(shared) * self.page_size, len(shared)
        if source is not None:
            plan.copies.append((source, request.pages[len(shared)]))
            request.computed = request.prompt_length - 1
        if request.cached_tokens < 0:
            request.cached_tokens = request.computed
        request.slot = self._slots.pop()
        self.running.append(request)
        plan.admitted.append(request)
        self._feed(request, plan)

    def _match(self, request: Request) -> tuple[list[int], bytes | None]:
        """The cached pages before the cursor, and the name of the tail if that comes next."""
        shared: list[int] = []
        if request.salt is None:
            return shared, None
        for index in range(request.cursor // self.page_size):
            if (page := self.pool.find(self._digest(request, index))) is None:
                break
            shared.append(page)
        at_tail = len(shared) == (request.prompt_length - 1) // self.page_size
        return shared, self._tail(request) if at_tail else None

    def _tail(self, request: Request) -> bytes | None:
        """Names the part of a page that ends before the prompt's last token.

        With a copy of it, another sample of the prompt starts with a single token, like any decode.
        """
        return self._part(request, request.prompt_length - 1)

    def _part(self, request: Request, length: int) -> bytes | None:
        """Names what the first `length` tokens fill of their last page, unless all of it."""
        index, count = divmod(length, self.page_size)
        if request.salt is None or count == 0:
            return None
        parent = self._digest(request, index - 1) if index else request.salt
        return digest(parent, request.tokens[index * self.page_size :][:count])

    def _digest(self, request: Request, index: int) -> bytes:
        digests, size = request.digests, self.page_size
        while (at := len(digests)) <= index:
            parent = digests[-1] if digests else request.salt or b""
            if self.answers_differ and (at + 1) * size > request.prompt_length:
                parent += b"/%d" % request.prompt_length
            digests.append(digest(parent, request.tokens[at * size : (at + 1) * size]))
        return digests[index]

    def _publish(self, request: Request) -> None:
        """Offers the prefix cache each full page whose tokens the host has seen."""
        length = min(request.computed, len(request.tokens))
        if request.candidates:  # a large tree's leaves would flush the cache, and nobody needs them
            length = min(length, max([request.prompt_length - 1, *request.forks]))
        full = length // self.page_size
        if request.salt is not None:
            for index in range(request.published, full):
                self.pool.publish(self._digest(request, index), request.pages[index])
        request.published = max(request.published, full)


def _forced(request: Request) -> list[int]:
    """The tokens that its grammar dictates after those seen so far, and that it may still feed."""
    room = min(request.limit - 1, request.horizon) - len(request.tokens)
    return request.guide.forced()[: max(room, 0)] if request.guide else []
