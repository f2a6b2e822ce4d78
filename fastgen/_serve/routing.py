"""What the HTTP routes share: reading a body, and doing slow work away from the event loop."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute

from fastgen._base.constraints import KINDS
from fastgen._engine.messages import Ask
from fastgen._serve.service import Job, Service
from fastgen._serve.settings import Settings

_T = TypeVar("_T")
MAX_DEPTH, MAX_KEYS = 16, 1024
MAX_OBJECTS = 16_384  # each is validated on the event loop
LARGE_BODY, HUGE_BODY = 32 * 1024, 256 * 1024
# Bodies of each size take turns, so that any number of them leave room for the smaller ones.
_SMALL, _LARGE, _HUGE = ThreadPoolExecutor(4), ThreadPoolExecutor(1), ThreadPoolExecutor(1)
_GRAMMARS = ThreadPoolExecutor(2)  # a small one may take long to compile


class Exchange(Request):
    @property
    def service(self) -> Service:
        return self.app.state.service

    @property
    def settings(self) -> Settings:
        return self.app.state.settings

    async def json(self) -> Any:
        body = await self.body()
        return _parse(body) if len(body) < LARGE_BODY else await self.aside(lambda: _parse(body))

    async def aside(self, work: Callable[[], _T], large: bool = False) -> _T:
        """Runs `work`, whose cost grows with the body, while other clients are served."""
        if (size := len(await self.body())) >= HUGE_BODY:
            pool = _HUGE
        else:
            pool = _LARGE if large or size >= LARGE_BODY else _SMALL
        return await asyncio.get_running_loop().run_in_executor(pool, work)

    async def compile(self, asks: list[Ask]) -> None:
        """So that a grammar that is bad or slow never holds up the engine, or a plain request."""
        model, args = self.service.model, asks[0].args
        constrained = any(getattr(args, name) is not None for name in KINDS)
        if constrained or asks[0].prompt.calling or args.token_healing:
            loop = asyncio.get_running_loop()
            await loop.run_in_executor(_GRAMMARS, lambda: [*map(model.prepare, asks)])

    def submit(self, asks: list[Ask], stream: bool = False) -> Job:
        """A job that ends with this exchange at the latest."""
        job = self.service.submit(asks, stream)
        self.scope["cleanup"].callback(self.service.cancel, job)
        return job


class Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            return await handler(Exchange(request.scope, request.receive))

        return handle


def _parse(body: bytes) -> Any:
    too_deep = HTTPException(400, f"the body is nested too deeply: use up to {MAX_DEPTH} levels")
    try:
        value = json.loads(body)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise HTTPException(400, f"the body is not JSON ({error}): correct it") from None
    level = [value] if type(value) in (dict, list) else []
    objects = 0
    for _ in range(MAX_DEPTH):
        if (objects := objects + len(level)) > MAX_OBJECTS:
            raise HTTPException(
                400, f"the body has too many lists and objects: give up to {MAX_OBJECTS}"
            )
        if any(type(item) is dict and len(item) > MAX_KEYS for item in level):
            raise HTTPException(400, f"an object has too many keys: give up to {MAX_KEYS}")
        level = [
            inner
            for item in level
            for inner in (item.values() if type(item) is dict else item)
            if type(inner) in (dict, list)
        ]
    if level:
        raise too_deep
    return value
