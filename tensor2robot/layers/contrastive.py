"""Losses that pull embeddings of one task together and push other tasks' away."""

from typing import Any

import gin
import tensorflow as tf

from tensor2robot.errors import check_choice

_MODES = ("contrastive", "cross_entropy", "triplet")


@gin.configurable
def compute_embedding_contrastive_loss(
    inf_embedding: tf.Tensor,
    con_embedding: tf.Tensor,
    positives: Any = None,
    contrastive_loss_mode: str = "contrastive",
) -> tf.Tensor:
    """Compares every task's inference embedding with every task's condition embedding.

    Args:
      inf_embedding: [tasks, episodes, size], of unit length. A task's episodes are averaged.
      con_embedding: Of the condition episodes, in the same form.
      positives: [tasks] labels; tasks with the same one count as the same. None: all differ.
      contrastive_loss_mode: For pairs at distance d, where y says that they match: "contrastive" is
        the mean of y d² + (1 − y) max(0, 1 − d)²; "cross_entropy" is the mean log loss of the logit
        2 · dot; "triplet" is `triplet_semihard_loss` with a margin of 1.
    """
    mode = check_choice("contrastive_loss_mode", contrastive_loss_mode, _MODES)
    first, second = tf.reduce_mean(inf_embedding, 1), tf.reduce_mean(con_embedding, 1)
    labels = tf.range(tf.shape(first)[0]) if positives is None else positives
    if mode == "triplet":
        return triplet_semihard_loss(tf.tile(labels, [2]), tf.concat([first, second], 0))
    matches = tf.cast(_matches(labels), first.dtype)
    if mode == "cross_entropy":
        logits = 2 * tf.matmul(first, second, transpose_b=True)
        return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(matches, logits))
    squares = _squared_distances(first, second)
    too_close = tf.nn.relu(1 - tf.sqrt(squares + 1e-12))
    return tf.reduce_mean(matches * squares + (1 - matches) * tf.square(too_close))


def triplet_semihard_loss(labels: Any, embeddings: tf.Tensor, margin: float = 1.0) -> tf.Tensor:
    """The mean over matching pairs (a, p) of max(0, margin + ‖a − p‖² − ‖a − n‖²), or 0 if none.

    Rows of the [B, size] `embeddings` match if their `labels` do. n is the nearest other-labelled
    row that is further from a than p is, or else the furthest (Schroff et al., 2015).
    """
    squares, matches = _squared_distances(embeddings, embeddings), _matches(labels)
    far = tf.stop_gradient(tf.reduce_max(squares)) + 1
    is_semihard = ~matches[:, None] & (squares[:, None] > squares[..., None])  # [a, p, n]
    nearest = tf.reduce_min(tf.where(is_semihard, squares[:, None], far), -1)
    furthest = tf.reduce_max(tf.where(matches, tf.zeros_like(far), squares), -1, keepdims=True)
    negative = tf.where(tf.reduce_any(is_semihard, -1), nearest, furthest)
    pairs = tf.cast(matches, squares.dtype) - tf.eye(tf.shape(squares)[0], dtype=squares.dtype)
    losses = pairs * tf.nn.relu(margin + squares - negative)
    return tf.reduce_sum(losses) / tf.maximum(tf.reduce_sum(pairs), 1)


def _matches(labels: Any) -> tf.Tensor:
    return tf.equal(tf.expand_dims(labels, 1), tf.expand_dims(labels, 0))


def _squared_distances(rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(rows[:, None] - columns[None]), -1)
