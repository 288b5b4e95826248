"""A pool that reads and decodes records only when they are drawn."""

import operator
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tensor2robot.data.reader import RecordReader, StepReader
from tensor2robot.data.streams import plain
from tensor2robot.errors import DataError
from tensor2robot.meta_learning.tasks.pools import Layout, Pool, Samples
from tensor2robot.meta_learning.tasks.record_index import Place, RecordIndex


class RecordPool(Pool):
    """Unit i is the record at `places[i]`."""

    def __init__(
        self,
        layout: Layout,
        index: RecordIndex,
        places: Sequence[Place],
        reader: RecordReader,
    ) -> None:
        super().__init__(layout)
        self._index, self._places, self._reader = index, places, reader
        self._read_failure: DataError | None = None

    def fetch(self, units: tf.Tensor, steps: tf.Tensor | None = None) -> Samples:
        if steps is None:
            return dict(self._reader.finish(self._records(units)))
        # One episode at a time, so that only the drawn steps of the others are in memory.
        traced = tf.function(self._steps, autograph=False).get_concrete_function(
            tf.TensorSpec([], tf.int32), tf.TensorSpec(steps.shape[1:], tf.int32)
        )
        signature = tf.nest.map_structure(tf.TensorSpec.from_tensor, traced.structured_outputs)
        encoded = tf.map_fn(
            plain(lambda drawn: traced(*drawn)),
            (units, steps),
            fn_output_signature=signature,
            parallel_iterations=1,
        )
        return dict(self._reader.finish(encoded))

    def _steps(self, unit: tf.Tensor, steps: tf.Tensor) -> Samples:
        """Some samples of an episode, with images still encoded."""
        assert isinstance(self._reader, StepReader)
        drawn = self._reader.parse_samples(self._records(unit[None])[0], steps)
        for key, values in drawn.items():
            is_real = tf.reshape(steps >= 0, [-1] + [1] * (len(values.shape) - 1))
            drawn[key] = tf.where(is_real, values, tf.zeros([], values.dtype))
        return drawn

    def chunks(self, size: int) -> tf.data.Dataset:
        reader = self._reader
        if not isinstance(reader, StepReader):
            return super().chunks(size)

        @plain
        def pieces(unit: tf.Tensor) -> tf.data.Dataset:
            # Fetching each piece would parse a long episode again and again.
            samples = reader.parse_samples(self._records(unit[None])[0])
            length = tf.shape(next(iter(samples.values())), tf.int64)[0]
            cut = plain(lambda start: {k: v[start : start + size] for k, v in samples.items()})
            return tf.data.Dataset.range(0, length, size).map(cut)

        units = tf.data.Dataset.range(len(self._places), output_type=tf.int32)
        return units.flat_map(pieces).map(plain(lambda s: reader.finish(s)), num_parallel_calls=2)

    def _records(self, units: tf.Tensor) -> tf.Tensor:
        records = tf.numpy_function(self._read, [units], tf.string, stateful=False)
        return tf.ensure_shape(records, units.shape)

    def _read(self, units: np.ndarray) -> np.ndarray:
        places = [self._places[unit] for unit in units]
        try:
            records = self._index.read(places)
        except DataError as error:
            self._read_failure = error
            raise
        suffixes = [self._reader.suffixes.get(place.file.folder, b"") for place in places]
        return np.array(list(map(operator.add, records, suffixes)), object)

    def find_fault(self) -> DataError | None:
        return self._read_failure or self._reader.first_fault()
