"""TensorBoard's event files."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from tensor2robot._internal import fs
from tensor2robot.training.model_dir import writing


@contextlib.contextmanager
def summary_writer(folder: str) -> Iterator[Any]:
    """Opens a new event file in a folder."""
    with fs.without_wildcards(folder) as plain:
        with writing(folder):
            fs.make_dirs(folder)
            writer = tf.summary.create_file_writer(plain, max_queue=1000, flush_millis=10_000)
        try:
            yield writer
        finally:
            with contextlib.suppress(tf.errors.OpError):  # It must not hide the error being raised.
                writer.close()


def write_values(writer: Any, step: int, values: Mapping[str, Any]) -> None:
    """Writes scalars as scalars, and other tensors as histograms."""
    with writer.as_default(step=step):
        for name, value in values.items():
            value = tf.cast(value, tf.float32)
            (tf.summary.histogram if value.shape.rank else tf.summary.scalar)(name, value)
