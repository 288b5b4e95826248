"""Gradient surgery for several losses (Yu et al., 2020)."""

import fnmatch
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gin
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.errors import ConfigError

ByPath = dict[str, tf.Tensor]


@gin.configurable
class PCGrad:
    """A model's `gradients_fn`, which keeps one loss's gradient from undoing another's.

    The model's train outputs hold `pcgrad_losses`, a list of terms of its loss. For each i, and
    each k in a random order, gᵢ ← gᵢ − min(0, gᵢ · gₖ / ‖gₖ‖²) gₖ. The results are summed, with the
    gradient of the rest of the loss, such as regularisers.

    Args:
      allowlist: `fnmatch` patterns of the variables' paths to treat. None: all.
      denylist: Of those not to. They get the gradient of the whole loss.
      use_per_variable_impl: Whether each variable is projected by itself, or all as one vector.
    """

    def __init__(
        self,
        allowlist: Sequence[str] | None = None,
        denylist: Sequence[str] | None = None,
        use_per_variable_impl: bool = True,
    ) -> None:
        self._allowed, self._denied = allowlist or ["*"], denylist or []
        self._is_per_variable = use_per_variable_impl

    def __call__(
        self, gradients_of: Callable[[tf.Tensor], ByPath], loss: tf.Tensor, train_outputs: Any
    ) -> ByPath:
        """Returns the gradients to apply. `gradients_of` gives those of any loss, by path."""
        losses = train_outputs.get("pcgrad_losses") if isinstance(train_outputs, Mapping) else None
        if not isinstance(losses, list | tuple) or not losses:
            raise ConfigError(
                "PCGrad: expected model_train_fn to return (loss, {'pcgrad_losses': [...]}), found "
                f"the train outputs {train_outputs!r:.100}"
            )
        gradients, tasks = gradients_of(loss), [gradients_of(part) for part in losses]
        paths = [p for p in gradients if _fits(p, self._allowed) and not _fits(p, self._denied)]
        if not paths:
            raise ConfigError(f"PCGrad's lists leave none of the variables {list(gradients)}")
        order = tf.argsort(tf.random.stateless_uniform([len(tasks)], randomness.next_seed()))
        for group in [[path] for path in paths] if self._is_per_variable else [paths]:
            rows = tf.stack([tf.concat([tf.reshape(g[p], [-1]) for p in group], 0) for g in tasks])
            change = tf.reduce_sum(_project(rows, tf.gather(rows, order)) - rows, 0)
            sizes = [gradients[path].shape.num_elements() for path in group]
            for path, part in zip(group, tf.split(change, sizes), strict=True):
                gradients[path] += tf.reshape(part, gradients[path].shape)
        return gradients


def _project(rows: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    for other in tf.unstack(others):
        along = tf.math.divide_no_nan(tf.linalg.matvec(rows, other), tf.reduce_sum(other * other))
        rows -= tf.minimum(along, 0)[:, None] * other
    return rows


def _fits(path: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(path, pattern) for pattern in patterns)
