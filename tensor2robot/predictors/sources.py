"""Where a predictor's versions come from."""

import abc
import contextlib
import gc
import logging
import os
import threading
from collections.abc import Hashable

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.errors import ExportError, T2RError
from tensor2robot.export import formats, versions
from tensor2robot.predictors.snapshot import Snapshot

_log = logging.getLogger("tensor2robot")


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
        if formats.find(self.path):
            return [self.path]
        return versions.list_versions(self.path)

    def load(self, path: str) -> Snapshot:
        return Snapshot.load(path)

    def fingerprint(self, path: str) -> Hashable:
        with contextlib.suppress(OSError):  # Its files are coming or going.
            names = fs.list_files(path)
            files = [os.path.join(path, name) for name in names] or [path]
            return tuple((file, fs.stamp(file)) for file in files)
        return None
