"""What JPEG and PNG headers say, for a whole batch at once and without decoding a pixel.

They are read by hand for two errors that TensorFlow cannot give: its decoders allocate whatever
size a header claims, and narrow 16 bits to 8 in silence. It has no op that reads a PNG's header,
and Pillow, which reads headers everywhere else, cannot run inside an export.
"""

import struct
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tensor2robot.data.pictures import JPEG_MAGIC, PNG_MAGIC

# What follows 0xFF in a JPEG: a frame header, a segment with a length, or nothing to skip.
_FRAME, _SEGMENT, _BARE = range(3)
_MARKERS = np.full(256, _SEGMENT, np.int32)
_MARKERS[[0x00, 0x01, *range(0xD0, 0xDA), 0xFF]] = _BARE
_MARKERS[[marker for marker in range(0xC0, 0xD0) if marker not in (0xC4, 0xC8, 0xCC)]] = _FRAME
_MAX_SEGMENTS = 4096


class Headers(NamedTuple):
    """One entry for each image. What is neither JPEG nor PNG has a size of zero."""

    size: tf.Tensor  # int64 [N, 2]: height and width.
    is_16_bit: tf.Tensor
    is_grey: tf.Tensor


def _bytes_at(strings: tf.Tensor, start: tf.Tensor, count: int) -> tf.Tensor:
    """Returns int32 [N, count], with zeros past a string's end."""
    pieces = tf.strings.substr(strings, start, tf.fill(tf.shape(start), count))
    return tf.cast(tf.io.decode_raw(pieces, tf.uint8, fixed_length=count), tf.int32)


def _big_endian(digits: tf.Tensor, width: int) -> tf.Tensor:
    digits = tf.reshape(tf.cast(digits, tf.int64), [-1, 2, width])
    return tf.reduce_sum(digits * (256 ** np.arange(width, dtype=np.int64)[::-1]), -1)


def _jpeg_frames(strings: tf.Tensor, is_jpeg: tf.Tensor) -> tf.Tensor:
    """Steps from segment to segment, and returns the first 10 bytes of each frame header."""
    ends = tf.strings.length(strings)

    def step(start: tf.Tensor, _: tf.Tensor, __: tf.Tensor) -> tuple[tf.Tensor, ...]:
        head = _bytes_at(strings, start, 10)
        lead, marker, high, low = tf.unstack(head[:, :4], axis=1)
        kind = tf.where(tf.equal(lead, 0xFF), tf.gather(_MARKERS, marker), _BARE)
        jump = tf.where(tf.equal(kind, _SEGMENT), 2 + 256 * high + low, 1)
        found = tf.equal(kind, _FRAME)
        after = tf.where(found, start, tf.minimum(start + jump, ends))
        return after, head * tf.cast(found, tf.int32)[:, None], tf.reduce_any(after > start)

    _, frames, _ = tf.while_loop(
        lambda start, frames, moved: moved,
        step,
        (tf.where(is_jpeg, 2, ends), tf.zeros([tf.size(strings), 10], tf.int32), True),
        shape_invariants=(tf.TensorShape([None]), tf.TensorShape([None, 10]), tf.TensorShape([])),
        maximum_iterations=_MAX_SEGMENTS,
    )
    return frames


def all_usual_jpegs(strings: tf.Tensor, height: int, width: int) -> tf.Tensor:
    """Whether all are colour JPEGs of this size, laid out as libjpeg does by default.

    It takes a tenth of the ops of `read_headers`, and passes nothing that that would refuse.
    """
    table, frame = (
        b"\xff\xdb\x00\x43",
        struct.pack(">2sHBHHB", b"\xff\xc0", 17, 8, height, width, 3),
    )
    segments = {0: b"\xff\xd8\xff\xe0\x00\x10", 20: table, 89: table, 158: frame}
    columns = [start + i for start, data in segments.items() for i in range(len(data))]
    octets = tf.io.decode_raw(strings, tf.uint8, fixed_length=columns[-1] + 1)
    expected = np.frombuffer(b"".join(segments.values()), np.uint8)
    return tf.reduce_all(tf.equal(tf.gather(octets, columns, axis=1), expected))


def read_headers(strings: tf.Tensor) -> Headers:
    """Reads the headers of a vector of encoded images."""
    is_jpeg = tf.equal(tf.strings.substr(strings, 0, len(JPEG_MAGIC)), JPEG_MAGIC)
    is_png = tf.equal(tf.strings.substr(strings, 0, len(PNG_MAGIC)), PNG_MAGIC)
    frame = _jpeg_frames(strings, is_jpeg)
    png = _bytes_at(strings, tf.zeros_like(strings, tf.int32), 26)
    png_size = _big_endian(png[:, 16:24], 4)[:, ::-1]
    return Headers(
        size=tf.where(is_png[:, None], png_size, _big_endian(frame[:, 5:9], 2)),
        is_16_bit=is_png & tf.equal(png[:, 24], 16),
        is_grey=tf.where(is_png, tf.equal(png[:, 25] % 4, 0), tf.equal(frame[:, 9], 1)),
    )
