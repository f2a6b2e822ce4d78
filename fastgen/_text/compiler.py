"""Compiles grammars with llguidance, over one model's vocabulary."""

import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from fastgen._text.grammar import Grammar
from fastgen._text.parse_state import GrammarFailure, Lexer, ParseState, cause_of, signalled
from fastgen._text.vocabulary import Vocabulary
from fastgen.errors import RequestError
from fastgen.results import ToolCall

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

KEPT_GRAMMARS = 64
STACK_BYTES = 256 << 20  # llguidance recurses along references, as deep as a grammar is long
# The steps that a lexer may take for one mask. They are far apart, so that no mask that is too
# much for a sample's own lexer passes on the shared one, thanks to the work of other samples.
SHARED_FUEL, OWN_FUEL = 200_000, 2_000_000
FORCED_CHARACTERS = 2048  # of a longer forced text, only this much is tokenized at a time
_starting = threading.Lock()


class Compiled:
    """A grammar, ready for samples to follow."""

    def __init__(self, compiler: "Compiler", grammar: Grammar) -> None:
        self._compiler, self._grammar = compiler, grammar
        self._shared: Lexer | None = None
        start = self.shared_start()
        try:
            start.mask()
        except GrammarFailure:
            self.own_start().mask()
        # The grammar that the answer's text must follow, if any.
        self._of_text = self if grammar.text is None else None
        if isinstance(grammar.text, Grammar):
            self._of_text = compiler.compile(grammar.text)

    def shared_start(self) -> ParseState:
        if self._shared is None or self._shared.has_failed:
            self._shared = self._lexer(SHARED_FUEL)
        return ParseState(self._shared)

    def own_start(self) -> ParseState:
        return ParseState(self._lexer(OWN_FUEL))

    def fault(self, text: str, calls: list[ToolCall], is_cut: bool) -> str | None:
        """Why an ended answer breaks the constraint, if so."""
        if is_cut and not calls and self._of_text and not self._of_text.accepts(text):
            return (
                "a stop string or stop token cut the answer before it met its constraint: "
                "drop that stop, since a constraint ends an answer by itself"
            )
        return None

    def accepts(self, text: str) -> bool:
        """Whether the start of a sentence is a whole one."""
        tokens = self._compiler.pieces.encode(text)
        for start in (self.shared_start, self.own_start):
            try:
                return start().ends_after(tokens)
            except GrammarFailure:
                continue
        return False

    def _lexer(self, fuel: int) -> Lexer:
        start = self._compiler.new_matcher(self._grammar.source, fuel)
        if start.is_error() or start.get_grammar_warnings():
            raise GrammarFailure(cause_of(start))
        pieces = self._compiler.pieces
        letter = pieces.encode("a") if self._grammar.text == "free" else []
        return Lexer(start, -(-len(pieces.tokens) // 32), letter)


class Compiler:
    """For a model that has `rows` ids, and ends its answers on `ends`."""

    def __init__(self, vocabulary: Vocabulary, rows: int, ends: Collection[int]) -> None:
        self._vocabulary, self._rows, self._ends = vocabulary, rows, sorted(ends)
        self._building = threading.Lock()
        self._outcome = lru_cache(KEPT_GRAMMARS)(self._try)

    def compile(self, grammar: Grammar) -> Compiled:
        if isinstance(outcome := self._outcome(grammar), str):
            raise RequestError(f"the constraint cannot be enforced ({outcome}): change it")
        return outcome

    def _try(self, grammar: Grammar) -> Compiled | str:
        try:
            return Compiled(self, grammar)
        except _NoMemory:  # which may pass, and so is not remembered
            raise RequestError("no memory is left to compile a constraint: free some") from None
        except GrammarFailure as failure:
            return str(failure)

    def new_matcher(self, source: str, fuel: int) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        with self._building:
            tokenizer = self._tokenizer
        limits = LLParserLimits(step_lexer_fuel=fuel, verbose_errors=False)
        with ThreadPoolExecutor(1) as thread:
            with _starting:
                usual = threading.stack_size(STACK_BYTES)
                try:
                    made = thread.submit(LLMatcher, tokenizer, source, log_level=0, limits=limits)
                except RuntimeError:
                    raise _NoMemory("no memory is left to compile it") from None
                finally:
                    threading.stack_size(usual)
            return made.result()

    @cached_property
    def pieces(self) -> "_Pieces":
        # A model with no end token gets one that lies past its logits.
        return _Pieces(self._vocabulary, self._rows + (not self._ends), self._ends)

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        return LLTokenizer(TokenizerWrapper(self.pieces), eos_token=self._ends or self._rows)


class _NoMemory(GrammarFailure):
    pass


class _Pieces:
    """A vocabulary as llguidance reads one. An id that has no text is special, by its name."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, rows: int, ends: list[int]) -> None:
        self._vocabulary, self.eos_token_id = vocabulary, ends[0] if ends else rows - 1
        self.tokens = [b"" if i in ends else vocabulary._bytes_of(i) for i in range(rows)]
        self.special_token_ids = [index for index, piece in enumerate(self.tokens) if not piece]
        self._singles = {piece: i for i, piece in enumerate(self.tokens) if len(piece) == 1}
        for index in self.special_token_ids:
            self.tokens[index] = vocabulary.control_names.get(index, f"<[{index}]>").encode()

    def __call__(self, text: str) -> list[int]:
        """The first ids of a text that the grammar forces. llguidance asks again for the rest."""
        try:
            if len(text) > FORCED_CHARACTERS:
                return self.encode(text[:FORCED_CHARACTERS])[:-2]  # the cut may have changed these
            return self.encode(text)
        except BaseException as error:
            signalled.append(error)
            raise

    def encode(self, text: str) -> list[int]:
        """Ids that spell exactly `text`. A normalizer may change it, and must not."""
        data = text.encode()
        try:
            ids = self._vocabulary.encode_plain(text, implied_space=False)
        except RequestError:
            ids = []
        known = all(index < len(self.tokens) for index in ids)
        if known and b"".join(map(self._vocabulary.bytes_of, ids)) == data:
            return ids
        return [self._singles[piece] for byte in data if (piece := bytes([byte])) in self._singles]
