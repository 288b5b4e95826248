"""Pictures to features, by a network that someone else trained."""

import os
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensor2robot.errors import ConfigError, SpecError, check_choice
from tensor2robot.layers.configurable import check_sizes, configurable_layer
from tensor2robot.layers.pretrained.backbone import load_published, wrap_keras_model
from tensor2robot.layers.pretrained.feature_cache import FeatureCache, can_cache
from tensor2robot.layers.vision import SpatialSoftmax

_READOUTS = ("pooled", "maps", "points")


@configurable_layer
class PretrainedEncoder(keras.layers.Layer):
    """Resizes and normalises [B, H, W, C] pictures, and runs a pretrained network on them.

    Its weights are variables like any others, so checkpoints and exports hold them. Batch norm
    always uses the publisher's statistics. Published models need the extra `pretrained`.

    Args:
      model: "timm/resnet18.a1_in1k" or "facebook/dinov2-small", which are downloaded once from
        Hugging Face; a larger one of either family; a folder with such a model's files; or a Keras
        model with its weights loaded.
      last_stage: Where to cut the network. A ResNet has the stages 1 to 4, and each block of DINOv2
        is one. For a Keras model, it is a layer's name. None: at the end.
      trainable_stages: How many of the last stages train. The rest are frozen. Each layer of a
        Keras model that has weights counts as a stage.
      readout: "pooled" gives the publisher's summary, [B, C]: a ResNet's mean, or DINOv2's class
        token. "maps" gives [B, h, w, C]. "points" gives the positions that a learned 1×1
        convolution of those attends to, [B, 2 · num_points].
      input_size: The (height, width) that whole pictures are resized to. None: the model's own.
      mean: Subtracted from pixels in [0, 1]: a number, or one for each channel. None: the
        publisher's, or 0 for a Keras model.
      std: What they are then divided by. None: the publisher's, or 1.
      num_points: For the readout "points".
      cache_megabytes: The memory in which to keep the frozen stages' features. 0: no cache.
    """

    is_pretrained = True  # Inner loops make no learning rates for its frozen weights.

    def __init__(
        self,
        model: str | os.PathLike[str] | keras.Model = "timm/resnet18.a1_in1k",
        last_stage: int | str | None = None,
        trainable_stages: int = 0,
        readout: str = "pooled",
        input_size: int | Sequence[int] | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        num_points: int = 32,
        cache_megabytes: int = 2048,
        **kwargs: Any,
    ) -> None:
        name = "PretrainedEncoder"
        check_sizes(name, num_points=num_points)
        check_sizes(name, 0, trainable_stages=trainable_stages, cache_megabytes=cache_megabytes)
        settings = last_stage, trainable_stages, _size(input_size)
        if isinstance(model, keras.Model):
            backbone = wrap_keras_model(model, *settings)
        elif isinstance(model, str | os.PathLike):
            backbone = load_published(os.fspath(model), *settings)
        else:
            raise ConfigError(
                f"{name}.model: expected a name, a folder or a Keras model, found {model!r}"
            )
        super().__init__(**kwargs)
        self._readout = check_choice(f"{name}.readout", readout, _READOUTS)
        self._backbone, self._input_size = backbone, backbone.size
        self._mean = _for_channels("mean", mean, backbone.mean)
        self._std = _for_channels("std", std, backbone.std)
        self._cache = FeatureCache(cache_megabytes * 2**20) if cache_megabytes else None
        if readout == "points":
            self.points = keras.layers.Conv2D(num_points, 1, use_bias=False)
            self.softmax = SpatialSoftmax()

    def build(self, input_shape: Any) -> None:
        with tf.init_scope():
            self.stages = list(self._backbone.create_stages())

    def call(
        self, images: tf.Tensor, training: bool | None = None, use_cache: bool | None = None
    ) -> tf.Tensor:
        """Encodes pictures.

        Args:
          images: [B, H, W, C], of any size: floats in [0, 1], or uint8. Grey ones will do.
          training: Only the default of `use_cache`.
          use_cache: Whether to look frozen features up, which an export cannot. No gradient then
            reaches the pictures. It is ignored with an accelerator, and under XLA.
        """
        channels = len(self._mean)
        if len(images.shape) != 4 or (channels > 1 and images.shape[-1] not in (1, channels)):
            raise SpecError(
                f"PretrainedEncoder: expected [batch, height, width, 1 or {channels}] pictures, "
                f"found {images.shape}"
            )
        if images.dtype.is_unsigned:
            images = tf.cast(tf.cast(images, tf.float32) / images.dtype.max, self.compute_dtype)
        stages = list(self.stages)
        count = next((n for n, stage in enumerate(stages) if stage.trainable_weights), len(stages))

        def run(first: int, last: int, x: tf.Tensor) -> tf.Tensor:
            for number in range(first, last):
                x = stages[number].run(x if number else self._preprocess(x))
            return self._read(x) if first < last == len(stages) else x

        wants_cache = training if use_cache is None else use_cache
        if self._cache and wants_cache and count and can_cache(images):
            weights = [tensor for stage in stages[:count] for tensor in stage.tensors()]
            x = run(count, len(stages), self._cache(lambda x: run(0, count, x), weights, images))
        else:
            x = run(0, len(stages), images)
        return self.softmax(self.points(x)) if self._readout == "points" else x

    def _preprocess(self, images: tf.Tensor) -> tf.Tensor:
        size, mean, std = self._backbone.size, self._mean, self._std
        if size and tuple(images.shape[1:3]) != size:
            images = tf.cast(tf.image.resize(images, size), images.dtype)
        # Broadcasting gives a grey picture its three channels.
        return (images - tf.constant(mean, images.dtype)) / tf.constant(std, images.dtype)

    def _read(self, x: tf.Tensor) -> tf.Tensor:
        if self._readout == "pooled":
            return self._backbone.pooled(x)
        maps = self._backbone.maps(x)
        if maps.shape.rank != 4:
            raise ConfigError(
                f"PretrainedEncoder.readout {self._readout!r} needs maps, but the model gives "
                f"{maps.shape}. Set last_stage to a layer before its pooling."
            )
        return maps


def _size(given: Any) -> tuple[int, ...] | None:
    if given is None:
        return None
    size = tuple(given) if isinstance(given, list | tuple) else (given, given)
    if len(size) != 2:
        raise ConfigError(f"PretrainedEncoder.input_size: expected (height, width), found {given}")
    for side in size:
        check_sizes("PretrainedEncoder", input_size=side)
    return size


def _for_channels(name: str, given: Any, own: Sequence[float]) -> tuple[float, ...]:
    values = np.atleast_1d(own if given is None else given)
    fits = values.ndim == 1 and (len(own) == 1 or len(values) in (1, len(own)))
    if values.dtype.kind not in "fi" or not fits or (name == "std" and not values.all()):
        raise ConfigError(
            f"PretrainedEncoder.{name}: expected a number or one for each channel, and no std of "
            f"0; found {given!r}"
        )
    return tuple(np.broadcast_to(values.astype(float), max(len(own), len(values))).tolist())
