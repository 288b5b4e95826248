"""One client's messages, and the task that belongs to it alone."""

import dataclasses
import inspect
import logging
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tensor2robot._internal import fs
from tensor2robot.errors import ConfigError, DataError, RemoteError, T2RError, check_choice
from tensor2robot.export import demonstrations, formats
from tensor2robot.predictors.abstract_predictor import AbstractPredictor
from tensor2robot.serving import protocol
from tensor2robot.serving.openpi import OpenpiPolicy
from tensor2robot.serving.protocol import Message

MAX_BATCH = 4096  # A small message can hold more samples than the model has memory for.

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Limits:
    """What a client may send."""

    max_message_bytes: int
    max_task_bytes: int

    @classmethod
    def of(cls, max_message_mb: float, max_task_mb: float) -> "Limits":
        for name, size in {"max_message_mb": max_message_mb, "max_task_mb": max_task_mb}.items():
            if not 0.001 <= size < np.inf:
                raise ConfigError(f"{name}: expected 0.001 or more, found {size}")
        return cls(int(max_message_mb * 1e6), int(max_task_mb * 1e6))


class Session:
    """Answers one connection, from the served predictor until the client adapts its own.

    It gets the served predictor's new weights at once, and another task only as an episode starts.
    """

    def __init__(self, served: AbstractPredictor, openpi: OpenpiPolicy, limits: Limits) -> None:
        self._served, self._has_own_task = served, False
        self._start_episode()
        self._openpi, self._limits = openpi, limits
        self._uploaded = bytearray()
        self._described: object = None
        self._last_reply: float | None = None
        self._timing: dict[str, float] = {}
        self._calls: dict[str, Callable[..., Any]] = {
            "predict": self._predict,
            "upload": self._upload,
            "adapt": self._adapt,
            "demonstrations": lambda: demonstrations.pack(self._predictor.demonstrations),
            "restore": self._restore,
            "start_episode": self._start_episode,
            "save": self._save,
        }

    def greeting(self) -> bytes:
        """The first message, which openpi calls the metadata."""
        ours = {"protocol": protocol.VERSION, "limits": dataclasses.asdict(self._limits)}
        return protocol.encode({"t2r": ours | self._news(), "action_horizon": self._openpi.horizon})

    def answer(self, data: bytes | str) -> bytes | str:
        """Returns the reply, or as text a refusal that ends the connection."""
        is_ours = False
        try:
            message = protocol.decode(data)
            self._take_new_weights()
            if is_ours := protocol.CALL in message:
                return protocol.encode({"result": self._call(message), **self._news()})
            return protocol.encode(self._infer(message))
        except T2RError as error:
            refusal = error
        except RecursionError:
            refusal = DataError("Expected maps of arrays, found maps nested too deeply")
        except Exception:
            _log.exception("A call failed")
            refusal = RemoteError("The server failed on this call. Its log has the cause.")
        return protocol.encode(protocol.from_error(refusal)) if is_ours else str(refusal)

    def close(self) -> None:
        if self._has_own_task:
            self._predictor.close()

    def _start_episode(self) -> None:
        if not self._has_own_task:
            self._served.start_episode()
            self._predictor = self._served.pin()

    def _take_new_weights(self) -> None:
        own = self._predictor.manifest
        if not self._has_own_task and self._served.manifest is not own:
            newest = self._served.pin()
            if newest.manifest.task_digest == own.task_digest != "":
                self._predictor = newest

    def _restore(self) -> bool:
        is_newest = (self._predictor if self._has_own_task else self._served).restore()
        self._start_episode()
        return is_newest

    def _news(self) -> Message:
        """Describes the model if the client has not been told of this version yet."""
        predictor = self._predictor
        manifest, version = present = predictor.manifest, predictor.model_version
        if present == self._described:
            return {}
        self._described = present
        adaptable = predictor.adaptable_manifest.to_json() if predictor.can_adapt else None
        return {
            "model": {
                "manifest": manifest.to_json(),
                "adaptable_manifest": adaptable,
                "version": version,
                "num_demonstrations": len(predictor.demonstrations),
            }
        }

    def _infer(self, observation: Message) -> Message:
        start = time.perf_counter()
        reply = self._openpi.infer(self._predictor, observation)
        end = time.perf_counter()
        took = {"infer_ms": (end - start) * 1e3}
        reply |= {"policy_timing": took, "server_timing": took | self._timing}
        self._timing = {"prev_total_ms": (end - (self._last_reply or start)) * 1e3}
        self._last_reply = end
        return reply

    def _call(self, message: Message) -> Any:
        name = check_choice("The call", f"{message.pop(protocol.CALL)!s:.40}", self._calls)
        if message.keys() != (names := inspect.signature(self._calls[name]).parameters).keys():
            raise DataError(f"{name}: expected the arguments {list(names)}, found others")
        return self._calls[name](**message)

    def _predict(self, features: Any) -> Message:
        size = max(len(value) if value.ndim else 1 for value in _arrays(features).values())
        if size > MAX_BATCH:
            raise DataError(f"A server takes batches of up to {MAX_BATCH} samples, found {size}")
        return self._predictor.predict(features)

    def _upload(self, data: Any) -> None:
        if not isinstance(data, bytes):
            raise DataError(f"upload: expected bytes, found {type(data).__name__}")
        if len(self._uploaded) + len(data) > (most := self._limits.max_task_bytes):
            self._uploaded = bytearray()
            raise DataError(f"The server takes up to {most} bytes of demonstrations")
        self._uploaded += data

    def _adapt(self) -> None:
        arrays, self._uploaded = protocol.decode(self._uploaded), bytearray()
        taught = demonstrations.unpack(arrays and _arrays(arrays))
        adapted = self._served.adapt_to_demonstrations(taught)
        self.close()
        self._predictor, self._described, self._has_own_task = adapted, None, True

    def _save(self, format: Any, keep_demonstrations: Any) -> Message:
        """The client writes the files, so no path or module of its choosing is ever opened here."""
        if format is not None:
            format = check_choice("format", f"{format!s:.40}", formats.available())
        with tempfile.TemporaryDirectory() as folder:
            keep = keep_demonstrations is True
            path = self._predictor.save(folder, format, keep_demonstrations=keep)
            names, written = fs.list_files(path), formats.in_folder(path)
            files = {name: fs.read_bytes(os.path.join(path, name)) for name in names}
        return {"format": written and written.name, "files": files}


def _arrays(values: Any) -> dict[str, np.ndarray]:
    items = values.items() if isinstance(values, dict) else ()
    if not items or not all(type(k) is str and isinstance(v, np.ndarray) for k, v in items):
        raise DataError("Expected a flat map of arrays")
    return dict(items)
