"""Writing TFRecord files that appear whole or not at all."""

import contextlib
import logging
import os
import uuid
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot._internal.optional import configurable
from tensor2robot.data.encoding import check_quality, to_arrays, to_record
from tensor2robot.data.framing import WINDOW_BITS, framed
from tensor2robot.data.storage import DataLimits, flatten_values, join_specs
from tensor2robot.errors import ConfigError, DataError

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    """Turns a failure to write, such as a full disk, into a `DataError`."""
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror or error}") from error


def claim(source: str, target: str) -> bool:
    """Renames a file unless the name is taken."""
    try:
        os.link(source, target)  # Unlike a rename, this never replaces.
    except OSError:  # The name is taken, or the folder is remote, or its disk has no links.
        if fs.exists(target):
            return False
        fs.rename(source, target)
    else:
        os.remove(source)
    return True


class Shard:
    """A TFRecord file that has a name ending in `.partial`, which readers pass over, until done."""

    def __init__(self, path: PathLike, compression: str | None = None) -> None:
        if compression and str(compression).upper() not in WINDOW_BITS:
            raise ConfigError(f"compression: expected None, GZIP or ZLIB, found {compression!r}")
        self.path, self.count, self.size = fs.normalize(path), 0, 0
        self.partial_path = f"{self.path}.{uuid.uuid4().hex[:8]}.partial"
        self._limit = DataLimits().max_record_bytes
        self._deflater = compression and zlib.compressobj(wbits=WINDOW_BITS[compression.upper()])
        with writing(self.path):
            fs.make_dirs(os.path.dirname(self.path) or ".")
            self._file = fs.open_file(self.partial_path, "wb")

    def write(self, example: Any) -> None:
        """Adds a proto, or one that is serialised already."""
        is_bytes = isinstance(example, bytes)
        record = example if is_bytes else example.SerializeToString(deterministic=True)
        if len(record) > self._limit:
            raise DataError(
                f"{self.path}, record {self.count}: expected at most {self._limit:,} bytes, found "
                f"{len(record):,}. If that is right, raise DataLimits.max_record_bytes."
            )
        with writing(self.path):
            for part in framed(record):
                self._file.write(self._deflater.compress(part) if self._deflater else part)
        self.count, self.size = self.count + 1, self.size + len(record)

    def close(self) -> None:
        """Puts every record on the disk, still under `partial_path`."""
        if not self._file.closed:
            with writing(self.path):
                with self._file:
                    self._file.write(self._deflater.flush() if self._deflater else b"")
                fs.flush(self.partial_path)

    def publish(self) -> None:
        """Closes the file and gives it its name, in place of any file that had it."""
        self.close()
        with writing(self.path):
            fs.rename(self.partial_path, self.path)


class RecordWriter:
    """Writes samples to one TFRecord file, which the same specs read back.

    The file appears, in place of an older one, on `close` or at the end of a `with` block. If the
    block raises, what was written stays beside it under a name that ends in `.partial`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with RecordWriter(f"{folder}/a.tfrecord", {"grasp": {"shape": [2]}}) as writer:
    ...         writer.write({"grasp": [0.1, 0.2]})

    Args:
      path: Its folders are made if need be.
      feature_spec: A structure of specs.
      label_spec: The labels' specs, if there are labels.
      compression: None, "GZIP" or "ZLIB".
      jpeg_quality: For images whose `data_format` is "jpeg".

    Raises:
      DataError: If the file cannot be written.
      SpecError: If no record can hold a spec.
    """

    def __init__(
        self,
        path: PathLike,
        feature_spec: Any,
        label_spec: Any = None,
        compression: str | None = None,
        jpeg_quality: int = 95,
    ) -> None:
        self._specs, self._jpeg_quality = (
            join_specs(feature_spec, label_spec),
            check_quality(jpeg_quality),
        )
        self._shard, self._is_open = Shard(path, compression), True

    def write(self, features: Any, labels: Any = None) -> None:
        """Writes one unbatched sample, of values as `encode_example` takes them."""
        if not self._is_open:
            raise DataError(f"Cannot write to {self._shard.path}: the writer is closed")
        values = flatten_values(features, "features/") | flatten_values(labels, "labels/")
        arrays = to_arrays(self._specs, values, f"{self._shard.path}, record {self._shard.count}")
        self._shard.write(to_record(self._specs, arrays, self._jpeg_quality, self._shard.path))

    def close(self) -> None:
        """Finishes the file and gives it its name."""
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
            return fs.remove(self._shard.partial_path)
        _log.warning(
            f"The {self._shard.count} records written so far are in {self._shard.partial_path}"
        )


@configurable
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
        """Adds protos, such as `tf.train.Example`s, to the open file."""
        shard = self._open_shard()
        for transition in transitions:
            shard.write(transition)

    def close(self) -> None:
        """Finishes the open file and gives it its name."""
        self._open_shard().publish()
        self._shard = None

    def _open_shard(self) -> Shard:
        if self._shard is None:
            raise DataError("The replay writer has no open file. Call open(path) first.")
        return self._shard
