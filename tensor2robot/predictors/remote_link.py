"""One WebSocket to a policy server, on which no call outlasts its deadline."""

import contextlib
import math
import socket
import threading
import time
from typing import Any

from tensor2robot.errors import ConfigError, RemoteError, import_extra
from tensor2robot.predictors import remote_protocol as protocol
from tensor2robot.predictors.remote_protocol import Message

_REFUSALS = {
    401: f"it needs another key. Pass key=, or set {protocol.KEY_VARIABLE}",
    503: "it has all the clients that it takes. Close the predictors that are no longer used",
}


class LostError(RemoteError):
    """The server is not there, or the connection broke. Trying again may help."""


class Link:
    """Once a call fails on the way the link is closed, so that no late reply answers a later call.

    Attributes:
      limits: The server's `max_message_bytes` and `max_task_bytes`.
      model: What the server last said of this link's model.
    """

    def __init__(self, url: str, key: str | None, seconds: float) -> None:
        self.url, self.is_closed = url, False
        self._connection = _connect(url, key, seconds)
        self._due = self._waking = math.inf
        self._wake = threading.Event()
        threading.Thread(target=self._watch, name="t2r-deadline", daemon=True).start()
        greeting = self._exchange(None, seconds).get("t2r")
        if not isinstance(greeting, dict) or greeting.get("protocol") != protocol.VERSION:
            self.close()
            found = greeting.get("protocol") if isinstance(greeting, dict) else "another server"
            raise RemoteError(
                f"{url}: expected `t2r serve` with protocol {protocol.VERSION}, found {found}. Use "
                "one release of Tensor2Robot at both ends."
            )
        self.limits: dict[str, int] = greeting["limits"]
        self.model: Message = greeting["model"]

    def call(self, name: str, seconds: float, **arguments: Any) -> Any:
        """Returns the call's result, or raises the server's error."""
        data = protocol.encode({protocol.CALL: name, **arguments})
        if len(data) > (most := self.limits["max_message_bytes"]):
            raise RemoteError(
                f"{self.url} takes messages of up to {most} bytes, and this one has {len(data)}. "
                "Send smaller batches, or raise the server's --max_message_mb."
            )
        reply = self._exchange(data, seconds)
        self.model = reply.get("model", self.model)
        if "error" in reply:
            raise protocol.to_error(reply)
        return reply["result"]

    def close(self) -> None:
        """Wakes any thread that waits on the link. It never waits itself."""
        self.is_closed = True
        self._wake.set()
        with contextlib.suppress(OSError):
            self._connection.socket.shutdown(socket.SHUT_RDWR)

    def _exchange(self, data: bytes | None, seconds: float) -> Message:
        from websockets.exceptions import ConnectionClosed

        self._due = time.monotonic() + seconds
        if self._due < self._waking:  # Most calls then cost the watching thread nothing.
            self._wake.set()
        try:
            if data is not None:
                self._connection.send(data)
            if isinstance(reply := self._connection.recv(), str):
                raise RemoteError(f"{self.url} refused the call: {reply}")
            return protocol.decode(reply)
        except BaseException as error:
            is_late = self.is_closed
            self.close()
            if not isinstance(error, ConnectionClosed):
                raise
            if is_late:
                raise RemoteError(f"{self.url} did not answer within the deadline") from None
            raise LostError(f"The connection to {self.url} was lost ({error})") from None
        finally:
            self._due = math.inf

    def _watch(self) -> None:
        """A timeout on receiving would not do: sending to a frozen server blocks too."""
        while not self.is_closed:
            self._waking = math.inf  # So that a call that starts during the next line wakes it.
            self._waking = self._due
            if (left := self._waking - time.monotonic()) <= 0:
                self.close()
            self._wake.wait(min(left, threading.TIMEOUT_MAX))
            self._wake.clear()


def _connect(url: str, key: str | None, seconds: float) -> Any:
    client = import_extra("websockets.sync.client", "serve", "A remote predictor")
    from websockets import exceptions, uri

    try:
        address = uri.parse_uri(url)
    except (exceptions.InvalidURI, ValueError) as error:
        raise ConfigError(f"Expected a URL such as ws://127.0.0.1:8000, found {url!r}") from error
    headers = {} if key is None else {"Authorization": protocol.authorization(key)}
    try:
        # Our own socket, since the library would send it through any proxy in the environment.
        own = socket.create_connection((address.host, address.port), seconds)
        own.settimeout(None)
        own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        options = {"compression": None, "max_size": None, "ping_interval": None}
        return client.connect(
            url, sock=own, additional_headers=headers, open_timeout=seconds, **options
        ).__enter__()
    except exceptions.InvalidStatus as error:
        reason = _REFUSALS.get(error.response.status_code, error)
        raise RemoteError(f"{url} refused the connection: {reason}.") from None
    except (OSError, exceptions.WebSocketException) as error:
        raise LostError(f"Cannot reach {url} ({error}). Is `t2r serve` running there?") from None
