"""`train_eval_model` and `predict_from_model` on an Estimator."""

import concurrent.futures
import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot.checkpoints import Checkpoint, model_state
from tensor2robot.checkpoints.bundle import Contents
from tensor2robot.errors import CheckpointError, ConfigError, DataError, NonFiniteError, T2RError
from tensor2robot.models import AbstractT2RModel, TPUT2RModelWrapper
from tensor2robot.models.tpu_model_wrapper import check_bfloat16, precision
from tensor2robot.training import failures
from tensor2robot.training.estimator import options, train_op
from tensor2robot.training.estimator.conductor import Conductor, save
from tensor2robot.training.estimator.estimators import checked_config, is_tpu_config, tpu_estimator
from tensor2robot.training.estimator.graphs import without_deprecation_notes
from tensor2robot.training.estimator.inputs import prepared_input_fn
from tensor2robot.training.estimator.model_fn import EXACT_LOSS, ModelFn
from tensor2robot.training.job import DEFAULT_EVAL_NAME, TrainingJob, TrainingResult
from tensor2robot.training.run import Run
from tensor2robot.training.signals import DeferredSignals
from tensor2robot.training.summaries import summary_writer

_log = logging.getLogger("tensor2robot")
_HOST_CALL_STEPS = 100


def run(job: TrainingJob) -> TrainingResult:
    """Does a job on an Estimator, or on a TPUEstimator if the model or the config is for one."""
    with contextlib.ExitStack() as cleanup:
        # The signal acts last of all, when the hooks have ended and the files are closed.
        outermost = cleanup.enter_context(contextlib.ExitStack())
        cleanup.enter_context(without_deprecation_notes())
        cleanup.enter_context(precision(job.mixed_precision))
        job, config = options.merged(job)
        eval_hooks = options.EvalHooks(job.eval_hook_builders)
        this_run = Run(dataclasses.replace(job, eval_hook_builders=[eval_hooks]))
        cleanup.enter_context(this_run.opened())
        engine = _Engine(this_run, config, eval_hooks.session_hooks)
        if this_run.is_training:
            engine.train(outermost.enter_context(DeferredSignals()))
        else:
            for _ in this_run.follow_checkpoints():
                engine.evaluate()
    return this_run.result()


def predict(
    model: AbstractT2RModel, generator: Any, checkpoint: Checkpoint
) -> Iterator[dict[str, np.ndarray]]:
    """Yields `Estimator.predict`'s batches."""
    is_tpu = isinstance(model, TPUT2RModelWrapper)
    with without_deprecation_notes():
        config = checked_config(None, os.path.dirname(checkpoint.path) or ".", is_tpu)
        estimator = _estimator(ModelFn(model), config, use_tpu=False)
    batches = estimator.predict(
        prepared_input_fn(model, generator),
        checkpoint_path=checkpoint.path,
        yield_single_examples=False,
    )
    # That generator leaves its thread in graph mode between batches, so it gets one of its own.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        try:
            while True:
                with _input_explained(generator), without_deprecation_notes():
                    batch = thread.submit(next, batches, None).result()
                if batch is None:
                    return
                yield batch
        finally:
            thread.submit(batches.close)


def _estimator(model_fn: ModelFn, config: Any, **tpu_options: Any) -> Any:
    if is_tpu_config(config):
        return tpu_estimator(model_fn, config, **tpu_options)
    return tf.estimator.Estimator(model_fn, config=config, params={})


@contextlib.contextmanager
def _input_explained(generator: Any) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:  # TensorFlow's message quotes a record's raw bytes.
        raise failures.input_error(generator, error) from error
    except tf.errors.OpError as error:
        if "IteratorGetNext" not in error.message and "MakeIterator" not in error.message:
            raise
        # A session adds the stack of the node's making, after the message that says what failed.
        message = error.message.split("\n\nOriginal stack trace")[0]
        raise failures.input_error(generator, type(error)(None, None, message)) from error


