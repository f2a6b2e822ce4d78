"""The pages of the KV cache, and the prefix cache over them."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def digest(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a page by its tokens and all before them. Prompts cannot be crafted to collide."""
    data = bytes([len(parent)]) + parent + array("i", tokens).tobytes()
    return hashlib.blake2b(data, digest_size=32).digest()


class PagePool:
    """Pages 1 to `size`, counted by reference. Page 0 is kept for padding.

    A page that nobody holds stays idle while the prefix cache knows it. Past `idle_limit` idle
    pages, the oldest is reused before a fresh one, so that memory which is not needed stays unused.
    """

    def __init__(self, size: int, idle_limit: int | None = None) -> None:
        self.size = size
        self.idle_limit = size if idle_limit is None else idle_limit
        self._touched = 0
        self._free: list[int] = []
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._digests_of: dict[int, list[bytes]] = {}

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def is_held(self, page: int) -> bool:
        return page in self._holders

    def find(self, name: bytes) -> int | None:
        return self._page_of.get(name)

    def publish(self, name: bytes, page: int) -> bool:
        """Enters a held page in the prefix cache, unless another already goes by that name."""
        if name in self._page_of:
            return False
        self._page_of[name] = page
        self._digests_of.setdefault(page, []).append(name)
        return True

    def withdraw(self, page: int) -> None:
        """Takes a page out of the prefix cache. Whoever holds it keeps it."""
        for name in self._digests_of.pop(page, ()):
            del self._page_of[name]
        if page in self._idle:
            del self._idle[page]
            self._free.append(page)

    def hold(self, page: int) -> None:
        """Shares a page that `find` returned."""
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1

    def refresh(self, page: int) -> None:
        """Counts a page that is only copied as used, so that it is evicted last."""
        if page in self._idle:
            self._idle.move_to_end(page)

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self._touched < self.size and len(self._idle) <= self.idle_limit:
            page = self._touched = self._touched + 1
        else:
            page, _ = self._idle.popitem(last=False)
            for name in self._digests_of.pop(page):
                del self._page_of[name]
        self._holders[page] = 1
        return page

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                if page in self._digests_of:
                    self._idle[page] = None
                else:
                    self._free.append(page)

    def all_back(self) -> bool:
        return not self._holders and len(self._free) + len(self._idle) == self._touched
