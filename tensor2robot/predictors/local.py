"""Predictors that run on this machine, and move to newer versions without stopping."""

import abc
import atexit
import contextlib
import copy
import gc
import logging
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot._internal.optional import configurable
from tensor2robot.errors import CheckpointError, ConfigError, ExportError, T2RError
from tensor2robot.export.demonstrations import Demonstration
from tensor2robot.export.manifest import Manifest, check_interface
from tensor2robot.export.reading import list_exports
from tensor2robot.predictors.abstract_predictor import AbstractPredictor, to_demonstrations
from tensor2robot.predictors.checks import create_generator
from tensor2robot.predictors.snapshot import Snapshot

_log = logging.getLogger(__name__)


class Member(Protocol):
    def _catch_up(self) -> object: ...


class Follower:
    """Has its members catch up every `poll_secs`, for as long as any of them is in use."""

    def __init__(self, poll_secs: float) -> None:
        self._poll_secs = poll_secs
        self._members: weakref.WeakSet[Member] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, member: Member) -> None:
        with self._lock:
            self._members.add(member)
            if self._thread is None:
                self._wake.clear()
                self._thread = threading.Thread(target=self._run, name="t2r-follow", daemon=True)
                self._thread.start()
                # Python would otherwise kill the thread inside TensorFlow, which aborts.
                atexit.register(self._stop)

    def remove(self, member: Member) -> None:
        with self._lock:
            self._members.discard(member)
            if not self._members:
                self._wake.set()

    def _stop(self) -> None:
        with self._lock:
            self._members.clear()
            self._wake.set()
            thread = self._thread
        if thread is not None:
            thread.join()

    def _run(self) -> None:
        while self._poll():
            pass

    def _poll(self) -> bool:
        self._wake.wait(self._poll_secs)
        with self._lock:
            self._wake.clear()
            members = list(self._members)
            if not members:
                self._thread = None
                atexit.unregister(self._stop)
                return False
        for member in members:
            try:
                member._catch_up()
            except Exception:  # A lost mount, say. The robot carries on, and so must this thread.
                _log.exception("Looking for a new version failed; the present one keeps serving")
        return True


class Source(abc.ABC):
    """Loads each version once, for a predictor and all those adapted from it.

    Attributes:
      error: Why the newest version did not load. None if it did, or if there is none.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = fs.normalize(path)
        self.error: T2RError | None = None
        self._newest: Snapshot | None = None
        self._loaded: tuple[str, Hashable] | None = None
        self._broken: dict[str, tuple[Hashable, T2RError, bool]] = {}
        self._lock = threading.Lock()

    @abc.abstractmethod
    def candidates(self) -> list[str]:
        """The versions' paths, oldest first."""

    @abc.abstractmethod
    def load(self, path: str) -> Snapshot:
        """Loads and warms one version."""

    def fingerprint(self, path: str) -> Hashable:
        """Changes when the version's files do."""
        return None

    def newest(self, fall_back: bool = True) -> Snapshot | None:
        """The newest version that loads. A damaged one is tried again only after it changes."""
        with self._lock:
            paths, errors = self.candidates(), []
            self._broken = {path: self._broken[path] for path in paths if path in self._broken}
            for path in reversed(paths):
                fingerprint = self.fingerprint(path)
                if (path, fingerprint) == self._loaded:
                    break
                if error := self._try(path, fingerprint, report=fall_back):
                    errors.append(error)
                if not (error and fall_back):
                    break
            self.error = errors[0] if errors else None
            return self._newest

    def _try(self, path: str, fingerprint: Hashable, report: bool) -> T2RError | None:
        seen, old_error, may_pass = self._broken.get(path, (None, None, True))
        if seen == fingerprint and not may_pass:
            return old_error
        if self._newest and self._newest.runtime.signatures:
            gc.collect()  # TensorFlow holds a dropped model in cycles, which Python frees late.
        try:
            snapshot = self.load(path)
            if snapshot.problem and self._newest and not self._newest.problem:
                raise ExportError(f"It fails {snapshot.problem}")
        except T2RError as error:
            if report and (seen, str(old_error)) != (fingerprint, str(error)):
                _log.warning("Skipping %s. %s", path, error)
            # A fresh error, since the traceback of this one would keep the broken model in memory.
            is_outage = isinstance(error.__cause__, OSError)
            self._broken[path] = (fingerprint, type(error)(str(error)), is_outage)
            return self._broken[path][1]
        if snapshot.problem:
            _log.warning("%s could not be warmed. It fails %s", path, snapshot.problem)
        self._newest, self._loaded = snapshot, (path, fingerprint)
        return None


