"""A run's data: what it means, its labels' ranges, and why a batch fails or comes late."""

import contextlib
import copy
import logging
import math
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot.data import DefaultRecordInputGenerator
from tensor2robot.data.diagnosis import READ_ERRORS
from tensor2robot.errors import DataError, T2RError
from tensor2robot.models.adaptive_model import AdaptiveT2RModel
from tensor2robot.specs.images import is_encoded_image_spec
from tensor2robot.specs.structure import flat_specs, flatten_spec_structure
from tensor2robot.specs.window import CHUNK_MASK

_log = logging.getLogger(__name__)
MAX_RECORD_SAMPLES = 250_000
MAX_OTHER_BATCHES = 1000
_WINDOW_SECS = 20
_WORTH_SAYING = 0.5

# For each label, a row of lows and a row of highs.
_Ranges = dict[str, np.ndarray]


def check_description(model: Any, generator: Any, where: str) -> None:
    """Raises a `DataError` if a generator's data means something else than the model's."""
    generator.describe().column_orders(model.description, where)


def adopt_description(model: Any, generator: Any) -> None:
    """Adds to `model.description` what the training data knows, unless the two disagree."""
    check_description(model, generator, "The training data, beside what the model was trained on")
    model.description = model.description.fill(generator.describe())


def widen_label_ranges(model: Any, generator: Any, num_steps: int, seed: int) -> None:
    """Widens `model.label_ranges` to hold the labels of the data that it is about to train on.

    Args:
      model: One that adapts is left alone, since each task's demonstrations bound its actions.
      generator: It has the model's specs for "train".
      num_steps: The step at which training will end.
      seed: The run's.
    """
    if isinstance(getattr(model, "t2r_model", model), AdaptiveT2RModel):
        return
    specs = flat_specs(model.preprocessor.get_in_label_specification("train"))
    measured = {key: spec for key, spec in specs.items() if _has_range(key, specs)}
    if not measured:
        return
    ranges = {key: np.array(pair, np.float64) for key, pair in model.label_ranges.items()}
    if isinstance(generator, DefaultRecordInputGenerator):
        labels_only = _without_pictures(generator, specs, measured)
        limit = max(math.ceil(MAX_RECORD_SAMPLES / generator.batch_size), num_steps // 10)
        if _widen(ranges, labels_only.create_dataset("eval").take(limit), measured) == limit:
            # The pass did not reach the end. The shuffled stream draws from all over the files.
            shuffled = labels_only.create_dataset("train", {"seed": seed})
            _widen(ranges, shuffled.take(limit), measured)
    else:
        # These are the batches that training starts with. "eval" may be other data, or endless.
        with _preserve_random_state():
            batches = generator.create_dataset("train", {"seed": seed})
            _widen(ranges, batches.take(min(num_steps, MAX_OTHER_BATCHES)), measured)
    model.label_ranges = {
        key: pair.tolist() for key, pair in ranges.items() if np.isfinite(pair).all()
    }


def _has_range(key: str, specs: Mapping[str, Any]) -> bool:
    spec = specs[key]
    is_length = key.endswith("_length") and key.removesuffix("_length") in specs
    if key == CHUNK_MASK or is_length or is_encoded_image_spec(spec):
        return False
    return (spec.dtype.is_floating or spec.dtype.is_integer) and spec.shape[-1:].is_fully_defined()


def _without_pictures(generator: Any, specs: Mapping[str, Any], measured: Mapping[str, Any]) -> Any:
    """A copy of a record generator that parses little more than the measured labels."""
    reader = copy.copy(generator)
    reader.set_label_specifications(
        {key: spec for key, spec in specs.items() if key in measured or key == CHUNK_MASK}
    )
    if not all(spec.is_optional for spec in measured.values()):  # Else there may be none to read.
        reader.set_feature_specifications({})
    return reader


def _widen(ranges: _Ranges, batches: tf.data.Dataset, specs: Mapping[str, Any]) -> int:
    """Widens `ranges` in place, and returns the number of batches."""

    def measure(features: Any, labels: Any = None) -> tuple[int, dict[str, tf.Tensor]]:
        labels = {} if labels is None else flatten_spec_structure(labels)
        return 1, {key: _measure(labels, key, spec) for key, spec in specs.items() if key in labels}

    total = 0
    measure = tf.autograph.experimental.do_not_convert(measure)
    for counts, found in batches.map(measure).batch(1024).as_numpy_iterator():
        total += len(counts)
        for key, pairs in found.items():
            if key in ranges and ranges[key].shape == pairs.shape[1:]:
                pairs = np.concatenate([pairs, ranges[key][None]])
            ranges[key] = np.stack([pairs[:, 0].min(0), pairs[:, 1].max(0)])
    return total


def _measure(labels: Mapping[str, tf.Tensor], key: str, spec: Any) -> tf.Tensor:
    """The lows and highs of one batch of a label, without its padding."""
    values = labels[key]
    is_real = tf.math.is_finite(tf.cast(values, tf.float64))
    if spec.varlen_default_value is not None:
        is_real &= tf.not_equal(values, tf.cast(spec.varlen_default_value, values.dtype))
    masks = [tf.cast(labels[CHUNK_MASK], tf.bool)] if CHUNK_MASK in labels else []
    if spec.is_sequence and f"{key}_length" in labels:
        masks.append(tf.sequence_mask(labels[f"{key}_length"], tf.shape(values)[1]))
    for mask in masks:
        if values.shape[: mask.shape.rank].is_compatible_with(mask.shape):
            is_real &= mask[(..., *[None] * (values.shape.rank - mask.shape.rank))]
    rows = [-1, tf.shape(values)[-1] if spec.shape.rank else 1]
    values, is_real = tf.reshape(tf.cast(values, tf.float64), rows), tf.reshape(is_real, rows)
    low = tf.reduce_min(tf.where(is_real, values, np.inf), 0)
    high = tf.reduce_max(tf.where(is_real, values, -np.inf), 0)
    return tf.stack([low, high])


@contextlib.contextmanager
def _preserve_random_state() -> Iterator[None]:
    """A generator that draws from the global streams then gives training what it would have."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def explain_end_of_data(generator: Any, step: int, last_step: int) -> DataError:
    """The error for training data that ends."""
    return DataError(
        f"{type(generator).__name__} ran out of batches after step {step} of {last_step}. Its "
        "training data set must repeat for ever."
    )


def message_of(error: Any) -> str:
    """The text of one of `READ_ERRORS`."""
    is_garbled = isinstance(error, UnicodeDecodeError)  # It quotes a record's raw bytes.
    return str(error.object.decode(errors="replace") if is_garbled else error.message)


def summarize_error(error: Any) -> str:
    """A TensorFlow error's cause, without the stack of the node that raised it."""
    text = message_of(error).split("\n\t [[")[0].split(" [Op:")[0]
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith(" ")]
    return lines[-1].split("}} ")[-1][:400] if lines else type(error).__name__


