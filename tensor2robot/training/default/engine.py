"""The default engine: compiled calls of many steps, on one device or several."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.checkpoints.bundle import Contents
from tensor2robot.errors import ConfigError, T2RError
from tensor2robot.models.tpu_model_wrapper import check_bfloat16, precision
from tensor2robot.training import summaries
from tensor2robot.training.default.cluster import Cluster, create_strategy, is_evaluator
from tensor2robot.training.default.evaluation import EagerEvaluator
from tensor2robot.training.default.state import TrainState
from tensor2robot.training.default.stepper import Stepper
from tensor2robot.training.golden_values import golden_tensors
from tensor2robot.training.job import TrainingJob, TrainingResult
from tensor2robot.training.run import Run
from tensor2robot.training.signals import SIGNALS
from tensor2robot.training.trainer import Trainer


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
        cleanup.enter_context(precision(job.mixed_precision))
        resumed = cleanup.enter_context(this_run.opened())
        if this_run.engine_hooks:
            found = type(this_run.engine_hooks[0]).__name__
            raise ConfigError(
                f"Expected a tensor2robot.training.Hook, found {found}. A SessionRunHook needs "
                'engine="estimator".'
            )
        if job.mixed_precision:
            check_bfloat16(this_run.model, "mixed_precision")
        evaluator = EagerEvaluator(this_run, cleanup)
        if is_training:
            trainer = _Trainer(this_run, evaluator, cluster, resumed, cleanup)
            outermost.enter_context(trainer.signals)
            trainer.train()
        else:
            for checkpoint in this_run.follow_checkpoints():
                evaluator.evaluate(checkpoint)
    return this_run.result()


class _Trainer(Trainer):
    def __init__(
        self,
        run: Run,
        evaluator: EagerEvaluator,
        cluster: Cluster,
        resumed: Contents | None,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._cluster, self._state = cluster, TrainState(run.model, cluster)
        if resumed is not None:
            self._state.resume(resumed)
        super().__init__(run, evaluator)
        self._summarize_batch: Any = None
        if run.step < run.job.max_train_steps:
            self._stepper = Stepper(run, self._state, cluster, cleanup)
            if run.is_chief:
                self.writer = cleanup.enter_context(summaries.summary_writer(run.model_dir))

    def _take_steps(self) -> None:
        self.save()  # A new run's first weights.
        while count := self._next_count():
            outcome = self._stepper.take(self.run.step, count)
            self.after_steps(self.run.step + outcome.steps, outcome.loss_sum / outcome.steps)

    def _next_count(self) -> int:
        """The size of the next call, or 0 to stop. Workers must agree, or they would hang."""
        count = min(self._stepper.steps_per_call, self.steps_until_due()) * self.run.is_chief
        got = [self.signals.received == number for number in SIGNALS]
        count, stops, *got_anywhere = self._cluster.total(count, self.run.wants_stop, *got)
        for number, workers in zip(SIGNALS, got_anywhere, strict=True):
            if workers:
                self.signals.received = number
        return 0 if stops or any(got_anywhere) else count

    def _contents(self) -> Contents:
        return self._state.contents(self.run.metadata())

    def _more_scalars(self) -> dict[str, float]:
        return {"learning_rate": self._state.learning_rate}

    def _write_model_summaries(self, is_due: bool) -> dict[str, Any] | None:
        if not is_due:
            return None
        if self._summarize_batch is None:
            function = tf.function(self._model_summaries, autograph=False)
            specs = self._stepper.batch_spec, tf.TensorSpec([], tf.int64)
            self._summarize_batch = function.get_concrete_function(*specs)
        step = tf.constant(self.run.step, tf.int64)
        values, golden = self._summarize_batch(self._stepper.last_batch(), step)
        shown = {name: value for name, value in values.items() if name != "loss"}
        summaries.write_values(self.writer, self.run.step, shown)
        return {**values, **golden}

    def _model_summaries(self, batch: Any, step: tf.Tensor) -> Any:
        run = self.run
        with self.writer.as_default(step=step), randomness.seed_scope(run.seed, step - 1):
            if not self._asked:
                return run.model.compute_summaries(*batch), {}
            with golden_tensors() as golden:
                return run.model.compute_summaries(*batch), golden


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
