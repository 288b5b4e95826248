"""Doing what was demonstrated in the most similar situation."""

from typing import Any

import gin
import tensorflow as tf

from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning import Learner, TaskContext, squared_distances
from tensor2robot.models import Batch, Outputs, TaskState

_TEMPERATURE = "nearest_neighbor/log_temperature"


@gin.configurable
class NearestNeighborLearner(Learner):
    """Answers with the labels of the demonstrated sample whose embedding is nearest.

    A choice has no gradient, so training averages the labels with the weights softmax(−d² / T),
    and learns the temperature T beside the embedding (Vinyals et al., 2016).

    Args:
      max_samples: The most demonstrated samples that it keeps. More are thinned evenly.

    Raises:
      ConfigError: If `max_samples` is below 1.
    """

    adjustable_settings = ("max_samples",)

    def __init__(self, max_samples: int = 20_000) -> None:
        if max_samples < 1:
            raise ConfigError(f"max_samples: expected 1 or more, found {max_samples}")
        self.max_samples = max_samples

    def create_variables(self, context: TaskContext, features: Batch) -> dict[str, Any]:
        return {_TEMPERATURE: context.create_variable(0.0)}

    def embed(self, context: TaskContext, features: Batch) -> tf.Tensor:
        return context.embed(features)

    def adapt(self, context: TaskContext, features: Batch, labels: Batch) -> TaskState:
        return {"embeddings": context.embed(features), "targets": context.targets(labels)}

    def act(self, context: TaskContext, state: TaskState, features: Batch) -> Outputs:
        distances = squared_distances(context.embed(features), state["embeddings"])
        if context.mode == "train":
            weights = tf.nn.softmax(-distances * tf.exp(-context.variables[_TEMPERATURE]))
            return context.outputs(weights @ state["targets"])
        return context.outputs(tf.gather(state["targets"], tf.argmin(distances, 1, tf.int32)))
