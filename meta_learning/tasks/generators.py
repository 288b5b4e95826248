"""What every generator of task batches shares, and tasks from arrays or a function."""

import abc
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.data import AbstractInputGenerator
from tensor2robot.data.pipelines import plain
from tensor2robot.data.schema import name_of
from tensor2robot.errors import ConfigError, DataError, SpecError, T2RError, did_you_mean
from tensor2robot.meta_learning.tasks.meta_specs import (
    join_features,
    join_samples,
    under,
)
from tensor2robot.meta_learning.tasks.pools import Layout, MemoryPool, Pool, Samples
from tensor2robot.meta_learning.tasks.preprocessors import (
    FixedLenMetaExamplePreprocessor,
    MAMLPreprocessorV2,
)
from tensor2robot.randomness import next_seed
from tensor2robot.specs import EpisodeWindow, TensorSpecStruct, add_sequence_length_specs
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.description import Description
from tensor2robot.specs.keys import CONDITION_MASK, INFERENCE_MASK
from tensor2robot.specs.structure import flat_specs

# Makes the condition and inference sides of the batch with a given number: [tasks, samples, ...].
DrawFn = Callable[[tf.Tensor], tuple[Samples, Samples]]

MASK = "mask"
DEFAULT_EVAL_BATCHES = 10
_TRAIN_STREAM, _EVAL_STREAM = 7001, 7002


class AbstractTaskInputGenerator(AbstractInputGenerator):
    """Yields batches of `batch_size` tasks. Batch n depends on the seed and on n alone."""

    def __init__(self, batch_size: int, num_eval_batches: int | None) -> None:
        super().__init__(batch_size=batch_size)
        self._check_counts(num_eval_batches=num_eval_batches)
        self._num_eval_batches = num_eval_batches
        self._base_specs: TensorSpecStruct | None = None

    @abc.abstractmethod
    def _create_draw_fn(self, mode: str, batch_size: int) -> DrawFn:
        """Returns a function that takes all its randomness from `randomness.next_seed`."""

    def _default_eval_batches(self, mode: str, batch_size: int) -> int:
        return DEFAULT_EVAL_BATCHES

    def set_specification_from_model(self, t2r_model: Any, mode: str) -> None:
        super().set_specification_from_model(t2r_model, mode)
        preprocessor = getattr(t2r_model.preprocessor, "preprocessor", t2r_model.preprocessor)
        name = type(self).__name__
        if isinstance(preprocessor, FixedLenMetaExamplePreprocessor):
            raise ConfigError(
                f"{name} builds tasks itself, but the model's FixedLenMetaExamplePreprocessor "
                "expects records that each hold one. Remove it, or use DefaultRecordInputGenerator."
            )
        if not isinstance(preprocessor, MAMLPreprocessorV2):
            raise ConfigError(
                f"{name} yields batches of tasks, so it expected a meta model, found "
                f"{type(t2r_model).__name__}. Wrap that in TaskModel or MAMLModel."
            )
        base = preprocessor.base_preprocessor
        self._base_specs = join_samples(
            flat_specs(base.get_in_feature_specification(mode)),
            flat_specs(base.get_in_label_specification(mode)),
        )

    @property
    def _sample_specs(self) -> TensorSpecStruct:
        """One sample's in-specs, under `features/` and `labels/`."""
        if self._base_specs is None:
            raise ConfigError(f"{type(self).__name__}: call set_specification_from_model first")
        return self._base_specs

    def create_dataset(self, mode: str, params: Mapping[str, Any] | None = None) -> tf.data.Dataset:
        request = self.resolve_params(mode, params)
        batch_size = request.batch_size
        draw = self._create_draw_fn(mode, batch_size)
        if mode == "train":
            numbers = tf.data.Dataset.range(request.start_step, 2**62)
        else:
            count = self._num_eval_batches or self._default_eval_batches(mode, batch_size)
            numbers = tf.data.Dataset.range(count)

        @plain
        def batch(number: tf.Tensor) -> tuple[TensorSpecStruct, TensorSpecStruct]:
            stream = _TRAIN_STREAM if mode == "train" else _EVAL_STREAM
            with randomness.seed_scope(request.seed, stream, number):
                return task_batch(*draw(number))

        return numbers.map(batch, num_parallel_calls=2, deterministic=True)

    def _check_counts(self, **counts: int | None) -> None:
        for name, count in counts.items():
            if count is not None and (not isinstance(count, int) or count < 1):
                raise ConfigError(
                    f"{type(self).__name__}.{name}: expected 1 or more, found {count!r}"
                )


