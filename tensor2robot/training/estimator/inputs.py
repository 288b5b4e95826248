"""An input generator as an Estimator's `input_fn`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tensor2robot._internal import fs
from tensor2robot.checkpoints import latest_checkpoint, model_state
from tensor2robot.checkpoints.bundle import read_checkpoint
from tensor2robot.models import AbstractT2RModel
from tensor2robot.training import inputs
from tensor2robot.training.estimator.graphs import eagerly
from tensor2robot.training.evaluator import SEED
from tensor2robot.training.failures import explained
from tensor2robot.training.train_eval import require_estimator

InputFn = Callable[..., tf.data.Dataset]


def prepared_input_fn(model: AbstractT2RModel, generator: Any) -> InputFn:
    """An `input_fn` for a generator and a preprocessor that are ready."""

    def input_fn(mode: str, params: Any, config: Any) -> tf.data.Dataset:
        request = {"seed": SEED, **params}
        if mode == "train":
            newest = latest_checkpoint(config.model_dir)
            request["seed"] = config.tf_random_seed or 0
            request["start_step"] = newest.step if newest else 0
        if "context" in params:  # Each host of a TPU calls this, and must draw other batches.
            request["seed"] += params["context"].current_input_fn_deployment()[1] << 32
            request["drop_remainder"] = mode != "infer"
        generator.set_specification_from_model(model, mode)
        with explained(generator):
            return generator.create_dataset_input_fn(mode)(request)

    return input_fn


def restore_preprocessor(model: AbstractT2RModel, model_dir: str) -> None:
    """Gives a model what a folder's newest checkpoint knows of the training data."""
    if newest := latest_checkpoint(model_dir):
        contents = read_checkpoint(newest)
        model_state.restore_description(model, contents)
        if model.preprocessor.needs_fit:
            model_state.restore_preprocessor(model, contents)


def create_input_fn(t2r_model: AbstractT2RModel, input_generator: Any) -> InputFn:
    """Returns an `input_fn` of preprocessed batches, for `train`, `evaluate` and `predict` alike.

    `params["batch_size"]`, which a TPUEstimator sets, overrides the generator's. In training it
    fits the preprocessor if that is needed, draws by the config's `tf_random_seed`, and goes on
    from the batch after the newest checkpoint's.

    Args:
      t2r_model: Gives the specs and the preprocessor.
      input_generator: Gives the batches.

    Raises:
      MissingExtraError: If this TensorFlow has no Estimator.
    """
    require_estimator()
    prepared = prepared_input_fn(t2r_model, input_generator)

    def input_fn(mode: str, params: Any, config: Any) -> tf.data.Dataset:
        is_training, preprocessor = mode == "train", t2r_model.preprocessor
        with eagerly(), explained(input_generator):
            restore_preprocessor(t2r_model, config.model_dir)
            input_generator.set_specification_from_model(t2r_model, mode)
            if is_training:
                fs.make_dirs(config.model_dir)
            input_generator.prepare(config.model_dir, is_training and config.is_chief)
            if is_training:
                inputs.adopt_description(t2r_model, input_generator)
                if preprocessor.needs_fit:
                    preprocessor.fit(input_generator.fit_batches())
                seed = config.tf_random_seed or 0
                inputs.widen_label_ranges(
                    t2r_model, input_generator, inputs.MAX_OTHER_BATCHES, seed
                )
            else:
                inputs.check_description(t2r_model, input_generator, "The input generator")
        return prepared(mode, params, config)

    return input_fn
