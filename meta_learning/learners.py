"""Kernel regression and nearest neighbours, each on a meta-learned embedding."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import gin
import keras
import numpy as np
import tensorflow as tf

from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning import Learner, TaskContext, precise_matmul, squared_distances
from tensor2robot.models import Batch, Outputs, TaskState

_PROJECTION, _SKIP, _RIDGE = "kernel/projection", "kernel/skip", "kernel/log_ridge"
_GATE, _GATE_BIAS, _THUMBNAILS = "kernel/gate", "kernel/gate_bias", "kernel/thumbnails"
_TEMPERATURE = "nearest_neighbor/log_temperature"
_SMALLEST_RIDGE = 1e-3


@gin.configurable
class KernelLearner(Learner):
    """Solves for a task's actions in closed form, and is meta-trained through that solve.

    A sample's embedding is z = hP + xS + tT, for the base model's embedding h, the features x that
    are plain numbers, and the cameras' thumbnails t, with which it sees before it is trained. With
    the kernel k = (1 + r)·exp(−r) of the distance r between embeddings, the answer for a sample is

        f + m + k(z, Z) (K + λI)⁻¹ (Y − F − m)

    where Z, Y and K are the demonstrations' embeddings, labels and kernel matrix, f and F are the
    base model's own answers, and m is the mean of Y − F. Training learns P, S, T, λ and the
    base model.

    Args:
      embedding_size: The size of z, for each kernel.
      num_kernels: k is the mean of this many kernels, each on an embedding of its own, so that
        the demonstrations can choose which matters.
      ridge: λ's starting value. It stays above 0.001.
      use_prior: If False, f is zero and the base model only embeds.
      max_samples: The most demonstrated samples that it solves with. More are thinned evenly, and
        the predictor says so. Memory grows with its square, and the time to adapt with its cube.
      gated: If True, a softmax g of h says which kernels hold at a sample, and k is the sum of
        √(g g′) times each. So one kernel can watch the object, and a later one the goal.
    """

    adjustable_settings = ("max_samples",)
    learning_rate = 1e-3
    prefers_xla = False  # On a CPU, XLA's solve is several times slower than TensorFlow's own.

    def __init__(
        self,
        embedding_size: int = 32,
        num_kernels: int = 1,
        ridge: float = 0.05,
        use_prior: bool = True,
        max_samples: int = 2000,
        gated: bool = False,
    ) -> None:
        if min(embedding_size, num_kernels, max_samples) < 1 or not ridge > _SMALLEST_RIDGE:
            raise ConfigError(
                "KernelLearner: expected an embedding_size, num_kernels and max_samples of 1 or "
                f"more, and a ridge above {_SMALLEST_RIDGE}; found {embedding_size}, "
                f"{num_kernels}, {max_samples} and {ridge}"
            )
        self._size, self._num_kernels, self._ridge = embedding_size, num_kernels, ridge
        self._use_prior, self.max_samples, self._gated = use_prior, max_samples, gated

    def create_variables(self, context: TaskContext, features: Batch) -> dict[str, Any]:
        def matrix(rows: int, gain: float) -> Any:
            start = keras.initializers.RandomNormal(stddev=gain / math.sqrt(rows * self._size))
            return context.create_variable(start, (rows, self._size * self._num_kernels))

        # It starts near kernel regression on the plain numbers and thumbnails, if there are any.
        inputs, hidden = context.inputs(features).shape[1], context.embed(features).shape[1]
        cells = context.thumbnails(features).shape[1]
        variables = {_PROJECTION: matrix(hidden, 0.5 if inputs else 1.0)}
        if self._gated:
            variables[_GATE] = context.create_variable(0.0, (hidden, self._num_kernels))
            variables[_GATE_BIAS] = context.create_variable(0.0, (self._num_kernels,))
        if inputs:
            variables[_SKIP] = matrix(inputs, 0.2 if cells else 1.0)
        if cells:  # An object changes only a few of them, so their number must not dilute it.
            variables[_THUMBNAILS] = matrix(cells, math.sqrt(cells) / 3)
        return variables | {
            _RIDGE: context.create_variable(math.log(self._ridge - _SMALLEST_RIDGE))
        }

    def embed(self, context: TaskContext, features: Batch) -> tf.Tensor:
        embeddings = context.embed(features) @ context.variables[_PROJECTION]
        if _SKIP in context.variables:
            embeddings += context.inputs(features) @ context.variables[_SKIP]
        if _THUMBNAILS in context.variables:
            embeddings += context.thumbnails(features) @ context.variables[_THUMBNAILS]
        return embeddings

    def adapt(self, context: TaskContext, features: Batch, labels: Batch) -> TaskState:
        places = self._place(context, features)
        embeddings = places["embeddings"]
        residuals = context.targets(labels) - self._prior(context, features)
        mean = tf.reduce_mean(residuals, 0)
        # Rounding in the distances grows with the embeddings' spread, and must not outweigh λ.
        spread = tf.reduce_sum(tf.square(embeddings - tf.reduce_mean(embeddings, 0)), -1)
        rounding = 16 * np.finfo(spread.dtype.as_numpy_dtype).eps * tf.reduce_max(spread)
        ridge = tf.exp(context.variables[_RIDGE]) + _SMALLEST_RIDGE + tf.stop_gradient(rounding)
        order = tf.range(tf.shape(embeddings)[0])
        identity = tf.cast(tf.equal(order[:, None], order), embeddings.dtype)
        matrix = self._kernel(context, places, places) + ridge * identity
        solved = context.solve("coefficients", matrix, residuals - mean)
        return {**places, "mean": mean, **solved}

    def act(self, context: TaskContext, state: TaskState, features: Batch) -> Outputs:
        similarities = self._kernel(context, self._place(context, features), state)
        fitted = precise_matmul(similarities, state["coefficients"]) + state["mean"]
        return context.outputs(self._prior(context, features) + fitted)

    def _prior(self, context: TaskContext, features: Batch) -> tf.Tensor | float:
        return context.predict(features) if self._use_prior else 0.0

    def _place(self, context: TaskContext, features: Batch) -> TaskState:
        """All that the kernel needs to know of some samples."""
        places = {"embeddings": self.embed(context, features)}
        if self._gated:
            logits = context.embed(features) @ context.variables[_GATE]
            places["gates"] = tf.sqrt(tf.nn.softmax(logits + context.variables[_GATE_BIAS]) + 1e-12)
        return places

    def _kernel(self, context: TaskContext, first: TaskState, second: TaskState) -> tf.Tensor:
        def split(key: str) -> Iterator[tuple[tf.Tensor, tf.Tensor]]:
            parts = (tf.split(places[key], self._num_kernels, -1) for places in (first, second))
            return zip(*parts, strict=True)

        def average(*squares: tf.Tensor) -> tf.Tensor:
            # An export has no use for a gradient, and would store this one.
            if context.mode == "infer":
                return _mean_kernel(*squares)[0]
            return tf.custom_gradient(_mean_kernel)(*squares)

        squares = [squared_distances(*pair) for pair in split("embeddings")]
        if not self._gated:
            return average(*squares)
        gated = zip(squares, split("gates"), strict=True)
        return tf.add_n([average(own) * a * tf.transpose(b) for own, (a, b) in gated])


def _mean_kernel(*squares: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]:
    """The kernels' mean, and its gradient.

    A kernel's slope in r² is −exp(−r) / 2. The chain rule would take many more passes over the
    matrix to find that, and would divide by zero at r = 0.
    """
    distances = [tf.sqrt(square) for square in squares]
    decays = [tf.exp(-r) for r in distances]

    def gradient(upstream: tf.Tensor) -> list[tf.Tensor]:
        upstream *= -0.5 / len(squares)
        return [upstream * decay for decay in decays]

    terms = [r * decay for r, decay in zip(distances, decays, strict=True)]
    return tf.add_n(terms + decays) * (1 / len(squares)), gradient


@gin.configurable
class NearestNeighborLearner(Learner):
    """Answers with the labels of the demonstrated sample whose embedding is nearest.

    A choice has no gradient, so training averages the labels with the weights softmax(−d² / T),
    and learns the temperature T beside the embedding (Vinyals et al., 2016).

    Args:
      max_samples: The most demonstrated samples that it keeps. More are thinned evenly.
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
