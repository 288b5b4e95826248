"""Tasks y = A sin(x − φ), with A in [0.1, 5], φ in [0, π] and x in [−5, 5]."""

import math
from typing import Any

import gin
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.data import AbstractInputGenerator
from tensor2robot.research.experiment import stream
from tensor2robot.specs import TensorSpecStruct

_BLOCK = 256  # Batches drawn at once: a step takes less time than a few small ops do.


def draw_waves(tasks: tuple[int, ...], points: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns x and y, each [*tasks, points, 1], from the open seed scope."""

    def uniform(count: int, low: float, high: float) -> tf.Tensor:
        return tf.random.stateless_uniform([*tasks, count, 1], randomness.next_seed(), low, high)

    amplitude, phase, x = uniform(1, 0.1, 5.0), uniform(1, 0.0, math.pi), uniform(points, -5.0, 5.0)
    return x, amplitude * tf.sin(x - phase)


def as_tasks(x: Any, y: Any, shots: int) -> tuple[TensorSpecStruct, TensorSpecStruct]:
    """A meta model's features and labels, with the first `shots` points to adapt on."""
    features = TensorSpecStruct(
        condition={"features": {"x": x[..., :shots, :]}, "labels": {"y": y[..., :shots, :]}},
        inference={"features": {"x": x[..., shots:, :]}},
    )
    return features, TensorSpecStruct(y=y[..., shots:, :])


@gin.configurable
class SinusoidInputGenerator(AbstractInputGenerator):
    """Batches of new waves, for a model with the feature `x` and the label `y`.

    Args:
      num_shots: The points of each wave to adapt on.
      num_queries: The points to be judged on.
      batch_size: The number of waves.
    """

    def __init__(self, num_shots: int = 10, num_queries: int = 10, batch_size: int = 25) -> None:
        super().__init__(batch_size)
        self._num_shots, self._num_queries = num_shots, num_queries

    def create_dataset(self, mode: str, params: Any = None) -> tf.data.Dataset:
        request = self.resolve_params(mode, params)
        subset = stream("train" if request.is_training else "validation")

        @tf.autograph.experimental.do_not_convert
        def block(number: tf.Tensor) -> Any:
            with randomness.seed_scope(request.seed, subset, number):
                x, y = draw_waves((_BLOCK, request.batch_size), self._num_shots + self._num_queries)
            return as_tasks(x, y, self._num_shots)

        first, skipped = divmod(request.start_step, _BLOCK)
        batches = tf.data.Dataset.range(first, 2**62).map(block).unbatch().skip(skipped)
        return batches if request.is_training else batches.take(20)
