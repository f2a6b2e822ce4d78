"""Answer prompts as one batch, or one by one as they are typed."""

import argparse
import contextlib
import io
import json
import math
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastgen._bench import files
from fastgen._cli import flags
from fastgen.errors import ConfigError, RequestError
from fastgen.results import Completion

if TYPE_CHECKING:
    from fastgen._text.prompts import Prompt
    from fastgen.generate import FastGen

PROMPTS = (
    "Write a Python function that checks whether a number is prime.",
    "Explain in two sentences why the sky is blue.",
    "Give three tips for writing clear commit messages.",
)
RULE = "---------------"
ASK = "enter prompt: "


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-p",
        "--prompt",
        action="append",
        metavar="TEXT",
        help="repeatable (default: three examples)",
    )
    add("-i", "--interactive", action="store_true", help="ask for prompts, and stream the answers")
    add("--history", action="store_true", help="with -i, keep the conversation")
    add("--no-instruction-tags", action="store_true", help="continue the prompt as it stands")
    add("--system", metavar="TEXT", help="a system message")
    add("--suffix", metavar="TEXT", help="fill the gap between the prompt and this (Code Llama)")
    add(
        "--suffix-first", action="store_true", help="with --suffix, show the model the suffix first"
    )
    add("--json", action="store_true", help="print an object a line, and the stats to stderr")
    add("--profile", type=Path, metavar="DIR", help="write a trace, and a table of time per op")
    flags.add_sampling_flags(parser)
    flags.add_engine_flags(parser)


def run(given: argparse.Namespace) -> int:
    _refuse_conflicts(given)
    flags.require_adapter_choice(given)
    if given.profile:
        files.make_folder("--profile", given.profile)
    from fastgen.generate import FastGen

    gen = FastGen.build(given.model, flags.gen_args(given), **flags.engine_settings(given))
    with gen, _profiled(gen, given.profile):
        if given.interactive:
            return _converse(gen, given)
        _answer(gen, given, given.prompt or list(PROMPTS), [])
    return 0


def _profiled(gen: "FastGen", folder: Path | None) -> contextlib.AbstractContextManager[None]:
    if folder is None:
        return contextlib.nullcontext()
    from fastgen._bench.profile import profiled

    return profiled(gen._engine, folder)


def _refuse_conflicts(given: argparse.Namespace) -> None:
    infilling, samples = given.suffix is not None, getattr(given, "n", 1)
    untagged = given.no_instruction_tags or infilling
    for conflict, message in (
        (given.interactive and given.prompt, "-i reads its own prompts: drop -i or --prompt"),
        (given.interactive and sys.stdin is None, "-i needs input, which is closed: use --prompt"),
        (given.history and not given.interactive, "--history needs a conversation: add -i"),
        (given.history and samples > 1, "--history keeps one answer: drop --samples"),
        (
            given.history and untagged,
            "--history needs the chat format: drop --no-instruction-tags and --suffix",
        ),
        (
            given.system is not None and untagged,
            "--system needs the chat format: drop --no-instruction-tags and --suffix",
        ),
        (
            infilling and not (given.prompt or given.interactive),
            "--suffix needs a prefix: add --prompt",
        ),
        (given.suffix_first and not infilling, "--suffix-first needs a suffix: add --suffix"),
        ("logprobs" in given and not given.json, "--logprobs are printed as JSON: add --json"),
    ):
        if conflict:
            raise ConfigError(message)


def _encode(gen: "FastGen", given: argparse.Namespace, text: str, past: list[Any]) -> "Prompt":
    if given.suffix is not None:
        return gen._prompter.infill(text, given.suffix, given.suffix_first)
    if given.no_instruction_tags:
        return gen._prompter.raw(text)
    system = [] if given.system is None else [{"role": "system", "content": given.system}]
    return gen._prompter.chat([*system, *past, {"role": "user", "content": text}])


