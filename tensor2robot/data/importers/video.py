"""The frames of a video, one at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.data.importers.notes import note
from tensor2robot.data.pictures import size_mismatch
from tensor2robot.errors import ConfigError, DataError, import_extra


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
      times: Yields the frame at each of these seconds, which ascend, to within half a frame.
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
    try:
        with fs.open_file(path) as file, av.open(file, "r") as container:
            if not container.streams.video:
                raise DataError(f"{path}: expected a video stream, found none")
            stream = container.streams.video[0]
            if problem := size_mismatch(stream.height, stream.width, "png"):
                raise DataError(f"{path}: {problem}")
            stream.thread_type = "AUTO"
            if times is None:
                frames = _first(container.decode(stream), count, path)
            else:
                frames = _at_times(container, stream, times, path)
            for frame in frames:
                yield np.rot90(_pixels(frame, is_depth), round(getattr(frame, "rotation", 0) / 90))
    except (av.FFmpegError, OSError) as error:
        raise DataError(f"{path}: expected a whole video, found an error ({error})") from error


def _first(frames: Iterator[Any], count: int | None, path: str) -> Iterator[Any]:
    found = 0
    for found, frame in enumerate(frames, 1):
        if count is not None and found > count:
            extra = 1 + sum(1 for _ in frames)
            return note(f"left out the last {extra} of a video's frames, past its episode's steps")
        yield frame
    if found < (count or 0):
        raise DataError(f"{path}: expected {count} frames, found {found}")


def _at_times(container: Any, stream: Any, times: Sequence[float], path: str) -> Iterator[Any]:
    if not len(times):
        return
    if not np.all(np.diff(times) >= 0) or not np.isfinite(times).all():
        raise DataError(
            f"{path}: expected the times of its frames to ascend, found that they do not"
        )
    slack, count = 0.5 / float(stream.guessed_rate or stream.average_rate), 0
    container.seek(int(max(0, times[0] - slack) / stream.time_base), stream=stream)
    for frame in container.decode(stream):
        while count < len(times) and abs(frame.time - times[count]) <= slack:
            count += 1
            yield frame
        if count == len(times) or frame.time > times[count]:
            break
    if count < len(times):
        raise DataError(f"{path}: expected a frame at {times[count]:.3f} s, found none")


def _pixels(frame: Any, is_depth: bool) -> np.ndarray:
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
