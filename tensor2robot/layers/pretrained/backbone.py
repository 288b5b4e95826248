"""A published or Keras model as stages, which can be cut, frozen and cached one by one."""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensor2robot._internal.optional import find_files
from tensor2robot.errors import ConfigError, check_choice, import_extra
from tensor2robot.layers.configurable import check_sizes
from tensor2robot.layers.pretrained import networks
from tensor2robot.layers.pretrained.networks import Arrays, StageFn

_OWNER = "PretrainedEncoder"
Size = tuple[int, ...] | None


class Stage(keras.layers.Layer):
    """A function of weights that start as published."""

    def __init__(self, function: StageFn, arrays: Arrays, trainable: bool) -> None:
        super().__init__()
        self._function = function
        self.arrays = {
            name: self.add_weight(
                name=name,
                shape=array.shape,
                initializer=lambda shape, dtype=None, array=array, **_: tf.constant(array, dtype),
                trainable=trainable,
            )
            for name, array in arrays.items()
        }
        self.built = True

    def tensors(self) -> list[tf.Tensor]:
        """The values that `run` would read now."""
        return [tf.convert_to_tensor(self.arrays[name]) for name in sorted(self.arrays)]

    def run(self, x: tf.Tensor) -> tf.Tensor:
        values = (tf.cast(value, x.dtype) for value in self.tensors())
        return self._function(dict(zip(sorted(self.arrays), values, strict=True)), x)


class KerasStage(keras.layers.Layer):
    """A whole Keras model, whose batch norm and dropout stay as they are when predicting."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.built = True

    def tensors(self) -> list[tf.Tensor]:
        """The values that `run` would read now."""
        return [tf.convert_to_tensor(weight) for weight in self.model.weights]

    def run(self, x: tf.Tensor) -> tf.Tensor:
        return tf.cast(self.model(x, training=False), x.dtype)


def _identity(x: tf.Tensor) -> tf.Tensor:
    return x


def _average(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(x, list(range(1, x.shape.rank - 1))) if x.shape.rank > 2 else x


@dataclasses.dataclass(frozen=True)
class Backbone:
    """A network, and the pictures that it takes.

    Attributes:
      create_stages: Makes its layers.
      size: The (height, width) of the pictures. None: any.
      mean: Of each channel, for pixels in [0, 1].
      std: Their standard deviations.
      pooled: Turns the last stage's result into one vector for each picture.
      maps: Turns it into [B, H, W, C] maps.
    """

    create_stages: Callable[[], Sequence[Stage | KerasStage]]
    size: tuple[int, ...] | None
    mean: Sequence[float]
    std: Sequence[float]
    pooled: Callable[[tf.Tensor], tf.Tensor] = _average
    maps: Callable[[tf.Tensor], tf.Tensor] = _identity


def load_published(model: str, last: Any, num_trainable: int, size: Size) -> Backbone:
    """Reads a model's settings. Its weights are read when its stages are created."""
    config = _read_json(model, "config.json")
    try:
        if config.get("architecture") in networks.RESNETS:
            settings = config["pretrained_cfg"]
            last = _check_last_stage(last, networks.RESNET_STAGES, num_trainable)
            stages = functools.partial(
                _load_stages, model, networks.read_resnet_stage, last, num_trainable
            )
            size = size or tuple(settings["input_size"][1:])
            return Backbone(stages, size, settings["mean"], settings["std"])
        if networks.is_dinov2(config):
            last = _check_last_stage(last, config["num_hidden_layers"], num_trainable)
            return _load_dinov2(model, config, last, num_trainable, size)
    except KeyError as error:
        raise ConfigError(f"{_OWNER}.model: the settings of {model} lack {error}") from error
    raise ConfigError(
        f"{_OWNER}.model: expected DINOv2 (small, base or large) or one of timm's "
        f"{list(networks.RESNETS)}, found "
        f"{config.get('architecture') or config.get('model_type')!r} in {model}. For another "
        "network, pass a Keras model."
    )


