"""`train_eval_model` and `predict_from_model` on an Estimator."""

import concurrent.futures
import contextlib
import dataclasses
import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot._internal import compat, fs
from tensor2robot._internal.run_folder import DEFAULT_EVAL_NAME
from tensor2robot.checkpoints import Checkpoint, model_state
from tensor2robot.checkpoints.files import Contents
from tensor2robot.errors import ConfigError
from tensor2robot.models import AbstractT2RModel, TPUT2RModelWrapper
from tensor2robot.models.tpu_model_wrapper import precision
from tensor2robot.training.devices import report_devices
from tensor2robot.training.estimator.estimators import (
    check_config,
    is_tpu_config,
    tpu_estimator,
    wrap_generator,
)
from tensor2robot.training.estimator.model_fn import BAD_INPUTS, EXACT_LOSS, NOT_FINITE, ModelFn
from tensor2robot.training.hooks import Every
from tensor2robot.training.inputs import explain_end_of_data, explain_input_error
from tensor2robot.training.job import TrainingJob, TrainingResult
from tensor2robot.training.model_dir import summary_writer
from tensor2robot.training.run import Evaluator, Run, Stop
from tensor2robot.training.trainer import Trainer, explain_refused_step, give_up_xla

_REPORT_SECS = 0.25
# The settings that both have: a RunConfig's name and default, and the trainer's name.
_SHARED = (
    ("save_checkpoints_steps", None, "save_checkpoints_steps"),
    ("save_checkpoints_secs", 600, "save_checkpoints_secs"),
    ("keep_checkpoint_max", 5, "keep_checkpoint_max"),
    ("save_summary_steps", 100, "save_summary_steps"),
    ("tf_random_seed", None, "seed"),
)
_HOST_CALL_STEPS = 100


class _StepHook(tf.compat.v1.train.SessionRunHook):
    """Reports steps in groups, and reads the session for the trainer.

    Attributes:
      step: The last step that was taken.
      has_stopped: Whether training ended because that was asked, and not for want of data.
      fetched: What the last step gave.
    """

    def __init__(self, trainer: Trainer, model_fn: ModelFn, on_tpu: bool) -> None:
        self._trainer, self._run = trainer, trainer.run
        self._model_fn, self._on_tpu = model_fn, on_tpu
        self._watched = [Every(hook.every_steps) for hook in self._run.hooks]
        self._reports = Every(self._run.job.steps_per_call, _REPORT_SECS)
        self._losses: list[float] = []
        self.step, self.has_stopped = self._run.step, False
        self.fetched: dict[str, Any] = {}
        self._session: Any = None
        self._last_state: Contents | None = None

    def state(self) -> Contents | None:
        """The session's state, or the one in which an error left it."""
        return self._train.state.read(self._session) if self._session else self._last_state

    def learning_rate(self) -> float | None:
        """The rate after the last step, if the optimizer shows it."""
        rate = self._train.learning_rate
        fed = {self._train.number: self.step}  # So that no further step is taken.
        return None if rate is None else float(self._session.run(rate, fed))

    def begin(self) -> None:
        assert self._model_fn.train is not None
        self._train, v1 = self._model_fn.train, tf.compat.v1
        # The Estimator's own, since on a TPU the step's loss cannot be fetched.
        self._loss = v1.get_collection(v1.GraphKeys.LOSSES)[-1]
        ops = [op for op in v1.get_collection(v1.GraphKeys.SUMMARIES) if op.op.name != "loss"]
        self._model_summaries = {"values": self._model_fn.summary_values or {}, "written": ops}

    def after_create_session(self, session: Any, coord: Any) -> None:
        self._session = session

        # No hook hears of an error, but the session stays open until these threads end.
        def keep_last_state() -> None:
            coord.wait_for_stop()
            if self._session is session:
                self._session = None
                self._last_state = self._train.state.read(session)

        thread = threading.Thread(target=keep_last_state, daemon=True)
        coord.register_thread(thread)
        thread.start()

    def before_run(self, run_context: Any) -> Any:
        step, fetches = self.step + 1, {"loss": self._loss}
        if self._run.checkpoint is None:
            with compat.outside_graph():
                self._trainer.save()
        if self._trainer.wants_model_summaries(step, step == self._run.job.max_train_steps):
            fetches |= self._model_summaries
        return tf.compat.v1.train.SessionRunArgs(fetches)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        trainer, self.fetched = self._trainer, run_values.results
        # A TPU takes `iterations_per_loop` steps at a time.
        self.step = (
            int(self._session.run(self._train.state.step)) if self._on_tpu else self.step + 1
        )
        self._losses.append(float(self.fetched["loss"]))
        is_due = self.step >= self._run.step + trainer.steps_until_due()
        stops = run_context.stop_requested or trainer.signals.received is not None
        if is_due or stops or "values" in self.fetched or self._reports.is_due(self.step):
            with compat.outside_graph():
                self._report(stops)
        if self.has_stopped:
            run_context.request_stop()

    def end(self, session: Any) -> None:
        with compat.outside_graph():
            if self._losses:
                self._report(stops=False)
            self._trainer.save()
        self._session = None

    def _report(self, stops: bool) -> None:
        losses, self._losses = self._losses, []
        if any(every.is_due(self.step) for every in self._watched):
            weights = self._session.run(dict(self._train.state.variables))
            model_state.assign_values(self._run.model.named_variables, weights)
        is_last = self._trainer.after_steps(self.step, float(np.mean(losses)), stops)
        self.has_stopped = is_last or self._run.wants_stop or bool(self._trainer.signals.received)
        self._reports.restart()