def _answer(gen: "FastGen", given: argparse.Namespace, texts: list[str], past: list[Any]) -> str:
    """Prints whole answers, and returns the last."""
    completions = gen._complete(texts, lambda text: _encode(gen, given, text, past), None)
    for index, completion in enumerate(completions):
        if given.json:
            _say(gen, _json(completion))
        else:
            _say(gen, f"> {texts[index // gen.gen_args.n]}\n{completion.text}\n{RULE}")
    _say_stats(gen, given)
    return completions[-1].text


def _stream(gen: "FastGen", given: argparse.Namespace, text: str, past: list[Any]) -> str:
    """Prints an answer as it comes, and returns as much as there was."""
    answer = ""
    pieces = gen._stream(_encode(gen, given, text, past), None)
    with _stoppable(gen), contextlib.closing(pieces):
        for piece in pieces:
            answer += piece.text
            _say(gen, piece.text, end="")
    _say(gen, f"\n{RULE}")
    _say_stats(gen, given)
    return answer


def _converse(gen: "FastGen", given: argparse.Namespace) -> int:
    past: list[Any] = []
    status = 0
    if isinstance(sys.stdin, io.TextIOWrapper):  # a line in another encoding spoils only itself
        sys.stdin.reconfigure(errors="surrogateescape")
    respond = _answer_one if given.json or gen.gen_args.n > 1 else _stream
    while (text := gen._ranks.read_on_first(lambda: _ask(given))) is not None:
        if not text.strip():
            continue
        try:
            kept = _recent(gen, given, text, past)
            answer = respond(gen, given, text, kept)
        except RequestError as error:
            _say(gen, f"fastgen: {error}", error=True)
            if not sys.stdin.isatty():  # a script must hear that a line went unanswered
                status = 2
            continue
        if len(kept) < len(past):
            notice = f"the context is full, so the history lost {len(past) - len(kept)} messages"
            _say(gen, f"fastgen: {notice}", error=True)
        past = kept
        if given.history and answer.strip():
            past += [{"role": "user", "content": text}, {"role": "assistant", "content": answer}]
    return status


def _recent(gen: "FastGen", given: argparse.Namespace, text: str, past: list[Any]) -> list[Any]:
    """The latest turns that leave room for `text` and for an answer."""
    room = gen.max_seq_len - min(gen.gen_args.gen_length, gen.max_seq_len // 4)
    while past and len(_encode(gen, given, text, past).ids) > room:
        past = past[2:]
    return past


def _answer_one(gen: "FastGen", given: argparse.Namespace, text: str, past: list[Any]) -> str:
    with _stoppable(gen):
        return _answer(gen, given, [text], past)
    return ""


def _stoppable(gen: "FastGen") -> contextlib.AbstractContextManager[None]:
    """Ctrl-C stops only the reply. torchrun, though, ends every rank on it."""
    return (
        contextlib.suppress(KeyboardInterrupt) if gen._ranks.size == 1 else contextlib.nullcontext()
    )


def _ask(given: argparse.Namespace) -> str | None:
    """The next line, or None at the end of input."""
    editing = sys.stdin.isatty() and sys.stdout.isatty()
    screen, line = sys.stderr if given.json else sys.stdout, None
    if editing:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives `input` line editing)
    else:
        print(ASK, end="", flush=True, file=screen)
    try:
        with contextlib.suppress(EOFError):
            line = input(ASK if editing else "")
    finally:
        if line is None:  # whatever comes next starts a line of its own
            print(file=screen, flush=True)
    return line


def _json(completion: Completion) -> str:
    def finite(value: Any) -> Any:
        """JSON has no infinity or NaN."""
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(asdict(completion)))


def _say(gen: "FastGen", text: str, end: str = "\n", error: bool = False) -> None:
    if gen._ranks.rank == 0:
        print(text, end=end, flush=True, file=sys.stderr if error else sys.stdout)


def _say_stats(gen: "FastGen", given: argparse.Namespace) -> None:
    for phase in gen.stats.phases:
        _say(gen, phase.show(), error=given.json)
