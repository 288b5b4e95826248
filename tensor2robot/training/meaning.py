"""What a model takes from its data besides weights: what the streams mean, and their ranges."""

import contextlib
import copy
import functools
import logging
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot.data import DefaultRecordInputGenerator
from tensor2robot.errors import DataError
from tensor2robot.specs import ArraySpec, Description, EpisodeWindow, motion
from tensor2robot.specs.keys import (
    CONDITION_FEATURES,
    CONDITION_LABELS,
    INFERENCE_FEATURES,
    INFERENCE_MASK,
)
from tensor2robot.specs.structure import flat_specs, flatten_spec_structure
from tensor2robot.specs.window import CHUNK_MASK, HISTORY_MASK

MAX_RECORD_SAMPLES = 100_000
MAX_OTHER_BATCHES = 100
_RECORDS_AT_ONCE = 1000
Specs = Mapping[str, ArraySpec]


def check_description(model: Any, generator: Any, where: str) -> None:
    """Raises a `DataError` if a generator's data means something else than the model's."""
    generator.describe().column_orders(model.description, where)


def learn_from_data(model: Any, generator: Any, num_steps: int, seed: int) -> None:
    """Gives a model the training data's description and ranges, and fits its preprocessor.

    Args:
      model: A resumed one keeps what it knows, and its ranges only widen.
      generator: It has the model's specs for "train".
      num_steps: The step at which training will end, or 0 if none is to come.
      seed: The run's.
    """
    check_description(model, generator, "The training data, beside what the model was trained on")
    description = _find_preprocessor(model).describe(model.description.fill(generator.describe()))
    if num_steps > 0:
        measured = _measure_ranges(model, generator, description, num_steps, seed)
        for key in measured.keys() & description.ranges.keys():
            measured[key] = motion.widen(description.ranges[key], measured[key])
        description = Description(ranges=measured).fill(description)
    model.description = description
    if model.preprocessor.needs_fit:
        logging.getLogger(__name__).info(
            "Fitting %s to the training data", type(model.preprocessor).__name__
        )
        model.preprocessor.fit(_align(model, *batch) for batch in generator.fit_batches())


def connect(model: Any, generator: Any, mode: str) -> None:
    """Gives a generator the model's specs, and has it spell each pose as predictors will."""
    generator.set_specification_from_model(model, mode)

    def preprocess(features: Any, labels: Any) -> Any:
        return model.preprocessor.preprocess(*_align(model, features, labels), mode)

    if any(map(motion.has_rotations, model.description.parts.values())):
        generator.set_preprocess_fn(preprocess)


def _align(model: Any, features: Any, labels: Any = None) -> tuple[Any, Any]:
    description, (vectors, label_vectors) = model.description, _find_vectors(model)
    if _adapts(model):
        groups = {
            CONDITION_FEATURES: vectors,
            INFERENCE_FEATURES: vectors,
            CONDITION_LABELS: label_vectors,
        }
        vectors = {
            f"{g}/{path}": spec for g, specs in groups.items() for path, spec in specs.items()
        }

    def align_one(spec: ArraySpec, values: np.ndarray) -> np.ndarray:
        return motion.align_batch({"": values}, {"": spec}, description)[""]

    def align_side(side: Any, specs: Specs) -> Any:
        poses = [
            p for p, s in specs.items() if motion.has_rotations(description.parts.get(s.name, ()))
        ]
        if side is None or not poses:
            return side
        side = flatten_spec_structure(side).copy()
        for path in filter(side.__contains__, poses):
            values = tf.convert_to_tensor(side[path])
            align = functools.partial(align_one, specs[path])
            aligned = tf.numpy_function(align, [values], values.dtype, stateful=False)
            side[path] = tf.ensure_shape(aligned, values.shape)
        return side

    return align_side(features, vectors), align_side(labels, label_vectors)


def _adapts(model: Any) -> bool:
    return hasattr(getattr(model, "t2r_model", model), "adapt_fn")


def _find_preprocessor(model: Any) -> Any:
    """That of plain samples."""
    model = getattr(model, "t2r_model", model)
    return model.sample_preprocessor if _adapts(model) else model.preprocessor


