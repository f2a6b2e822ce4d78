"""A client for `fastgen serve --zmq`."""

import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from fastgen._base import checks
from fastgen._serve import frames
from fastgen._serve.settings import Settings
from fastgen.errors import ConfigError, FastGenError, RequestError

if TYPE_CHECKING:
    from torch import Tensor

try:
    import zmq
    from zmq.utils.monitor import recv_monitor_message
except ImportError:
    raise ConfigError("the client needs pyzmq: pip install 'fastgen-llm[serve]'") from None

__all__ = ["ModelClient"]
_REFUSED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
# A server of another mechanism may hang up before its greeting has been read.
_REFUSED |= zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL


class _Silence(FastGenError):
    """No server answers."""


class ModelClient:
    """Each call makes its own connections, so any thread may make one, and nothing needs closing.

    `timeout` is the most seconds to wait for a sign of the server, not for a whole answer.
    `api_key` is the server's, if it has one, and by default $FASTGEN_API_KEY.
    """

    def __init__(
        self,
        port: int = 5555,
        pub_port: int = 5556,
        *,
        host: str = "127.0.0.1",
        timeout: float = 30.0,
        api_key: str | None = None,
    ) -> None:
        key = os.environ.get("FASTGEN_API_KEY") if api_key is None else api_key
        self._key = Settings(api_key=key, zmq=True).api_key  # checked as the server checks its own
        self._host = f"[{host.strip('[]')}]" if ":" in host else host
        self._port = checks.integer("port", port, 1, 65535, ConfigError)
        self._pub_port = checks.integer("pub_port", pub_port, 1, 65535, ConfigError)
        self._milliseconds = int(1000 * checks.real("timeout", timeout, 0.001, 1e6))

    def generate(
        self,
        inputs: "str | Sequence[int] | Tensor",
        callback: Callable[[str], object] | None = None,
        **kwargs: Any,
    ) -> str:
        """Continues a text or ids, with keywords of transformers' `generate`, and returns the text.

        `callback` is given all the text so far, after each token. If it raises, the job is stopped.
        """
        if not isinstance(inputs, str):
            inputs = checks.items("inputs", inputs, "a text, or token ids")
        job, text = secrets.randbits(63), ""
        with self._subscription() as messages:
            answer = self._ask("generate", args=(), kwargs={"inputs": inputs, **kwargs}, id=job)
            if answer == "already generating":
                raise RequestError("the server is already generating: wait, or call stop()")
            if answer != "ok":
                raise RequestError(answer.removeprefix("error: "))
            ours = (message for message in messages if message.get("id") == job)
            try:
                while (message := next(ours))["type"] != "generate_end":
                    text = message["data"]
                    if callback:
                        callback(text)
            except _Silence:
                raise
            except BaseException:
                with suppress(FastGenError):
                    self._ask("stop_generate", id=job)
                raise
        if "error" in message:
            raise FastGenError(message["error"])
        return text

    def stop(self) -> None:
        """Ends the running job, whoever began it. Its `generate` returns the text so far."""
        self._ask("stop_generate")

    def test(self) -> bool:
        """Whether the server answers."""
        try:
            return self._ask("test") == "test ok."
        except FastGenError:
            return False

    def _ask(self, function: str, **fields: Any) -> str:
        with self._socket(zmq.REQ) as socket, self._connection(socket, self._port):
            socket.send(frames.write({"function": function, **fields}))
            if not socket.poll(self._milliseconds):
                raise self._silence(self._port)
            return frames.read(socket.recv())["data"]

    @contextmanager
    def _subscription(self) -> Iterator[Iterator[dict[str, Any]]]:
        with self._socket(zmq.SUB) as socket:
            socket.rcvhwm, socket.heartbeat_ivl = 0, self._milliseconds
            socket.subscribe(frames.TOPIC)
            with self._connection(socket, self._pub_port) as monitor:
                # What is published before the server has our subscription is lost. It is on its
                # way now, and so arrives before a request that comes after a round trip.
                self._ask("test")
                yield self._messages(socket, monitor)

    @contextmanager
    def _connection(self, socket: zmq.Socket, port: int) -> Iterator[zmq.Socket]:
        """Connects and logs in. What it gives has a message once the server has gone."""
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _REFUSED
        with socket.get_monitor_socket(events) as monitor:
            try:
                self._connect(socket, port)
                if not monitor.poll(self._milliseconds):
                    raise self._silence(port)
                if recv_monitor_message(monitor)["event"] != zmq.EVENT_HANDSHAKE_SUCCEEDED:
                    raise FastGenError(
                        f"the server at {self._host}:{port} refuses this client: set api_key or "
                        "FASTGEN_API_KEY to the server's key, or neither if it has none"
                    )
                yield monitor
            finally:
                socket.disable_monitor()

    def _messages(self, socket: zmq.Socket, monitor: zmq.Socket) -> Iterator[dict[str, Any]]:
        while socket in zmq.select([socket, monitor], [], [])[0] or socket.poll(100):
            yield frames.read(socket.recv().removeprefix(frames.TOPIC))
        raise self._silence(self._pub_port)

    def _socket(self, kind: int) -> zmq.Socket:
        socket: zmq.Socket = zmq.Context.instance().socket(kind)
        socket.linger, socket.ipv6 = 0, ":" in self._host
        socket.handshake_ivl = 0  # or else libzmq would give up after 30 s, whatever `timeout` is
        if self._key is not None:
            socket.plain_username, socket.plain_password = b"fastgen", self._key.encode()
        return socket

    def _connect(self, socket: zmq.Socket, port: int) -> None:
        try:
            socket.connect(f"tcp://{self._host}:{port}")
        except zmq.ZMQError:
            raise ConfigError(f"host is {self._host!r}: give a name or an address") from None

    def _silence(self, port: int) -> FastGenError:
        return _Silence(
            f"no server answers at {self._host}:{port}: start `fastgen serve MODEL --zmq`"
        )
