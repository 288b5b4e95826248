"""One task's samples: without their padding, and in chunks where they are too many for memory."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tensor2robot.meta_learning.structure import OUTER_LOSS, ModelStructure
from tensor2robot.meta_learning.task_map import Tensors, count_of, sum_in_turn
from tensor2robot.models import Batch, Outputs
from tensor2robot.models.adaptive_model import thinned
from tensor2robot.models.forward import Forward
from tensor2robot.specs import flatten_spec_structure
from tensor2robot.specs.structure import flat_specs, map_with_paths

_CHUNK_VALUES = 2**22  # In a chunk's features: 341 colour pictures of 64×64.
_SMALLEST_CHUNK = 32
_SMALLEST_PICTURE = 1000


class Samples:
    """A task's demonstrations or its queries, as the base model takes them.

    Tasks in a batch are padded to one length. With the mask [1, 1, 0], `features` has two rows, and
    `pad` turns two predictions back into three, the last being zeros. If no real sample is left,
    one of ones stands in, so that losses and batch statistics stay finite.

    Attributes:
      features: Of the real samples, at most `limit` of them.
      labels: Of the same samples, or None.
      has_any: Whether there is a real one: True if that is known while tracing, else a tensor.
    """

    def __init__(
        self,
        structure: ModelStructure,
        mode: str,
        features: Tensors,
        labels: Tensors | None,
        mask: tf.Tensor | None,
        may_be_empty: bool = False,
        limit: int | None = None,
    ) -> None:
        self._structure, self._mode, self._count = structure, mode, count_of(features)
        self._real_rows: tf.Tensor | None = None
        self.has_any: Any = True
        if mask is not None:
            mask = tf.cast(mask, tf.bool)
            self.has_any = tf.reduce_any(mask)
            self._real_rows = tf.cast(tf.where(tf.concat([mask, [~self.has_any]], 0)), tf.int32)
        elif may_be_empty and (not isinstance(self._count, int) or self._count == 0):
            self.has_any = tf.greater(self._count, 0)
        if labels is not None:
            labels = thinned({key: self._strip(x) for key, x in labels.items()}, limit)
        features = thinned({key: self._strip(x) for key, x in features.items()}, limit)
        self.features, self.labels = structure.model.check(features, labels, mode)

    def pad(self, outputs: Outputs) -> Outputs:
        """Returns a pass's outputs, flat and with zeros in the padding's places."""
        return self._map_samples(self._restore, flatten(outputs))

    def unpad(self, outputs: Tensors) -> Outputs:
        """The inverse of `pad`."""
        return self._structure.nest(self._map_samples(self._strip, outputs))

    def score(self, outputs: Outputs) -> Forward:
        """Runs the base model's outer loss on its outputs. With no real sample, it is zero."""
        model = self._structure.model
        scored = model.loss(self.features, self.labels, outputs, self._mode, OUTER_LOSS)
        if self.has_any is not True:
            scored.loss *= tf.cast(self.has_any, scored.loss.dtype)
        return scored

    def _map_samples(self, function: Callable[[tf.Tensor], tf.Tensor], outputs: Tensors) -> Outputs:
        has_samples = self._structure.has_samples
        return {key: function(x) if has_samples(key, x) else x for key, x in outputs.items()}

    def _strip(self, value: tf.Tensor) -> tf.Tensor:
        if self.has_any is True:
            return value
        if self._real_rows is None:
            return _append_ones(value, 1 - tf.minimum(self._count, 1))
        return tf.gather(_append_ones(value, 1), self._real_rows[:, 0])

    def _restore(self, value: tf.Tensor) -> tf.Tensor:
        if self.has_any is True:
            return value
        if self._real_rows is not None:
            shape = tf.concat([[self._count + 1], tf.shape(value)[1:]], 0)
            placed = tf.scatter_nd(self._real_rows, value, shape)
            value = tf.ensure_shape(placed, [None, *value.shape[1:]])
        return value[: self._count]


def _append_ones(value: tf.Tensor, count: Any) -> tf.Tensor:
    sizes = [tf.shape(value)[i] if n is None else n for i, n in enumerate(value.shape)]
    one = "" if value.dtype == tf.string else tf.ones([], value.dtype)
    return tf.concat([value, tf.fill([count, *sizes[1:]], one)], 0)


def choose(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`tf.where` over nests, or no op at all for a condition that is known to be True."""
    if condition is True:
        return chosen
    return tf.nest.map_structure(lambda a, b: tf.where(condition, a, b), chosen, otherwise)


def flatten(structure: Any) -> Outputs:
    return dict(flatten_spec_structure(structure))


def add_prefix(tensors: Tensors | None, prefix: str) -> dict[str, tf.Tensor]:
    """The inverse of `under`."""
    return {f"{prefix}/{key}": value for key, value in (tensors or {}).items()}


def choose_chunk_size(feature_specs: Any) -> int | None:
    """How many samples make a chunk. None: samples are small, or whole episodes, so all of them."""
    specs = flat_specs(feature_specs).values()
    if any(spec.is_sequence or not spec.shape.is_fully_defined() for spec in specs):
        return None
    values = sum(spec.shape.num_elements() for spec in specs if spec.shape.rank >= 3)
    return max(_SMALLEST_CHUNK, _CHUNK_VALUES // values) if values >= _SMALLEST_PICTURE else None


def join_over_chunks(function: Callable[[Batch], Outputs], batch: Batch, size: int) -> Outputs:
    """`function(batch)`, whose results have a row for each sample, a chunk at a time."""
    count = count_of(flatten_spec_structure(batch))
    traced = _trace(
        lambda start: function(_slice_rows(batch, start, tf.minimum(start + size, count)))
    )
    like = traced.structured_outputs

    def turn(start: tf.Tensor, done: Outputs) -> tuple[tf.Tensor, Outputs]:
        return start + size, {k: tf.concat([done[k], v], 0) for k, v in traced(start).items()}

    # LiteRT cannot start from empty tensors, so the first row is a blank.
    blank = {key: tf.zeros([1, *value.shape[1:]], value.dtype) for key, value in like.items()}
    shapes = {key: tf.TensorShape([None, *value.shape[1:]]) for key, value in like.items()}
    _, done = tf.while_loop(
        lambda start, _: start < count,
        turn,
        (0, blank),
        (tf.TensorShape([]), shapes),
        parallel_iterations=1,
    )
    return {key: value[1:] for key, value in done.items()}


def mean_over_chunks(function: Callable[[Batch], Outputs], batch: Batch, size: int) -> Outputs:
    """`function(batch)`, whose results are means over samples, a chunk at a time.

    Each chunk takes every nth sample, so that its batch statistics are like those of the whole.
    """
    count = count_of(flatten_spec_structure(batch))
    turns = -(-count // size)

    def share(turn: tf.Tensor) -> Outputs:
        rows = -((turn - count) // turns)
        results = function(_slice_rows(batch, turn, count, turns)).items()
        return {k: v * (tf.cast(rows, v.dtype) / tf.cast(count, v.dtype)) for k, v in results}

    return sum_in_turn(_trace(share), turns)


def _slice_rows(batch: Batch, *limits: Any) -> Batch:
    def rows(x: tf.Tensor) -> tf.Tensor:
        # A stride that is a tensor makes TensorFlow forget even the rank.
        return tf.ensure_shape(x[slice(*limits)], [None, *x.shape[1:]])

    return map_with_paths(lambda _, x: None if x is None else rows(x), batch)


def _trace(function: Callable[[tf.Tensor], Outputs]) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([], tf.int32))
