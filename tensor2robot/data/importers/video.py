"""The frames of a video, one at a time, as a player shows them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.data.importers.episode import note
from tensor2robot.data.pictures import size_mismatch
from tensor2robot.errors import ConfigError, DataError, import_extra


class _Frame(NamedTuple):
    """A decoded frame, with its seconds since the stream's start and the usual ones to the next."""

    picture: Any
    time: float
    duration: float


def read_video(
    path: PathLike,
    count: int | None = None,
    *,
    times: Sequence[float] | None = None,
    is_depth: bool = False,
) -> Iterator[np.ndarray]:
    """Yields a video's frames, upright, as uint8 RGB [height, width, 3]. None is ever made up.

    Grey video of more than 8 bits is depth, and gives its stored numbers as uint16
    [height, width, 1]. The file is opened when the first frame is asked for.

    Args:
      path: A file that FFmpeg reads.
      count: Yields this many frames from the start, and notes it if the video has more.
      times: Yields the frame nearest to each of these seconds from the first frame, which ascend.
      is_depth: Gives the stored numbers of the brightness, whatever the video's pixel format.

    Raises:
      DataError: If the video is missing, damaged or too short.
      ConfigError: If both `count` and `times` are given.
    """
    if count is not None and times is not None:
        raise ConfigError("Expected a count or times of frames, found both")
    av, path = import_extra("av", "video", "Reading video"), fs.normalize(path)
    if not fs.exists(path):
        raise DataError("the video is missing")
    frames = _take_first(av, path, count) if times is None else _take_nearest(av, path, times)
    matrix = None
    try:
        for frame in frames:
            matrix = _read_display_matrix(frame.picture) if matrix is None else matrix
            yield _turn_upright(_to_pixels(frame.picture, is_depth), matrix)
    except DataError:
        raise
    except Exception as error:  # A file that is cut short fails in many ways.
        raise DataError(f"{path}: expected a whole video, found an error ({error})") from error


def _decode(av: Any, path: str, start: float = 0.0) -> Iterator[_Frame]:
    """Yields the frames from a key frame near `start` seconds."""
    with fs.open_file(path) as file, av.open(file, "r") as container:
        if not container.streams.video:
            raise DataError(f"{path}: expected a video stream, found none")
        stream = container.streams.video[0]
        if problem := size_mismatch(stream.height, stream.width, "png"):
            raise DataError(f"{path}: {problem}")
        stream.thread_type = "AUTO"
        origin, duration = stream.start_time or 0, 1 / float(stream.guessed_rate or 1)
        if start > 0:
            container.seek(origin + int(start / stream.time_base), stream=stream)
        time = -duration
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise DataError(f"{path}: expected a whole video, found that it is cut or damaged")
            for picture in packet.decode():
                if picture.pts is None:
                    time += duration
                else:
                    time = float((picture.pts - origin) * stream.time_base)
                yield _Frame(picture, time, duration)


def _take_first(av: Any, path: str, count: int | None) -> Iterator[_Frame]:
    frames, found = _decode(av, path), 0
    for frame in itertools.islice(frames, count):
        found += 1
        yield frame
    if found < (1 if count is None else count):
        raise DataError(f"{path}: expected {count or 'some'} frames, found {found}")
    if extra := sum(1 for _ in frames):
        note(f"left out the last {extra} of a video's frames, past its episode's steps")


def _take_nearest(av: Any, path: str, times: Sequence[float]) -> Iterator[_Frame]:
    if not len(times):
        return
    if not np.all(np.diff(times) >= 0) or not np.isfinite(times).all():
        raise DataError(f"{path}: expected its frames' times to ascend, found that they do not")
    # Frames just before a key frame may need the group before it, so a seek can land too late.
    for lead in (0, 1, 8, 64, np.inf):
        frames = _decode(av, path, times[0] - lead)
        frame = next(frames, None)
        if times[0] <= lead or (frame and frame.time <= times[0] + 1e-6):
            break
    following = next(frames, None)
    for time in times:
        while frame and following and abs(following.time - time) <= abs(frame.time - time):
            frame, following = following, next(frames, None)
        is_after_end = frame and not following and time > frame.time + frame.duration / 2
        if not frame or is_after_end or time < -frame.duration / 2:
            raise DataError(f"{path}: expected a frame at {time:.3f} s, found none")
        yield frame


def _read_display_matrix(picture: Any) -> np.ndarray:
    """The 2×2 matrix by which a player multiplies each pixel's (x, y)."""
    side_data = picture.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return np.eye(2)
    return np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2]


def _turn_upright(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels, matrix = pixels.swapaxes(0, 1), matrix[::-1]
    across, down = (-1 if scale < 0 else 1 for scale in matrix.diagonal())
    return pixels[::down, ::across]


def _to_pixels(frame: Any, is_depth: bool) -> np.ndarray:
    layout = frame.format
    is_deep, is_grey = layout.components[0].bits > 8, layout.name.startswith("gray")
    if (is_deep and is_grey) or (is_depth and (is_grey or (is_deep and not layout.is_rgb))):
        # FFmpeg's conversions would stretch the numbers to the range of another format.
        dtype = np.dtype((">u2" if layout.is_big_endian else "<u2") if is_deep else "u1")
        rows = np.frombuffer(frame.planes[0], dtype).reshape(frame.height, -1)
        return rows[:, : frame.width, None].astype(dtype.newbyteorder("="))
    pixels: np.ndarray = frame.to_ndarray(format="rgb24")
    if is_depth and (is_deep or np.ptp(pixels, axis=-1).max() > 4):
        raise DataError(f"expected depth as brightness, found colours in {layout.name}")
    return pixels[..., 1:2] if is_depth else pixels