def task_batch(condition: Samples, inference: Samples) -> tuple[TensorSpecStruct, TensorSpecStruct]:
    """Lays out two sides, each with or without a `MASK`, as a meta model's features and labels."""
    features = join_features(
        under(condition, "features"), under(condition, "labels"), under(inference, "features")
    )
    for key, side in ((CONDITION_MASK, condition), (INFERENCE_MASK, inference)):
        if MASK in side:
            features[key] = side[MASK]
    return features, under(inference, "labels")


Arrays = dict[str, np.ndarray]


class ArrayTasks:
    """Tasks by name or position. Each is (features, labels), or a list of them: its episodes."""

    def __init__(self, tasks: Mapping[Any, Any] | Sequence[Any]) -> None:
        items = tasks.items() if isinstance(tasks, Mapping) else enumerate(tasks)
        self._tasks = {name_of(name): task for name, task in items}
        self.names = sorted(self._tasks)
        kinds = {isinstance(task, list) for task in self._tasks.values()}
        if len(kinds) != 1:
            raise DataError(
                "arrays: expected tasks that are all (features, labels) tuples or all lists of "
                f"them, found {'both' if kinds else 'no tasks'}"
            )
        self._is_episodic = kinds.pop()

    def count(self, name: str) -> int:
        """The number of a task's episodes, or of its samples."""
        task = self._tasks[name]
        if self._is_episodic:
            return len(task)
        return len(next(iter(_flat_pair(task, f"Task {name!r}").values())))

    def _check_apart(self, subsets: Mapping[str, Sequence[str]]) -> None:
        """Arrays are taken as they are given."""

    def _describe(self, expected: Description, specs: TensorSpecStruct | None) -> Description:
        return expected  # Arrays say nothing of what they mean.

    def _pool(
        self,
        names: Sequence[str],
        specs: TensorSpecStruct,
        window: EpisodeWindow | None,
        expected: Description,
    ) -> Pool:
        """Checks the named tasks against `specs`, and returns them."""
        chunks: dict[str, Arrays] = {}
        for name in names:
            task = self._tasks[name]
            for number, pair in enumerate(task if self._is_episodic else [task]):
                where = (
                    f"Task {name!r}, episode {number}" if self._is_episodic else f"Task {name!r}"
                )
                arrays = _flat_pair(pair, where)
                if self._is_episodic and window:
                    features, labels = under(arrays, "features"), under(arrays, "labels")
                    arrays = join_samples(
                        window.window_features(features), window.window_labels(labels)
                    )
                chunks[where] = _fit_to_specs(arrays, specs, where)
        for where, chunk in chunks.items():
            check_alike(chunk, next(iter(chunks.values())), where)
        sizes = np.array([len(next(iter(chunk.values()))) for chunk in chunks.values()])
        counts = np.array([self.count(name) for name in names])
        layout = Layout(names, counts, sizes if self._is_episodic else None)
        return MemoryPool(layout, list(chunks.values()))


def to_samples(pair: Any, specs: TensorSpecStruct, where: str) -> Arrays:
    """Turns (features, labels) of [samples, ...] arrays into flat arrays of the specs' dtypes."""
    return _fit_to_specs(_flat_pair(pair, where), specs, where)


def check_alike(arrays: Arrays, first: Arrays, where: str) -> None:
    """Raises unless two groups of samples could be joined."""
    found, expected = ({k: v.shape[1:] for k, v in x.items()} for x in (arrays, first))
    if found != expected:
        raise DataError(f"{where}: expected the first task's shapes {expected}, found {found}")


def _flat_pair(pair: Any, where: str) -> Arrays:
    parts = pair if isinstance(pair, tuple) and len(pair) == 2 else (None, None)
    if not (isinstance(parts[0], Mapping) and parts[0] and isinstance(parts[1], Mapping | None)):
        raise DataError(
            f"{where}: expected a tuple (features, labels) of dicts of arrays, with None for no "
            f"labels; found {pair!r:.100}"
        )
    flat = join_samples(*(TensorSpecStruct(part or {}) for part in parts))
    arrays = {key: np.asanyarray(value) for key, value in flat.items()}
    sizes = {key: len(array) if array.ndim else 0 for key, array in arrays.items()}
    if len(set(sizes.values())) != 1 or not all(sizes.values()):
        raise DataError(
            f"{where}: expected one or more samples, as many of each key; found {sizes}"
        )
    return arrays


