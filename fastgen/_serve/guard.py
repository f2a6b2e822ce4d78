"""What every HTTP request passes through before a route sees it."""

import asyncio
import ipaddress
import secrets
from contextlib import ExitStack
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.routing import Match
from starlette.types import Message, Receive, Scope, Send

from fastgen._openai.model import Refusal
from fastgen._openai.replies import dumps
from fastgen._serve.connections import Room
from fastgen._serve.metrics import Metrics
from fastgen._serve.settings import Settings

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
BODY_SECONDS = 60  # of silence, within a body


def reply(value: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(dumps(value), status, headers, "application/json")


def error_body(error: Exception) -> dict[str, Any]:
    status, param = getattr(error, "status", 400), getattr(error, "param", None)
    kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
    code = getattr(error, "code", None)
    return {"error": {"message": str(error), "type": kind, "param": param, "code": code}}


def error_reply(error: Exception, headers: Any = None) -> Response:
    status = getattr(error, "status", 400)
    return reply(error_body(error), status, headers or _HEADERS.get(status))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    """Checks the sender and the body, and cancels the route if the client goes away.

    A route finds `scope["cleanup"]`, an ExitStack that closes when the exchange ends in any way.
    """

    def __init__(
        self, app: Starlette, settings: Settings, loopback: bool, metrics: Metrics, room: Room
    ) -> None:
        self._app, self._settings, self._loopback, self._metrics = app, settings, loopback, metrics
        self._room = room

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "path", "other")
                self._metrics.responses.labels(route, message["status"]).inc()
                if self._room.crowded:
                    message["headers"] = [*message["headers"], (b"connection", b"close")]
            await send(message)

        headers = Headers(scope=scope)
        try:
            self._check(scope, headers)
            body = await self._read(headers, receive)
            # After the body, since closing on unread bytes may destroy the reply.
            if scope["method"] == "POST" and self._room.requests >= (most := self._room.lasting):
                raise Refusal(429, f"{most} requests are under way: try again soon")
        except Refusal as error:
            await error_reply(error)(scope, receive, counting)
            return
        if body is None:
            return
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        with ExitStack() as scope["cleanup"]:
            route = asyncio.ensure_future(self._app(scope, replay.get, counting))
            gone = asyncio.ensure_future(receive())
            self._room.requests += 1
            try:
                await asyncio.wait((route, gone), return_when=asyncio.FIRST_COMPLETED)
            except asyncio.CancelledError:
                pass  # a shutdown has given up on this reader, which needs no traceback
            finally:
                self._room.requests -= 1
                gone.cancel()
                route.cancel()
                await asyncio.wait((route,))
            if not route.cancelled():
                route.result()

    def _check(self, scope: Scope, headers: Headers) -> None:
        if (key := self._settings.api_key) is not None:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            right = secrets.compare_digest(given.strip().encode("latin-1"), key.encode())
            if not (right and scheme.lower() == "bearer") and scope["path"] != "/health":
                message = "the API key is wrong: send `Authorization: Bearer KEY`"
                raise Refusal(401, message, code="invalid_api_key")
        elif self._loopback:
            # A web page can point a name of its own at 127.0.0.1, but cannot hide that name.
            host = headers.get("host", "localhost")
            if not is_loopback(host if host.endswith("]") else host.rsplit(":", 1)[0]):
                raise Refusal(
                    403, "the Host is not a loopback one: use localhost, or serve with --api-key"
                )
        # A page may post a form or plain text anywhere. For JSON, its browser asks us first.
        kind = headers.get("content-type", "").partition(";")[0].strip().lower()
        if scope["method"] == "POST" and kind != "application/json" and self._has_route(scope):
            raise Refusal(
                415, "the body is not marked as JSON: send Content-Type: application/json"
            )

    def _has_route(self, scope: Scope) -> bool:
        """Where there is none, nothing runs, and 404 or 405 is the more useful answer."""
        return any(route.matches(dict(scope))[0] == Match.FULL for route in self._app.routes)

    async def _read(self, headers: Headers, receive: Receive) -> bytes | None:
        """The body, or None if the client has left."""
        body, most, more = bytearray(), self._settings.max_body_bytes, True
        declared = int(headers.get("content-length", 0))
        while more and max(declared, len(body)) <= most:
            try:
                async with asyncio.timeout(BODY_SECONDS):
                    message = await receive()
            except TimeoutError:
                raise Refusal(408, "the body stopped coming: send the request again") from None
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
        if max(declared, len(body)) > most:
            raise Refusal(
                413, f"the body is over {most} bytes: send less, or raise --max-body-bytes"
            )
        return bytes(body)
