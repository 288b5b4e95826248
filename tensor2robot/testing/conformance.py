"""Takes a model through everything that the rest of the package will ask of it."""

import math
import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot._internal.fs import PathLike
from tensor2robot.checkpoints import list_checkpoints, restore_model
from tensor2robot.checkpoints.files import read_checkpoint
from tensor2robot.checkpoints.model_state import read_values
from tensor2robot.data import DefaultRandomInputGenerator
from tensor2robot.errors import ConfigError
from tensor2robot.export import export_model, signatures
from tensor2robot.export.manifest import FEATURES, LABELS, STATE, under
from tensor2robot.models import AbstractT2RModel
from tensor2robot.predictors import load_predictor
from tensor2robot.specs.keys import NOVELTY_UNIT
from tensor2robot.training import train_eval_model

_STEPS = 2
_SIZE = 3  # Of every axis that a spec leaves open, but the batch's.


class RandomBatches(DefaultRandomInputGenerator):
    """Integers other than pixels are 0 or 1, which any class label or index may be."""

    def __init__(self, batch_size: int = 2) -> None:
        super().__init__(sequence_length=_SIZE, num_eval_batches=1, batch_size=batch_size)

    def _values(self, shape: list[int], dtype: tf.DType, seed: tf.Tensor) -> tf.Tensor:
        values = super()._values(shape, dtype, seed)
        return values % 2 if dtype in (tf.int32, tf.int64) else values

    def draw(self, shape: list[int], dtype: tf.DType, number: int) -> tf.Tensor:
        """One tensor of such values, which differs with `number`."""
        return self._values(shape, dtype, tf.constant([self.batch_size, number]))


def check_model(
    create_model: Callable[[], AbstractT2RModel],
    engine: str = "default",
    input_generator: Any = None,
    folder: PathLike | None = None,
    tolerance: float = 1e-4,
) -> None:
    """Raises `AssertionError` unless a model survives training, a checkpoint and an export.

    It trains for two steps and evaluates; restores the checkpoint into a second instance; exports
    that; and compares the loaded export's predictions, and its adapting if it adapts, with those of
    the instance that was trained. An error in any of these stages is raised as it is.

    Args:
      create_model: Returns a new model each time. A class with no required arguments will do.
      engine: "default" or "estimator". The latter also exports through the Estimator.
      input_generator: For training and evaluation. None: random values.
      folder: Keeps the run and the export. None: they are deleted.
      tolerance: Between predictions, both absolute and relative.
    """
    if isinstance(create_model, AbstractT2RModel):
        raise ConfigError(
            "check_model makes two instances: expected a class or a function, found a model. "
            f"Pass lambda: {type(create_model).__name__}(...)"
        )
    with tempfile.TemporaryDirectory() as temporary:
        model_dir, export_dir = (os.path.join(folder or temporary, n) for n in ("run", "export"))
        if list_checkpoints(model_dir):
            raise ConfigError(f"{model_dir} holds a run already. Give check_model a new folder.")
        trained = create_model()
        _train(trained, input_generator or RandomBatches(), model_dir, engine)
        restored = create_model()
        restore_model(restored, model_dir, averaged=False)
        expected, found = (read_values(model.named_variables) for model in (trained, restored))
        _compare(expected, found, 0, "A new instance, restored from the checkpoint,")
        if engine == "estimator":
            from tensor2robot.training import estimator

            version = estimator.export_saved_model(restored, model_dir, export_dir)
        else:
            version = export_model(restored, model_dir, export_dir)
        restore_model(trained, model_dir)  # An export has the averaged weights, if there are any.
        with load_predictor(version) as predictor:
            _check_predictions(trained, predictor, tolerance)
            if hasattr(trained, "adapt_fn"):
                _check_adapting(trained, predictor, tolerance)


def _train(model: AbstractT2RModel, generator: Any, model_dir: str, engine: str) -> None:
    options = {"eval_steps": 1, "progress_bar": False, "jit_compile": False, "seed": 0}
    result = train_eval_model(
        model, generator, generator, _STEPS, model_dir, engine=engine, **options
    )
    if not math.isfinite(loss := result.metrics["eval"]["loss"]):
        raise AssertionError(f"The evaluation's loss is {loss}")
    checkpoints = list_checkpoints(model_dir)
    first, last = (read_checkpoint(checkpoints[index]).variables for index in (0, -1))
    if all(np.array_equal(first[path], last[path]) for path in model.named_trainable_variables):
        raise AssertionError(f"{_STEPS} training steps changed no trainable variable")


def _check_predictions(model: AbstractT2RModel, predictor: Any, tolerance: float) -> None:
    serving = signatures.serving_signature(model)
    inputs = _random_inputs(model, serving.inputs, 2)
    expected = serving.function(_tensors(inputs))
    _compare(expected, predictor.predict(inputs), tolerance, "The export's prediction")


def _check_adapting(model: AbstractT2RModel, predictor: Any, tolerance: float) -> None:
    adapt = signatures.adapt_signature(model)
    demonstrated = _random_inputs(model, adapt.inputs, _SIZE)
    state = {k: v for k, v in adapt.function(_tensors(demonstrated)).items() if k.startswith(STATE)}
    act = signatures.act_signature(model, state)
    asked = _random_inputs(model, {k: v for k, v in act.inputs.items() if k not in state}, 2)
    features, labels = (under(prefix, demonstrated) for prefix in (FEATURES, LABELS))
    task = predictor.adapt(features, labels or None)
    found = task.predict(under(FEATURES, asked))
    if (unit := STATE + NOVELTY_UNIT) in state:  # The predictor measures that itself.
        state[unit] = tf.constant(task.snapshot.state[unit])
    expected = act.function(_tensors(asked) | state)
    _compare(expected, found, tolerance, "The export's prediction after adapting")


def _random_inputs(
    model: AbstractT2RModel, specs: Mapping[str, tf.TensorSpec], batch_size: int
) -> dict[str, np.ndarray]:
    inputs, sentences = {}, signatures.manifest_of(model, 0).sentences
    for number, (key, spec) in enumerate(specs.items()):
        if key.removeprefix(FEATURES) in sentences:  # A signature takes its vector.
            spec = tf.TensorSpec(spec.shape[:-1], tf.string)
        shape = [batch_size, *(_SIZE if size is None else size for size in spec.shape[1:])]
        values = RandomBatches(batch_size).draw(shape, spec.dtype, number)
        is_length = key.endswith("_length") and key.removesuffix("_length") in specs
        inputs[key] = (tf.ones_like(values) * _SIZE if is_length else values).numpy()
    return inputs


def _tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, tf.Tensor]:
    return {key: tf.constant(value) for key, value in arrays.items()}


def _compare(
    expected: Mapping[str, Any], found: Mapping[str, Any], tolerance: float, what: str
) -> None:
    if expected.keys() != found.keys():
        raise AssertionError(f"{what} has the keys {sorted(found)}, not {sorted(expected)}")
    for key in expected:
        ours, theirs = np.asarray(expected[key]), np.asarray(found[key])
        message = (
            f"{what} differs from the trained model's in {key!r}. Is there a random draw outside "
            "training, or state that is in no variable of the model?"
        )
        if ours.dtype.kind == "f":
            np.testing.assert_allclose(theirs, ours, tolerance, tolerance, err_msg=message)
        else:
            np.testing.assert_array_equal(theirs, ours, err_msg=message)
