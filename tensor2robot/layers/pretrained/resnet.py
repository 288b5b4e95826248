"""The ResNets of timm (He et al., 2016; Wightman et al., 2021), from their PyTorch weights."""

import functools
import itertools

import numpy as np
import tensorflow as tf

from tensor2robot.layers.pretrained.backbone import Arrays, StageFn, Tensors

# Others, such as `resnet18d`, have weights of like names and compute something else.
ARCHITECTURES = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
NUM_STAGES = 4
_EPSILON = 1e-5


def stage(published: Arrays, number: int) -> tuple[StageFn, Arrays]:
    """Returns the function and weights of a stage, counted from 1. The first has the stem too."""
    arrays = _unit(published, "stem", "conv1", "bn1") if number == 1 else {}
    for block in itertools.count():
        at = f"layer{number}.{block}"
        if block and f"{at}.conv1.weight" not in published:
            break
        for n in (1, 2, 3) if f"{at}.conv3.weight" in published else (1, 2):
            arrays |= _unit(published, f"block{block}_conv{n}", f"{at}.conv{n}", f"{at}.bn{n}")
        if f"{at}.downsample.0.weight" in published:
            names = f"{at}.downsample.0", f"{at}.downsample.1"
            arrays |= _unit(published, f"block{block}_shortcut", *names)
    return functools.partial(_run, block, 1 if number == 1 else 2), arrays


def _unit(published: Arrays, name: str, conv: str, norm: str) -> dict[str, np.ndarray]:
    """A convolution, and its batch norm as the fixed affine map that it is when predicting."""
    scale = published[f"{norm}.weight"] / np.sqrt(published[f"{norm}.running_var"] + _EPSILON)
    return {
        f"{name}_kernel": published[f"{conv}.weight"].transpose(2, 3, 1, 0),
        f"{name}_scale": scale,
        f"{name}_shift": published[f"{norm}.bias"] - scale * published[f"{norm}.running_mean"],
    }


def _run(num_blocks: int, stride: int, weights: Tensors, x: tf.Tensor) -> tf.Tensor:
    def unit(name: str, x: tf.Tensor, stride: int = 1) -> tf.Tensor:
        kernel = weights[f"{name}_kernel"]
        x = tf.nn.conv2d(_padded(x, kernel.shape[0] // 2), kernel, stride, "VALID")
        return x * weights[f"{name}_scale"] + weights[f"{name}_shift"]

    if "stem_kernel" in weights:
        x = tf.nn.max_pool2d(_padded(tf.nn.relu(unit("stem", x, 2)), 1), 3, 2, "VALID")
    for block in range(num_blocks):
        name, step = f"block{block}", 1 if block else stride
        shortcut = unit(f"{name}_shortcut", x, step) if f"{name}_shortcut_kernel" in weights else x
        if f"{name}_conv3_kernel" in weights:
            x = tf.nn.relu(unit(f"{name}_conv1", x))
            x = unit(f"{name}_conv3", tf.nn.relu(unit(f"{name}_conv2", x, step)))
        else:
            x = unit(f"{name}_conv2", tf.nn.relu(unit(f"{name}_conv1", x, step)))
        x = tf.nn.relu(x + shortcut)
    return x


def _padded(x: tf.Tensor, size: int) -> tf.Tensor:
    """PyTorch pads both sides alike, which "SAME" does not at a stride of 2."""
    return tf.pad(x, [[0, 0], [size, size], [size, size], [0, 0]]) if size else x
