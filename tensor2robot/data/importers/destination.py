"""The folder that an import fills, and goes on filling when it is run again."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.data.framing import is_ignored
from tensor2robot.data.sidecars import write_sidecar
from tensor2robot.data.storage import Specs
from tensor2robot.data.writers import Shard
from tensor2robot.errors import DataError

_SHARD_BYTES = 2**27
_STAGING = ".partial-"
_FORMAT_VERSION = 2


class Destination:
    """A new folder of shards. All are hidden until the last is done, so no part poses as all.

    Args:
      folder: New or empty, or left by an import that was stopped.
      fingerprint: Stands for all that decides the records. Only the same one's work is taken up.

    Attributes:
      saved: What the stopped import last gave to `save`.
    """

    def __init__(self, folder: PathLike, fingerprint: str) -> None:
        self.folder = fs.normalize(folder)
        self._is_new = not fs.exists(self.folder)
        self._staging = os.path.join(self.folder, _STAGING + fingerprint)
        self._progress = os.path.join(self._staging, "progress.json")
        has_progress = fs.exists(self._progress)
        progress = fs.read_json(self._progress, DataError, _FORMAT_VERSION) if has_progress else {}
        self.saved: dict[str, Any] = progress.get("saved", {})
        self._splits: list[list[str]] = progress.get("splits", [])  # Those of each shard.
        self._is_moving: bool = progress.get("is_moving", False)
        self._shard: Shard | None = None
        self._unsaved_bytes = 0
        self._check_empty()

    def _check_empty(self) -> None:
        names = [name for name in fs.list_dir(self.folder) if not name.startswith(_STAGING)]
        is_file = fs.exists(self.folder) and not fs.is_dir(self.folder)
        if is_file or not (self._is_moving or all(map(is_ignored, names))):
            raise DataError(
                f"{self.folder}: expected a new or empty folder, found files. An import never "
                "overwrites: name another folder, or remove this one."
            )

    @property
    def is_due(self) -> bool:
        """Whether a shard's worth has been written since `save`."""
        return self._unsaved_bytes > _SHARD_BYTES

    def write(self, record: bytes, splits: Sequence[str]) -> None:
        if self._shard is None or sorted(splits) != self._splits[-1]:  # A split is whole shards.
            self._close_shard()
            self._shard = Shard(os.path.join(self._staging, str(len(self._splits))))
            self._splits.append(sorted(splits))
        self._shard.write(record)
        self._unsaved_bytes += len(record)

    def restart(self) -> None:
        """Forgets every record so far."""
        self._close_shard()
        fs.remove(self._staging)
        self._splits = []

    def _close_shard(self) -> None:
        if self._shard is not None:
            self._shard.publish()
        self._shard = None

    def save(self, state: Mapping[str, Any]) -> None:
        """Makes what was written outlast this process."""
        self._close_shard()
        progress = {"saved": state, "splits": self._splits, "is_moving": self._is_moving}
        fs.write_json(self._progress, progress, _FORMAT_VERSION)
        self._unsaved_bytes = 0

    def finish(self, state: Mapping[str, Any], specs: Specs, **details: Any) -> list[str]:
        """Moves the shards into place, beside a sidecar of their specs. Returns the splits."""
        self._check_empty()
        self._is_moving = True
        self.save(state)
        prefix = "episodes-" if any(spec.is_sequence for spec in specs.values()) else "records-"
        splits: dict[str, list[str]] = {}
        for index, shard_splits in enumerate(self._splits):
            name = f"{prefix}{index:05d}-of-{len(self._splits):05d}.tfrecord"
            if not fs.exists(target := os.path.join(self.folder, name)):
                fs.rename(os.path.join(self._staging, str(index)), target)
            for split in shard_splits:
                splits.setdefault(split, []).append(name)
        write_sidecar(self.folder, prefix, specs, splits=splits, **details)
        for name in fs.list_dir(self.folder):
            if name.startswith(_STAGING):
                fs.remove(os.path.join(self.folder, name))
        return sorted(splits)

    def discard(self) -> None:
        """Removes all that this import wrote."""
        with contextlib.suppress(DataError):  # A full disk may be why.
            self._close_shard()
        if not self._is_moving:
            fs.remove(self._staging)
        if self._is_new and not fs.list_dir(self.folder):
            fs.remove(self.folder)
