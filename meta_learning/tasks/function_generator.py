"""Tasks from a Python function."""

import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot.errors import DataError, T2RError
from tensor2robot.meta_learning.tasks.abstract_generator import (
    AbstractTaskInputGenerator,
    DrawFn,
)
from tensor2robot.meta_learning.tasks.arrays import Arrays, check_alike, to_samples
from tensor2robot.meta_learning.tasks.pools import Samples
from tensor2robot.randomness import next_seed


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