def _load_dinov2(model: str, config: Any, last: int, num_trainable: int, size: Size) -> Backbone:
    settings, patch = _read_json(model, "preprocessor_config.json"), config["patch_size"]
    size = size or (settings["crop_size"]["height"], settings["crop_size"]["width"])
    if any(side % patch for side in size):
        raise ConfigError(f"{_OWNER}.input_size: expected multiples of {patch}, found {size}")
    grid = [side // patch for side in size]
    stage = functools.partial(networks.read_dinov2_stage, config, grid, last)
    return Backbone(
        functools.partial(_load_stages, model, stage, last, num_trainable),
        size,
        settings["image_mean"],
        settings["image_std"],
        pooled=lambda tokens: tokens[:, 0],
        maps=lambda tokens: tf.reshape(tokens[:, 1:], [-1, *grid, tokens.shape[-1]]),
    )


def _check_last_stage(last: Any, count: int, num_trainable: int) -> int:
    last = count if last is None else last
    check_sizes(_OWNER, last_stage=last)
    check_choice(f"{_OWNER}.last_stage", last, range(1, count + 1))
    check_choice(f"{_OWNER}.trainable_stages", num_trainable, range(last + 1))
    return last


def _read_json(model: str, name: str) -> dict[str, Any]:
    file = _find(model, name)
    try:
        return dict(json.loads(file.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{file}: expected a JSON object ({error})") from error


def _find(model: str, name: str) -> Path:
    return find_files(model, [name], _OWNER, "pretrained")[0]


def _load_stages(
    model: str, stage: Callable[[Arrays, int], tuple[StageFn, Arrays]], last: int, trainable: int
) -> list[Stage]:
    safetensors, reader = (
        import_extra(name, "pretrained", _OWNER) for name in ("safetensors", "safetensors.numpy")
    )
    file = _find(model, "model.safetensors")
    try:
        published = {k: np.asarray(v, np.float32) for k, v in reader.load_file(file).items()}
        parts = [stage(published, number) for number in range(1, last + 1)]
    except (KeyError, safetensors.SafetensorError) as error:
        raise ConfigError(
            f"{file} is damaged, or not what its config.json describes ({error!r}). Fetch it again."
        ) from error
    return [Stage(*part, trainable=n >= last - trainable) for n, part in enumerate(parts)]


def wrap_keras_model(model: Any, last: Any, num_trainable: int, size: Size) -> Backbone:
    """Wraps a model whose stages are its layers with weights. `last` is a layer's name."""
    if not model.built:
        raise ConfigError(f"{_OWNER}.model has no weights yet. Build it, and load them, first.")
    if not getattr(model, "inputs", None):
        if last is not None or num_trainable:
            raise ConfigError(
                f"{_OWNER} can cut or train only a functional or Sequential model with an Input. "
                "Leave last_stage and trainable_stages unset."
            )
        return Backbone(lambda: [_freeze(model)], size, [0.0], [1.0])
    if last is not None:
        check_choice(f"{_OWNER}.last_stage", last, [layer.name for layer in model.layers])
        model = keras.Model(model.inputs[0], model.get_layer(last).output)
    shapes = [tuple(tensor.shape) for tensor in model.inputs]
    if len(shapes) != 1 or len(shapes[0]) != 4 or len(model.outputs) != 1:
        raise ConfigError(
            f"{_OWNER}.model: expected one input of pictures and one output, found the inputs "
            f"{shapes} and {len(model.outputs)} outputs"
        )
    own = None if None in shapes[0][1:3] else shapes[0][1:3]
    if own and size and own != size:
        raise ConfigError(f"{_OWNER}.input_size: expected the model's own {own}, found {size}")
    count = sum(bool(layer.weights) for layer in model.layers)
    check_choice(f"{_OWNER}.trainable_stages", num_trainable, range(count + 1))

    def create_stages() -> list[KerasStage]:
        _check_not_in_estimator()
        copy = keras.models.clone_model(model)  # Two models that wrap it must not train each other.
        copy.set_weights(model.get_weights())
        copy.trainable = True
        for number, layer in enumerate(layer for layer in copy.layers if layer.weights):
            layer.trainable = number >= count - num_trainable
        return [KerasStage(copy)]

    channels = shapes[0][-1] or 1
    return Backbone(create_stages, size or own, [0.0] * channels, [1.0] * channels)


def _freeze(model: Any) -> KerasStage:
    _check_not_in_estimator()
    model.trainable = False
    return KerasStage(model)


def _check_not_in_estimator() -> None:
    with tf.init_scope():
        if not tf.executing_eagerly():
            raise ConfigError(
                f"{_OWNER}.model: an Estimator makes its variables anew in each graph, and would "
                "lose a Keras model's weights. Use the default engine, or a model's name or folder."
            )
