"""A predictor that serves one version at a time, and moves to newer ones without stopping."""

import copy
import logging
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot._internal.fs import PathLike
from tensor2robot.errors import ConfigError, ExportError, T2RError
from tensor2robot.export.manifest import SERVING, Manifest
from tensor2robot.predictors.abstract_predictor import AbstractPredictor
from tensor2robot.predictors.demonstrations import Demonstration, as_tuple, warn_of_problems
from tensor2robot.predictors.following import Follower
from tensor2robot.predictors.saving import save
from tensor2robot.predictors.snapshot import Snapshot
from tensor2robot.predictors.sources import Source

_log = logging.getLogger("tensor2robot")


class VersionedPredictor(AbstractPredictor):
    """Serves what a `Source` loads. `load_predictor` describes the arguments."""

    def __init__(
        self,
        source: Source,
        timeout: float,
        follow: bool,
        poll_secs: float,
        swap_between_episodes: bool,
    ) -> None:
        if poll_secs <= 0:
            raise ConfigError(f"poll_secs: expected more than 0, found {poll_secs}")
        if swap_between_episodes and not follow:
            raise ConfigError("swap_between_episodes has no effect without follow=True")
        self._source, self._timeout, self._poll_secs = source, timeout, poll_secs
        self._swap_between_episodes = swap_between_episodes
        self._follower = Follower(poll_secs) if follow else None
        self._seed: int | None = None
        self._start(None)

    def _start(self, taught: Snapshot | None) -> None:
        self._current, self._is_taught = taught, taught is not None
        self.seed(self._seed)
        self._staged: Snapshot | None = None
        self._refused: weakref.ref[Snapshot] | None = None
        self._is_closed = False
        self._update_lock = threading.Lock()  # Held while adapting, so callers never wait for it.
        self._swap_lock = threading.Lock()
        if self._follower:
            self._follower.add(self)

    def predict(self, features: Mapping[str, Any]) -> dict[str, np.ndarray]:
        return (self._current or self._snapshot).predict(features, self._random)

    def adapt_to_demonstrations(
        self, demonstrations: Sequence[Demonstration]
    ) -> "VersionedPredictor":
        demonstrations = as_tuple(demonstrations)
        snapshot = self._snapshot.adapted(demonstrations)
        warn_of_problems(demonstrations, snapshot.manifest)
        adapted = copy.copy(self)
        adapted._start(snapshot)
        return adapted

    def save(
        self, path: PathLike, format: str | None = None, *, keep_demonstrations: bool = False
    ) -> str:
        return save(self._snapshot, path, format, keep_demonstrations)

    def seed(self, seed: int | None) -> None:
        self._random, self._seed = seeded(seed), seed

    def restore(self) -> bool:
        """Moves to the newest version, waiting up to `timeout` for a first. Returns if it has."""
        if self._is_closed:
            raise ExportError(f"The predictor of {self._source.path} is closed")
        deadline = time.monotonic() + self._timeout
        while self._source.newest() is None and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(self._poll_secs, left))
        is_newest = self._catch_up()
        self.start_episode()
        return is_newest and self._source.error is None

    def start_episode(self) -> None:
        with self._swap_lock:
            if self._staged is not None:
                _log.debug("Now serving %s", self._staged.path)
                self._current, self._staged = self._staged, None

    def close(self) -> None:
        if self._follower:
            self._follower.remove(self)
        with self._update_lock, self._swap_lock:
            self._current, self._staged, self._is_closed = None, None, True

    @property
    def can_adapt(self) -> bool:
        return self._snapshot.runtime.manifest.learner is not None

    @property
    def demonstrations(self) -> tuple[Demonstration, ...]:
        return self._snapshot.demonstrations

    @property
    def global_step(self) -> int:
        return current.manifest.global_step if (current := self._current) else -1

    @property
    def model_version(self) -> int:
        return current.version if (current := self._current) else -1

    @property
    def model_path(self) -> str:
        return self._snapshot.path

    @property
    def _manifest(self) -> Manifest:
        return self._snapshot.manifest

    @property
    def _adaptable_manifest(self) -> Manifest:
        return self._snapshot.adaptable_manifest

    @property
    def _snapshot(self) -> Snapshot:
        if (current := self._current) is not None:
            return current
        state = "is closed" if self._is_closed else "has loaded nothing yet. Call restore() first"
        raise ExportError(f"The predictor of {self._source.path} {state}.")

    def _catch_up(self) -> bool:
        """Gets the source's newest version ready, and returns whether this predictor accepts it."""
        newest = self._source.newest()
        with self._update_lock:
            if newest is None or self._is_closed or (self._refused and self._refused() is newest):
                return False
            with self._swap_lock:
                old = self._staged or self._current
            if old is not None and old.runtime is newest.runtime:
                return True
            try:
                new = newest if old is None else self._successor(old, newest)
            except T2RError as error:
                _log.warning("Skipping %s. %s", newest.path, error)
                self._refused = weakref.ref(newest)
                return False
            with self._swap_lock:
                self._staged = new
            if old is None or not self._swap_between_episodes:
                self.start_episode()
            return True

    def _successor(self, old: Snapshot, new: Snapshot) -> Snapshot:
        """`new`, adapted as `old` was. Raises unless it can take the calls that `old` takes."""
        # A task that was loaded from a file gives way to another task, but never to a bare model.
        loses_task = old.manifest.adapted_on is not None and new.manifest.adapted_on is None
        if loses_task and not self._is_taught and not old.demonstrations:
            raise ExportError(
                "Expected one task's policy, found a model that has not been adapted. A task is "
                "adapted again only if it was saved with keep_demonstrations=True."
            )
        if loses_task or self._is_taught:
            new = new.adapted(old.demonstrations)
            if _diverged(new) and not _diverged(old):
                raise ExportError("It diverges when it adapts to this task's demonstrations.")
        for what, expected, found in [
            ("inputs", _inputs(old), _inputs(new)),
            ("episode window", old.manifest.episode_window, new.manifest.episode_window),
        ]:
            if expected != found:
                raise ExportError(f"Expected the {what} {expected}, found {found}.")
        if new.problem and not old.problem:
            raise ExportError(f"It fails {new.problem}")
        if not old.output_shapes.items() <= new.output_shapes.items():
            raise ExportError(
                f"Expected the outputs {old.output_shapes}, found {new.output_shapes}."
            )
        if old.manifest.adapts and not new.manifest.learner:
            raise ExportError("Expected a model that adapts, found one that does not.")
        return new


def seeded(seed: int | None) -> np.random.Generator:
    """NumPy's generator, or a `ConfigError` if `seed` cannot seed it."""
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"seed: expected None, or 0 or more, found {seed!r}") from error


def _diverged(snapshot: Snapshot) -> bool:
    return bool((snapshot.manifest.adapted_on or {}).get("report", {}).get("diverged"))


def _inputs(snapshot: Snapshot) -> dict[str, str]:
    return {key: str(spec) for key, spec in snapshot.manifest.inputs(SERVING).items()}