class _Engine:
    def __init__(self, run: Run, config: Any, eval_hooks: list[Any]) -> None:
        job = run.job
        options.check_session_hooks([*run.engine_hooks, *eval_hooks])
        if job.mixed_precision:
            check_bfloat16(run.model, "mixed_precision")
        self._run, self._eval_hooks, self._is_tpu = run, eval_hooks, is_tpu_config(config)
        golden = any(hook.wants_summaries for hook in run.hooks)
        if golden and self._is_tpu:
            raise ConfigError(
                "A TPUEstimator gives hooks no summaries. Record golden values on an Estimator."
            )
        self._model_fn = ModelFn(
            run.model, job.jit_compile, job.model_summaries or golden, golden=golden
        )
        # The conductor saves and reports in the Estimator's place, at the very steps asked for.
        host_call_steps = job.save_summary_steps or _HOST_CALL_STEPS
        config = config.replace(
            tf_random_seed=run.seed,
            save_checkpoints_secs=None,
            save_checkpoints_steps=None,
            save_summary_steps=host_call_steps if self._is_tpu else 0,
            log_step_count_steps=None,
        )
        generator = job.input_generator_train
        batch_size = getattr(generator, "batch_size", None)
        use_tpu = run.is_training and bool(config.master)
        self._estimator = _estimator(
            self._model_fn, config, use_tpu=use_tpu, train_batch_size=batch_size
        )
        self._on_tpu = self._is_tpu and use_tpu
        self._evaluated_step: int | None = None

    def train(self, signals: DeferredSignals) -> None:
        run, job = self._run, self._run.job
        for (
            generator
        ) in job.eval_generators.values():  # A bad pattern should not wait for training.
            generator.set_specification_from_model(run.model, "eval")
            with failures.explained(generator):
                generator.create_dataset_input_fn("eval")({"seed": 0})
        if run.checkpoint is not None:  # What a killed run may have left undone.
            run.after_checkpoint(run.checkpoint)
            if run.step and job.eval_every_steps and run.step % job.eval_every_steps == 0:
                self.evaluate()
        if run.step < job.max_train_steps:
            self._train(signals)
        else:
            _log.info("Nothing to train: max_train_steps is %d", job.max_train_steps)
        if run.checkpoint is None:
            weights = model_state.read_values(run.model.named_variables)
            metadata = {**run.metadata(), "trainable": list(run.model.named_trainable_variables)}
            run.after_checkpoint(save(run, Contents(0, weights, metadata=metadata)))
        if signals.received is None:
            self.evaluate()
        elif run.checkpoint is not None:
            _log.info("Stopped at %s. Run again to resume.", run.checkpoint.path)

    def _train(self, signals: DeferredSignals) -> None:
        run, generator = self._run, self._run.job.input_generator_train
        with contextlib.ExitStack() as cleanup:
            writer = None if self._is_tpu else cleanup.enter_context(summary_writer(run.model_dir))
            conductor = Conductor(run, self._model_fn, self.evaluate, signals, writer, self._on_tpu)
            try:
                with _input_explained(generator):
                    self._estimator.train(
                        prepared_input_fn(run.model, generator),
                        hooks=[*run.engine_hooks, conductor],
                        max_steps=run.job.max_train_steps,
                    )
            except Exception as error:
                if self._can_do_without_xla(error):
                    cleanup.close()
                    return self._train(signals)
                self._raise_explained(error, conductor)
        if not conductor.has_stopped:
            raise DataError(
                f"{type(generator).__name__} ran out of batches after step {run.step} of "
                f"{run.job.max_train_steps}. Its training data set must repeat for ever."
            )

    def _can_do_without_xla(self, error: Exception) -> bool:
        kinds = (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError)
        if not (isinstance(error, kinds) and self._model_fn.uses_xla and "XLA" in str(error)):
            return False
        failures.give_up_xla(error, self._run.job.jit_compile)
        self._model_fn.jit_compile = False
        return True

    def _raise_explained(self, error: Exception, conductor: Conductor) -> None:
        """Keeps the steps so far if the data or a hook is at fault, and not the weights."""
        run, state = self._run, conductor.last_state
        keys: list[str] = []
        if is_refused := isinstance(error, tf.errors.OpError) and train_op.NOT_FINITE in str(error):
            keys = str(error).split(train_op.BAD_INPUTS)[1].split(".]")[0].split()
        is_suspect = isinstance(error, NonFiniteError | CheckpointError | tf.errors.OpError)
        is_new = state is not None and run.checkpoint and state.step > run.checkpoint.step
        if state is not None and is_new and (keys or not is_suspect):
            with contextlib.suppress(T2RError):
                _log.info("Saved %s before stopping.", save(run, state).path)
        if not is_refused:
            raise error
        advice = (
            f"Its batch has NaN or infinity in {', '.join(keys)}: mend the data or the "
            "preprocessor."
            if keys
            else "Its batch is finite: lower the learning rate, clip gradients with the "
            "optimizer's global_clipnorm, or look for a log or a division in the loss."
        )
        raise NonFiniteError(
            f"The loss or a gradient is not finite at step {conductor.step + 1}, so that step was "
            f"not taken. {advice}"
        ) from error

    def evaluate(self) -> None:
        """Evaluates the run's last checkpoint on every set, unless that has been done."""
        run, checkpoint = self._run, self._run.checkpoint
        if run.job.eval_generators and checkpoint and checkpoint.step != self._evaluated_step:
            metrics = {name: self._one_pass(name, checkpoint) for name in run.job.eval_generators}
            self._evaluated_step = checkpoint.step
            run.after_evaluation(checkpoint, metrics)

    def _one_pass(self, name: str, checkpoint: Checkpoint) -> dict[str, float]:
        run, generator = self._run, self._run.job.eval_generators[name]
        counter = _BatchCounter()
        with _input_explained(generator):
            results = self._estimator.evaluate(
                prepared_input_fn(run.model, generator),
                steps=run.job.eval_steps,
                hooks=[*self._eval_hooks, counter],
                checkpoint_path=checkpoint.path,
                name=None if name == DEFAULT_EVAL_NAME else name,
            )
        if not counter.batches:
            raise DataError(f"The evaluation set {name!r} ({type(generator).__name__}) is empty")
        results["loss"] = results.pop(EXACT_LOSS)
        del results["global_step"]
        keys = sorted(results, key=lambda key: (key != "loss", key))
        return {key: float(results[key]) for key in keys if isinstance(results[key], np.number)}


class _BatchCounter(tf.compat.v1.train.SessionRunHook):
    batches = 0

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self.batches += 1
