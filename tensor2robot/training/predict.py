"""A checkpoint's predictions for a whole data set."""

import importlib
import os
from collections.abc import Iterator
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot._internal.fs import PathLike
from tensor2robot.checkpoints import find_checkpoint, restore_model
from tensor2robot.errors import ConfigError, check_choice
from tensor2robot.models import AbstractT2RModel
from tensor2robot.training.failures import batches_of, explained
from tensor2robot.training.job import check_generator
from tensor2robot.training.train_eval import require_estimator

Predictions = dict[str, np.ndarray]


@gin.configurable
def predict_from_model(
    t2r_model: AbstractT2RModel,
    input_generator_predict: Any,
    model_dir: PathLike,
    yield_single_examples: bool = True,
    engine: str = "default",
) -> Iterator[Predictions]:
    """Returns what an export would, for one ordered pass over a generator's data.

    Args:
      t2r_model: The checkpoint is restored into it, with averaged weights if it has them.
      input_generator_predict: It is read in the mode "infer".
      model_dir: A run's folder, or one checkpoint.
      yield_single_examples: Whether each dict holds one example, or a batch.
      engine: "default" or "estimator".

    Raises:
      CheckpointError: If the checkpoint is missing, damaged, or from other settings.
      DataError: If the data cannot be read or does not match the specs.
    """
    if check_choice("engine", engine, ("default", "estimator")) == "estimator":
        require_estimator()
    check_generator("predict_from_model.input_generator_predict", input_generator_predict)
    checkpoint, generator = find_checkpoint(model_dir), input_generator_predict
    restore_model(t2r_model, checkpoint)
    generator.set_specification_from_model(t2r_model, "infer")
    generator.prepare(os.path.dirname(checkpoint.path), False)
    if engine == "estimator":
        estimator = importlib.import_module("tensor2robot.training.estimator")
        batches = estimator.predict(t2r_model, generator, checkpoint)
    else:
        with explained(generator):
            dataset = generator.create_dataset_input_fn("infer")({"seed": 0})
        batches = _predict(t2r_model, dataset, generator)
    return (row for batch in batches for row in _rows(batch)) if yield_single_examples else batches


def _predict(model: AbstractT2RModel, dataset: Any, generator: Any) -> Iterator[Predictions]:
    @tf.function(input_signature=[dataset.element_spec[0]], autograph=False)
    def predict(features: Any) -> Any:
        with randomness.seed_scope(0):
            return model.preprocessor.postprocess(model.predict_fn(features))

    for features, _ in batches_of(dataset, generator):
        yield {key: value.numpy() for key, value in predict(features).items()}


def _rows(batch: Predictions) -> Iterator[Predictions]:
    sizes = {key: np.shape(value)[:1] for key, value in batch.items()}
    if len(set(sizes.values())) != 1 or () in sizes.values():
        raise ConfigError(
            f"Cannot split predictions into examples: their first axes are {sizes}. "
            "Pass yield_single_examples=False."
        )
    for values in zip(*batch.values(), strict=True):
        yield dict(zip(batch, values, strict=True))
