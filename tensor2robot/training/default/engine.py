"""The default engine: compiled calls of many steps, on one device or several."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tensor2robot import randomness
from tensor2robot._internal import run_folder
from tensor2robot.checkpoints import Checkpoint
from tensor2robot.checkpoints.files import Contents
from tensor2robot.errors import ConfigError, T2RError
from tensor2robot.models import Mean
from tensor2robot.models.tpu_model_wrapper import precision
from tensor2robot.training.default.loops import Stepper
from tensor2robot.training.default.step import TrainState
from tensor2robot.training.devices import Cluster, create_strategy, is_evaluator, report_devices
from tensor2robot.training.hooks import golden_tensors
from tensor2robot.training.inputs import read_batches
from tensor2robot.training.job import Metrics, TrainingJob, TrainingResult
from tensor2robot.training.model_dir import summary_writer, write_values, writing
from tensor2robot.training.run import SEED, Evaluator, Run, Stop, metric_rows, metric_value
from tensor2robot.training.trainer import SIGNALS, Trainer


def run_job(job: TrainingJob) -> TrainingResult:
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
        cleanup.enter_context(_explain_lost_peers(cluster))
        cleanup.enter_context(precision(job.mixed_precision))
        resumed = cleanup.enter_context(this_run.open())
        this_run.evaluator = EagerEvaluator(this_run, cleanup)
        if is_training:
            report_devices(cluster.strategy)
            trainer = _Trainer(this_run, cluster, resumed, cleanup)
            outermost.enter_context(trainer.signals)
            trainer.train()
        else:
            for checkpoint in this_run.follow_checkpoints():
                this_run.evaluator.evaluate(checkpoint)
    return this_run.result()


class _Trainer(Trainer):
    def __init__(
        self,
        run: Run,
        cluster: Cluster,
        resumed: Contents | None,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._cluster, self._state = cluster, TrainState(run.model, cluster)
        if resumed is not None:
            self._state.resume(resumed)
        super().__init__(run)
        self._summarize_batch: Any = None
        if run.step < run.job.max_train_steps:
            self._stepper = Stepper(run, self._state, cluster, cleanup)
            if run.is_chief:
                self.writer = cleanup.enter_context(summary_writer(run.model_dir))

    def _take_steps(self) -> None:
        self.save()  # A new run's first weights.
        while count := self._next_count():
            outcome = self._stepper.take(self.run.step, count)
            self.after_steps(self.run.step + outcome.steps, outcome.loss_sum / outcome.steps)

    def _next_count(self) -> int:
        """The size of the next call, or 0 to stop. Workers must agree, or they would hang."""
        count = 0  # The chief decides.
        if self.run.is_chief:
            count = min(self._stepper.steps_per_call, self.steps_until_due())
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
        logged = {name: value for name, value in values.items() if name != "loss"}
        write_values(self.writer, self.run.step, logged)
        return {**values, **golden}

    def _model_summaries(self, batch: Any, step: tf.Tensor) -> Any:
        run = self.run
        with self.writer.as_default(step=step), randomness.seed_scope(run.seed, step - 1):
            if not self._asked:
                return run.model.compute_summaries(*batch), {}
            with golden_tensors() as golden:
                return run.model.compute_summaries(*batch), golden


@contextlib.contextmanager
def _explain_lost_peers(cluster: Cluster) -> Iterator[None]:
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


class EagerEvaluator(Evaluator):
    """Traces the model once for each set."""

    def __init__(self, run: Run, cleanup: contextlib.ExitStack) -> None:
        super().__init__(run)
        self._cleanup = cleanup
        self._functions: dict[str, Any] = {}
        self._writers: dict[str, Any] = {}

    def _one_pass(self, name: str, checkpoint: Checkpoint, stop: Stop) -> dict[str, float]:
        run = self._run
        if not self._datasets:
            self.open_datasets()
        dataset = self._datasets[name].take(run.job.eval_steps or -1)
        sums: dict[str, Any] = collections.defaultdict(float)
        with run.weights_of(checkpoint):
            if name not in self._functions:
                function = tf.function(self._batch_metrics, autograph=False)
                specs = dataset.element_spec, tf.TensorSpec([], tf.int64)
                self._functions[name] = function.get_concrete_function(*specs)
            for index, batch in enumerate(read_batches(dataset, run.job.eval_generators[name])):
                for key, rows in self._functions[name](batch, tf.constant(index, tf.int64)).items():
                    sums[key] += rows.numpy().astype("float64")
                if stop():
                    break
        return {key: float(metric_value(tf.constant(rows))) for key, rows in sums.items()}

    def _show(self, step: int, metrics: Metrics) -> None:
        run = self._run
        for name, values in metrics.items():
            if not run.has_trained and run_folder.read_metrics(run.model_dir, name, step):
                continue  # The curve has this step already.
            folder = run_folder.eval_dir(run.model_dir, name)
            if name not in self._writers:
                self._writers[name] = self._cleanup.enter_context(summary_writer(folder))
            with writing(folder):
                write_values(self._writers[name], step, values)
                self._writers[name].flush()

    def _batch_metrics(self, batch: Any, index: tf.Tensor) -> dict[str, tf.Tensor]:
        with randomness.seed_scope(SEED, index):
            metrics = self._run.model.compute_metrics(*batch)
        for key, value in metrics.items():
            if not isinstance(value, Mean):
                raise ConfigError(
                    f"model_eval_fn returned a pair for {key!r}, as tf.compat.v1.metrics do; only "
                    'engine="estimator" runs those. Return a tensor, or Mean(total, count).'
                )
        return {key: metric_rows(mean) for key, mean in metrics.items()}
