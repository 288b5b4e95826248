"""Losses that make a scene's embedding fall by the grasped object's: φ(pre) − φ(post) ≈ ψ(goal)."""

from typing import Any

import gin
import tensorflow as tf

from tensor2robot.layers import triplet_semihard_loss
from tensor2robot.models import weighted_mean


@gin.configurable
def NPairsLoss(
    pregrasp: tf.Tensor,
    goal: tf.Tensor,
    postgrasp: tf.Tensor,
    non_negativity_constraint: bool = False,
    scale: float = 1.0,
    regularization: float = 0.0005,
    cosine_scale: float | None = None,
) -> tf.Tensor:
    """The cross-entropy of picking each difference's own goal from the batch, and the reverse.

    Args:
      pregrasp: The scenes' embeddings before the grasps, [B, size].
      goal: The grasped objects'.
      postgrasp: The scenes' after.
      non_negativity_constraint: Whether the differences pass through a ReLU.
      scale: The logits are this times the dot products.
      regularization: Each direction adds this times the two mean squared norms.
      cosine_scale: Adds the same cross-entropy of this multiple of the cosines, since retrieval
        ranks by cosine and heat maps by dot product.

    Returns:
      A scalar.
    """
    change = tf.nn.relu(pregrasp - postgrasp) if non_negativity_constraint else pregrasp - postgrasp
    loss = _matching_loss(change, goal, scale)
    if cosine_scale is not None:
        rows, columns = tf.nn.l2_normalize(change, -1), tf.nn.l2_normalize(goal, -1)
        loss += _matching_loss(rows, columns, cosine_scale)
    return loss + 2 * regularization * tf.reduce_mean(tf.reduce_sum(change**2 + goal**2, -1))


def _matching_loss(rows: tf.Tensor, columns: tf.Tensor, scale: float) -> tf.Tensor:
    logits = scale * tf.matmul(rows, columns, transpose_b=True)
    own = tf.linalg.diag_part(logits)
    return sum(tf.reduce_mean(tf.reduce_logsumexp(logits, axis) - own) for axis in (0, 1))


@gin.configurable
def TripletLoss(
    pregrasp: tf.Tensor, goal: tf.Tensor, postgrasp: tf.Tensor, margin: float = 3.0
) -> tf.Tensor:
    """`triplet_semihard_loss` over the normalised differences and goals.

    Args:
      pregrasp: The scenes' embeddings before the grasps, [B, size].
      goal: The grasped objects'.
      postgrasp: The scenes' after.
      margin: How much farther a negative should be than the positive.

    Returns:
      A scalar.
    """
    embeddings = tf.nn.l2_normalize(tf.concat([pregrasp - postgrasp, goal], 0), -1)
    return triplet_semihard_loss(tf.tile(tf.range(tf.shape(goal)[0]), [2]), embeddings, margin)


@gin.configurable
def L2ArithmeticLoss(
    pregrasp: tf.Tensor, goal: tf.Tensor, postgrasp: tf.Tensor, mask: Any = None
) -> tf.Tensor:
    """The mean of ‖pre − goal − post‖².

    Args:
      pregrasp: The scenes' embeddings before the grasps, [B, size].
      goal: The grasped objects'.
      postgrasp: The scenes' after.
      mask: 1 for the examples that count. None: all.

    Returns:
      A scalar.
    """
    return weighted_mean(tf.reduce_sum(tf.square(pregrasp - goal - postgrasp), -1), mask)


@gin.configurable
def CosineArithmeticLoss(
    pregrasp: tf.Tensor, goal: tf.Tensor, postgrasp: tf.Tensor, mask: Any = None
) -> tf.Tensor:
    """The mean of 1 − cos(pre − post, goal).

    Args:
      pregrasp: The scenes' embeddings before the grasps, [B, size].
      goal: The grasped objects'.
      postgrasp: The scenes' after.
      mask: 1 for the examples that count. None: all.

    Returns:
      A scalar.
    """
    change, goal = (tf.nn.l2_normalize(x, -1) for x in (pregrasp - postgrasp, goal))
    return weighted_mean(1 - tf.reduce_sum(change * goal, -1), mask)