def _fit_to_specs(arrays: Arrays, specs: TensorSpecStruct, where: str) -> Arrays:
    fitted, problems = {}, []
    for key, spec in _with_lengths(specs).items():
        if key not in arrays:
            if key in specs and not spec.is_optional:
                problems.append(f"{key}: missing.{did_you_mean(key, set(arrays) - set(specs))}")
            continue
        try:
            fitted[key] = ArraySpec.of(spec).convert(arrays[key], leading_axes=(1,))
        except SpecError as error:
            problems.append(f"{key}: {error}")
    if problems:
        raise DataError("\n  ".join([f"{where} does not match the model's specs:", *problems]))
    return fitted


def _with_lengths(specs: TensorSpecStruct) -> TensorSpecStruct:
    # Without names, since a feature and a label may share one.
    plain = {k: s.replace(name=None, varlen_default_value=None) for k, s in specs.items()}
    return add_sequence_length_specs(plain)


@gin.configurable
class FunctionTaskInputGenerator(AbstractTaskInputGenerator):
    """Calls a function for each task of each batch, one call at a time.

    Args:
      task_fn: `task_fn(rng, num_samples)` draws one task and returns (features, labels), dicts of
        [num_samples, ...] arrays. The first are the condition samples. If all its randomness comes
        from `rng`, a NumPy Generator, runs repeat and resume exactly.
      num_condition_samples_per_task: How many samples the model adapts on.
      num_inference_samples_per_task: How many it is then judged on.
      batch_size: The number of tasks in a batch.
      num_eval_batches: The length of an evaluation. None: 10.
      num_fit_batches: How many training batches a preprocessor is fitted to.
    """

    def __init__(
        self,
        task_fn: Callable[[np.random.Generator, int], tuple[Any, Any]],
        num_condition_samples_per_task: int = 1,
        num_inference_samples_per_task: int = 1,
        batch_size: int = 32,
        num_eval_batches: int | None = None,
        num_fit_batches: int = 50,
    ) -> None:
        super().__init__(batch_size, num_eval_batches)
        self._check_counts(
            num_condition_samples_per_task=num_condition_samples_per_task,
            num_inference_samples_per_task=num_inference_samples_per_task,
            num_fit_batches=num_fit_batches,
        )
        self._task_fn, self._num_fit_batches = task_fn, num_fit_batches
        self._num_condition = num_condition_samples_per_task
        self._num_samples = num_condition_samples_per_task + num_inference_samples_per_task
        self._lock = threading.Lock()  # The function may drive a simulator.
        self._failure: T2RError | None = None

    def _task(self, rng: np.random.Generator) -> Arrays:
        where = "task_fn's result"
        with self._lock:
            task = to_samples(self._task_fn(rng, self._num_samples), self._sample_specs, where)
            task = {key: array.copy() for key, array in task.items()}  # It may reuse its buffers.
        if (found := len(next(iter(task.values())))) != self._num_samples:
            raise DataError(f"{where}: expected {self._num_samples} samples, found {found}")
        return task

    def _create_draw_fn(self, mode: str, batch_size: int) -> DrawFn:
        first = self._task(np.random.default_rng(0))

        def stack_tasks(seed: np.ndarray) -> list[np.ndarray]:
            rng = np.random.default_rng(seed.tolist())
            try:
                tasks = [self._task(rng) for _ in range(batch_size)]
                for task in tasks:
                    check_alike(task, first, "task_fn's result")
            except T2RError as error:
                self._failure = error
                raise
            return [np.stack([task[key] for task in tasks]) for key in first]

        def draw(_: tf.Tensor) -> tuple[Samples, Samples]:
            dtypes = [tf.string if a.dtype == object else a.dtype for a in first.values()]
            tensors = tf.nest.flatten(tf.numpy_function(stack_tasks, [next_seed()], dtypes, False))
            condition, inference = {}, {}
            for (key, array), tensor in zip(first.items(), tensors, strict=True):
                tensor = tf.ensure_shape(tensor, [batch_size, *array.shape])
                condition[key] = tensor[:, : self._num_condition]
                inference[key] = tensor[:, self._num_condition :]
            return condition, inference

        return draw

    def fit_batches(self) -> Iterator[tuple[Any, Any]]:
        return itertools.islice(self.create_dataset("train"), self._num_fit_batches)

    def explain_failure(self, error: tf.errors.OpError) -> T2RError | None:
        return self._failure
