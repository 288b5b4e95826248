"""Tasks from ordinary records or episodes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning.tasks.abstract_generator import DEFAULT_EVAL_BATCHES, MASK, DrawFn
from tensor2robot.meta_learning.tasks.meta_tfdata import expand_batch_dims, merge_first_n_dims
from tensor2robot.meta_learning.tasks.pool_generator import PoolInputGenerator
from tensor2robot.meta_learning.tasks.pools import DEFAULT_CACHE_BYTES, Pool, Samples, cache_pool
from tensor2robot.meta_learning.tasks.sampling import draw_distinct, draw_steps
from tensor2robot.meta_learning.tasks.split import TaskSplit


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
