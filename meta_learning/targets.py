"""The labels that a base model predicts, as one vector for each sample."""

import functools
import math
from collections.abc import Mapping

import tensorflow as tf

from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning.survey import Survey
from tensor2robot.models import Outputs
from tensor2robot.specs.window import CHUNK_MASK

_LOGIT = 10.0  # Of a sample's own class. The others' are 0.


class Targets:
    """Ties outputs to labels. `predicted_labels` is `TaskModel`'s argument."""

    def __init__(self, survey: Survey, predicted_labels: Mapping[str, str] | None) -> None:
        self._survey, self._given = survey, predicted_labels
        self._labels = {
            key.removeprefix("labels/"): spec
            for key, spec in survey.specs.items()
            if key.startswith("labels/") and key != f"labels/{CHUNK_MASK}"
        }

    @functools.cached_property
    def ties(self) -> dict[str, str]:
        """For each output that predicts a label, that label."""
        shapes = self._survey.row_shapes
        ties = dict(self._given or self._found_ties())
        if not ties or not all(self._fits(*tie) for tie in ties.items()):
            labels = {key: spec.shape[1:].as_list() for key, spec in self._labels.items()}
            raise ConfigError(
                "This learner answers in place of the base model's predictions of its labels, and "
                f"cannot tell which those are. In training, the outputs have the shapes {shapes}, "
                f"and the labels {labels}. Set TaskModel.predicted_labels = {{'output': 'label'}}. "
                "A head that gives a distribution, or samples from one, needs MAMLModel instead."
            )
        return ties

    def _found_ties(self) -> dict[str, str]:
        shapes = self._survey.row_shapes
        ties = {key: key for key in shapes if key in self._labels}
        main = "inference_output" if "inference_output" in shapes else next(iter(shapes), "")
        # Beside outputs that are named like labels, the main one repeats the first of them.
        fitting = [label for label in self._labels if self._fits(main, label)]
        if main not in ties and (ties.keys() & fitting or len(fitting) == 1):
            ties[main] = next((label for label in fitting if label in ties), fitting[0])
        return ties

    def _fits(self, output: str, label: str) -> bool:
        if output not in self._survey.row_shapes or label not in self._labels:
            return False
        shape, spec = self._survey.row_shapes[output], self._labels[label]
        if not spec.shape[1:].is_fully_defined():
            return False
        size = spec.shape[1:].num_elements()
        return size == math.prod(shape) or (spec.dtype.is_integer and size == math.prod(shape[:-1]))

    @functools.cached_property
    def _first_outputs(self) -> dict[str, str]:
        """By label, in the order of the vector, an output that predicts it."""
        return dict(sorted({label: key for key, label in reversed(self.ties.items())}.items()))

    def _size(self, output: str) -> int:
        return math.prod(self._survey.row_shapes[output])

    def of_labels(self, labels: Mapping[str, tf.Tensor]) -> tf.Tensor:
        parts, dtype = [], self._survey.dtype
        for label, output in self._first_outputs.items():
            value = labels[label]
            if self._labels[label].shape[1:].num_elements() != self._size(output):
                value = _LOGIT * tf.one_hot(value, self._survey.row_shapes[output][-1])
            value = tf.reshape(tf.cast(value, dtype), [-1, self._size(output)])
            parts.append(_filled(value, labels[CHUNK_MASK]) if CHUNK_MASK in labels else value)
        return tf.concat(parts, -1)

    def of_outputs(self, outputs: Outputs) -> tf.Tensor:
        parts = [tf.reshape(outputs[k], [-1, self._size(k)]) for k in self._first_outputs.values()]
        return tf.cast(tf.concat(parts, -1), self._survey.dtype)

    def to_outputs(self, targets: tf.Tensor) -> Outputs:
        sizes = [self._size(output) for output in self._first_outputs.values()]
        parts = dict(zip(self._first_outputs, tf.split(targets, sizes, -1), strict=True))
        shapes = self._survey.row_shapes
        return {k: tf.reshape(parts[label], [-1, *shapes[k]]) for k, label in self.ties.items()}


def _filled(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Gives each masked step of a chunk the last real step before it, or else the mean."""
    steps, size = mask.shape[1], values.shape[1]
    is_real = tf.not_equal(tf.reshape(mask, [-1, steps, 1]), 0)
    values = tf.where(is_real, tf.reshape(values, [-1, steps, size // steps]), 0)
    count = tf.reduce_sum(tf.cast(is_real, values.dtype))
    filled = [tf.reduce_sum(values, [0, 1]) / tf.maximum(count, 1)]
    for step in range(steps):
        filled.append(tf.where(is_real[:, step], values[:, step], filled[-1]))
    return tf.concat(filled[1:], -1)
