"""What training shows in TensorBoard."""

import time
from typing import Any

import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.training import summaries
from tensor2robot.training.default.loops import Outcome
from tensor2robot.training.default.state import TrainState
from tensor2robot.training.default.stepper import Stepper
from tensor2robot.training.golden_values import golden_tensors
from tensor2robot.training.model_dir import writing
from tensor2robot.training.run import Run
from tensor2robot.training.schedule import Every

_SCALAR_SECS = 1
_MODEL_SECS = 60


class Reporter:
    """Writes the loss often and cheaply, and the model's own summaries seldom."""

    def __init__(self, run: Run, state: TrainState, stepper: Stepper, writer: Any) -> None:
        self._run, self._state, self._stepper, self._writer = run, state, stepper, writer
        self._scalars = Every(run.job.save_summary_steps, _SCALAR_SECS)
        self._model = Every(run.job.save_summary_steps, _MODEL_SECS)
        self._asked = [Every(hook.every_steps or 1) for hook in run.hooks if hook.wants_summaries]
        self._function: Any = None
        self._steps, self._loss_sum, self._since = 0, 0.0, time.perf_counter()

    def after_steps(self, outcome: Outcome, is_last: bool) -> None:
        step = self._run.step
        self._steps += outcome.steps
        self._loss_sum += outcome.loss_sum
        if is_last or self._scalars.is_due(step):
            self._write_scalars(step)
        is_due = self._run.job.model_summaries and (is_last or self._model.is_due(step))
        if is_due or any(every.is_due(step) for every in self._asked):
            self._write_model_summaries(step)

    def _write_scalars(self, step: int) -> None:
        now = time.perf_counter()
        values = {
            "loss": self._loss_sum / self._steps,
            "learning_rate": self._state.learning_rate,
            "global_step/sec": self._steps / (now - self._since),
        }
        with writing(f"the summaries in {self._run.model_dir}"):
            summaries.write_values(self._writer, step, values)
        self._steps, self._loss_sum, self._since = 0, 0.0, now
        self._scalars.restart()

    def _write_model_summaries(self, step: int) -> None:
        batch = self._stepper.last_batch()
        if self._function is None:
            function = tf.function(self._summarize, autograph=False)
            index = tf.TensorSpec([], tf.int64)
            self._function = function.get_concrete_function(self._stepper.batch_spec, index)
        values, golden = self._function(batch, tf.constant(step, tf.int64))
        with writing(f"the summaries in {self._run.model_dir}"):
            shown = {name: value for name, value in values.items() if name != "loss"}
            summaries.write_values(self._writer, step, shown)
        self._run.after_summaries({name: v.numpy() for name, v in {**values, **golden}.items()})
        self._model.restart()

    def _summarize(self, batch: Any, step: tf.Tensor) -> Any:
        run = self._run
        with self._writer.as_default(step=step), randomness.seed_scope(run.seed, step - 1):
            if not self._asked:
                return run.model.compute_summaries(*batch), {}
            with golden_tensors() as golden:
                return run.model.compute_summaries(*batch), golden
