"""`gs://` and `ram://` for fsspec, so that we see the very files that TensorFlow's ops do."""

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Any

import fsspec
import tensorflow as tf


@contextlib.contextmanager
def _os_errors() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        is_missing = isinstance(error, tf.errors.NotFoundError)
        raise OSError(errno.ENOENT if is_missing else errno.EIO, error.message) from error


class _File(tf.io.gfile.GFile):
    read = _os_errors()(tf.io.gfile.GFile.read)
    write = _os_errors()(tf.io.gfile.GFile.write)
    close = _os_errors()(tf.io.gfile.GFile.close)


class TensorFlowFileSystem(fsspec.AbstractFileSystem):
    """The part of fsspec's interface that `_files` uses."""

    @_os_errors()
    def info(self, path: str) -> dict[str, Any]:
        if tf.io.gfile.isdir(path):
            return {"name": path, "type": "directory", "size": 0}
        status = tf.io.gfile.stat(path)
        return {"name": path, "type": "file", "size": status.length, "mtime": status.mtime_nsec}

    @_os_errors()
    def ls(self, path: str, detail: bool = False) -> list[str]:
        return [os.path.join(path, name) for name in tf.io.gfile.listdir(path)]

    @_os_errors()
    def makedirs(self, path: str, exist_ok: bool = True) -> None:
        tf.io.gfile.makedirs(path)

    @_os_errors()
    def rm_file(self, path: str) -> None:
        tf.io.gfile.remove(path)

    @_os_errors()
    def rmdir(self, path: str) -> None:
        tf.io.gfile.rmtree(path)

    def open(self, path: str, mode: str = "rb") -> Any:
        file = _File(path, mode)
        if mode == "wb":
            file.write(b"")  # It is made only by its first write.
        return file
