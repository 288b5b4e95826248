"""Action heads: the contract, a linear head, bins, two densities and flow matching."""

import importlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensor2robot.errors import ConfigError
from tensor2robot.layers.configurable import check_sizes, configurable_layer
from tensor2robot.randomness import next_seed

_UNIT_SCALE = math.log(math.e - 1)  # Its softplus is 1.
_FREQUENCIES = np.pi * np.geomspace(0.5, 16, 8)
_FIXED_DRAWS = 16


class ActionDecoder(keras.layers.Layer):
    """Calling it turns [..., D] features into parameters, which its other methods then take.

    A decoder writes `action` and one of `entry_losses` and `loss`. If it samples, it also writes
    `sample` and sets `noise_size`. None of them draws at random or remembers a call.
    `testing.check_decoder` checks all this.

    >>> decoder = MSEDecoder(output_size=2)
    >>> params = decoder(tf.zeros([5, 8]))
    >>> decoder.action(params).shape.as_list(), float(decoder.loss(params, tf.ones([5, 2])))
    ([5, 2], 1.0)

    Args:
      output_size: The action's length. That of a chunk is its steps times their length.
      num_params: The width of `linear`, the Dense layer that gives the parameters.

    Attributes:
      noise_size: How many standard normals `sample` takes for one action. 0: it does not sample.
    """

    noise_size = 0

    def __init__(self, output_size: int, num_params: int, **kwargs: Any) -> None:
        check_sizes(type(self).__name__, output_size=output_size, num_params=num_params)
        super().__init__(**kwargs)
        self.output_size = output_size
        self.linear = keras.layers.Dense(num_params)

    def call(self, features: tf.Tensor) -> tf.Tensor:
        """Returns the parameters, [..., P], for [..., D] `features`."""
        return self.linear(features)

    def action(self, params: tf.Tensor) -> tf.Tensor:
        """Returns the action, [..., output_size], which is always the same for given `params`."""
        raise NotImplementedError

    def sample(self, params: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        """Draws an action from [..., noise_size] standard normals, as LiteRT has no random ops."""
        return self.action(params)

    def entry_losses(self, params: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Scores each entry of [..., output_size] labels, so that a model can mask or weight it."""
        raise NotImplementedError

    @property
    def has_entry_losses(self) -> bool:
        """Whether it writes `entry_losses`. A joint density has only a `loss`."""
        kinds = type(self).__mro__
        writer = next(kind for kind in kinds if {"loss", "entry_losses"} & vars(kind).keys())
        return writer is not ActionDecoder and "entry_losses" in vars(writer)

    def loss(self, params: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Returns the mean loss of a batch: by default, that of `entry_losses`."""
        return tf.reduce_mean(self.entry_losses(params, labels))


@configurable_layer
class MSEDecoder(ActionDecoder):
    """A linear action, fitted by squared error."""

    def __init__(self, output_size: int, **kwargs: Any) -> None:
        super().__init__(output_size, output_size, **kwargs)

    def action(self, params: tf.Tensor) -> tf.Tensor:
        return params

    def entry_losses(self, params: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return tf.square(params - labels)


@configurable_layer
class DiscreteDecoder(ActionDecoder):
    """Classifies each dimension into equal bins, and acts with the centre of the likeliest.

    Args:
      output_size: The action's length.
      num_bins: For each dimension.
      output_min: Where the first bin starts: a number, or one for each dimension. A label beyond
        the limits is in an end bin.
      output_max: Where the last bin ends.
    """

    def __init__(
        self,
        output_size: int,
        num_bins: int = 32,
        output_min: float | Sequence[float] = -1.0,
        output_max: float | Sequence[float] = 1.0,
        **kwargs: Any,
    ) -> None:
        low, high = np.asarray(output_min, float), np.asarray(output_max, float)
        if num_bins < 2 or {low.shape, high.shape} - {(), (output_size,)} or np.any(low >= high):
            raise ConfigError(
                f"DiscreteDecoder: expected 2 or more bins, and 1 or {output_size} minimums below "
                f"their maximums; found {num_bins} bins from {output_min} to {output_max}"
            )
        super().__init__(output_size, output_size * num_bins, **kwargs)
        self._num_bins, self._low, self._width = num_bins, low, (high - low) / num_bins

    def _logits(self, params: tf.Tensor) -> tf.Tensor:
        return tf.stack(tf.split(params, self.output_size, -1), -2)

    def action(self, params: tf.Tensor) -> tf.Tensor:
        bins = tf.cast(tf.argmax(self._logits(params), -1), params.dtype)
        return (bins + 0.5) * self._width + self._low

    def entry_losses(self, params: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        bins = tf.clip_by_value((labels - self._low) / self._width, 0, self._num_bins - 1)
        chosen = tf.one_hot(tf.cast(bins, tf.int32), self._num_bins, dtype=params.dtype)
        return -tf.reduce_sum(chosen * tf.nn.log_softmax(self._logits(params)), -1)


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
        num_scales = output_size if condition_sigmas else 0
        super().__init__(output_size, count * (1 + output_size + num_scales), **kwargs)
        self._count, self._is_conditioned, self._min_sigma = count, condition_sigmas, min_sigma

    def build(self, input_shape: Any) -> None:
        if not self._is_conditioned:
            shape = (self._count * self.output_size,)
            start = keras.initializers.Constant(_UNIT_SCALE)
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


@configurable_layer
class FlowMatchingDecoder(ActionDecoder):
    """Learns the velocity v that carries noise ε to an action a (Lipman et al., 2023).

    The loss is ‖v(x, t) − (a − ε)‖² at x = (1 − t) ε + t a. Acting takes Euler steps from t = 0 to
    1. Where demonstrations go two ways, each sample goes one of them. `action` starts from one
    fixed ε, and `sample` from the one given.

    A call draws the t and ε of the loss, and appends them to the parameters. With `training=False`
    they are 16 fixed draws, so that evaluating and adapting are repeatable and need no random op.

    Args:
      output_size: The action's length.
      width: Of the residual network v.
      num_blocks: Its depth.
      num_steps: The Euler steps of one action.
      num_draws: How many (t, ε) each training sample is scored at. Several make the gradient less
        noisy for little cost, when the encoder is much larger than v.
      temperature: Multiplies ε when acting. Below 1, samples keep nearer to the likeliest ways,
        which often acts better than copying all of the demonstrators' wobble.
    """

    adjustable_settings = ("num_steps", "num_draws", "temperature")

    def __init__(
        self,
        output_size: int,
        width: int = 256,
        num_blocks: int = 3,
        num_steps: int = 8,
        num_draws: int = 1,
        temperature: float = 1.0,
        **kwargs: Any,
    ) -> None:
        sizes = {"num_blocks": num_blocks, "num_steps": num_steps, "num_draws": num_draws}
        check_sizes("FlowMatchingDecoder", width=width, **sizes)
        if not 0 <= temperature <= 1:
            raise ConfigError(
                f"FlowMatchingDecoder.temperature: expected 0 to 1, found {temperature}"
            )
        super().__init__(output_size, width, **kwargs)
        self.noise_size, self._temperature = output_size, temperature
        self._width, self._num_steps, self._num_draws = width, num_steps, num_draws
        self.entry = keras.layers.Dense(width, use_bias=False)
        self.norms = [keras.layers.LayerNormalization() for _ in range(num_blocks)]
        self.first = [keras.layers.Dense(width) for _ in range(num_blocks)]
        self.second = [keras.layers.Dense(width) for _ in range(num_blocks)]
        self.velocity = keras.layers.Dense(output_size)

    def build(self, input_shape: Any) -> None:
        self.entry.build((None, self.output_size + 2 * len(_FREQUENCIES)))
        for layer in (*self.norms, *self.first, *self.second, self.velocity):
            layer.build((None, self._width))

    def call(self, features: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        """Returns the parameters for `features`, with fixed draws only if `training` is False."""
        context = self.linear(features)
        if training is False:
            draws = _repeat_row(context, _fixed_draws(self.output_size).ravel())
        else:
            leading, count = tf.shape(context)[:-1], self._num_draws
            sizes = [tf.concat([leading, [count, n]], 0) for n in (1, self.output_size)]
            times = tf.random.stateless_uniform(sizes[0], next_seed())
            noise = tf.random.stateless_normal(sizes[1], next_seed())
            rows = tf.cast(tf.concat([times, noise], -1), context.dtype)
            draws = _reshape_like(tf.reshape(rows, [-1, count * (1 + self.output_size)]), context)
        return tf.concat([context, draws], -1)

    def action(self, params: tf.Tensor) -> tf.Tensor:
        # Not zeros, which lie on the ridge between two ways that mirror each other.
        return self.sample(params, _repeat_row(params, _fixed_draws(self.output_size)[0, 1:]))

    def sample(self, params: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        context = tf.reshape(params[..., : self._width], [-1, self._width])
        x = self._temperature * tf.reshape(tf.cast(noise, params.dtype), [-1, self.output_size])
        for step in range(self._num_steps):
            # Waves first: LiteRT's converter folds a batch times t = 0 into an empty tensor.
            waves = tf.ones_like(x[:, :1]) * _waves(tf.constant([step / self._num_steps], x.dtype))
            x += self._velocity(context, x, waves) / self._num_steps
        return _reshape_like(x, params)

    def entry_losses(self, params: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        size = self.output_size
        count = (params.shape[-1] - self._width) // (1 + size)

        def for_each_draw(rows: tf.Tensor) -> tf.Tensor:
            width = rows.shape[-1]
            return tf.reshape(tf.tile(tf.reshape(rows, [-1, width]), [1, count]), [-1, width])

        draws = tf.reshape(params[..., self._width :], [-1, 1 + size])
        times, noise = tf.split(tf.stop_gradient(draws), [1, size], -1)
        context, actions = for_each_draw(params[..., : self._width]), for_each_draw(labels)
        found = self._velocity(context, (1 - times) * noise + times * actions, _waves(times))
        errors = tf.reshape(tf.square(found - (actions - noise)), [-1, count * size])
        # As a product, whose gradient LiteRT can run for any number of samples.
        average = tf.constant(np.tile(np.eye(size), (count, 1)) / count, errors.dtype)
        return _reshape_like(errors @ average, params)

    def _velocity(self, context: tf.Tensor, x: tf.Tensor, waves: tf.Tensor) -> tf.Tensor:
        hidden = self.entry(tf.concat([x, waves], -1))
        hidden += tf.cast(context, hidden.dtype)
        for norm, first, second in zip(self.norms, self.first, self.second, strict=True):
            inner = first(norm(hidden))
            hidden += second(inner * tf.sigmoid(inner))
        return tf.cast(self.velocity(hidden), x.dtype)


def _waves(times: tf.Tensor) -> tf.Tensor:
    phases = times * _FREQUENCIES
    return tf.concat([tf.sin(phases), tf.cos(phases)], -1)


def _fixed_draws(size: int) -> np.ndarray:
    """Rows of (t, ε): evenly spread times, each with an ε and its opposite."""
    pairs = _FIXED_DRAWS // 2
    noise = np.random.RandomState(0).normal(size=(pairs, size))  # NumPy never changes this stream.
    times = (np.arange(pairs)[:, None] + 0.5) / pairs
    return np.block([[times, noise], [times, -noise]])


def _repeat_row(samples: tf.Tensor, row: np.ndarray) -> tf.Tensor:
    return tf.ones_like(samples[..., :1]) * tf.constant(row, samples.dtype)


def _reshape_like(rows: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Gives [N, size] rows the leading axes of `like`."""
    if len(like.shape) == 2:
        return rows
    shaped = tf.reshape(rows, tf.concat([tf.shape(like)[:-1], rows.shape[-1:]], 0))
    return tf.ensure_shape(shaped, [*like.shape[:-1], rows.shape[-1]])
