"""A link to a policy server that is made again, with its task, whenever it breaks."""

import concurrent.futures
import dataclasses
import functools
import threading
import time
from typing import Any

from tensor2robot.errors import ExportError, RemoteError, T2RError
from tensor2robot.export.array_spec import Arrays
from tensor2robot.export.manifest import SERVING, Manifest, check_interface
from tensor2robot.predictors.checks import FeatureReader
from tensor2robot.predictors.remote_link import Link, LostError
from tensor2robot.predictors.remote_protocol import Message, encode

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
