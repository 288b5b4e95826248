"""The entry points: training, evaluating, and predicting for a whole data set."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.checkpoints import find_checkpoint, restore_model
from tensor2robot.errors import ConfigError, check_choice
from tensor2robot.models import AbstractT2RModel
from tensor2robot.training import meaning
from tensor2robot.training.default import engine as default_engine
from tensor2robot.training.inputs import explain_input_errors, read_batches
from tensor2robot.training.job import (
    TrainingJob,
    TrainingResult,
    check_generator,
    require_estimator,
)

Predictions = dict[str, np.ndarray]


@gin.configurable
def train_eval_model(
    t2r_model: AbstractT2RModel | None = None,
    input_generator_train: Any = None,
    input_generator_eval: Any = None,
    max_train_steps: int = 1000,
    model_dir: PathLike | None = None,
    *,
    eval_steps: int | None = None,
    eval_throttle_secs: float | None = 600,
    eval_every_steps: int | None = None,
    use_continuous_eval: bool = True,
    eval_timeout_secs: float | None = None,
    create_exporters_fn: Callable[..., Sequence[Any]] | None = None,
    train_hook_builders: Sequence[Any] | None = None,
    chief_train_hook_builders: Sequence[Any] | None = None,
    eval_hook_builders: Sequence[Any] | None = None,
    save_checkpoints_steps: int | None = None,
    save_checkpoints_secs: float | None = 300,
    keep_checkpoint_max: int | None = 5,
    save_summary_steps: int | None = None,
    model_summaries: bool = True,
    progress_bar: bool = True,
    seed: int | None = None,
    engine: str = "default",
    strategy: Any = None,
    jit_compile: bool | None = None,
    steps_per_call: int | None = None,
    mixed_precision: str | None = None,
    run_config: Any = None,
    profile_steps: Sequence[int] | None = None,
) -> TrainingResult:
    """Trains a model, evaluates it, or both. A run resumes from what `model_dir` holds.

    >>> from tensor2robot.testing import MockInputGenerator, MockT2RModel
    >>> data = MockInputGenerator()
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     result = train_eval_model(MockT2RModel(), data, data, 2, folder, progress_bar=False)
    >>> result.step, list(result.metrics["eval"])
    (2, ['loss', 'accuracy'])

    Args:
      t2r_model: The model. After training it holds the last step's weights.
      input_generator_train: None: only evaluate the checkpoints that another job writes.
      input_generator_eval: A generator, or a dict of them by name.
      max_train_steps: The step to stop at, counted from the start of the run and not of this call.
      model_dir: For checkpoints, summaries, evaluations and exports. None: a new temporary folder.
      eval_steps: The most batches to evaluate of each set. None: one exact pass.
      eval_throttle_secs: Seconds of training between evaluations. There is one at the end too.
      eval_every_steps: Evaluate at multiples of this step, in place of by time.
      use_continuous_eval: Whether a job that only evaluates follows new checkpoints until
        `max_train_steps`, or evaluates the newest and returns.
      eval_timeout_secs: How long such a job waits for a new checkpoint. None: for ever.
      create_exporters_fn: Takes the model and returns exporters: `create_default_exporters`.
      train_hook_builders: `Hook`s or `HookBuilder`s, for every worker that trains.
      chief_train_hook_builders: Hooks for the chief worker alone.
      eval_hook_builders: Hooks for the job that evaluates.
      save_checkpoints_steps: Save at multiples of this step, in place of by time.
      save_checkpoints_secs: Seconds between checkpoints. The first and last steps have one too, as
        does every step that is evaluated.
      keep_checkpoint_max: How many checkpoints to keep. None: all.
      save_summary_steps: Write summaries at multiples of this step. None: the loss every second,
        and the model's own summaries every minute and at the end.
      model_summaries: Whether to write the model's own summaries, which cost a second trace.
      progress_bar: Whether to show progress on stderr.
      seed: Decides the initial weights of a model not yet built, the order of the data, and every
        random draw. None: the seed of the run being resumed, or else a new one.
      engine: "default", or "estimator" on TensorFlow 2.15.
      strategy: "mirrored", "multi_worker", "tpu" or a `tf.distribute.Strategy`. None: several
        workers if `TF_CONFIG` names them, else one device.
      jit_compile: Whether to compile the step with XLA. None: as the model prefers.
      steps_per_call: The most steps in one compiled call. None: by the measured time of a step.
      mixed_precision: "mixed_bfloat16" has layers compute in bfloat16 on float32 weights.
      run_config: The Estimator engine's `RunConfig`.
      profile_steps: Such as (10, 20), to write a TensorBoard profile of the steps between those.

    Returns:
      The folder, its last step and the last evaluation.

    Raises:
      ConfigError: If an argument is not usable.
      CheckpointError: If the folder was trained with other settings, is in use, or is not writable.
      DataError: If the data cannot be read or does not match the specs.
      NonFiniteError: If a loss or a gradient is NaN or infinite.
    """
    arguments = dict(locals())
    arguments["model_dir"] = _choose_folder(model_dir, input_generator_train)
    job = TrainingJob(**arguments)
    if engine == "estimator":
        from tensor2robot.training.estimator.engine import run_job

        return run_job(job)
    return default_engine.run_job(job)


def _choose_folder(model_dir: PathLike | None, input_generator_train: Any) -> str:
    if model_dir:
        return fs.normalize(model_dir)
    if input_generator_train is None:
        return ""
    # Only named here: a job that is refused leaves no folder behind.
    return os.path.join(tempfile.gettempdir(), f"t2r-{os.urandom(6).hex()}")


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
    """
    if check_choice("engine", engine, ("default", "estimator")) == "estimator":
        require_estimator()
    check_generator("predict_from_model.input_generator_predict", input_generator_predict)
    checkpoint, generator = find_checkpoint(model_dir), input_generator_predict
    restore_model(t2r_model, checkpoint)
    meaning.connect(t2r_model, generator, "infer")
    generator.prepare(os.path.dirname(checkpoint.path), False)
    meaning.check_description(t2r_model, generator, "input_generator_predict")
    if engine == "estimator":
        from tensor2robot.training.estimator.engine import predict

        batches = predict(t2r_model, generator, checkpoint)
    else:
        with explain_input_errors(generator):
            dataset = generator.create_dataset_input_fn("infer")({"seed": 0})
        batches = _predict(t2r_model, dataset, generator)
    return (
        (row for batch in batches for row in _split_examples(batch))
        if yield_single_examples
        else batches
    )


def _predict(model: AbstractT2RModel, dataset: Any, generator: Any) -> Iterator[Predictions]:
    @tf.function(input_signature=[dataset.element_spec[0]], autograph=False)
    def predict(features: Any) -> Any:
        with randomness.seed_scope(0):
            return model.preprocessor.postprocess(model.predict_fn(features))

    for features, _ in read_batches(dataset, generator):
        yield {key: value.numpy() for key, value in predict(features).items()}


def _split_examples(batch: Predictions) -> Iterator[Predictions]:
    sizes = {key: np.shape(value)[:1] for key, value in batch.items()}
    if len(set(sizes.values())) != 1 or () in sizes.values():
        raise ConfigError(
            f"Cannot split predictions into examples: their first axes are {sizes}. "
            "Pass yield_single_examples=False."
        )
    for values in zip(*batch.values(), strict=True):
        yield dict(zip(batch, values, strict=True))
