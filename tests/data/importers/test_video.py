"""A video gives the frame that a player shows."""

import struct
from fractions import Fraction

import numpy as np
import pytest

from tensor2robot.data.importers import read_video
from tensor2robot.errors import DataError
from tests.data.importers.sources import pixels, write_video

av = pytest.importorskip("av")


def write(path, frames, stamps, codec="libx264", **options):
    """`stamps` are in milliseconds."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, rate=30, options={"crf": "1", **options})
        stream.height, stream.width = frames[0].shape[:2]
        stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        for array, stamp in zip(frames, stamps, strict=True):
            frame = av.VideoFrame.from_ndarray(array, "rgb24")
            frame.pts, frame.time_base = int(stamp), Fraction(1, 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


@pytest.mark.parametrize(("name", "start"), [("a.mp4", 0), ("a.mkv", 2000), ("a.ts", 1400)])
def test_each_time_gives_the_nearest_frame(tmp_path, name, start):
    stamps = np.cumsum([0] + [33, 33, 33, 90, 6] * 6)
    frames = [np.full((32, 32, 3), 8 * number, np.uint8) for number in range(len(stamps))]
    path = write(tmp_path / name, frames, start + stamps, g="8")
    for first in (0, 9, 17):
        times = np.arange(stamps[first], stamps[-1], 7) + 0.25
        found = [round(frame.mean() / 8) for frame in read_video(path, times=times / 1000)]
        assert found == [np.abs(stamps - time).argmin() for time in times]


def test_frames_before_a_key_frame_of_an_open_group_are_found(tmp_path):
    frames = [pixels(64, 128)[:, n : n + 64].copy() for n in range(22)]
    options = {"g": "10", "x265-params": "log-level=none:pools=none"}
    path = write(tmp_path / "a.mp4", frames, 33 * np.arange(22), "libx265", **options)
    for number, expected in enumerate(read_video(path)):
        np.testing.assert_array_equal(next(read_video(path, times=[0.033 * number])), expected)


@pytest.mark.parametrize("is_swapped", [False, True])
@pytest.mark.parametrize(("across", "down"), [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_every_turn_and_mirror_of_the_display_matrix(tmp_path, is_swapped, across, down):
    path = write(tmp_path / "a.mp4", [pixels(16, 32)], [0])
    (stored,), content = read_video(path), bytearray(path.read_bytes())
    a, b, c, d = (0, down, across, 0) if is_swapped else (across, 0, 0, down)
    matrix = struct.pack(">5i", *(n * 2**16 for n in (a, b, 0, c, d)))
    start = content.index(b"tkhd") + 44
    content[start : start + 20] = matrix
    path.write_bytes(content)
    (shown,), (y, x) = read_video(path), np.indices(stored.shape[:2])
    rows, columns = b * x + d * y, a * x + c * y  # ISO 14496-12's definition.
    np.testing.assert_array_equal(shown[rows - rows.min(), columns - columns.min()], stored)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_file_that_is_cut_anywhere_is_whole_or_an_error(tmp_path, name):
    write_video(path := tmp_path / name, range(0, 200, 10))
    content, whole = path.read_bytes(), list(read_video(path))
    for size in range(0, len(content), 20):
        path.write_bytes(content[:size])
        try:
            frames = list(read_video(path, 20))
        except DataError:
            continue
        np.testing.assert_array_equal(frames, whole)
