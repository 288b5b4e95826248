"""Feature-wise linear modulation (Perez et al., 2018)."""

import tensorflow as tf


def film(maps: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tf.Tensor:
    """(1 + γ) x + β, for [B, H, W, C] maps and [B, C] parameters."""
    return (1 + gamma)[:, None, None] * maps + beta[:, None, None]
