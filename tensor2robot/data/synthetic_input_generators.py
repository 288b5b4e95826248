"""Input generators that make up their values, to try a model before there is data."""

import abc
from typing import Any

import gin
import tensorflow as tf

from tensor2robot.data.abstract_input_generator import AbstractInputGenerator, Params
from tensor2robot.data.parsing import to_structs
from tensor2robot.data.storage import array_specs, counted_lengths
from tensor2robot.data.streams import plain


class _SyntheticInputGenerator(AbstractInputGenerator):
    def __init__(self, sequence_length: int | None, num_eval_batches: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._sequence_length, self._num_eval_batches = sequence_length or 3, num_eval_batches

    @abc.abstractmethod
    def _values(self, shape: list[int], dtype: tf.DType, seed: tf.Tensor) -> tf.Tensor: ...

    def create_dataset(self, mode: str, params: Params = None) -> tf.data.Dataset:
        request, length = self.resolve_params(mode, params), self._sequence_length
        specs = array_specs(self._feature_spec, "features/") | array_specs(
            self._label_spec, "labels/"
        )

        @plain
        def make(index: tf.Tensor) -> Any:
            batch = {}
            for number, (key, spec) in enumerate(specs.items()):
                shape = [
                    request.batch_size,
                    *(length if n is None else n for n in spec.sample_shape),
                ]
                stream = 2 * (index * len(specs) + number) + int(request.is_training)
                batch[key] = self._values(
                    shape, tf.as_dtype(spec.dtype), tf.stack([request.seed, stream])
                )
            for name in counted_lengths(specs):
                batch[name] = tf.constant(length, tf.int64, [request.batch_size])
            return to_structs(batch)

        end = 2**62 if request.is_training else self._num_eval_batches
        return tf.data.Dataset.range(request.start_step, end).map(make)


@gin.configurable
class DefaultRandomInputGenerator(_SyntheticInputGenerator):
    """Gives values uniform in [0, 1), or in [0, 255) for integers.

    Args:
      sequence_length: The size of time axes and unknown axes. None: 3.
      num_eval_batches: The length of a pass outside training.
      **kwargs: `batch_size`.
    """

    def __init__(
        self, sequence_length: int | None = None, num_eval_batches: int = 10, **kwargs: Any
    ) -> None:
        super().__init__(sequence_length, num_eval_batches, **kwargs)

    def _values(self, shape: list[int], dtype: tf.DType, seed: tf.Tensor) -> tf.Tensor:
        if dtype.is_floating:
            return tf.random.stateless_uniform(shape, seed, dtype=dtype)
        limit = 2 if dtype.is_bool else 255 if dtype == tf.string else min(255, dtype.max)
        values = tf.random.stateless_uniform(shape, seed, 0, int(limit), tf.int32)
        return tf.as_string(values) if dtype == tf.string else tf.cast(values, dtype)


@gin.configurable
class DefaultConstantInputGenerator(_SyntheticInputGenerator):
    """Fills every tensor with one value.

    Args:
      constant_value: Cast to each spec's dtype.
      sequence_length: The size of time axes and unknown axes. None: 3.
      num_eval_batches: The length of a pass outside training.
      **kwargs: `batch_size`.
    """

    def __init__(
        self,
        constant_value: float,
        sequence_length: int | None = None,
        num_eval_batches: int = 10,
        **kwargs: Any,
    ) -> None:
        super().__init__(sequence_length, num_eval_batches, **kwargs)
        self._constant_value = constant_value

    def _values(self, shape: list[int], dtype: tf.DType, seed: tf.Tensor) -> tf.Tensor:
        if dtype == tf.string:
            return tf.fill(shape, str(self._constant_value))
        return tf.fill(shape, tf.cast(tf.constant(self._constant_value, tf.float64), dtype))
