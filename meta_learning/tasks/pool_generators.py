"""The generators that draw tasks from a data set: by task, or N-way K-shot."""

import abc
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot.data.pipelines import eagerly
from tensor2robot.data.storage import some
from tensor2robot.errors import ConfigError, DataError, SpecError, T2RError, did_you_mean
from tensor2robot.meta_learning.tasks.generators import (
    DEFAULT_EVAL_BATCHES,
    MASK,
    AbstractTaskInputGenerator,
    ArrayTasks,
    DrawFn,
    task_batch,
)
from tensor2robot.meta_learning.tasks.meta_specs import (
    expand_batch_dims,
    merge_first_n_dims,
    shape_of,
    under,
)
from tensor2robot.meta_learning.tasks.pools import (
    DEFAULT_CACHE_BYTES,
    Pool,
    RotatedPool,
    Samples,
    cache_pool,
    draw_distinct,
    draw_steps,
)
from tensor2robot.meta_learning.tasks.split import (
    SUBSETS,
    Subsets,
    TaskSplit,
    check_needs_no_split,
)
from tensor2robot.meta_learning.tasks.task_dataset import TaskDataset
from tensor2robot.specs import TensorSpecStruct, is_encoded_image_spec
from tensor2robot.specs.description import Description
from tensor2robot.specs.tensor_spec import describe

_FIT_BATCH_SIZE = 64

_log = logging.getLogger(__name__)


class PoolInputGenerator(AbstractTaskInputGenerator):
    """Draws from the groups of a data set, each of which must have `group_size` units."""

    def __init__(
        self,
        *,
        file_patterns: Any,
        group_key: str | None,
        arrays: Mapping[Any, Any] | Sequence[Any] | None,
        group_size: int,
        split: TaskSplit | None,
        eval_subset: str,
        skip_small_groups: bool,
        max_cache_bytes: int,
        batch_size: int,
        num_eval_batches: int | None,
    ) -> None:
        super().__init__(batch_size, num_eval_batches)
        name = type(self).__name__
        if (file_patterns is None) == (arrays is None):
            found = "neither" if arrays is None else "both"
            raise ConfigError(f"{name}: expected file_patterns or arrays, found {found}")
        if not isinstance(split, TaskSplit | None):
            raise ConfigError(
                f"{name}.split: expected a TaskSplit, found {split!r}. In gin, write @TaskSplit()"
            )
        if eval_subset not in SUBSETS:
            raise ConfigError(
                f"{name}.eval_subset: expected one of {SUBSETS}, found {eval_subset!r}"
            )
        self._source = (
            TaskDataset(file_patterns, group_key) if arrays is None else ArrayTasks(arrays)
        )
        self.group_key, self.group_size = group_key, group_size
        self._skip_small_groups = skip_small_groups
        self._split, self._eval_subset = split, eval_subset
        self._max_cache_bytes = max_cache_bytes
        self._subsets: Subsets | None = None
        self._pools: dict[tuple[tuple[str, ...], str], Pool] = {}

    @abc.abstractmethod
    def _create_pool(self, names: Sequence[str]) -> Pool:
        """Loads the named groups for the present specs. Runs eagerly."""

    def prepare(self, model_dir: str, is_chief: bool = True) -> None:
        if self._split is None:
            check_needs_no_split(self._source.names, model_dir, type(self).__name__)
        else:
            self._subsets = self._split.divide_for_run(self._source.names, model_dir, is_chief)

    def describe(self) -> Description:
        return self._source._describe(super().describe(), self._base_specs)

    def _pool(self, mode: str) -> Pool:
        names = self._names("train" if mode == "train" else self._eval_subset)
        columns = sorted(self.describe().columns.items())
        key = tuple(names), repr((self._sample_specs, self.episode_window, columns))
        if key not in self._pools:
            self._source._check_apart(self._subsets or {})
            self._pools[key] = eagerly(lambda: self._create_pool(self._drop_small_groups(names)))
        return self._pools[key]

    def _names(self, subset: str) -> Sequence[str]:
        if self._split is None:
            return self._source.names
        self._subsets = self._subsets or self._split.divide(self._source.names)
        if not self._subsets[subset]:
            raise ConfigError(
                f"{type(self).__name__}: expected {subset} tasks, but the split has none. "
                f"Set TaskSplit.{subset}, or the generator's eval_subset."
            )
        return self._subsets[subset]

    def _drop_small_groups(self, names: Sequence[str]) -> list[str]:
        counts = {name: self._source.count(name) for name in names}
        small = [name for name in names if counts[name] < self.group_size]
        if not small:
            return list(names)
        problem = (
            f"expected {self.group_size} samples or episodes each, so that the condition and "
            f"inference sides share none; found fewer in {some(small)} "
            f"({small[0]!r} has {counts[small[0]]})"
        )
        if not self._skip_small_groups or len(small) == len(names):
            raise DataError(
                f"{type(self).__name__}: {problem}. Ask for fewer"
                + (", or set skip_small_tasks = True." if len(small) < len(names) else ".")
            )
        _log.warning("Skipping %d of %d tasks: %s.", len(small), len(names), problem)
        return [name for name in names if counts[name] >= self.group_size]

    def fit_batches(self) -> Iterator[tuple[Any, Any]]:
        """Each sample of the training tasks once, as the inference side of a batch of one task."""
        for chunk in self._pool("train").chunks(_FIT_BATCH_SIZE):
            side = {key: value[None] for key, value in self._add_labels(chunk).items()}
            yield task_batch({key: value[:, :0] for key, value in side.items()}, side)

    def _add_labels(self, samples: Samples) -> Samples:
        """Adds to a chunk of the pool whatever the generator makes up itself."""
        return samples

    def explain_failure(self, error: tf.errors.OpError) -> T2RError | None:
        return next(filter(None, (pool.find_fault() for pool in self._pools.values())), None)


