"""Input generators that need no files: over a Python generator, or of made-up values."""

import abc
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot.data.abstract_input_generator import AbstractInputGenerator, Params, Request
from tensor2robot.data.diagnosis import ExplainedDataset
from tensor2robot.data.encoding import to_arrays
from tensor2robot.data.parsing import to_structs
from tensor2robot.data.storage import (
    STRINGS,
    Specs,
    array_specs,
    counted_lengths,
    flatten_values,
    make_padding,
    pad_and_stack,
)
from tensor2robot.data.streams import plain
from tensor2robot.errors import ConfigError, DataError, T2RError

_FIT_BATCHES = 1000  # The generator may be endless.


@gin.configurable
class GeneratorInputGenerator(AbstractInputGenerator):
    """Batches what a Python generator yields, in its order.

    Args:
      generator_fn: Returns an iterable of unbatched (features, labels): dicts of arrays. Training
        calls it again whenever it runs out. If it has arguments named `mode` or `seed`, it gets
        them, with a new seed for each pass. A run resumes exactly if they decide what it yields.
      batch_size: Sequences are padded to a batch's longest.

    Raises:
      ConfigError: If `generator_fn` is not a function.
    """

    def __init__(self, generator_fn: Callable[..., Iterable[Any]], batch_size: int = 32) -> None:
        super().__init__(batch_size)
        if not callable(generator_fn):
            raise ConfigError(
                f"generator_fn: expected a function, found {type(generator_fn).__name__}. Pass the "
                "function without calling it, so that it can start over."
            )
        self._generator_fn = generator_fn
        self._failure: T2RError | None = None

    def create_dataset(self, mode: str, params: Params = None) -> tf.data.Dataset:
        request = self.resolve_params(mode, params)
        specs = array_specs(self._feature_spec, "features/") | array_specs(
            self._label_spec, "labels/"
        )
        if any(spec.is_optional for spec in specs.values()):
            first = _flatten(next(self._samples(mode, request), ({}, {})))
            specs = {k: spec for k, spec in specs.items() if k in first or not spec.is_optional}
        batch_axis = [request.batch_size if request.drop_remainder else None]
        signature = {
            k: tf.TensorSpec([*batch_axis, *s.sample_shape], s.dtype) for k, s in specs.items()
        }
        signature |= dict.fromkeys(counted_lengths(specs), tf.TensorSpec(batch_axis, tf.int64))

        def batches() -> Iterator[dict[str, np.ndarray]]:
            try:
                yield from self._batches(mode, request, specs)
            except T2RError as error:  # TensorFlow passes on only the text of its traceback.
                self._failure = error
                raise

        dataset = tf.data.Dataset.from_generator(batches, output_signature=signature)
        return dataset.map(plain(to_structs))

    def fit_batches(self) -> tf.data.Dataset:
        batches = self.create_dataset("eval").take(_FIT_BATCHES)
        return ExplainedDataset(batches, lambda: self._failure)

    def explain_failure(self, error: tf.errors.OpError) -> T2RError | None:
        return self._failure

    def _samples(self, mode: str, request: Request) -> Iterator[Any]:
        accepted = inspect.signature(self._generator_fn).parameters
        for epoch in itertools.count() if request.is_training else [0]:
            seed = int(np.random.SeedSequence([request.seed, epoch]).generate_state(1)[0])
            offered = {"mode": mode, "seed": seed}
            is_empty = True
            for sample in self._generator_fn(**{k: v for k, v in offered.items() if k in accepted}):
                is_empty = False
                yield sample
            if is_empty:
                raise DataError(f"generator_fn yielded no samples on pass {epoch + 1}")

    def _batches(self, mode: str, request: Request, specs: Specs) -> Iterator[Any]:
        start = request.start_step * request.batch_size
        samples = (
            to_arrays(specs, _flatten(sample), f"generator_fn's sample {number}")
            for number, sample in itertools.islice(
                enumerate(self._samples(mode, request)), start, None
            )
        )
        while rows := list(itertools.islice(samples, request.batch_size)):
            if len(rows) == request.batch_size or not request.drop_remainder:
                yield _stack(rows, specs)


def _flatten(sample: Any) -> dict[str, Any]:
    features, labels = sample if isinstance(sample, tuple | list) else (sample, None)
    return flatten_values(features, "features/") | flatten_values(labels, "labels/")


def _stack(rows: list[dict[str, np.ndarray]], specs: Specs) -> dict[str, np.ndarray]:
    batch = {}
    for key, spec in specs.items():
        padding = spec.varlen_default_value
        absent = make_padding([size or 0 for size in spec.sample_shape], spec.dtype, padding)
        arrays = [row.get(key, absent) for row in rows]
        if spec.dtype != STRINGS and any(array.dtype == STRINGS for array in arrays):
            raise DataError(f"{key}: expected generator_fn to yield pixels, found an encoded image")
        batch[key] = pad_and_stack(arrays, spec.sample_shape, spec.dtype, padding)
    for name, key in counted_lengths(specs).items():
        batch[name] = np.array([len(row.get(key, ())) for row in rows], np.int64)
    return batch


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
