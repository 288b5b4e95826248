"""N-way K-shot classification tasks."""

from collections.abc import Mapping, Sequence
from typing import Any

import gin
import tensorflow as tf

from tensor2robot.errors import ConfigError, DataError, SpecError, did_you_mean
from tensor2robot.meta_learning.tasks.abstract_generator import DrawFn
from tensor2robot.meta_learning.tasks.meta_specs import under
from tensor2robot.meta_learning.tasks.meta_tfdata import expand_batch_dims, shape_of
from tensor2robot.meta_learning.tasks.pool_generator import PoolInputGenerator
from tensor2robot.meta_learning.tasks.pools import (
    DEFAULT_CACHE_BYTES,
    Pool,
    RotatedPool,
    Samples,
    cache_pool,
)
from tensor2robot.meta_learning.tasks.sampling import draw_distinct
from tensor2robot.meta_learning.tasks.split import TaskSplit
from tensor2robot.specs import TensorSpecStruct, is_encoded_image_spec
from tensor2robot.specs.tensor_spec import describe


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