@gin.configurable
class TaskInputGenerator(PoolInputGenerator):
    """Groups a data set into tasks, and draws each task's two sides from different records.

    If the records are episodes, the two counts are of episodes. A side then holds its episodes'
    steps in order, each episode padded to one length, and masks tell the model which are real.

    Args:
      file_patterns: The records: files, folders or globs, or an RLDS folder.
      task_key: The record key whose text or number names the task. None: each file is one task.
      num_condition_samples_per_task: How many samples or episodes the model adapts on.
      num_inference_samples_per_task: How many it is then judged on.
      batch_size: The number of tasks in a batch. They differ, if there are as many.
      split: Training draws from its "train" tasks. None: every mode draws from all tasks.
      eval_subset: What the other modes draw from: "validation", "test" or "train".
      num_eval_batches: The length of an evaluation, which takes the tasks in turn. None: enough to
        reach every task, and at least 10.
      max_steps_per_episode: Draws at most this many steps of each episode. None: all.
      pad_to_fixed_size: Whether to pad episodes to the longest there is, so that shapes are static,
        rather than to the longest in the batch.
      skip_small_tasks: Whether a task with too few records is left out rather than an error.
      max_cache_bytes: Data that decodes to no more than this stays in memory. Otherwise records are
        read as they are drawn. The batches are the same either way.
      arrays: In place of `file_patterns`, a dict or list of tasks. Each is a tuple (features,
        labels) of dicts of [samples, ...] arrays, or a list of such tuples: its episodes.
    """

    def __init__(
        self,
        file_patterns: Any = None,
        task_key: str | None = "task",
        num_condition_samples_per_task: int = 1,
        num_inference_samples_per_task: int = 1,
        batch_size: int = 32,
        split: TaskSplit | None = None,
        eval_subset: str = "validation",
        num_eval_batches: int | None = None,
        max_steps_per_episode: int | None = None,
        pad_to_fixed_size: bool = False,
        skip_small_tasks: bool = False,
        max_cache_bytes: int = DEFAULT_CACHE_BYTES,
        arrays: Mapping[Any, Any] | Sequence[Any] | None = None,
    ) -> None:
        self._check_counts(
            num_condition_samples_per_task=num_condition_samples_per_task,
            num_inference_samples_per_task=num_inference_samples_per_task,
            max_steps_per_episode=max_steps_per_episode,
        )
        super().__init__(
            file_patterns=file_patterns,
            group_key=task_key,
            arrays=arrays,
            group_size=num_condition_samples_per_task + num_inference_samples_per_task,
            split=split,
            eval_subset=eval_subset,
            skip_small_groups=skip_small_tasks,
            max_cache_bytes=max_cache_bytes,
            batch_size=batch_size,
            num_eval_batches=num_eval_batches,
        )
        self._num_condition = num_condition_samples_per_task
        self._max_steps, self._pad_to_fixed_size = max_steps_per_episode, pad_to_fixed_size

    def _create_pool(self, names: Sequence[str]) -> Pool:
        specs = self._sample_specs
        sequences = [key for key, spec in specs.items() if spec.is_sequence]
        if sequences and (self._max_steps or self._pad_to_fixed_size):
            raise ConfigError(
                "max_steps_per_episode and pad_to_fixed_size are for models whose samples are "
                f"steps, but {sequences[0]} is a sequence spec, which takes a whole episode."
            )
        pool = self._source._pool(names, specs, self.episode_window, self.describe())
        return cache_pool(pool, specs, self._max_cache_bytes)

    def _default_eval_batches(self, mode: str, batch_size: int) -> int:
        return max(DEFAULT_EVAL_BATCHES, math.ceil(len(self._pool(mode).layout.names) / batch_size))

    def _create_draw_fn(self, mode: str, batch_size: int) -> DrawFn:
        pool = self._pool(mode)
        total = len(pool.layout.names)

        def draw(number: tf.Tensor) -> tuple[Samples, Samples]:
            if mode == "train":
                rounds = tf.constant([total] * math.ceil(batch_size / total))
                tasks = draw_distinct(rounds, min(batch_size, total), total)
                tasks = tf.reshape(tasks, [-1])[:batch_size]
            else:
                tasks = (tf.cast(number, tf.int32) * batch_size + tf.range(batch_size)) % total
            units = pool.layout.draw_units(tasks, self.group_size)
            first = self._num_condition
            return self._side(pool, units[:, :first]), self._side(pool, units[:, first:])

        return draw

    def _side(self, pool: Pool, units: tf.Tensor) -> Samples:
        """Fetches [tasks, count] units as [tasks, samples, ...]."""
        flat, all_lengths = tf.reshape(units, [-1]), pool.layout.lengths
        if all_lengths is None:
            return expand_batch_dims(pool.fetch(flat), units.shape)
        lengths = tf.gather(tf.constant(all_lengths, tf.int32), flat)
        drawn = np.minimum(all_lengths, self._max_steps or all_lengths)
        size, is_even = int(drawn.max()), drawn.min() == drawn.max()
        if not (is_even or self._pad_to_fixed_size):
            size = tf.minimum(tf.reduce_max(lengths), size)
        steps = draw_steps(lengths, size, int(all_lengths.max()))
        side = pool.fetch(flat, steps) | ({} if is_even else {MASK: steps >= 0})
        sizes = [units.shape[0], units.shape[1] * size]
        return expand_batch_dims(merge_first_n_dims(side, 2), sizes)


