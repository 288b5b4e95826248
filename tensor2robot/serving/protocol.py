"""The messages between a policy server and its clients: openpi's, and our calls on top of them."""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensor2robot import errors
from tensor2robot.errors import DataError, RemoteError, T2RError, import_extra

VERSION = 2
KEY_VARIABLE = "T2R_API_KEY"
# A key of bytes, which no observation has. It marks one of our calls, and holds the call's name.
CALL = b"__t2r__"

Message = dict[Any, Any]

_MAX_ITEMS = 1_000_000  # A byte can stand for a whole Python object, so sizes alone are no limit.
_MAX_AXES = 32
_DTYPE = re.compile(r"[<>|=]?([biuf](1|2|4|8)|[SU]\d{1,7})")


def encode(message: Mapping[Any, Any]) -> bytes:
    """Returns MessagePack, with arrays as openpi lays them out."""
    return bytes(import_extra("msgpack", "serve", "Serving").packb(message, default=_from_numpy))


def decode(data: bytes | bytearray | str) -> Message:
    """The inverse of `encode`. It builds only plain values and arrays, or raises `DataError`."""
    msgpack = import_extra("msgpack", "serve", "Serving")
    items = 0

    def counted(container: Any) -> Any:
        nonlocal items
        if (items := items + 1 + len(container)) > _MAX_ITEMS:
            raise ValueError(f"over {_MAX_ITEMS} values outside arrays")
        return container

    def refuse(code: int, _: bytes) -> None:
        raise ValueError(f"the extension type {code}")

    if isinstance(data, str):
        raise DataError("Expected a binary message of MessagePack, found text")
    try:
        message = msgpack.unpackb(
            data,
            object_hook=lambda fields: _to_numpy(counted(fields)),
            list_hook=counted,
            ext_hook=refuse,
            max_array_len=min(_MAX_ITEMS, len(data)),
            max_map_len=min(_MAX_ITEMS, len(data)),
        )
    except (ArithmeticError, TypeError, ValueError, msgpack.UnpackException) as error:
        reason = f"{str(error) or type(error).__name__:.200}"
        raise DataError(f"Expected one MessagePack map, found a malformed one: {reason}") from None
    if not isinstance(message, dict):
        raise DataError(f"Expected one MessagePack map, found {type(message).__name__}")
    return message


def find_key(key: str | None) -> str | None:
    """The key that was given, or else the environment's. Servers and clients both ask this."""
    return (os.environ.get(KEY_VARIABLE) or None) if key is None else key


def authorization(key: str) -> str:
    """The value of the header that carries a key."""
    if not re.fullmatch(r"[!-~]+", key):
        raise errors.ConfigError("key: expected printable ASCII with no spaces, and not empty")
    return f"Api-Key {key}"


def from_error(error: T2RError) -> Message:
    """The reply to a call that was refused."""
    return {"error": type(error).__name__, "message": str(error)}


def to_error(reply: Message) -> T2RError:
    """The error that a local predictor would have raised."""
    kind = getattr(errors, reply["error"]) if reply["error"] in errors.__all__ else RemoteError
    return kind(reply["message"])


def _from_numpy(value: Any) -> Message:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"Cannot send {type(value).__name__}")
    if value.dtype == object:  # Our own clients alone get these.
        return {b"__strings__": value.ravel().tolist(), b"shape": value.shape}
    array = np.asarray(value, np.float32 if value.dtype.name == "bfloat16" else None)
    fields = {b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}
    return {b"__ndarray__": True, **fields}


def _to_numpy(fields: Message) -> Any:
    if b"__ndarray__" in fields:
        return np.frombuffer(fields.get(b"data", b""), _dtype(fields)).reshape(_shape(fields))
    if b"__npgeneric__" in fields:
        dtype, value = _dtype(fields), fields.get(b"data")
        if not isinstance(value, str | bytes if dtype.kind in "SU" else int | float):
            raise ValueError(f"a scalar of {dtype.str} that holds {type(value).__name__}")
        with np.errstate(over="ignore"):
            return dtype.type(value)
    if b"__strings__" in fields:
        strings = fields[b"__strings__"]
        if not isinstance(strings, list) or not all(isinstance(s, bytes | str) for s in strings):
            raise ValueError("an array of strings that holds something else")
        return np.array(strings, object).reshape(_shape(fields))
    return fields


def _dtype(fields: Message) -> np.dtype:
    name = fields.get(b"dtype")
    if not isinstance(name, str) or not _DTYPE.fullmatch(name):
        raise ValueError(f"the dtype {name!r:.40}, where numbers or text such as '<f4' must be")
    return np.dtype(name)


def _shape(fields: Message) -> list[int]:
    shape = fields.get(b"shape")
    is_list = isinstance(shape, list) and len(shape) <= _MAX_AXES
    if not is_list or not all(type(size) is int and size >= 0 for size in shape or ()):
        raise ValueError(f"the shape {shape!r:.80}")
    return list(shape or ())