def _merge_run_config(job: TrainingJob) -> tuple[TrainingJob, Any]:
    """Returns the job, with what its RunConfig changes from the defaults, and that config."""
    is_tpu = isinstance(job.t2r_model, TPUT2RModelWrapper) or is_tpu_config(job.run_config)
    config = check_config(job.run_config, job.model_dir, is_tpu)
    has_cluster = config.cluster_spec and not is_tpu
    if job.strategy or has_cluster or config.train_distribute or config.eval_distribute:
        raise ConfigError(
            'engine="estimator" runs in one process, on one device or a TPU, but found a strategy '
            'or a cluster in TF_CONFIG. Use engine="default" for those.'
        )
    changes: dict[str, Any] = {
        ours: value if ours == "seed" else value or None
        for theirs, default, ours in _SHARED
        if (value := getattr(config, theirs)) != default
    }
    if not config.save_summary_steps:
        changes["model_summaries"] = False
    return dataclasses.replace(job, **changes), config


def run_job(job: TrainingJob) -> TrainingResult:
    """Does a job on an Estimator, or on a TPUEstimator if the model or the config is for one."""
    with contextlib.ExitStack() as cleanup:
        # The signal acts last of all, when the hooks have ended and the files are closed.
        outermost = cleanup.enter_context(contextlib.ExitStack())
        cleanup.enter_context(compat.silence_deprecations())
        cleanup.enter_context(precision(job.mixed_precision))
        job, config = _merge_run_config(job)
        this_run = Run(job)
        cleanup.enter_context(this_run.open())
        this_run.evaluator = engine = _Engine(this_run, config)
        if this_run.is_training:
            if not engine.on_tpu:
                report_devices(None)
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
    with compat.silence_deprecations():
        config = check_config(None, os.path.dirname(checkpoint.path) or ".", is_tpu)
        estimator = _create_estimator(ModelFn(model), config, use_tpu=False)
    batches = estimator.predict(
        wrap_generator(model, generator),
        checkpoint_path=checkpoint.path,
        yield_single_examples=False,
    )
    # That generator leaves its thread in graph mode between batches, so it gets one of its own.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        try:
            while True:
                with _explain_session_errors(generator), compat.silence_deprecations():
                    batch = thread.submit(next, batches, None).result()
                if batch is None:
                    return
                yield batch
        finally:
            thread.submit(batches.close)


def _create_estimator(model_fn: ModelFn, config: Any, **tpu_options: Any) -> Any:
    if is_tpu_config(config):
        return tpu_estimator(model_fn, config, **tpu_options)
    return tf.estimator.Estimator(model_fn, config=config, params={})