@gin.configurable
class FewShotInputGenerator(PoolInputGenerator):
    """Makes each task of `num_ways` classes, numbered afresh, with their samples in random order.

    The model's class label is filled in as it is declared: one-hot if it is float [num_ways], or as
    the class's number if it is an integer scalar.

    Args:
      file_patterns: The records, one sample each: files, folders or globs.
      class_key: The record key whose text or number names the class. None: each file is one class.
      num_ways: The number of classes in a task.
      num_shots: The condition samples of each class.
      num_queries: The inference samples of each class, which are other records.
      rotations: Whether each class, turned by 90, 180 and 270 degrees, makes three more. They stay
        in the subset of the class that they came from.
      batch_size: The number of tasks in a batch.
      split: Divides the classes; training draws from "train". None: every mode draws from all.
      eval_subset: What the other modes draw from: "validation", "test" or "train".
      num_eval_batches: The length of an evaluation. None: 10.
      label_key: The label to fill in. None: the model's only one. Others are read from records.
      skip_small_tasks: Whether a class with too few records is left out rather than an error.
      max_cache_bytes: Data that decodes to no more than this stays in memory. Otherwise records are
        read as they are drawn. The batches are the same either way.
      arrays: In place of `file_patterns`, a dict or list of classes. Each is a tuple (features,
        None), the features a dict of [samples, ...] arrays.
    """

    def __init__(
        self,
        file_patterns: Any = None,
        class_key: str | None = "class",
        num_ways: int = 5,
        num_shots: int = 1,
        num_queries: int = 1,
        rotations: bool = False,
        batch_size: int = 32,
        split: TaskSplit | None = None,
        eval_subset: str = "validation",
        num_eval_batches: int | None = None,
        label_key: str | None = None,
        skip_small_tasks: bool = False,
        max_cache_bytes: int = DEFAULT_CACHE_BYTES,
        arrays: Mapping[Any, Any] | Sequence[Any] | None = None,
    ) -> None:
        self._check_counts(num_ways=num_ways, num_shots=num_shots, num_queries=num_queries)
        super().__init__(
            file_patterns=file_patterns,
            group_key=class_key,
            arrays=arrays,
            group_size=num_shots + num_queries,
            split=split,
            eval_subset=eval_subset,
            skip_small_groups=skip_small_tasks,
            max_cache_bytes=max_cache_bytes,
            batch_size=batch_size,
            num_eval_batches=num_eval_batches,
        )
        self._num_ways, self._num_shots = num_ways, num_shots
        self._rotations, self._label_key = rotations, label_key

    @property
    def _class_label(self) -> str:
        """The path, among the sample specs, of the label to fill in."""
        labels = under(self._sample_specs, "labels")
        key = labels.keys()[0] if self._label_key is None and len(labels) == 1 else self._label_key
        if key is None or key not in labels:
            raise ConfigError(
                f"FewShotInputGenerator.label_key: expected one of the model's labels "
                f"{labels.keys()}, found {key!r}.{did_you_mean(key or '', labels)}"
            )
        spec = labels[key]
        is_one_hot = spec.dtype.is_floating and spec.shape == [self._num_ways]
        if not (is_one_hot or (spec.dtype.is_integer and spec.shape in ([], [1]))):
            raise SpecError(
                f"Label {key!r}: expected float[{self._num_ways}] or an integer scalar for "
                f"{self._num_ways}-way tasks, found {describe(spec)}"
            )
        return f"labels/{key}"

    def _create_pool(self, names: Sequence[str]) -> Pool:
        specs = self._sample_specs.copy()
        del specs[self._class_label]
        images = _square_images(specs) if self._rotations else []
        if (found := len(names) * (4 if images else 1)) < self._num_ways:
            raise DataError(
                f"FewShotInputGenerator: expected {self._num_ways} classes or more to draw from, "
                f"found {found}. Lower num_ways, or change the split."
            )
        pool = self._source._pool(names, specs, self.episode_window, self.describe())
        if pool.layout.lengths is not None:
            raise DataError(
                "FewShotInputGenerator: expected one sample in each record, found episodes. "
                "Declare sequence specs to classify whole episodes, or use TaskInputGenerator."
            )
        pool = cache_pool(pool, specs, self._max_cache_bytes)
        return (
            cache_pool(RotatedPool(pool, images), specs, self._max_cache_bytes) if images else pool
        )

    def _create_draw_fn(self, mode: str, batch_size: int) -> DrawFn:
        pool = self._pool(mode)
        total = len(pool.layout.names)

        def draw(_: tf.Tensor) -> tuple[Samples, Samples]:
            classes = draw_distinct(tf.constant([total] * batch_size), self._num_ways, total)
            units = pool.layout.draw_units(classes, self.group_size)
            shots = self._num_shots
            return self._side(pool, units[..., :shots]), self._side(pool, units[..., shots:])

        return draw

    def _side(self, pool: Pool, units: tf.Tensor) -> Samples:
        """Fetches [tasks, ways, count] units as [tasks, ways * count, ...]."""
        tasks, ways, count = units.shape
        size = ways * count
        # In class order, a model that sees samples together could read labels off their positions.
        order = draw_distinct(tf.constant([size] * tasks), size, size)
        units = tf.gather(tf.reshape(units, [tasks, size]), order, batch_dims=1)
        samples = pool.fetch(tf.reshape(units, [-1])) | self._labels(
            tf.reshape(order, [-1]) // count
        )
        return expand_batch_dims(samples, [tasks, size])

    def _labels(self, classes: tf.Tensor) -> Samples:
        key = self._class_label
        spec = self._sample_specs[key]
        if spec.dtype.is_floating:
            return {key: tf.one_hot(classes, self._num_ways, dtype=spec.dtype)}
        return {key: tf.cast(classes[:, None] if spec.shape.rank else classes, spec.dtype)}

    def _add_labels(self, samples: Samples) -> Samples:
        size = shape_of(next(iter(samples.values())))[0]
        return samples | self._labels(tf.range(size) % self._num_ways)


def _square_images(specs: TensorSpecStruct) -> list[str]:
    images = {key: spec for key, spec in specs.items() if is_encoded_image_spec(spec)}
    images = images or {key: spec for key, spec in specs.items() if spec.shape.rank == 3}
    if not images or any(spec.shape[-3] != spec.shape[-2] for spec in images.values()):
        found = {key: describe(spec) for key, spec in images.items()} or "no images"
        raise SpecError(f"FewShotInputGenerator.rotations: expected square images, found {found}")
    return list(images)