def _find_vectors(model: Any) -> tuple[Specs, Specs]:
    preprocessor, window = _find_preprocessor(model), model.episode_window or EpisodeWindow()
    features, labels = (
        {
            k: ArraySpec.of(s)
            for k, s in flat_specs(get("train")).items()
            if s.shape.rank is not None
        }
        for get in (
            preprocessor.get_in_feature_specification,
            preprocessor.get_in_label_specification,
        )
    )
    return motion.find_vectors(features, window.history), motion.find_vectors(labels, window.chunk)


def _measure_ranges(
    model: Any, generator: Any, description: Description, num_steps: int, seed: int
) -> dict[str, Any]:
    vectors = _find_vectors(model)
    if not any(vectors):
        return {}
    with _preserve_random_state():
        batches = list(_read_batches(model, generator, num_steps, seed))
    sides = [
        motion.join_rows([_to_rows(batch[side], specs, mask) for batch in batches])
        for side, (specs, mask) in enumerate(zip(vectors, (HISTORY_MASK, CHUNK_MASK), strict=True))
    ]
    for side in sides:
        for key, rows in side.items():
            motion.check_rotations(key, rows, description.parts.get(key, ()), DataError)
    return motion.measure_ranges(sides[0], sides[1], description)


def _read_batches(model: Any, generator: Any, num_steps: int, seed: int) -> Iterator[Any]:
    """Yields (features, labels) of plain samples in NumPy, with no pictures."""
    if isinstance(generator, DefaultRecordInputGenerator) and not _adapts(model):
        reader, vectors = copy.copy(generator), _find_vectors(model)
        features = flat_specs(model.preprocessor.get_in_feature_specification("train"))
        reader.set_feature_specifications({path: features[path] for path in vectors[0]})
        params, limit = (
            {"batch_size": _RECORDS_AT_ONCE, "seed": seed},
            -(-MAX_RECORD_SAMPLES // _RECORDS_AT_ONCE),
        )
        first = [_to_numpy(batch) for batch in reader.create_dataset("eval", params).take(limit)]
        yield from first
        # A pass that did not reach the end is followed by draws from all over the files.
        dataset = reader.create_dataset("train", params).take(limit) if len(first) == limit else ()
    else:
        # These are the batches that training starts with. "eval" may be other data, or endless.
        dataset = generator.create_dataset("train", {"seed": seed})
        dataset = dataset.take(min(num_steps, MAX_OTHER_BATCHES))
    for batch in dataset:
        yield _to_samples(*_to_numpy(batch)) if _adapts(model) else _to_numpy(batch)


def _to_numpy(batch: Any) -> tuple[dict[str, np.ndarray], ...]:
    sides = batch if isinstance(batch, tuple) else (batch, None)
    flat = [{} if side is None else flatten_spec_structure(side) for side in sides]
    return tuple(
        {k: np.asarray(v) for k, v in side.items() if v.dtype != tf.uint8} for side in flat
    )


def _to_samples(features: Mapping[str, Any], labels: Mapping[str, Any]) -> tuple[Any, Any]:
    """The real inference samples of a batch of tasks."""
    prefix = f"{INFERENCE_FEATURES}/"
    own = {k.removeprefix(prefix): v for k, v in features.items() if k.startswith(prefix)}
    is_real = features.get(INFERENCE_MASK)

    def merge(values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, *values.shape[2:]) if is_real is None else values[is_real]

    return {k: merge(v) for k, v in own.items()}, {k: merge(v) for k, v in labels.items()}


def _to_rows(batch: Mapping[str, np.ndarray], vectors: Specs, mask_key: str) -> dict[str, Any]:
    """`motion.to_rows`, with NaN for padding."""
    masked = {}
    for path in vectors.keys() & batch.keys():
        values = np.array(batch[path], np.float64)
        masks = [batch[mask_key] != 0] if mask_key in batch else []
        if vectors[path].is_sequence and f"{path}_length" in batch:
            masks.append(np.arange(values.shape[1]) < batch[f"{path}_length"][:, None])
        for mask in masks:
            if mask.shape == values.shape[: mask.ndim]:
                values[~mask] = np.nan
        masked[path] = values
    return motion.to_rows(masked, vectors)


@contextlib.contextmanager
def _preserve_random_state() -> Iterator[None]:
    """A generator that draws from the global streams then gives training what it would have."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
