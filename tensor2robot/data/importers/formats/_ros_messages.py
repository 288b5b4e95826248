"""ROS messages as arrays and text."""

import functools
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensor2robot.data.pictures import PNG_MAGIC, decode_frame, peek_image
from tensor2robot.errors import DataError

TRAJECTORY, TWIST = "trajectory_msgs/msg/JointTrajectory", "geometry_msgs/msg/Twist"
_VECTORS = {
    f"geometry_msgs/msg/{name}" for name in ("Pose", "Twist", "Wrench", "Transform", "Accel")
}
_UNUSED = ("header", "child_frame_id", "layout", "structure_needs_at_least_one_member")
_FLOATS = {"float32": np.float32, "float64": np.float64}
_MAX_TEXT, _MAX_HELD = 1000, 2**12
_OPENCV_TYPES = {
    "8U": "u1",
    "8S": "i1",
    "16U": "u2",
    "16S": "i2",
    "32S": "i4",
    "32F": "f4",
    "64F": "f8",
}
_YUV_ORDERS = {"yuv422": "uyvy", "uyvy": "uyvy", "yuv422_yuy2": "yuyv", "yuyv": "yuyv"}


class Field(NamedTuple):
    """One stream's share of a message.

    Attributes:
      key: Below the topic, from a "/" on; or "" for the topic itself.
      value: An array or text; a function that returns one, if it is too large to hold for a whole
        bag; or the `DataError` that says why there is none.
      columns: The name of each number of a vector.
      is_by_name: Whether the columns may come in any order, and in several messages.
      kind: A picture's encoding, or the type of the message that a vector is from.
      delay: How many nanoseconds after its message it takes effect.
    """

    key: str
    value: Any
    columns: Sequence[str] = ()
    is_by_name: bool = False
    kind: str = ""
    delay: int = 0

    def by_joint(self) -> Iterable[tuple[str, Any]]:
        """Each joint's name and value, or "" and the whole value."""
        return zip(self.columns, self.value, strict=True) if self.is_by_name else [("", self.value)]


def read_fields(message: Any, definitions: Mapping[str, Any], key: str = "") -> Iterator[Field]:
    """Yields all that a message holds. `definitions` has each type's constants and fields."""
    kind = message.__msgtype__
    if kind in _LARGE:
        yield Field(
            key, functools.partial(_LARGE[kind], message), kind=getattr(message, "encoding", "")
        )
    elif kind == "sensor_msgs/msg/JointState":
        yield from _read_joints(key, message.name, message, ("position", "velocity", "effort"))
    elif kind == TRAJECTORY:
        yield from _read_trajectory(key, message)
    elif kind == "tf2_msgs/msg/TFMessage":
        for stamped in message.transforms:
            frame = stamped.child_frame_id.strip("/")
            yield from read_fields(stamped.transform, definitions, f"{key}/{frame}")
    else:
        yield from _read_members(message, definitions, key)


def _read_trajectory(key: str, message: Any) -> Iterator[Field]:
    """Each point is the command from the time at which the one before it was to be reached."""
    if not message.points:
        yield Field(f"{key}/positions", DataError("an empty trajectory cancels its command"))
    delay, names = 0, ("positions", "velocities", "accelerations", "effort")
    for point in message.points:
        for field in _read_joints(key, message.joint_names, point, names):
            yield field._replace(kind=TRAJECTORY, delay=delay)
        delay = max(delay, point.time_from_start.sec * 10**9 + point.time_from_start.nanosec)


def _read_joints(
    key: str, names: Sequence[str], holder: Any, fields: Sequence[str]
) -> Iterator[Field]:
    for field in fields:
        values = getattr(holder, field)
        if len(values) and (not names or len(values) == len(names) == len(set(names))):
            yield Field(f"{key}/{field}", values, names, is_by_name=bool(names))
        elif len(values):
            yield Field(f"{key}/{field}", DataError("its values do not match its joints' names"))
        else:
            yield Field(f"{key}/{field}", None)


def _read_members(message: Any, definitions: Mapping[str, Any], key: str) -> Iterator[Field]:
    types = {
        name: detail[0]
        for name, (_, detail) in definitions[message.__msgtype__][1]
        if name not in _UNUSED and not name.endswith("covariance")
    }
    values = {name: getattr(message, name) for name in types}
    if len(values) > 1 and all(isinstance(value, float) for value in values.values()):
        dtype = np.result_type(*(_FLOATS.get(kind, float) for kind in types.values()))
        yield Field(key, np.array(list(values.values()), dtype), list(values))
    elif message.__msgtype__ in _VECTORS:
        halves = [next(read_fields(value, definitions, name)) for name, value in values.items()]
        columns = [f"{half.key}.{column}" for half in halves for column in half.columns]
        yield Field(
            key, np.concatenate([half.value for half in halves]), columns, kind=message.__msgtype__
        )
    else:
        # Controllers' states list their joints beside arrays that have a number for each.
        joints = values.get("joint_names") or values.get("name")
        for name, value in values.items():
            for field in _read_member(
                value, types[name], definitions, key if len(values) == 1 else f"{key}/{name}"
            ):
                is_numbers = isinstance(field.value, np.ndarray) and not field.columns
                if isinstance(joints, list) and is_numbers and field.value.shape == (len(joints),):
                    yield field._replace(columns=joints, is_by_name=True)
                elif value is not joints or not isinstance(joints, list):
                    yield field


