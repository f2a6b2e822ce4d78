"""alpaca_lora_4bit's protocol: requests on a REP socket, and the text so far on a PUB socket."""

import asyncio
import logging
import secrets
from typing import Any

import zmq
import zmq.asyncio

from fastgen._serve import frames
from fastgen._serve.service import Job, Service
from fastgen._serve.transformers_args import Sentinel, read_call
from fastgen._text.prompts import Prompt
from fastgen.errors import ConfigError, FastGenError, RequestError

log = logging.getLogger("fastgen")
BACKLOG = 8192  # messages kept for a subscriber that has fallen behind
ZAP = "inproc://zeromq.zap.01"  # where libzmq asks whether to let a peer in (ZeroMQ RFC 27)


class Sockets:
    """Bound at once, so that a port in use is reported before the model loads."""

    def __init__(self, address: str, port: int, pub_port: int, key: str | None) -> None:
        self._context, self._key = zmq.asyncio.Context(), key
        if key is not None:
            self._logins = self._context.socket(zmq.REP)
            self._logins.bind(ZAP)
        try:
            self.replies = self._bind(zmq.REP, address, port, "--zmq-port")
            self.news = self._bind(zmq.PUB, address, pub_port, "--zmq-pub-port")
        except ConfigError:
            self.close()
            raise

    async def check_logins(self) -> None:
        """With a key, no peer's handshake on either port ends until this has seen its password."""
        while self._key is not None:
            version, request, *_, password = await self._logins.recv_multipart()
            status = b"200" if secrets.compare_digest(password, self._key.encode()) else b"400"
            await self._logins.send_multipart([version, request, status, b"", b"", b""])

    def close(self) -> None:
        self._context.destroy(linger=1000)

    def _bind(self, kind: int, address: str, port: int, flag: str) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        socket.ipv6, socket.sndhwm = ":" in address, BACKLOG
        socket.maxmsgsize = 4 * frames.MAX_BYTES  # past this, libzmq drops the sender unanswered
        if kind == zmq.REP:
            socket.rcvhwm = 4
        # This turns off ZMTP 1.0, which has no greeting: a web page's POST could pass for it.
        socket.zap_domain = b"fastgen"
        if self._key is not None:
            socket.plain_server = True
            socket.handshake_ivl = 0  # a login waits for the model to load, however long that is
        try:
            socket.bind(f"tcp://{f'[{address}]' if ':' in address else address}:{port or '*'}")
        except zmq.ZMQError as error:
            cause = zmq.strerror(error.errno or 0)
            raise ConfigError(
                f"ZeroMQ cannot listen on {address} port {port} ({cause}): "
                f"change {flag} or --zmq-host"
            ) from None
        return socket


class Protocol:
    """Messages carry no request ids, so one job runs at a time."""

    def __init__(self, service: Service, sockets: Sockets) -> None:
        self._service, self._sockets = service, sockets
        self._publisher: asyncio.Task[None] | None = None
        self._job: Job | None = None
        self._label: dict[str, int] = {}

    async def serve(self) -> None:
        await asyncio.gather(self._sockets.check_logins(), self._answer_all())

    async def _answer_all(self) -> None:
        while True:
            parts = await self._sockets.replies.recv_multipart()
            try:
                if len(parts) != 1:
                    raise RequestError(f"the message has {len(parts)} frames: send one")
                reply = await self._answer(await asyncio.to_thread(frames.read, parts[0]))
            except Exception as error:  # a REP socket that owes a reply takes no other request
                reply = {"type": "rsp", "data": f"error: {_cause(error)}"}
            await self._sockets.replies.send(frames.write(reply))

    async def finished(self) -> None:
        """Waits until the last job's end is published."""
        if self._publisher:
            await self._publisher

    async def _answer(self, message: Any) -> dict[str, str]:
        match message.get("function") if isinstance(message, dict) else None:
            case "generate":
                try:
                    return {"type": "generate_rsp", "data": await self._generate(message)}
                except Exception as error:
                    return await self._refuse(message, _cause(error))
            case "stop_generate":
                if self._job and _label(message) in ({}, self._label):
                    self._service.cancel(self._job)
                    await self.finished()
                return {"type": "stop_generate_rsp", "data": "ok"}
            case "test":
                return {"type": "test", "data": "test ok."}
            case "exit":
                self._service.stop()
                return {"type": "exit_rsp", "data": "ok"}
        return {"type": "rsp", "data": "no function"}

    async def _refuse(self, message: dict[str, Any], cause: str) -> dict[str, str]:
        """Without an id, it must be a job that fails at once.

        Some callers wait for an end whatever the reply. Others listen only after "ok", and would
        take an end that they had not waited for as their next job's.
        """
        if _label(message):
            return {"type": "generate_rsp", "data": f"error: {cause}"}
        log.warning("a ZeroMQ request was refused: %s", cause)
        await self._send(type="generate_end", error=cause)
        return {"type": "generate_rsp", "data": "ok", "error": cause}

    async def _generate(self, message: dict[str, Any]) -> str:
        if self._publisher and not self._publisher.done():
            return "already generating"
        call = self._service.model, message.get("args", []), message.get("kwargs", {})
        ask, sentinels = await asyncio.to_thread(read_call, *call)
        self._job = job = self._service.submit([ask], stream=True)
        self._label = _label(message)
        self._publisher = asyncio.create_task(self._publish(job, ask.prompt, sentinels))
        return "ok"

    async def _send(self, **message: Any) -> None:
        await self._sockets.news.send(frames.TOPIC + frames.write(message))

    async def _publish(self, job: Job, prompt: Prompt, sentinels: list[Sentinel]) -> None:
        # The new tokens are decoded on their own: clients put back the space that this drops.
        decoder, tokens, text, end = self._service.model.decoder(), list(prompt.ids), "", {}
        try:
            async for updates in job.updates():
                new = [token for update in updates for token in update.piece.token_ids]
                for count, token in enumerate(new, 1):
                    tokens.append(token)
                    met = any(sentinel.ends(tokens) for sentinel in sentinels)
                    last = met or (count == len(new) and updates[-1].piece.finish_reason)
                    text += decoder.push(token) + (decoder.finish() if last else "")
                    await self._send(type="generate", data=text, **self._label)
                    if met:
                        return
        except FastGenError as error:
            end = {"error": str(error)}
        finally:
            self._service.cancel(job)
            await self._send(type="generate_end", **end, **self._label)


def _cause(error: Exception) -> str:
    if isinstance(error, FastGenError):
        return str(error)
    log.error("a ZeroMQ request failed", exc_info=error)
    return "the request failed: see the server's log"


def _label(message: dict[str, Any]) -> dict[str, int]:
    """Our own client adds an id, to tell its job from the one before and the one after."""
    return {"id": message["id"]} if type(message.get("id")) is int else {}
