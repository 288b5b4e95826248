"""The input generator contract, and the generators that need no files."""

import abc
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import gin
import numpy as np
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.data.encoding import to_arrays
from tensor2robot.data.parsing import to_structs
from tensor2robot.data.pipelines import ExplainedDataset, plain
from tensor2robot.data.storage import (
    STRINGS,
    Specs,
    array_specs,
    counted_lengths,
    flatten_values,
    make_padding,
    pad_and_stack,
)
from tensor2robot.errors import ConfigError, DataError, T2RError
from tensor2robot.specs import Description, EpisodeWindow

Params = Mapping[str, Any] | None

_PREPROCESSING = 0x0DA7A  # Keeps these draws apart from the model's, which share the run's seed.


def check_batch_size(batch_size: Any) -> int:
    """Returns `batch_size` if it is one."""
    if isinstance(batch_size, bool) or not hasattr(batch_size, "__index__") or batch_size < 1:
        raise ConfigError(f"batch_size: expected a whole number above 0, found {batch_size!r}")
    return int(batch_size)


def get_batch_size(params: Params, batch_size: int) -> int:
    """Returns the batch size that a trainer put in `params`, or else `batch_size`."""
    return check_batch_size((params or {}).get("batch_size") or batch_size)


class Request(NamedTuple):
    """What `mode` and `params` ask of `create_dataset`, with the defaults filled in."""

    is_training: bool
    batch_size: int
    seed: int
    start_step: int
    drop_remainder: bool


@gin.configurable
class AbstractInputGenerator(abc.ABC):
    """Makes batches for a model. A subclass writes `create_dataset`.

    Args:
      batch_size: The number of samples in a batch.
    """

    def __init__(self, batch_size: int = 32) -> None:
        self._batch_size = check_batch_size(batch_size)
        self._feature_spec: Any = None
        self._label_spec: Any = None
        self._preprocess_fn: Callable[..., Any] | None = None
        self._expected_description = Description()
        self.episode_window: EpisodeWindow | None = None

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @batch_size.setter
    def batch_size(self, batch_size: int) -> None:
        self._batch_size = check_batch_size(batch_size)

    @abc.abstractmethod
    def create_dataset(self, mode: str, params: Params = None) -> tf.data.Dataset:
        """Returns batches of (features, labels) in the in-specs.

        In "train" they are endless, full, and a function of `params["seed"]`; with
        `params["start_step"] = n` they start at batch n of that same stream, which is how a run
        resumes. In other modes they are one ordered pass, whose last batch may be short unless
        `params["drop_remainder"]`. `params["batch_size"]` overrides the generator's.
        """

    def set_specification_from_model(self, t2r_model: Any, mode: str) -> None:
        """Takes the in-specs, preprocessing, episode window and description from a model."""
        preprocessor = t2r_model.preprocessor
        self._feature_spec = preprocessor.get_in_feature_specification(mode)
        self._label_spec = preprocessor.get_in_label_specification(mode)
        self._preprocess_fn = functools.partial(preprocessor.preprocess, mode=mode)
        self.episode_window = getattr(t2r_model, "episode_window", None)
        self._expected_description = getattr(t2r_model, "description", None) or Description()

    def set_feature_specifications(self, feature_spec: Any) -> None:
        """Sets the features' in-specs, where there is no model."""
        self._feature_spec = feature_spec

    def set_label_specifications(self, label_spec: Any) -> None:
        """Sets the labels' in-specs, where there is no model."""
        self._label_spec = label_spec

    def set_preprocess_fn(self, preprocess_fn: Callable[..., Any] | None) -> None:
        """Sets the function from a batch's (features, labels) to what the model takes."""
        self._preprocess_fn = preprocess_fn

    def prepare(self, model_dir: str, is_chief: bool = True) -> None:  # noqa: B027
        """Saves or reloads whatever must stay the same for a whole run. Trainers call it first.

        Args:
          model_dir: The run's folder.
          is_chief: Whether this process is the one that writes there.
        """

    def create_dataset_input_fn(self, mode: str) -> Callable[..., tf.data.Dataset]:
        """Returns `fn(params=None)`, which gives `create_dataset`, preprocessed and prefetched."""
        self._check_specs()
        preprocess_fn = self._preprocess_fn

        def input_fn(params: Params = None) -> tf.data.Dataset:
            dataset = self.create_dataset(mode, params)
            if preprocess_fn is not None:
                dataset = _preprocess(dataset, preprocess_fn, self.resolve_params(mode, params))
            return dataset.prefetch(2)

        return input_fn

    def describe(self) -> Description:
        """Returns what the batches' streams mean, by record key. Checkpoints keep it.

        That is the model's description, filled in from the data's. Data whose columns are in
        another order is reordered, and data that disagrees in other ways raises a `DataError`.
        """
        return self._expected_description

    def fit_batches(self) -> Iterable[tuple[Any, Any]]:
        """Returns one finite pass over the training data in the in-specs, to fit statistics to."""
        return self.create_dataset("eval")

    def explain_failure(self, error: tf.errors.OpError) -> T2RError | None:
        """Returns, however slowly, why fetching a batch failed. None: the data is not why."""
        return None

    def _check_specs(self) -> None:
        if self._feature_spec is None:
            raise ConfigError(
                f"{type(self).__name__} has no specs yet. Call "
                "set_specification_from_model(model, mode) first."
            )

    def resolve_params(self, mode: str, params: Params) -> Request:
        """Returns what `create_dataset` was asked for, with the defaults filled in."""
        if mode not in ("train", "eval", "infer"):
            raise ConfigError(f"mode: expected 'train', 'eval' or 'infer', found {mode!r}")
        self._check_specs()
        params, is_training = params or {}, mode == "train"
        return Request(
            is_training=is_training,
            batch_size=get_batch_size(params, self._batch_size),
            seed=int(params.get("seed") or 0) % 2**62,
            start_step=int(params.get("start_step") or 0) if is_training else 0,
            drop_remainder=is_training or bool(params.get("drop_remainder")),
        )


def _preprocess(
    dataset: tf.data.Dataset, preprocess_fn: Callable[..., Any], request: Request
) -> tf.data.Dataset:
    def preprocess(index: tf.Tensor, batch: Any) -> Any:
        features, labels = batch if isinstance(batch, tuple) else (batch, None)
        with randomness.seed_scope(request.seed, _PREPROCESSING, index):
            return preprocess_fn(features, labels)

    numbered = dataset.enumerate(request.start_step)
    try:
        return numbered.map(plain(preprocess), tf.data.AUTOTUNE, deterministic=True)
    except tf.errors.OperatorNotAllowedInGraphError:
        # It branches on a tensor, which needs AutoGraph.
        return numbered.map(preprocess, tf.data.AUTOTUNE, deterministic=True)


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