def _read_member(
    value: Any, kind: Any, definitions: Mapping[str, Any], key: str
) -> Iterator[Field]:
    if hasattr(value, "__msgtype__"):
        yield from read_fields(value, definitions, key)
    elif isinstance(value, str):
        is_long = len(value) > _MAX_TEXT
        yield Field(
            key, DataError(f"a text of over {_MAX_TEXT:,} characters") if is_long else value
        )
    elif not isinstance(value, list | np.ndarray):
        yield Field(key, np.array(value, _FLOATS.get(kind)))
    elif not len(value):
        yield Field(key, None)
    elif isinstance(value, np.ndarray):
        yield Field(key, value.copy if value.size > _MAX_HELD else value.copy())
    elif isinstance(value[0], str):
        yield Field(key, np.array(value, object))
    else:
        items = [list(read_fields(item, definitions)) for item in value]
        vectors = [item[0].value for item in items if len(item) == 1 and item[0].columns]
        is_table = len(vectors) == len(items) and len({vector.shape for vector in vectors}) == 1
        yield Field(key, np.stack(vectors) if is_table else DataError("it is a list of messages"))


def _image(message: Any) -> np.ndarray:
    encoding = message.encoding.lower()
    depth, _, count = encoding.upper().partition("C")
    colours = encoding.rstrip("0123456789")
    if depth in _OPENCV_TYPES and (count or "1").isdecimal():
        code, channels = _OPENCV_TYPES[depth], int(count or 1)
        colours = ""
    elif encoding in _YUV_ORDERS:
        code, channels = "u1", 2
    elif colours in ("rgb", "bgr", "rgba", "bgra", "mono") or colours.startswith("bayer_"):
        code, channels = (
            "u2" if encoding.endswith("16") else "u1",
            len(colours) if "g" in colours[:3] else 1,
        )
    else:
        raise DataError(f"its images have the unknown encoding {message.encoding!r}")
    dtype = np.dtype((">" if message.is_bigendian else "<") + code)
    rows = _rows(
        message.data, message.height, message.step, message.width * channels * dtype.itemsize
    )
    pixels = rows.view(dtype).reshape(message.height, message.width, channels).astype(code)
    if encoding in _YUV_ORDERS:
        return _from_yuv(pixels, _YUV_ORDERS[encoding])
    if colours.startswith("bgr"):
        return pixels[..., 2::-1]
    return pixels[..., :3] if colours == "rgba" else pixels


def _rows(data: np.ndarray, height: int, step: int, used: int) -> np.ndarray:
    """The bytes of each row, less the padding after them."""
    if not 0 < used <= step or not 0 < height * step <= len(data):
        raise DataError(f"expected {height} rows of {used} bytes or more, found {len(data)} bytes")
    return np.ascontiguousarray(data[: height * step].reshape(height, step)[:, :used])


def _from_yuv(pairs: np.ndarray, order: str) -> np.ndarray:
    """ITU-R BT.601 in its studio range, which is how OpenCV reads these."""
    if pairs.shape[1] % 2:
        raise DataError("expected YUV 4:2:2 of an even width, found an odd one")
    luma, chroma = (
        (pairs[..., 0], pairs[..., 1]) if order == "yuyv" else (pairs[..., 1], pairs[..., 0])
    )
    y = 1.164 * (luma - np.float32(16))
    u, v = (chroma[:, start::2].repeat(2, axis=1) - np.float32(128) for start in (0, 1))
    rgb = np.stack([y + 1.596 * v, y - 0.392 * u - 0.813 * v, y + 2.017 * u], axis=-1)
    return np.rint(rgb).clip(0, 255).astype(np.uint8)


def _compressed_image(message: Any) -> bytes | np.ndarray:
    data, words = message.data.tobytes(), message.format.lower()
    if "compresseddepth" in words:  # A header of the method and two scales comes before the PNG.
        header, data = (b"", data) if data.startswith(PNG_MAGIC) else (data[:12], data[12:])
        if words.startswith("32fc1") and header and data.startswith(PNG_MAGIC):
            _, scale, offset = struct.unpack("<iff", header)
            inverse = decode_frame(data).astype(np.float32)
            with np.errstate(divide="ignore"):
                return np.where(inverse > 0, scale / (inverse - offset), np.float32("nan"))
    if peek_image(data) is None:
        raise DataError(f"expected JPEG or PNG, found images of the format {message.format!r}")
    return decode_frame(data)[..., ::-1] if "compressed rgb" in words else data


def _points(message: Any) -> np.ndarray:
    """The x, y and z of each point of a cloud."""
    fields = {field.name: field for field in message.fields}
    codes = [{7: "f4", 8: "f8"}.get(fields[axis].datatype) for axis in "xyz" if axis in fields]
    if len(codes) < 3 or None in codes:
        raise DataError(f"expected points with x, y and z as floats, found {list(fields)}")
    rows = _rows(message.data, message.height, message.row_step, message.width * message.point_step)
    layout = {
        "names": list("xyz"),
        "formats": [f"{'>' if message.is_bigendian else '<'}{code}" for code in codes],
        "offsets": [fields[axis].offset for axis in "xyz"],
        "itemsize": message.point_step,
    }
    points = rows.reshape(-1).view(np.dtype(layout))  # type: ignore[call-overload]
    return np.stack([points[axis] for axis in "xyz"], axis=-1)


_LARGE: dict[str, Callable[[Any], Any]] = {
    "sensor_msgs/msg/Image": _image,
    "sensor_msgs/msg/CompressedImage": _compressed_image,
    "sensor_msgs/msg/PointCloud2": _points,
}
