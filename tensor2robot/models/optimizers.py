"""Optimizers and learning-rate schedules."""

from typing import Any

import gin
import keras


@gin.configurable
def default_create_optimizer_fn(learning_rate: float = 1e-4) -> Any:
    """Adam."""
    return keras.optimizers.Adam(learning_rate, epsilon=1e-8)
