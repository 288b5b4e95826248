"""The default engine's loop: steps, then whatever is due."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

import keras
import tensorflow as tf

from tensor2robot.checkpoints.bundle import Contents, write_checkpoint
from tensor2robot.checkpoints.files import Checkpoint, prune_checkpoints
from tensor2robot.errors import CheckpointError, ConfigError, DataError, NonFiniteError, T2RError
from tensor2robot.training.default.cluster import Cluster, create_strategy, is_evaluator
from tensor2robot.training.default.evaluation import Evaluator
from tensor2robot.training.default.reporter import Reporter
from tensor2robot.training.default.state import TrainState
from tensor2robot.training.default.stepper import Stepper
from tensor2robot.training.job import TrainingJob, TrainingResult
from tensor2robot.training.model_dir import writing
from tensor2robot.training.run import Run
from tensor2robot.training.schedule import Every, steps_until_due
from tensor2robot.training.signals import SIGNALS, DeferredSignals
from tensor2robot.training.summaries import summary_writer

_log = logging.getLogger("tensor2robot")


def run(job: TrainingJob) -> TrainingResult:
    """Does a job on the default engine."""
    if job.run_config is not None:
        raise ConfigError('train_eval_model.run_config is for engine="estimator"')
    if is_evaluator():
        job = dataclasses.replace(job, input_generator_train=None)
    is_training = job.input_generator_train is not None
    cluster = Cluster(create_strategy(job.strategy) if is_training else None)
    this_run = Run(job, cluster)
    with contextlib.ExitStack() as cleanup:
        # The signal acts last of all, when the hooks have ended and the files are closed.
        outermost = cleanup.enter_context(contextlib.ExitStack())
        cleanup.enter_context(_lost_peers_explained(cluster))
        cleanup.enter_context(_precision(job.mixed_precision))
        resumed = cleanup.enter_context(this_run.opened())
        _check(this_run)
        evaluator = Evaluator(this_run, cleanup)
        if is_training:
            trainer = _Trainer(this_run, cluster, evaluator, resumed, cleanup)
            trainer.train(outermost.enter_context(DeferredSignals()))
        else:
            for checkpoint in this_run.follow_checkpoints():
                evaluator.evaluate(checkpoint)
    return this_run.result()


class _Trainer:
    def __init__(
        self,
        run: Run,
        cluster: Cluster,
        evaluator: Evaluator,
        resumed: Contents | None,
        cleanup: contextlib.ExitStack,
    ) -> None:
        job = run.job
        self._run, self._cluster, self._evaluator = run, cluster, evaluator
        self._state = TrainState(run.model, cluster)
        if resumed is not None:
            self._state.resume(resumed)
        self._evaluates = run.is_chief and bool(job.eval_generators)
        if self._evaluates:
            evaluator.open_datasets()
        self._stepper: Stepper | None = None
        self._reporter: Reporter | None = None
        if run.step >= job.max_train_steps:
            _log.info("Nothing to train: max_train_steps is %d", job.max_train_steps)
        else:
            self._stepper = Stepper(run, self._state, cluster, cleanup)
            if run.is_chief:
                writer = cleanup.enter_context(summary_writer(run.model_dir))
                self._reporter = Reporter(run, self._state, self._stepper, writer)
        self._saves = Every(job.save_checkpoints_steps, job.save_checkpoints_secs)
        self._evals = Every(job.eval_every_steps, job.eval_throttle_secs)
        self._periods = [job.save_checkpoints_steps, job.save_summary_steps]
        self._periods += [job.eval_every_steps] if self._evaluates else []
        self._periods += [hook.every_steps for hook in run.hooks]
        self._evaluated_step: int | None = None

    def train(self, signals: DeferredSignals) -> None:
        run = self._run
        self._begin(signals)
        try:
            while count := self._next_count(signals):
                self._advance(count, signals)
        except Exception as error:
            self._save_before_raising(error)
            raise
        self._save()
        if signals.received is None:
            self._evaluate(signals)
        elif run.checkpoint is not None and run.is_chief:
            _log.info("Stopped at %s. Run again to resume.", run.checkpoint.path)

    def _begin(self, signals: DeferredSignals) -> None:
        """Saves a new run's first weights, or does what a killed run may have left undone."""
        run = self._run
        if run.checkpoint is None:
            self._save()
        elif run.is_chief:
            run.after_checkpoint(run.checkpoint)
            if run.step and self._evals.steps and self._evals.is_due(run.step):
                self._evaluate(signals)

    def _next_count(self, signals: DeferredSignals) -> int:
        """The size of the next call, or 0 to stop. Workers must agree, or they would hang."""
        run, count = self._run, 0
        if self._stepper is None:
            return 0
        if run.is_chief:
            until_due = steps_until_due(run.step, self._periods, run.job.max_train_steps)
            count = min(self._stepper.steps_per_call, until_due)
        got = [signals.received == number for number in SIGNALS]
        count, stops, *got_anywhere = self._cluster.total(count, run.wants_stop, *got)
        for number, workers in zip(SIGNALS, got_anywhere, strict=True):
            if workers:
                signals.received = number
        return 0 if stops or any(got_anywhere) else count

    def _advance(self, count: int, signals: DeferredSignals) -> None:
        run = self._run
        assert self._stepper is not None
        outcome = self._stepper.take(run.step, count)
        run.after_steps(run.step + outcome.steps, outcome.loss_sum / outcome.steps)
        is_last = run.wants_stop or run.step == run.job.max_train_steps
        evaluates = self._evaluates and self._evals.is_due(run.step)
        if is_last or evaluates or run.wants_checkpoint or self._saves.is_due(run.step):
            self._save()
        if self._reporter is not None:
            self._reporter.after_steps(outcome, is_last)
        if evaluates:
            self._evaluate(signals)

    def _save(self) -> None:
        run = self._run
        if checkpoint := self._write(run.step):
            run.after_checkpoint(checkpoint)
            self._saves.restart()

    def _write(self, step: int) -> Checkpoint | None:
        run = self._run
        if not run.is_chief or (run.checkpoint is not None and run.checkpoint.step == step):
            return None
        checkpoint = write_checkpoint(run.model_dir, self._state.contents(run.metadata()))
        with writing(f"{run.model_dir}/checkpoint"):
            prune_checkpoints(run.model_dir, run.job.keep_checkpoint_max)
        return checkpoint

    def _save_before_raising(self, error: Exception) -> None:
        """Keeps the steps so far if the data or a hook is at fault, and not the weights."""
        suspect = (NonFiniteError, CheckpointError, tf.errors.OpError)
        if isinstance(error, DataError) or not isinstance(error, suspect):
            with contextlib.suppress(T2RError):
                if checkpoint := self._write(int(self._state.step)):
                    _log.info("Saved %s before stopping.", checkpoint.path)

    def _evaluate(self, signals: DeferredSignals) -> None:
        run = self._run
        if self._evaluates and run.checkpoint is not None and self._evaluated_step != run.step:
            self._evaluator.evaluate(run.checkpoint, stop=lambda: signals.received)
            self._evaluated_step = run.step
            self._evals.restart()


def _check(run: Run) -> None:
    if run.engine_hooks:
        raise ConfigError(
            f"Expected a tensor2robot.training.Hook, found {type(run.engine_hooks[0]).__name__}. "
            'A SessionRunHook needs engine="estimator".'
        )
    layers = run.model.named_layers.values()
    dtypes = {getattr(layer, "compute_dtype", None) for layer in layers}
    if run.job.mixed_precision and "bfloat16" not in dtypes:
        raise ConfigError(
            "mixed_precision reached no layer of the model. Pass a model that has not been used "
            "yet, and make its Keras layers in create_network."
        )


@contextlib.contextmanager
def _precision(policy: str | None) -> Iterator[None]:
    previous = keras.mixed_precision.global_policy()
    keras.mixed_precision.set_global_policy(policy or previous)
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy(previous)


@contextlib.contextmanager
def _lost_peers_explained(cluster: Cluster) -> Iterator[None]:
    errors = tf.errors
    try:
        yield
    except (errors.UnavailableError, errors.AbortedError, errors.CancelledError) as error:
        if not cluster.has_peers:
            raise
        raise T2RError(
            "Lost another worker; its own log says why. Start all the workers again to resume "
            "from the last checkpoint."
        ) from error
