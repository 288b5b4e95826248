"""Writing TFRecord files that appear whole or not at all."""

import logging
import os
import uuid
from collections.abc import Iterable
from typing import Any

import gin
import tensorflow as tf

from tensor2robot._files import PathLike
from tensor2robot.data.encoding import flatten_values, to_arrays, to_example
from tensor2robot.data.storage import join_specs
from tensor2robot.errors import ConfigError, DataError


class Shard:
    """A TFRecord file that has a name ending in `.partial`, which readers pass over, until done."""

    def __init__(self, path: PathLike, compression: str | None = None) -> None:
        if (compression or "").upper() not in ("", "GZIP", "ZLIB"):
            raise ConfigError(f"compression: expected None, GZIP or ZLIB, found {compression!r}")
        self.path, self.count, self.size = os.fspath(path), 0, 0
        self.partial_path = f"{self.path}.{uuid.uuid4().hex[:8]}.partial"
        try:
            tf.io.gfile.makedirs(os.path.dirname(self.path) or ".")
            self._writer = tf.io.TFRecordWriter(self.partial_path, (compression or "").upper())
        except tf.errors.OpError as error:
            raise self._cannot_write(error) from error

    def _cannot_write(self, error: Any) -> DataError:
        return DataError(f"Cannot write {self.path}: {getattr(error, 'message', error)}")

    def write(self, example: Any) -> None:
        record = example.SerializeToString(deterministic=True)
        try:
            self._writer.write(record)
        except tf.errors.OpError as error:
            raise self._cannot_write(error) from error
        self.count, self.size = self.count + 1, self.size + len(record)

    def close(self) -> None:
        """Puts every record on the disk, still under `partial_path`."""
        try:
            self._writer.close()
            if "://" not in self.path:
                with open(self.partial_path, "rb+") as file:
                    os.fsync(file.fileno())
        except (tf.errors.OpError, OSError) as error:
            raise self._cannot_write(error) from error

    def publish(self) -> None:
        """Closes the file and gives it its name, in place of any file that had it."""
        self.close()
        try:
            tf.io.gfile.rename(self.partial_path, self.path, overwrite=True)
        except tf.errors.OpError as error:
            raise self._cannot_write(error) from error


class RecordWriter:
    """Writes samples to one TFRecord file, which the same specs read back.

    The file appears, in place of an older one, on `close` or at the end of a `with` block. If the
    block raises, what was written stays beside it under a name that ends in `.partial`.

    Args:
      path: Its folders are made if need be.
      feature_spec: A structure of specs.
      label_spec: Likewise.
      compression: None, "GZIP" or "ZLIB".
      jpeg_quality: For images whose `data_format` is "jpeg".
    """

    def __init__(
        self,
        path: PathLike,
        feature_spec: Any,
        label_spec: Any = None,
        compression: str | None = None,
        jpeg_quality: int = 95,
    ) -> None:
        self._specs, self._jpeg_quality = join_specs(feature_spec, label_spec), jpeg_quality
        self._shard, self._is_open = Shard(path, compression), True

    def write(self, features: Any, labels: Any = None) -> None:
        """Writes one unbatched sample, given as `encode_example` takes it."""
        if not self._is_open:
            raise DataError(f"Cannot write to {self._shard.path}: the writer is closed")
        values = flatten_values(features, "features/") | flatten_values(labels, "labels/")
        arrays = to_arrays(self._specs, values, f"{self._shard.path}, record {self._shard.count}")
        self._shard.write(to_example(self._specs, arrays, self._jpeg_quality))

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._shard.publish()

    def __enter__(self) -> "RecordWriter":
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        if error_type is None or not self._is_open:
            return self.close()
        self._is_open = False
        self._shard.close()
        if not self._shard.count:
            return tf.io.gfile.remove(self._shard.partial_path)
        logging.getLogger("tensor2robot").warning(
            f"The {self._shard.count} records written so far are in {self._shard.partial_path}"
        )


@gin.configurable
class TFRecordReplayWriter:
    """Writes protos that are made already, such as transitions, to one file after another."""

    def __init__(self) -> None:
        self._shard: Shard | None = None

    def open(self, path: PathLike) -> None:
        """Starts the file `<path>.tfrecord`."""
        if self._shard is not None:
            raise DataError(f"{self._shard.path} is still open. Call close() first.")
        self._shard = Shard(f"{os.fspath(path)}.tfrecord")

    def write(self, transitions: Iterable[Any]) -> None:
        shard = self._open_shard()
        for transition in transitions:
            shard.write(transition)

    def close(self) -> None:
        self._open_shard().publish()
        self._shard = None

    def _open_shard(self) -> Shard:
        if self._shard is None:
            raise DataError("The replay writer has no open file. Call open(path) first.")
        return self._shard
