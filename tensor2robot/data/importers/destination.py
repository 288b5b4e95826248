"""The folder that an import fills."""

import os
import uuid
from typing import Any

import tensorflow as tf

from tensor2robot._files import PathLike
from tensor2robot.data.sidecars import write_sidecar
from tensor2robot.data.writers import Shard
from tensor2robot.errors import ConfigError, DataError

_SHARD_BYTES = 2**27
_STAGING = ".partial-"

gfile = tf.io.gfile


def height_and_width(size: Any) -> tuple[int, int] | None:
    """Reads a `size` argument: None, one side of a square, or (height, width)."""
    if size is None:
        return None
    sides = list(size) if isinstance(size, list | tuple) else [size]
    if len(sides) not in (1, 2) or not all(isinstance(side, int) and side > 0 for side in sides):
        raise ConfigError(f"size: expected one side or (height, width) above 0, found {size!r}")
    return sides[0], sides[-1]


class Destination:
    """A new folder of shards. All are hidden until the last is done, so no part poses as all."""

    def __init__(self, folder: PathLike, prefix: str) -> None:
        self.folder, self._prefix = os.path.expanduser(os.fspath(folder)), prefix
        self._is_new = not gfile.exists(self.folder)
        self._check_empty()
        self._staging = os.path.join(self.folder, _STAGING + uuid.uuid4().hex[:8])
        self._shards: list[Shard] = []

    def _check_empty(self) -> None:
        if gfile.exists(self.folder) and (
            not gfile.isdir(self.folder)
            or any(not name.startswith(_STAGING) for name in gfile.listdir(self.folder))
        ):
            raise DataError(
                f"{self.folder}: expected a new or empty folder, found files. An import never "
                "overwrites: name another folder, or remove this one."
            )

    def write(self, example: Any) -> None:
        if not self._shards or self._shards[-1].size > _SHARD_BYTES:
            if self._shards:
                self._shards[-1].close()
            self._shards.append(Shard(os.path.join(self._staging, str(len(self._shards)))))
        self._shards[-1].write(example)

    def finish(self, specs: Any, **details: Any) -> None:
        """Moves the shards into place, beside a sidecar of their specs."""
        self._shards[-1].close()
        self._check_empty()
        write_sidecar(self.folder, self._prefix, specs, **details)
        for index, shard in enumerate(self._shards):
            name = f"{self._prefix}{index:05d}-of-{len(self._shards):05d}.tfrecord"
            gfile.rename(shard.partial_path, os.path.join(self.folder, name))

    def __enter__(self) -> "Destination":
        return self

    def __exit__(self, *_: Any) -> None:
        if gfile.exists(self._staging):
            gfile.rmtree(self._staging)
        if self._is_new and gfile.isdir(self.folder) and not gfile.listdir(self.folder):
            gfile.rmtree(self.folder)
