"""Text and JSON files, as people save them and as this package writes them."""

import codecs
import json
import os
import uuid
from collections.abc import Mapping
from typing import Any

from tensor2robot.errors import ConfigError, T2RError

PathLike = str | os.PathLike[str]


def _is_remote(path: str) -> bool:
    return "://" in path


def _gfile() -> Any:
    import tensorflow as tf  # Only for remote paths: a robot has no TensorFlow.

    return tf.io.gfile


def read_text(path: PathLike, error: type[T2RError] = ConfigError) -> str:
    """Reads UTF-8, or UTF-16 with a BOM, with any line ending. Failures raise `error`."""
    path = os.fspath(path)
    try:
        with _gfile().GFile(path, "rb") if _is_remote(path) else open(path, "rb") as file:
            data = file.read()
    except Exception as cause:  # An OSError, or one of TensorFlow's.
        raise error(f"Cannot read {path}: {getattr(cause, 'strerror', None) or cause}") from cause
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text: str = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as cause:
        line = data.count(b"\n", 0, cause.start) + 1
        raise error(f"{path}, line {line}: expected UTF-8 text. Save it as UTF-8.") from cause
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: PathLike, error: type[T2RError], format_version: int | None = None) -> Any:
    """Reads JSON. With `format_version`, it is a file of ours, of that version or an older one."""
    try:
        data = json.loads(read_text(path, error))
    except json.JSONDecodeError as cause:
        raise error(f"{path}, line {cause.lineno}: not valid JSON ({cause.msg})") from cause
    if format_version is not None:
        found = data.get("format_version") if isinstance(data, dict) else None
        if not isinstance(found, int):
            raise error(f"{path}: expected a format_version, found none. It may be damaged.")
        if found > format_version:
            raise error(
                f"{path}: expected format version {format_version} or older, found {found}. "
                "Upgrade Tensor2Robot to read it."
            )
    return data


def write_text(path: PathLike, text: str) -> None:
    """Writes UTF-8 so that a reader sees the old file or the new one, never a part."""
    path = os.fspath(path)
    partial = f"{path}.{uuid.uuid4().hex[:8]}.tmp"
    if _is_remote(path):
        with _gfile().GFile(partial, "wb") as file:
            file.write(text.encode())
        _gfile().rename(partial, path, overwrite=True)
        return
    try:
        with open(partial, "wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        if os.path.exists(partial):
            os.remove(partial)


def write_json(path: PathLike, data: Mapping[str, Any], format_version: int) -> None:
    """Writes `data` with its format version, as `write_text` does."""
    versioned = {"format_version": format_version, **data}
    write_text(path, json.dumps(versioned, indent=2, ensure_ascii=False) + "\n")