def explain_input_error(generator: Any, error: Any) -> T2RError:
    """Says why fetching a batch from a generator failed."""
    known: T2RError | None = generator.explain_failure(error)
    return known or DataError(f"{type(generator).__name__} failed: {summarize_error(error)}")


@contextlib.contextmanager
def explain_input_errors(generator: Any) -> Iterator[None]:
    """Turns TensorFlow's errors inside into the generator's account of them."""
    try:
        yield
    except READ_ERRORS as error:
        raise explain_input_error(generator, error) from error


def read_batches(dataset: tf.data.Dataset, generator: Any) -> Iterator[Any]:
    """Iterates over a generator's data set, and explains a batch that fails."""
    with explain_input_errors(generator):
        yield from dataset


class InputWatch:
    """Says once, if it is so, that steps spend most of their time waiting for batches."""

    def __init__(self, source: str) -> None:
        self._source, self._has_said = source, False
        self._waited = self._total = 0.0

    def add(self, waited: float, total: float) -> None:
        """Counts a call that took `total` seconds, of which it `waited` some for its batches."""
        self._waited, self._total = self._waited + waited, self._total + total
        if self._total < _WINDOW_SECS:
            return
        if (share := self._waited / self._total) > _WORTH_SAYING and not self._has_said:
            self._has_said = True
            _log.warning(
                f"Training spent {share:.0%} of the last {self._total:.0f} s waiting for data from "
                f"{self._source}. Reading, decoding or preprocessing is the bottleneck; "
                "train_eval_model.profile_steps shows which."
            )
        self._waited = self._total = 0.0
