"""Attention over all of a robot's inputs."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tensor2robot.errors import ConfigError, SpecError, did_you_mean
from tensor2robot.layers.configurable import check_rates, check_sizes, configurable_layer
from tensor2robot.randomness import next_seed

_HIDDEN_LOGIT = -1e4  # Its exponential is 0, and it fits float16.


def attend(
    queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, heads: int, present: Any = None
) -> tf.Tensor:
    """Multi-head attention on [B, N, width] tensors, to the keys that `present` [B, N] allows."""
    _, count, width = queries.shape

    def split(x: tf.Tensor) -> tf.Tensor:
        return tf.transpose(tf.reshape(x, [-1, x.shape[1], heads, width // heads]), [0, 2, 1, 3])

    logits = tf.matmul(split(queries / math.sqrt(width // heads)), split(keys), transpose_b=True)
    if present is not None:
        logits += (1 - tf.cast(present, logits.dtype))[:, None, None] * _HIDDEN_LOGIT
    mixed = tf.nn.softmax(logits) @ split(values)
    return tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, count, width])


@configurable_layer
class TransformerTrunk(keras.layers.Layer):
    """Reads tokens from any number of inputs, and sums them up in one vector.

    Each input has its own projection, and each token its own learned position. A learned token
    attends to them through pre-norm blocks, and becomes the result.

    >>> tokens = {"camera": tf.zeros([5, 16, 32]), "joints": tf.zeros([5, 2, 7])}
    >>> TransformerTrunk(width=8)(tokens, present={"camera": tf.zeros([5, 16])}).shape.as_list()
    [5, 8]

    Args:
      width: Of the tokens inside, and of the result.
      num_layers: The number of blocks.
      num_heads: It must divide `width`.
      dropout_rate: On each block's two residual branches.
      input_dropout: By input, the share of training samples in which it is hidden, so that the
        policy learns to do without it: `{'wrist_camera': 0.2}`.
    """

    adjustable_settings = ("input_dropout",)

    def __init__(
        self,
        width: int = 128,
        num_layers: int = 2,
        num_heads: int = 4,
        dropout_rate: float = 0.0,
        input_dropout: Mapping[str, float] | None = None,
        **kwargs: Any,
    ) -> None:
        check_sizes("TransformerTrunk", width=width, num_layers=num_layers, num_heads=num_heads)
        if width % num_heads:
            raise ConfigError(
                f"TransformerTrunk.num_heads: expected a divisor of {width}, found {num_heads}"
            )
        rates = input_dropout or {}
        if not isinstance(rates, Mapping):
            raise ConfigError(
                f"TransformerTrunk.input_dropout: expected the likes of {{'wrist_camera': 0.2}}, "
                f"found {rates!r}"
            )
        named = {f"input_dropout[{key!r}]": rate for key, rate in rates.items()}
        check_rates("TransformerTrunk", dropout_rate=dropout_rate, **named)
        super().__init__(**kwargs)
        self._width, self._num_heads, self._input_dropout = width, num_heads, tuple(rates.items())
        self.blocks = [Block(width, num_heads, dropout_rate) for _ in range(num_layers)]
        self.norm = keras.layers.LayerNormalization()

    def build(self, tokens_shape: Any) -> None:
        for key, _ in self._input_dropout:
            if key not in tokens_shape:
                raise ConfigError(
                    f"TransformerTrunk.input_dropout: expected one of {sorted(tokens_shape)}, "
                    f"found {key!r}.{did_you_mean(key, tokens_shape)}"
                )
        for key, shape in tokens_shape.items():
            if len(shape) != 3 or None in tuple(shape)[1:]:
                raise SpecError(
                    f"TransformerTrunk: expected {key!r} as [batch, tokens, size], found {shape}"
                )
        self.inputs = {key: Embedding(self._width) for key in sorted(tokens_shape)}
        self.readout = _add_tokens(self, 1, self._width)

    def call(
        self,
        tokens: Mapping[str, tf.Tensor],
        present: Mapping[str, tf.Tensor] | None = None,
        training: bool | None = None,
    ) -> tf.Tensor:
        """Sums up a batch, as [B, width].

        Args:
          tokens: By input, [B, N, size]. Each input has its own N and size.
          present: For some inputs, [B, N]: zero where a token is padding or its camera is missing.
            The values of such a token have no effect.
          training: Whether to apply dropout.
        """
        rates = dict(self._input_dropout) if training else {}
        rows, masks = [], []
        for key in sorted(self.inputs):
            x = tokens[key]
            is_there = tf.cast((present or {}).get(key, tf.ones_like(x[..., 0])), x.dtype)
            if key in rates:
                draws = tf.random.stateless_uniform([tf.shape(x)[0], 1], next_seed())
                is_there *= tf.cast(draws >= rates[key], x.dtype)
            is_there = tf.not_equal(is_there, 0)
            # A NaN would survive an attention weight of zero.
            rows.append(self.inputs[key](tf.where(is_there[..., None], x, tf.zeros_like(x))))
            masks.append(tf.cast(is_there, rows[-1].dtype))
        one = tf.ones_like(masks[0][:, :1])
        x = tf.concat([one[..., None] * self.readout, *rows], 1)
        everything = tf.concat([one, *masks], 1)
        for block in self.blocks:
            x = block(x, everything, training=training)
        return self.norm(x[:, 0])


class Embedding(keras.layers.Layer):
    """Projects one input's tokens, and adds their positions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense = keras.layers.Dense(width)

    def build(self, input_shape: Any) -> None:
        self.positions = _add_tokens(self, input_shape[1], self.dense.units)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return self.dense(x) + self.positions


class Block(keras.layers.Layer):
    """Attention and then a two-layer network, each a residual branch after a layer norm."""

    def __init__(self, width: int, heads: int, dropout_rate: float) -> None:
        super().__init__()
        self._heads = heads
        self.norms = [keras.layers.LayerNormalization() for _ in range(2)]
        self.projections, self.mix = keras.layers.Dense(3 * width), keras.layers.Dense(width)
        self.expand, self.shrink = keras.layers.Dense(4 * width), keras.layers.Dense(width)
        self.dropout = keras.layers.Dropout(dropout_rate)

    def build(self, input_shape: Any) -> None:
        """Parts build as they are first called."""

    def call(self, x: tf.Tensor, present: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        queries, keys, values = tf.split(self.projections(self.norms[0](x)), 3, -1)
        attended = attend(queries, keys, values, self._heads, present)
        x += self.dropout(self.mix(attended), training=training)
        inner = self.expand(self.norms[1](x))
        return x + self.dropout(self.shrink(inner * tf.sigmoid(inner)), training=training)


def _add_tokens(layer: Any, count: int, width: int) -> Any:
    start = keras.initializers.RandomNormal(stddev=0.2)
    return layer.add_weight(name="tokens", shape=(count, width), initializer=start)