class ExportSource(Source):
    """A folder of versions, one version, or one file."""

    def candidates(self) -> list[str]:
        return list_exports(self.path)

    def load(self, path: str) -> Snapshot:
        return Snapshot.load(path)

    def fingerprint(self, path: str) -> Hashable:
        with contextlib.suppress(OSError):  # Its files are coming or going.
            names = fs.list_files(path)
            files = [os.path.join(path, name) for name in names] or [path]
            return tuple((file, fs.stamp(file)) for file in files)
        return None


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
        return (self._current or self.snapshot).predict(features, self._random)

    def adapt_to_demonstrations(
        self, demonstrations: Sequence[Demonstration]
    ) -> "VersionedPredictor":
        snapshot = self.snapshot.adapt(to_demonstrations(demonstrations))
        adapted = copy.copy(self)
        adapted._start(snapshot)
        return adapted

    def pin(self) -> "VersionedPredictor":
        pinned = copy.copy(self)
        pinned._follower = None
        pinned._start(self.snapshot)
        pinned._is_taught = self._is_taught
        return pinned

    def _write(self, path: PathLike, format: str | None, keep_demonstrations: bool) -> str:
        return self.snapshot.save(path, format, keep_demonstrations)

    def seed(self, seed: int | None) -> None:
        self._random, self._seed = create_generator(seed), seed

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
        return self.snapshot.runtime.manifest.learner is not None

    @property
    def demonstrations(self) -> tuple[Demonstration, ...]:
        return self.snapshot.demonstrations

    @property
    def global_step(self) -> int:
        return current.manifest.global_step if (current := self._current) else -1

    @property
    def model_version(self) -> int:
        return current.version if (current := self._current) else -1

    @property
    def model_path(self) -> str:
        return self.snapshot.path

    @property
    def manifest(self) -> Manifest:
        return self.snapshot.manifest

    @property
    def adaptable_manifest(self) -> Manifest:
        return self.snapshot.adaptable_manifest

    @property
    def snapshot(self) -> Snapshot:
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
                current = self._current
            if current is None or not (self._swap_between_episodes or _changes_task(current, new)):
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
            new = new.adapt(old.demonstrations)
        check_interface(old.manifest, new.manifest, "It")
        if new.problem and not old.problem:
            raise ExportError(f"It fails {new.problem}")
        if not old.output_shapes.items() <= new.output_shapes.items():
            raise ExportError(
                f"Expected the outputs {old.output_shapes}, found {new.output_shapes}."
            )
        if old.manifest.adapts and not new.manifest.learner:
            raise ExportError("Expected a model that adapts, found one that does not.")
        return new


def _changes_task(old: Snapshot, new: Snapshot) -> bool:
    digest = new.manifest.task_digest
    return digest != old.manifest.task_digest or digest == ""


@configurable
class ExportedSavedModelPredictor(VersionedPredictor):
    """Serves exports of any format, which need not exist yet. It loads nothing until `restore`.

    Args:
      export_dir: A folder of versions, one version, or one file.
      timeout: How many seconds `restore` waits for a first version.
      follow: As for `load_predictor`.
      poll_secs: As for `load_predictor`.
      swap_between_episodes: As for `load_predictor`.
    """

    def __init__(
        self,
        export_dir: PathLike,
        timeout: float = 600,
        follow: bool = False,
        poll_secs: float = 1.0,
        swap_between_episodes: bool = False,
    ) -> None:
        source = ExportSource(export_dir)
        super().__init__(source, timeout, follow, poll_secs, swap_between_episodes)


class _CheckpointSource(Source):
    def __init__(self, model: Any, path: str) -> None:
        super().__init__(path)
        self._model = model

    def candidates(self) -> list[str]:
        from tensor2robot.checkpoints import find_checkpoint

        try:
            return [os.fspath(find_checkpoint(self.path).path)] if self.path else []
        except CheckpointError:
            return []

    def load(self, path: str | None) -> Snapshot:
        from tensor2robot.export.exporting import export_model

        # The export has variables of its own, so the next checkpoint changes no call in progress.
        with tempfile.TemporaryDirectory() as folder:
            snapshot = Snapshot.load(export_model(self._model, path, folder, "savedmodel"))
        snapshot.path, snapshot.version = path or "", snapshot.manifest.global_step
        return snapshot


@configurable
class CheckpointPredictor(VersionedPredictor):
    """Serves a training folder's newest checkpoint, or one checkpoint, as its export would.

    It loads nothing until `restore` or `init_randomly`.

    Args:
      t2r_model: Checkpoints are restored into it, so pass a model that no trainer is using.
      checkpoint_dir: A training folder or one checkpoint. None: only `init_randomly` loads.
      timeout: How many seconds `restore` waits for a first checkpoint.
      follow: As for `load_predictor`.
      poll_secs: As for `load_predictor`.
      swap_between_episodes: As for `load_predictor`.
    """

    def __init__(
        self,
        t2r_model: Any,
        checkpoint_dir: PathLike | None = None,
        timeout: float = 600,
        follow: bool = False,
        poll_secs: float = 1.0,
        swap_between_episodes: bool = False,
    ) -> None:
        self._checkpoints = _CheckpointSource(t2r_model, os.fspath(checkpoint_dir or ""))
        timeout = timeout if checkpoint_dir else 0
        super().__init__(self._checkpoints, timeout, follow, poll_secs, swap_between_episodes)

    def init_randomly(self) -> None:
        """Serves the model's present weights, which are random in a new model, as step 0."""
        snapshot = self._checkpoints.load(None)
        self._current = snapshot.adapt(self.demonstrations) if self._is_taught else snapshot
