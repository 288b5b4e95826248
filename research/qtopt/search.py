"""The cross-entropy method, as graph ops."""

from collections.abc import Callable
from typing import Any

import gin
import tensorflow as tf

from tensor2robot.errors import ConfigError


@gin.configurable(denylist=["score", "size", "seed"])
def cross_entropy_search(
    score: Callable[[tf.Tensor], tf.Tensor],
    size: int,
    seed: Any,
    num_samples: int = 64,
    num_elites: int = 6,
    num_iterations: int = 2,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each example's best action in [−1, 1], [B, size], and its score, [B].

    Args:
      score: Takes actions of [B, samples, size], or at first of [1, samples, size], and returns
        [B, samples]. Examples share their noise, so a result does not depend on the batch.
      size: The length of an action.
      seed: Two integers.
      num_samples: In each iteration. The first draws them uniformly.
      num_elites: The best of those, whose Gaussian the next iteration draws from.
      num_iterations: How often `score` is called.

    Raises:
      ConfigError: If there is no iteration or no elite, or more elites than samples.
    """
    if not 1 <= num_elites <= num_samples or num_iterations < 1:
        raise ConfigError(
            "cross_entropy_search: expected 1 ≤ num_elites ≤ num_samples and an iteration, found "
            f"{num_elites}, {num_samples} and {num_iterations}"
        )
    actions = tf.random.stateless_uniform([1, num_samples, size], seed, -1, 1)
    noises = tf.random.stateless_normal([num_iterations, num_samples - 1, size], tf.add(seed, 1))
    for iteration in range(num_iterations):
        scores = score(actions)
        best, order = tf.math.top_k(scores, num_elites)
        elites = tf.gather(actions + tf.zeros_like(scores)[..., None], order, batch_dims=1)
        mean, variance = tf.nn.moments(elites, 1, keepdims=True)
        drawn = tf.clip_by_value(mean + tf.sqrt(variance) * noises[iteration], -1, 1)
        actions = tf.concat([elites[:, :1], drawn], 1)  # So the best score never falls.
    return elites[:, 0], best[:, 0]
