"""Opens the ports, runs the protocols beside the engine, and shuts down in order."""

import asyncio
import logging
import signal
import socket
from asyncio import sleep as _linger
from collections.abc import Callable
from contextlib import ExitStack, suppress

import uvicorn

from fastgen._base.host import listen
from fastgen._engine.messages import Command, Report
from fastgen._serve import zeromq
from fastgen._serve.app import make_app
from fastgen._serve.connections import HttpServer, Room
from fastgen._serve.guard import is_loopback
from fastgen._serve.service import Service
from fastgen._serve.settings import Settings
from fastgen.errors import ConfigError, FastGenError

log = logging.getLogger("fastgen")
READING_SECONDS = 10  # for clients to take their answers, once the engine has stopped
LINGER_SECONDS = 3  # in which /health tells of a dead engine, before the process exits
UNREAD_SECONDS = 120  # for a client to take any of its answer, which waits in memory


class Server(ExitStack):
    """Holds the ports from when it is made, so that a clash is reported before the model loads."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        with ExitStack() as opened:
            self._listener = opened.enter_context(_listen(settings.host, settings.port))
            self.settings, self.sockets = settings, None
            if settings.zmq:
                address = _resolve(settings.zmq_host, "--zmq-host")[1]
                ports = settings.zmq_port, settings.zmq_pub_port
                self.sockets = zeromq.Sockets(address, *ports, settings.api_key)
                opened.callback(self.sockets.close)
                if not (is_loopback(address) or settings.api_key):
                    log.warning(
                        "anyone who reaches the ZeroMQ ports can use and stop this server: "
                        "set --api-key"
                    )
            self.push(opened.pop_all())
        address, port = self._listener.getsockname()[:2]
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        self._loopback = is_loopback(address)
        if not (self._loopback or settings.api_key):
            log.warning("anyone who reaches %s can use the model: set --api-key", self.url)

    async def serve(self, service: Service, turn: Callable[[list[Command]], Report]) -> None:
        """Returns once `service` has stopped, and has finished what was running."""
        room = Room()
        config = uvicorn.Config(
            make_app(service, self.settings, self._loopback, room),
            lifespan="off",
            http="h11",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=75,  # longer than clients', so that they are the ones to close
            timeout_graceful_shutdown=READING_SECONDS,
        )
        http = HttpServer(config, self._listener, room)
        answering = asyncio.create_task(http.serve())
        answering.add_done_callback(lambda _: service.stop())
        protocol = replying = None
        if self.sockets:
            protocol = zeromq.Protocol(service, self.sockets)
            replying = asyncio.create_task(protocol.serve())
            ends = (s.last_endpoint.decode() for s in (self.sockets.replies, self.sockets.news))  # type: ignore[union-attr]
            log.info("ZeroMQ takes requests at %s, and publishes at %s", *ends)
        log.info("serving %s at %s", service.model.name, self.url)
        try:
            await service.run(turn)
        except FastGenError:
            await _linger(LINGER_SECONDS)
            raise
        finally:
            http.should_exit = True
            await answering
            if protocol and replying:
                await protocol.finished()
                replying.cancel()
                with suppress(asyncio.CancelledError):
                    await replying


def stop_on_signals(service: Service) -> None:
    """The first signal lets what is running finish. The second does not."""
    loop = asyncio.get_running_loop()

    def on_signals(handler: Callable[[], None]) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, handler)

    def first() -> None:
        log.info("finishing the requests under way; a second signal ends them")
        on_signals(lambda: service.abort("the server was stopped: try again later"))
        service.stop()

    on_signals(first)


def _resolve(host: str, flag: str) -> tuple[socket.AddressFamily, str]:
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ConfigError(f"{flag} is {host!r}: give an address of this machine") from None
    return min((family, str(address[0])) for family, *_, address in found)  # IPv4 first


def _listen(host: str, port: int) -> socket.socket:
    listener = listen(*_resolve(host, "--host"), port, "--port or --host")
    # Connections inherit this. Without it, a token could wait for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * UNREAD_SECONDS))
    return listener
