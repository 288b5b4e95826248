"""Action heads that are distributions, for demonstrations with more than one right answer."""

import importlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensor2robot.errors import ConfigError
from tensor2robot.layers.configurable import configurable_layer
from tensor2robot.layers.decoders import ActionDecoder

_UNIT_SCALE = math.log(math.e - 1)  # Its softplus is 1.


def _tfp() -> Any:
    return importlib.import_module("tensorflow_probability")  # On first use: it takes seconds.


@configurable_layer
class MDNDecoder(ActionDecoder):
    """A mixture of K diagonal Gaussians. It acts with the mean of the heaviest.

    Its parameters are [K logits | K · D means | K · D raw scales].

    Args:
      output_size: D.
      num_mixture_components: K.
      condition_sigmas: Whether the scales depend on the input. Otherwise they are variables.
      min_sigma: σ = softplus(raw scale) + min_sigma.
      **kwargs: For the Keras layer.

    Raises:
      ConfigError: If K is below 1.
    """

    def __init__(
        self,
        output_size: int,
        num_mixture_components: int = 1,
        condition_sigmas: bool = False,
        min_sigma: float = 1e-4,
        **kwargs: Any,
    ) -> None:
        count = num_mixture_components
        if count < 1:
            raise ConfigError(f"num_mixture_components: expected 1 or more, found {count}")
        super().__init__(output_size, count * (1 + output_size * (1 + condition_sigmas)), **kwargs)
        self._count, self._is_conditioned, self._min_sigma = count, condition_sigmas, min_sigma

    def build(self, input_shape: Any) -> None:
        if not self._is_conditioned:
            shape, start = (
                (self._count * self.output_size,),
                keras.initializers.Constant(_UNIT_SCALE),
            )
            self.raw_scales = self.add_weight(name="raw_scales", shape=shape, initializer=start)

    def call(self, features: tf.Tensor) -> tf.Tensor:
        params = self.linear(features)
        if self._is_conditioned:
            return params
        return tf.concat([params, tf.ones_like(params[..., :1]) * self.raw_scales], -1)

    def _parts(self, params: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        size = self._count * self.output_size
        logits, *flat = tf.split(params, [self._count, size, size], -1)
        means, raw = (tf.stack(tf.split(part, self._count, -1), -2) for part in flat)
        return logits, means, tf.nn.softplus(raw) + self._min_sigma

    def distribution(self, params: tf.Tensor) -> Any:
        """Returns the TensorFlow Probability distribution that `params` describe."""
        tfd, (logits, means, scales) = _tfp().distributions, self._parts(params)
        components = tfd.Independent(tfd.Normal(means, scales), 1)
        return tfd.MixtureSameFamily(tfd.Categorical(logits), components)

    def action(self, params: tf.Tensor) -> tf.Tensor:
        logits, means, _ = self._parts(params)
        heaviest = tf.one_hot(tf.argmax(logits, -1), self._count, dtype=means.dtype)
        return tf.reduce_sum(heaviest[..., None] * means, -2)

    def loss(self, params: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return -tf.reduce_mean(self.distribution(params).log_prob(labels))


@configurable_layer
class MAFDecoder(ActionDecoder):
    """A unit Gaussian with a linear mean, through masked autoregressive flows.

    It acts with the image of that mean. The dimensions' order is reversed between flows
    (Papamakarios et al., 2017).

    Args:
      output_size: The action's length.
      num_flows: How many flows there are.
      hidden_layers: The widths of each flow's masked network.
      **kwargs: For the Keras layer.
    """

    def __init__(
        self,
        output_size: int,
        num_flows: int = 1,
        hidden_layers: Sequence[int] = (512, 512),
        **kwargs: Any,
    ) -> None:
        super().__init__(output_size, output_size, **kwargs)
        self.flows = [MaskedNetwork(output_size, hidden_layers) for _ in range(num_flows)]

    def build(self, input_shape: Any) -> None:
        for flow in self.flows:
            flow.build((None, self.output_size))
            flow.built = True

    def distribution(self, params: tf.Tensor) -> Any:
        """Returns the TensorFlow Probability distribution that `params` describe."""
        tfd, tfb = _tfp().distributions, _tfp().bijectors
        chain = []
        for flow in self.flows:
            chain.append(tfb.Permute(list(reversed(range(self.output_size)))))
            chain.append(tfb.MaskedAutoregressiveFlow(flow.call, unroll_loop=True))
        base = tfd.Independent(tfd.Normal(params, tf.ones([], params.dtype)), 1)
        return tfd.TransformedDistribution(base, tfb.Chain(chain[1:]))

    def action(self, params: tf.Tensor) -> tf.Tensor:
        return self.distribution(params).bijector.forward(params)

    def loss(self, params: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return -tf.reduce_mean(self.distribution(params).log_prob(labels))


class MaskedNetwork(keras.layers.Layer):
    """Gives each dimension a shift and a log scale that depend on earlier dimensions only."""

    def __init__(self, size: int, hidden_layers: Sequence[int]) -> None:
        super().__init__()
        # A unit of degree d has seen dimensions 0 to d.
        hidden = [np.arange(width) % max(1, size - 1) for width in hidden_layers]
        degrees = [np.arange(size), *hidden, np.tile(np.arange(size) - 1, 2)]
        self._masks = tuple(a[:, None] <= b for a, b in itertools.pairwise(degrees))

    def build(self, input_shape: Any) -> None:
        def weight(shape: tuple[int, ...], start: str) -> Any:
            return self.add_weight(name=f"w{len(self.weights)}", shape=shape, initializer=start)

        self.kernels = [weight(mask.shape, "glorot_uniform") for mask in self._masks]
        self.biases = [weight(mask.shape[1:], "zeros") for mask in self._masks]

    def call(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        layers = zip(self.kernels, self.biases, self._masks, strict=True)
        for number, (kernel, bias, mask) in enumerate(layers):
            masked = tf.constant(mask, x.dtype) * kernel
            x = tf.tensordot(tf.nn.relu(x) if number else x, masked, 1) + bias
        shift, raw = tf.split(x, 2, -1)
        return shift, 5 * tf.tanh(raw / 5)  # Bounded, so that no scale overflows.
