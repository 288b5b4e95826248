"""Frames of a video, by time."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tensor2robot.data.limits import DataLimits
from tensor2robot.errors import DataError, import_extra


def read_frames(path: Path, times: Sequence[float], fps: float) -> Iterator[Any]:
    """Yields a Pillow image for each of `times`, which ascend. Each must be within half a frame."""
    av = import_extra("av", "lerobot", "Reading video")
    slack, count = 0.5 / fps, 0
    try:
        with av.open(str(path)) as container:
            if not container.streams.video:
                raise DataError(f"{path}: expected a video stream, found none")
            stream = container.streams.video[0]
            if stream.height * stream.width > DataLimits().max_image_pixels:
                raise DataError(
                    f"{path}: {stream.height}×{stream.width} is past DataLimits.max_image_pixels"
                )
            stream.thread_type = "AUTO"
            container.seek(int(max(0, times[0] - slack) / stream.time_base), stream=stream)
            for frame in container.decode(stream):
                while count < len(times) and abs(frame.time - times[count]) <= slack:
                    count += 1
                    yield frame.to_image()
                if count == len(times) or frame.time > times[count]:
                    break
    except av.FFmpegError as error:
        raise DataError(f"{path}: expected a whole video, found an error ({error})") from error
    if count < len(times):
        raise DataError(f"{path}: expected a frame at {times[count]:.3f} s, found none")
