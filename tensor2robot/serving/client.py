"""A predictor whose model runs on a policy server."""

import copy
import math
import os
import pathlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot._internal.optional import configurable
from tensor2robot.errors import ConfigError, ExportError, RemoteError, check_choice
from tensor2robot.export import formats
from tensor2robot.export.demonstrations import Demonstration, pack, unpack
from tensor2robot.export.manifest import Manifest
from tensor2robot.export.writing import publish
from tensor2robot.predictors.abstract_predictor import AbstractPredictor, to_demonstrations
from tensor2robot.predictors.checks import create_generator, one_sample
from tensor2robot.serving import protocol
from tensor2robot.serving.connection import Line, Settings


@configurable
class RemotePredictor(AbstractPredictor):
    """Calls the model that `t2r serve` serves. It needs no TensorFlow.

    It keeps its own demonstrations, so after a lost connection it reconnects with its task. It
    moves to new weights when the server does, and to another task only at `start_episode`.
    `load_predictor("ws://...")` returns one.

    Args:
      url: Such as "ws://127.0.0.1:8000".
      key: What the server requires. None: the environment's `T2R_API_KEY`, if there is one.
      deadline: The most seconds that `predict` takes, reconnecting included. Then it raises
        `RemoteError`, and the late answer is never returned.
      adapt_deadline: The same for adapting, saving and restoring.
      timeout: How many seconds to wait for a server that has not started yet.

    Raises:
      RemoteError: If the server cannot be reached, or refuses the connection.
      ConfigError: If an argument is not usable.
    """

    def __init__(
        self,
        url: str,
        *,
        key: str | None = None,
        deadline: float = 5.0,
        adapt_deadline: float = 600.0,
        timeout: float = 0,
    ) -> None:
        for name, seconds in {"deadline": deadline, "adapt_deadline": adapt_deadline}.items():
            if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
                raise ConfigError(
                    f"{name}: expected a number of seconds above 0, found {seconds!r}"
                )
        self._settings = Settings(url.strip(), protocol.find_key(key), deadline, adapt_deadline)
        self._seed: int | None = None
        self._start(None, timeout)

    def _start(self, taught: tuple[Demonstration, ...] | None, timeout: float = 0) -> None:
        self.seed(self._seed)
        self._taught = taught
        self._line = Line(self._settings, None if taught is None else pack(taught), timeout)
        # `task = task.add(...)` must free the old task's memory on the server.
        self._close = weakref.finalize(self, self._line.close)

    def predict(self, features: Mapping[str, Any]) -> dict[str, np.ndarray]:
        # Noise is drawn here, so each client has its own seed.
        batch, is_single = self._line.model.read(features, self._random)
        reply = self._line.call("predict", self._settings.deadline, features=batch)
        outputs = {key: np.array(value) for key, value in reply.items()}  # Those are read-only.
        return one_sample(outputs) if is_single else outputs

    def adapt_to_demonstrations(self, demonstrations: Sequence[Demonstration]) -> "RemotePredictor":
        _ = self.adaptable_manifest
        adapted = copy.copy(self)
        adapted._start(to_demonstrations(demonstrations))
        return adapted

    def _write(self, path: PathLike, format: str | None, keep_demonstrations: bool) -> str:
        is_chosen = format or formats.of_file_name(path)
        saved = self._line.call(
            "save",
            self._settings.adapt_deadline,
            format=formats.choose(format, path).name if is_chosen else None,
            keep_demonstrations=bool(keep_demonstrations),
        )

        def write(file: str) -> None:
            for name, data in saved["files"].items():
                if (relative := pathlib.PurePath(name)).anchor or ".." in relative.parts:
                    raise RemoteError(f"{self.model_path} sent a file outside the export: {name!r}")
                fs.write_bytes(os.path.join(os.path.dirname(file), name), data)

        name = check_choice("The server's format", saved["format"], formats.available())
        return publish(path, formats.get(name), write)

    def seed(self, seed: int | None) -> None:
        self._random, self._seed = create_generator(seed), seed

    def restore(self) -> bool:
        return bool(self._line.call("restore", self._settings.adapt_deadline))

    def start_episode(self) -> None:
        if self._taught is None:  # A task of its own cannot change.
            self._line.call("start_episode", self._settings.deadline)

    def close(self) -> None:
        self._close()

    @property
    def demonstrations(self) -> tuple[Demonstration, ...]:
        """Those that it was taught, or else those of the saved task that the server serves."""
        if self._taught is not None or not self._line.model.num_demonstrations:
            return self._taught or ()
        return unpack(self._line.call("demonstrations", self._settings.adapt_deadline))

    @property
    def can_adapt(self) -> bool:
        return self._line.model.adaptable_manifest is not None

    @property
    def global_step(self) -> int:
        return self.manifest.global_step if self._close.alive else -1

    @property
    def model_version(self) -> int:
        return self._line.model.version if self._close.alive else -1

    @property
    def model_path(self) -> str:
        return self._settings.url

    @property
    def manifest(self) -> Manifest:
        self._line.check_is_open()
        return self._line.model.manifest

    @property
    def adaptable_manifest(self) -> Manifest:
        served = "a model that does not adapt"
        if self.manifest.adapted_on is not None:
            served = "one task's frozen policy"
        if (manifest := self._line.model.adaptable_manifest) is None:
            raise ExportError(
                f"{self.model_path} serves {served}. Serve the export of a TaskModel, or a task "
                "saved with keep_demonstrations=True."
            )
        return manifest
