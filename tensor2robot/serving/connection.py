"""A client's WebSocket: no call outlasts its deadline, and a broken one is made again."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import math
import socket
import threading
import time
from typing import Any

from tensor2robot.errors import ConfigError, ExportError, RemoteError, T2RError, import_extra
from tensor2robot.export.arrays import Arrays
from tensor2robot.export.manifest import SERVING, Manifest, check_interface
from tensor2robot.predictors.checks import FeatureReader
from tensor2robot.serving import protocol
from tensor2robot.serving.protocol import Message, encode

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


_ENVELOPE_BYTES = 64
_RETRY_SECS = 0.1
_CONNECT_SECS = 5.0  # A deadline of one tick is too short for a handshake.


@dataclasses.dataclass(frozen=True)
class Settings:
    """`RemotePredictor` describes them."""

    url: str
    key: str | None = dataclasses.field(repr=False)
    deadline: float
    adapt_deadline: float


@dataclasses.dataclass(frozen=True)
class Model:
    """What the server says of the predictor that answers a link."""

    manifest: Manifest
    adaptable_manifest: Manifest | None
    version: int
    num_demonstrations: int

    @classmethod
    def of(cls, fields: Message, url: str) -> "Model":
        adaptable = fields["adaptable_manifest"] and Manifest.from_json(
            fields["adaptable_manifest"], url
        )
        manifest = Manifest.from_json(fields["manifest"], url)
        return cls(manifest, adaptable, fields["version"], fields["num_demonstrations"])

    @functools.cached_property
    def read(self) -> FeatureReader:
        """Resizes frames before they are sent. The server turns one that keeps its size."""
        manifest, inputs = self.manifest, self.manifest.inputs(SERVING)
        cameras = manifest.find_cameras(SERVING, manifest.task_description).items()
        return FeatureReader(
            manifest, {k: c for k, c in cameras if c.size != inputs[k].shape[-3:-1]}
        )


class Line:
    """Has a link of its own, so that the server keeps its task apart, and frees it with the link.

    Args:
      settings: Where the server is, and the deadlines.
      task: The packed demonstrations to adapt on. None: the server's model as it is.
      timeout: How long to wait for a server that is not there yet.
    """

    def __init__(self, settings: Settings, task: Arrays | None, timeout: float = 0) -> None:
        self.settings, self._task = settings, task
        self._lock, self._is_closed = threading.Lock(), False
        link, end = None, time.monotonic() + timeout
        while link is None:
            try:
                link = self._open()
            except LostError as error:
                if time.monotonic() >= end:
                    raise RemoteError(str(error)) from None
                time.sleep(_RETRY_SECS)
        self._described, self.model = link.model, Model.of(link.model, settings.url)
        self._link: concurrent.futures.Future[Link] = concurrent.futures.Future()
        self._link.set_result(link)

    def call(self, name: str, seconds: float, **arguments: Any) -> Any:
        """Returns the call's result within `seconds`, or raises."""
        end = time.monotonic() + seconds
        if not self._lock.acquire(timeout=seconds):
            raise RemoteError(f"{self.settings.url} was busy with another thread's call")
        try:
            try:
                return self._call(name, end, arguments)
            except LostError:  # The server may have restarted since the last call.
                return self._call(name, end, arguments)
        except LostError as error:
            raise RemoteError(str(error)) from None
        finally:
            self._lock.release()

    def close(self) -> None:
        self._is_closed = True
        self._link.add_done_callback(
            lambda made: None if made.exception() else made.result().close()
        )

    def check_is_open(self) -> None:
        if self._is_closed:
            raise ExportError(f"The predictor of {self.settings.url} is closed")

    def _call(self, name: str, end: float, arguments: dict[str, Any]) -> Any:
        self.check_is_open()
        if self._link.done() and (self._link.exception() or self._link.result().is_closed):
            self._link = concurrent.futures.Future()
            # Adapting again may take longer than any one call may wait.
            threading.Thread(target=self._reopen, args=[self._link], daemon=True).start()
        try:
            link = self._link.result(end - time.monotonic())
        except concurrent.futures.TimeoutError:
            raise RemoteError(f"{self.settings.url} did not answer within the deadline") from None
        if link.model is not self._described and name not in ("start_episode", "restore"):
            self._check_same_task(Model.of(link.model, link.url))  # The server has restarted.
        result = link.call(name, end - time.monotonic(), **arguments)
        if link.model is not self._described:
            self._described, self.model = link.model, Model.of(link.model, link.url)
        return result

    def _check_same_task(self, found: Model) -> None:
        if found.manifest.task_digest != self.model.manifest.task_digest:
            raise RemoteError(
                f"{self.settings.url} has come back with another task, or with none. To go on with "
                "what it serves now, start a new episode: policy.reset(), or start_episode()."
            )

    def _reopen(self, made: concurrent.futures.Future[Link]) -> None:
        try:
            link = self._open()
            try:
                self.check_is_open()
                check_interface(self.model.manifest, Model.of(link.model, link.url).manifest, "It")
            except T2RError as error:
                link.close()
                raise RemoteError(f"{link.url} now serves another model. {error}") from None
            made.set_result(link)
        except Exception as error:
            made.set_exception(error)

    def _open(self) -> Link:
        settings = self.settings
        link = Link(settings.url, settings.key, max(settings.deadline, _CONNECT_SECS))
        if self._task is None:
            return link
        try:
            task = encode(self._task)
            if len(task) > (most := link.limits["max_task_bytes"]):
                raise RemoteError(
                    f"{link.url} takes up to {most} bytes of demonstrations, and these are "
                    f"{len(task)}. Drop some, or raise the server's --max_task_mb."
                )
            end = time.monotonic() + settings.adapt_deadline
            size = link.limits["max_message_bytes"] - _ENVELOPE_BYTES
            for start in range(0, len(task), size):
                link.call("upload", end - time.monotonic(), data=task[start : start + size])
            link.call("adapt", end - time.monotonic())
        except BaseException:
            link.close()
            raise
        return link
