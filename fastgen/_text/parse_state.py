"""One position in a grammar. This is llguidance's matcher, but one that raises when it fails."""

import copy
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from llguidance import LLMatcher

Mask = NDArray[np.uint32]  # [words]. A set bit allows a token
signalled: list[BaseException] = []  # what struck while llguidance called our tokenizer

# llguidance's words for a failure, and ours.
_CAUSES = {
    r"Too many items.*ff_tokens": "it forces a text that is endless or far too long",
    r"Too many items|Current row has \d+ items": "it can be read in too many ways",
    r"too many (expressions|states)": "a pattern or a counted repeat in it is too large",
    r"NoExtension": "no text can meet it",
}


class GrammarFailure(Exception):
    """Its text is the cause."""


@dataclass
class Lexer:
    """The states that are copied from `start` share its lexer, and any failure of that."""

    start: "LLMatcher"
    words: int  # of a mask
    letter: list[int]  # if the grammar has free text, a token by which to know that text
    has_failed: bool = False


class ParseState:
    """Asks llguidance the same questions at each token, whatever it is asked itself.

    So a limit is met at the same token in any batch. And a run of forced tokens is computed once,
    where llguidance would tokenize all the rest of it for each mask.
    """

    __slots__ = ("_forced", "_lexer", "_mask", "_matcher", "length")

    def __init__(self, lexer: Lexer) -> None:
        self._lexer, self._matcher = lexer, lexer.start.deep_copy()
        self._forced: list[int] | None = None
        self._mask: Mask | None = None
        self.length = 0  # tokens

    def copy(self) -> Self:
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    @property
    def is_complete(self) -> bool:
        """Whether nothing can follow."""
        return self._matcher.is_stopped()

    def forced(self) -> list[int]:
        """The next tokens, as far as there is no choice."""
        if self._forced is None:
            tokens = self._matcher.compute_ff_tokens()
            self._check(self._matcher)
            if tokens:  # a run that passed a limit is cut in silence, and fails at the next token
                trial = self._matcher.deep_copy()
                trial.consume_token(tokens[0])
                self._check(trial)
            self._forced = tokens
        return self._forced

    def mask(self) -> Mask:
        if self._mask is None:
            if forced := self.forced():
                mask = np.zeros(self._lexer.words, np.uint32)
                mask[forced[0] // 32] = 1 << forced[0] % 32
            else:
                mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
                self._check(self._matcher)
            self._mask = mask
        return self._mask

    def may_end(self) -> bool:
        """Whether constrained text may end here. Free text forbids only what is no text at all."""
        if self.forced() or any(allows(self.mask(), token) for token in self._lexer.letter):
            return False
        return self._matcher.is_accepting()

    def take(self, token: int) -> None:
        rest = self.forced()[1:]
        self._matcher.consume_token(token)
        self._check(self._matcher)
        self._forced, self._mask = rest or None, None
        self.length += 1

    def ends_after(self, tokens: list[int]) -> bool:
        if tokens:
            self._matcher.consume_tokens(tokens)
        self._check(self._matcher)
        return self._matcher.is_accepting()

    def _check(self, matcher: "LLMatcher") -> None:
        if not matcher.is_error():
            return
        if re.match(r"panic: [^\n]*PyErr", matcher.get_error()):
            raise signalled.pop() if signalled else KeyboardInterrupt
        self._lexer.has_failed = True
        raise GrammarFailure(cause_of(matcher))


def allows(mask: Mask, token: int) -> bool:
    return bool(int(mask[token // 32]) >> token % 32 & 1)


def cause_of(matcher: "LLMatcher") -> str:
    """In one line. A long one quotes the grammar in its middle."""
    text = matcher.get_error() or "; ".join(matcher.get_grammar_warnings())
    text = " ".join(text.partition("\n<")[0].split())
    for theirs, ours in _CAUSES.items():
        if re.search(theirs, text):
            return ours
    text = re.sub(r"Enable 'coerce_one_of'.* with anyOf", "Write anyOf, if that will do", text)
    return text if len(text) < 300 else f"{text[:100]} ... {text[-190:]}"
