"""An action head that samples, by following a learned flow from noise."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensor2robot.errors import ConfigError
from tensor2robot.layers.configurable import check_sizes, configurable_layer
from tensor2robot.layers.decoders import ActionDecoder
from tensor2robot.randomness import next_seed

_FREQUENCIES = np.pi * np.geomspace(0.5, 16, 8)
_FIXED_DRAWS = 16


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
      **kwargs: For the Keras layer.

    Raises:
      ConfigError: If a size is not a positive whole number, or `temperature` is not 0 to 1.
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
            draws = _for_each(context, _fixed_draws(self.output_size).ravel())
        else:
            leading, count = tf.shape(context)[:-1], self._num_draws
            sizes = [tf.concat([leading, [count, n]], 0) for n in (1, self.output_size)]
            times = tf.random.stateless_uniform(sizes[0], next_seed())
            noise = tf.random.stateless_normal(sizes[1], next_seed())
            rows = tf.cast(tf.concat([times, noise], -1), context.dtype)
            draws = _shaped(tf.reshape(rows, [-1, count * (1 + self.output_size)]), context)
        return tf.concat([context, draws], -1)

    def action(self, params: tf.Tensor) -> tf.Tensor:
        # Not zeros, which lie on the ridge between two ways that mirror each other.
        return self.sample(params, _for_each(params, _fixed_draws(self.output_size)[0, 1:]))

    def sample(self, params: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        context = tf.reshape(params[..., : self._width], [-1, self._width])
        x = self._temperature * tf.reshape(tf.cast(noise, params.dtype), [-1, self.output_size])
        for step in range(self._num_steps):
            # Waves first: LiteRT's converter folds a batch times t = 0 into an empty tensor.
            waves = tf.ones_like(x[:, :1]) * _waves(tf.constant([step / self._num_steps], x.dtype))
            x += self._velocity(context, x, waves) / self._num_steps
        return _shaped(x, params)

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
        return _shaped(errors @ average, params)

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


def _for_each(samples: tf.Tensor, row: np.ndarray) -> tf.Tensor:
    return tf.ones_like(samples[..., :1]) * tf.constant(row, samples.dtype)


def _shaped(rows: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Gives [N, size] rows the leading axes of `like`."""
    if len(like.shape) == 2:
        return rows
    shaped = tf.reshape(rows, tf.concat([tf.shape(like)[:-1], rows.shape[-1:]], 0))
    return tf.ensure_shape(shaped, [*like.shape[:-1], rows.shape[-1]])