@contextlib.contextmanager
def _explain_session_errors(generator: Any) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:  # TensorFlow's message quotes a record's raw bytes.
        raise explain_input_error(generator, error) from error
    except tf.errors.OpError as error:
        if "IteratorGetNext" not in error.message and "MakeIterator" not in error.message:
            raise
        # A session adds the stack of the node's making, after the message that says what failed.
        message = error.message.split("\n\nOriginal stack trace")[0]
        raise explain_input_error(generator, type(error)(None, None, message)) from error


class _Engine(Evaluator):
    """A run's Estimator."""

    def __init__(self, run: Run, config: Any) -> None:
        super().__init__(run)
        job = run.job
        self.is_tpu = is_tpu_config(config)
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
        self.estimator = _create_estimator(
            self.model_fn, config, use_tpu=use_tpu, train_batch_size=batch_size
        )
        self.on_tpu = self.is_tpu and use_tpu

    def _one_pass(self, name: str, checkpoint: Checkpoint, stop: Stop) -> dict[str, float]:
        run, generator = self._run, self._run.job.eval_generators[name]
        counter = _BatchCounter()
        folder, prefix = os.path.split(checkpoint.path)
        with _explain_session_errors(generator), fs.without_wildcards(folder) as folder:
            results = self.estimator.evaluate(
                wrap_generator(run.model, generator),
                steps=run.job.eval_steps,
                hooks=[*run.session_hooks["eval"], counter],
                checkpoint_path=os.path.join(folder, prefix),
                name=None if name == DEFAULT_EVAL_NAME else name,
            )
        results["loss"] = results.pop(EXACT_LOSS)
        del results["global_step"]
        numbers = {k: float(v) for k, v in results.items() if isinstance(v, np.number)}
        return numbers if counter.batches else {}


class _Trainer(Trainer):
    def __init__(self, run: Run, engine: _Engine) -> None:
        super().__init__(run)
        self._engine = engine
        self._hook: _StepHook | None = None

    def _take_steps(self) -> None:
        run, engine, generator = self.run, self._engine, self.run.job.input_generator_train
        self._hook = hook = _StepHook(self, engine.model_fn, engine.on_tpu)
        # On a TPU, a host call writes the summaries.
        writer = contextlib.nullcontext() if engine.is_tpu else summary_writer(run.model_dir)
        try:
            with writer as self.writer, _explain_session_errors(generator):
                engine.estimator.train(
                    wrap_generator(run.model, generator),
                    hooks=[*run.session_hooks["train"], hook],
                    max_steps=run.job.max_train_steps,
                )
        except tf.errors.OpError as error:
            if NOT_FINITE in str(error):
                keys = str(error).split(BAD_INPUTS)[1].split(".]")[0].split()
                what = "The loss or a gradient is not finite"
                raise explain_refused_step(what, hook.step + 1, keys, run.checkpoint) from error
            kinds = (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError)
            if not (isinstance(error, kinds) and engine.model_fn.uses_xla and "XLA" in str(error)):
                raise
            give_up_xla(error, run.job.jit_compile)
            engine.model_fn.jit_compile = False
            return self._take_steps()
        if not hook.has_stopped:
            raise explain_end_of_data(generator, run.step, run.job.max_train_steps)

    def _contents(self) -> Contents | None:
        model = self.run.model
        if self._hook is None:
            metadata = {**self.run.metadata(), "trainable": list(model.named_trainable_variables)}
            return Contents(0, model_state.read_values(model.named_variables), metadata=metadata)
        contents = self._hook.state()
        if contents is not None:  # Hooks and the caller see the model's eager variables.
            model_state.assign_values(model.named_variables, contents.variables)
        return contents

    def _more_scalars(self) -> dict[str, float]:
        rate = self._hook.learning_rate() if self._hook else None
        return {} if rate is None else {"learning_rate": rate}

    def _write_model_summaries(self, is_due: bool) -> dict[str, Any] | None:
        # They were asked for before the step.
        fetched = self._hook.fetched if self._hook else {}
        with self.writer.as_default(step=self.run.step):
            for summary in fetched.get("written", ()):
                tf.summary.experimental.write_raw_pb(summary)
        return fetched.get("values")


class _BatchCounter(tf.compat.v1.train.SessionRunHook):
    batches = 0

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self.batches += 1
