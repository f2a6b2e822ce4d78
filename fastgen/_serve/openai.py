"""OpenAI's routes."""

import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from fastgen._serve.errors import Refusal
from fastgen._serve.guard import dumps, error_body, reply
from fastgen._serve.messages import Update
from fastgen._serve.model import Model
from fastgen._serve.openai_bodies import ChatBody, CompletionBody, Sampling, StreamOptions
from fastgen._serve.openai_replies import ChatWriter, CompletionWriter, Writer
from fastgen._serve.routing import Exchange, Route
from fastgen._serve.service import Job
from fastgen._text.prompts import Prompt
from fastgen.config import GenArgs
from fastgen.errors import FastGenError

router = APIRouter(prefix="/v1", route_class=Route)
_STARTED = int(time.time())
COMPLETION_TOKENS = 16  # OpenAI's default
FEW_TOKENS, MANY_TOKENS = 4, 4096  # to write out with their log-probabilities


@router.get("/models")
async def models(exchange: Exchange) -> Response:
    model = exchange.service.model
    cards = [_card(model, name) for name in (model.name, *model.adapters)]
    return reply({"object": "list", "data": cards})


@router.get("/models/{name:path}")
async def one_model(name: str, exchange: Exchange) -> Response:
    return reply(_card(exchange.service.model, name))


@router.post("/completions")
async def completions(body: CompletionBody, exchange: Exchange) -> Response:
    model, given = exchange.service.model, body.prompts
    asked = body.gen_args(COMPLETION_TOKENS, body.logprobs, model.adapter(body.model))
    if body.suffix and (body.echo or not isinstance(given[0], str)):
        raise Refusal(400, "suffix needs a prompt of text, and no echo: drop one", "suffix")
    exchange.service.admit(len(given) * body.n)

    def prepare() -> tuple[list[Prompt], GenArgs, list[str] | None]:
        prompter = model.prompter
        prompts = [
            prompter.infill(item, body.suffix) if body.suffix else prompter.raw(item)
            for item in given
        ]
        args = model.checked(prompts, asked, body.echo)
        return prompts, args, [_echo(model, item) for item in given] if body.echo else None

    prompts, args, echoes = await exchange.aside(prepare)
    score = body.echo and args.logprobs is not None
    job = exchange.submit(prompts, args, stream=body.stream, score=score)
    writer = CompletionWriter(model, body.model or model.name, prompts, args.n, echoes)
    return await _answer(exchange, body, job, writer)


@router.post("/chat/completions")
async def chat(body: ChatBody, exchange: Exchange) -> Response:
    model, top = exchange.service.model, body.top_logprobs if body.logprobs else None
    asked = body.gen_args(model.context, top, model.adapter(body.model))
    if body.top_logprobs and not body.logprobs:
        raise Refusal(400, "top_logprobs needs logprobs: set that to true", "top_logprobs")
    exchange.service.admit(body.n)

    def prepare() -> tuple[list[Prompt], GenArgs]:
        prompts = [model.prompter.chat([message.plain() for message in body.messages])]
        return prompts, model.checked(prompts, asked)

    prompts, args = await exchange.aside(prepare)
    job = exchange.submit(prompts, args, stream=body.stream, score=False)
    writer = ChatWriter(model, body.model or model.name, prompts, args.n)
    return await _answer(exchange, body, job, writer)


def _card(model: Model, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "fastgen",
        "parent": model.name if model.adapter(name) else None,
        "max_model_len": model.context,
    }


def _echo(model: Model, prompt: str | list[int]) -> str:
    """Part of a character at the end of the ids is left to the completion, which finishes it."""
    return prompt if isinstance(prompt, str) else "".join(map(model.decoder().push, prompt))


async def _answer(exchange: Exchange, body: Sampling, job: Job, writer: Writer) -> Response:
    if not body.stream:
        results = await job.results()
        choices = [await _write(exchange, writer.whole_choice, result) for result in results]
        return Response(writer.whole(choices), media_type="application/json")
    await job.started()  # until now, a failure can still have its status
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    events = _events(exchange, job, writer, body.stream_options)
    return StreamingResponse(events, headers=headers, media_type="text/event-stream")


async def _write(exchange: Exchange, write: Callable[[Update], str], update: Update) -> str:
    """Log-probabilities are slow to write. Between updates, others are served and a cancel acts."""
    tokens = sum(len(piece.logprobs or ()) for piece in (update.piece, update.scores) if piece)
    if tokens < FEW_TOKENS:
        return write(update)
    return await exchange.aside(lambda: write(update), tokens > MANY_TOKENS)


async def _events(
    exchange: Exchange, job: Job, writer: Writer, options: StreamOptions
) -> AsyncIterator[str]:
    """A reader that has fallen behind gets many events in one write."""

    def write(update: Update) -> str:
        if not (choice := writer.choice(update, stream=True)):
            return ""
        chunk = writer.chunk([choice])
        if options.include_usage:
            chunk |= writer.usage() if options.continuous_usage_stats else {"usage": None}
        return _event(chunk)

    try:
        async for updates in job.updates():
            if events := "".join([await _write(exchange, write, update) for update in updates]):
                yield events
    except FastGenError as error:
        yield _event(error_body(error))
        return
    usage = _event(writer.chunk([]) | writer.usage()) if options.include_usage else ""
    yield usage + "data: [DONE]\n\n"


def _event(value: Any) -> str:
    return f"data: {dumps(value)}\n\n"
