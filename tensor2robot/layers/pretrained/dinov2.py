"""DINOv2 (Oquab et al., 2023), from its weights for the `transformers` library."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot.layers.pretrained.backbone import Arrays, StageFn, Tensors
from tensor2robot.layers.transformer import attend

_PARTS = {
    "norm1": "norm1",
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "mix": "attention.output.dense",
    "norm2": "norm2",
    "expand": "mlp.fc1",
    "shrink": "mlp.fc2",
}


def is_supported(config: Mapping[str, Any]) -> bool:
    """Whether a `config.json` describes the network here. The giant one has other blocks."""
    is_plain = config.get("hidden_act") == "gelu" and not config.get("use_swiglu_ffn")
    return config.get("model_type") == "dinov2" and is_plain


def stage(
    config: Mapping[str, Any], grid: Sequence[int], last: int, published: Arrays, number: int
) -> tuple[StageFn, Arrays]:
    """Returns the function and weights of a block, counted from 1.

    The first also cuts the picture into `grid` patches, and block `last` ends with the final norm.
    """
    at = f"encoder.layer.{number - 1}"
    parts = {name: f"{at}.{path}" for name, path in _PARTS.items()}
    parts |= {"final": "layernorm"} if number == last else {}
    arrays = {f"gain{n}": published[f"{at}.layer_scale{n}.lambda1"] for n in (1, 2)}
    for name, path in parts.items():
        arrays[f"{name}_kernel"] = published[f"{path}.weight"].T
        arrays[f"{name}_bias"] = published[f"{path}.bias"]
    if number == 1:
        patches = "embeddings.patch_embeddings.projection"
        positions = published["embeddings.position_embeddings"][0]
        arrays["patches_kernel"] = published[f"{patches}.weight"].transpose(2, 3, 1, 0)
        arrays["positions"] = _resized(positions[1:], grid) + published[f"{patches}.bias"]
        arrays["class_token"] = published["embeddings.cls_token"][0] + positions[:1]
    return functools.partial(_run, config["num_attention_heads"], config["layer_norm_eps"]), arrays


def _run(heads: int, epsilon: float, weights: Tensors, x: tf.Tensor) -> tf.Tensor:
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


def _resized(positions: np.ndarray, grid: Sequence[int]) -> np.ndarray:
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
