"""Published networks as functions of their PyTorch weights.

They are timm's ResNets (He et al., 2016; Wightman et al., 2021), and DINOv2 (Oquab et al., 2023).
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot.layers.transformer import attend

Arrays = Mapping[str, np.ndarray]
Tensors = Mapping[str, tf.Tensor]
StageFn = Callable[[Tensors, tf.Tensor], tf.Tensor]

# Others, such as `resnet18d`, have weights of like names and compute something else.
RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
RESNET_STAGES = 4
_EPSILON = 1e-5
_DINOV2_PARTS = {
    "norm1": "norm1",
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "mix": "attention.output.dense",
    "norm2": "norm2",
    "expand": "mlp.fc1",
    "shrink": "mlp.fc2",
}


def read_resnet_stage(published: Arrays, number: int) -> tuple[StageFn, Arrays]:
    """Returns the function and weights of a stage, counted from 1. The first has the stem too."""
    arrays = _read_unit(published, "stem", "conv1", "bn1") if number == 1 else {}
    for block in itertools.count():
        at = f"layer{number}.{block}"
        if block and f"{at}.conv1.weight" not in published:
            break
        for n in (1, 2, 3) if f"{at}.conv3.weight" in published else (1, 2):
            arrays |= _read_unit(published, f"block{block}_conv{n}", f"{at}.conv{n}", f"{at}.bn{n}")
        if f"{at}.downsample.0.weight" in published:
            names = f"{at}.downsample.0", f"{at}.downsample.1"
            arrays |= _read_unit(published, f"block{block}_shortcut", *names)
    return functools.partial(_run_resnet, block, 1 if number == 1 else 2), arrays


def _read_unit(published: Arrays, name: str, conv: str, norm: str) -> dict[str, np.ndarray]:
    """A convolution, and its batch norm as the fixed affine map that it is when predicting."""
    scale = published[f"{norm}.weight"] / np.sqrt(published[f"{norm}.running_var"] + _EPSILON)
    return {
        f"{name}_kernel": published[f"{conv}.weight"].transpose(2, 3, 1, 0),
        f"{name}_scale": scale,
        f"{name}_shift": published[f"{norm}.bias"] - scale * published[f"{norm}.running_mean"],
    }


def _run_resnet(num_blocks: int, stride: int, weights: Tensors, x: tf.Tensor) -> tf.Tensor:
    def unit(name: str, x: tf.Tensor, stride: int = 1) -> tf.Tensor:
        kernel = weights[f"{name}_kernel"]
        x = tf.nn.conv2d(_pad(x, kernel.shape[0] // 2), kernel, stride, "VALID")
        return x * weights[f"{name}_scale"] + weights[f"{name}_shift"]

    if "stem_kernel" in weights:
        x = tf.nn.max_pool2d(_pad(tf.nn.relu(unit("stem", x, 2)), 1), 3, 2, "VALID")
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


def _pad(x: tf.Tensor, size: int) -> tf.Tensor:
    """PyTorch pads both sides alike, which "SAME" does not at a stride of 2."""
    return tf.pad(x, [[0, 0], [size, size], [size, size], [0, 0]]) if size else x


def is_dinov2(config: Mapping[str, Any]) -> bool:
    """Whether a `config.json` describes DINOv2. The giant one has other blocks."""
    is_plain = config.get("hidden_act") == "gelu" and not config.get("use_swiglu_ffn")
    return config.get("model_type") == "dinov2" and is_plain


def read_dinov2_stage(
    config: Mapping[str, Any], grid: Sequence[int], last: int, published: Arrays, number: int
) -> tuple[StageFn, Arrays]:
    """Returns the function and weights of a block, counted from 1.

    The first also cuts the picture into `grid` patches, and block `last` ends with the final norm.
    """
    at = f"encoder.layer.{number - 1}"
    parts = {name: f"{at}.{path}" for name, path in _DINOV2_PARTS.items()}
    if number == last:
        parts["final"] = "layernorm"
    arrays = {f"gain{n}": published[f"{at}.layer_scale{n}.lambda1"] for n in (1, 2)}
    for name, path in parts.items():
        arrays[f"{name}_kernel"] = published[f"{path}.weight"].T
        arrays[f"{name}_bias"] = published[f"{path}.bias"]
    if number == 1:
        patches = "embeddings.patch_embeddings.projection"
        positions = published["embeddings.position_embeddings"][0]
        arrays["patches_kernel"] = published[f"{patches}.weight"].transpose(2, 3, 1, 0)
        arrays["positions"] = _resize_positions(positions[1:], grid) + published[f"{patches}.bias"]
        arrays["class_token"] = published["embeddings.cls_token"][0] + positions[:1]
    return functools.partial(
        _run_dinov2, config["num_attention_heads"], config["layer_norm_eps"]
    ), arrays


def _run_dinov2(heads: int, epsilon: float, weights: Tensors, x: tf.Tensor) -> tf.Tensor:
    def dense(name: str, x: tf.Tensor) -> tf.Tensor:
        kernel = weights[f"{name}_kernel"]
        rows = tf.reshape(x, [-1, kernel.shape[0]]) @ kernel + weights[f"{name}_bias"]
        return tf.reshape(rows, [-1, x.shape[1], kernel.shape[1]])

    def norm(name: str, x: tf.Tensor) -> tf.Tensor:
        x -= tf.reduce_mean(x, -1, keepdims=True)
        x *= tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + epsilon)
        return x * weights[f"{name}_kernel"] + weights[f"{name}_bias"]

    if "positions" in weights:
        kernel, positions = weights["patches_kernel"], weights["positions"]
        x = tf.reshape(tf.nn.conv2d(x, kernel, kernel.shape[0], "VALID"), [-1, *positions.shape])
        x = tf.concat([tf.ones_like(x[:, :1]) * weights["class_token"], x + positions], 1)
    normed = norm("norm1", x)
    queries, keys, values = (dense(name, normed) for name in ("query", "key", "value"))
    x += weights["gain1"] * dense("mix", attend(queries, keys, values, heads))
    inner = dense("expand", norm("norm2", x))
    x += weights["gain2"] * dense("shrink", 0.5 * inner * (1 + tf.math.erf(inner / math.sqrt(2))))
    return norm("final", x) if "final_kernel" in weights else x


def _resize_positions(positions: np.ndarray, grid: Sequence[int]) -> np.ndarray:
    """The embeddings of a square grid of positions, for another grid."""
    side = math.isqrt(len(positions))
    rows, columns = (_bicubic(side, size) for size in grid)
    square = positions.reshape(side, side, -1)
    resized = np.einsum("ia,jb,abc->ijc", rows, columns, square, optimize=True)
    return resized.reshape(math.prod(grid), -1).astype(positions.dtype)


def _bicubic(old: int, new: int) -> np.ndarray:
    """PyTorch's interpolation as a [new, old] matrix. TensorFlow's kernel has -0.5 for -0.75."""
    centers = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centers).astype(int) + np.arange(-1, 3)
    d, a = np.abs(taps - centers), -0.75
    shares = np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    return np.einsum("nt,nto->no", shares, np.eye(old)[np.clip(taps, 0, old - 1)])
