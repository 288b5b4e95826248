"""`train_eval_model` and `predict_from_model` on an Estimator."""

import concurrent.futures
import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot._internal import fs
from tensor2robot._internal.run_folder import DEFAULT_EVAL_NAME
from tensor2robot.checkpoints import Checkpoint, model_state
from tensor2robot.checkpoints.bundle import Contents
from tensor2robot.errors import ConfigError
from tensor2robot.models import AbstractT2RModel, TPUT2RModelWrapper
from tensor2robot.models.tpu_model_wrapper import check_bfloat16, precision
from tensor2robot.training import failures
from tensor2robot.training.estimator import options, train_op
from tensor2robot.training.estimator.conductor import Conductor
from tensor2robot.training.estimator.estimators import checked_config, is_tpu_config, tpu_estimator
from tensor2robot.training.estimator.graphs import without_deprecation_notes
from tensor2robot.training.estimator.inputs import prepared_input_fn
from tensor2robot.training.estimator.model_fn import EXACT_LOSS, ModelFn
from tensor2robot.training.evaluator import Evaluator, Stop
from tensor2robot.training.job import TrainingJob, TrainingResult
from tensor2robot.training.run import Run
from tensor2robot.training.summaries import summary_writer
from tensor2robot.training.trainer import Trainer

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
        options.check_session_hooks([*this_run.engine_hooks, *eval_hooks.session_hooks])
        if job.mixed_precision:
            check_bfloat16(this_run.model, "mixed_precision")
        engine = _Engine(this_run, config, eval_hooks.session_hooks)
        if this_run.is_training:
            trainer = _Trainer(this_run, engine)
            outermost.enter_context(trainer.signals)
            trainer.train()
        else:
            for checkpoint in this_run.follow_checkpoints():
                engine.evaluate(checkpoint)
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


class _Engine(Evaluator):
    """A run's Estimator."""

    def __init__(self, run: Run, config: Any, eval_hooks: list[Any]) -> None:
        super().__init__(run)
        job = run.job
        self._eval_hooks, self.is_tpu = eval_hooks, is_tpu_config(config)
        golden = any(hook.wants_summaries for hook in run.hooks)
        if golden and self.is_tpu:
            raise ConfigError(
                "A TPUEstimator gives hooks no summaries. Record golden values on an Estimator."
            )
        self.model_fn = ModelFn(
            run.model, job.jit_compile, job.model_summaries or golden, golden=golden
        )
        # The trainer saves and reports in the Estimator's place, at the very steps asked for.
        host_call_steps = job.save_summary_steps or _HOST_CALL_STEPS
        config = config.replace(
            tf_random_seed=run.seed,
            save_checkpoints_secs=None,
            save_checkpoints_steps=None,
            save_summary_steps=host_call_steps if self.is_tpu else 0,
            log_step_count_steps=None,
        )
        batch_size = getattr(job.input_generator_train, "batch_size", None)
        use_tpu = run.is_training and bool(config.master)
        self.estimator = _estimator(
            self.model_fn, config, use_tpu=use_tpu, train_batch_size=batch_size
        )
        self.on_tpu = self.is_tpu and use_tpu

    def _one_pass(self, name: str, checkpoint: Checkpoint, stop: Stop) -> dict[str, float]:
        run, generator = self._run, self._run.job.eval_generators[name]
        counter = _BatchCounter()
        folder, prefix = os.path.split(checkpoint.path)
        with _input_explained(generator), fs.without_wildcards(folder) as folder:
            results = self.estimator.evaluate(
                prepared_input_fn(run.model, generator),
                steps=run.job.eval_steps,
                hooks=[*self._eval_hooks, counter],
                checkpoint_path=os.path.join(folder, prefix),
                name=None if name == DEFAULT_EVAL_NAME else name,
            )
        results["loss"] = results.pop(EXACT_LOSS)
        del results["global_step"]
        numbers = {k: float(v) for k, v in results.items() if isinstance(v, np.number)}
        return numbers if counter.batches else {}


class _Trainer(Trainer):
    def __init__(self, run: Run, engine: _Engine) -> None:
        super().__init__(run, engine)
        self._engine = engine
        self._conductor: Conductor | None = None

    def _take_steps(self) -> None:
        run, engine, generator = self.run, self._engine, self.run.job.input_generator_train
        self._conductor = conductor = Conductor(self, engine.model_fn, engine.on_tpu)
        # On a TPU, a host call writes the summaries.
        writer = contextlib.nullcontext() if engine.is_tpu else summary_writer(run.model_dir)
        try:
            with writer as self.writer, _input_explained(generator):
                engine.estimator.train(
                    prepared_input_fn(run.model, generator),
                    hooks=[*run.engine_hooks, conductor],
                    max_steps=run.job.max_train_steps,
                )
        except tf.errors.OpError as error:
            if train_op.NOT_FINITE in str(error):
                keys = str(error).split(train_op.BAD_INPUTS)[1].split(".]")[0].split()
                what = "The loss or a gradient is not finite"
                raise failures.refused_step(
                    what, conductor.step + 1, keys, run.checkpoint
                ) from error
            kinds = (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError)
            if not (isinstance(error, kinds) and engine.model_fn.uses_xla and "XLA" in str(error)):
                raise
            failures.give_up_xla(error, run.job.jit_compile)
            engine.model_fn.jit_compile = False
            return self._take_steps()
        if not conductor.has_stopped:
            raise failures.out_of_batches(generator, run.step, run.job.max_train_steps)

    def _contents(self) -> Contents | None:
        model = self.run.model
        if self._conductor is None:
            metadata = {**self.run.metadata(), "trainable": list(model.named_trainable_variables)}
            return Contents(0, model_state.read_values(model.named_variables), metadata=metadata)
        contents = self._conductor.state()
        if contents is not None:  # Hooks and the caller see the model's eager variables.
            model_state.assign_values(model.named_variables, contents.variables)
        return contents

    def _more_scalars(self) -> dict[str, float]:
        rate = self._conductor.learning_rate() if self._conductor else None
        return {} if rate is None else {"learning_rate": rate}

    def _write_model_summaries(self, is_due: bool) -> dict[str, Any] | None:
        fetched = (
            self._conductor.fetched if self._conductor else {}
        )  # It was asked before the step.
        with self.writer.as_default(step=self.run.step):
            for summary in fetched.get("written", ()):
                tf.summary.experimental.write_raw_pb(summary)
        return fetched.get("values")


class _BatchCounter(tf.compat.v1.train.SessionRunHook):
    batches = 0

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self.batches += 1
