"""The session hook that turns an Estimator's training steps into a run's events."""

import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot.checkpoints import Checkpoint, model_state
from tensor2robot.checkpoints.bundle import Contents, write_checkpoint
from tensor2robot.checkpoints.files import prune_checkpoints
from tensor2robot.errors import NonFiniteError
from tensor2robot.training import summaries
from tensor2robot.training.estimator.graphs import eagerly
from tensor2robot.training.estimator.model_fn import ModelFn
from tensor2robot.training.model_dir import writing
from tensor2robot.training.run import Run
from tensor2robot.training.schedule import Every, steps_until_due
from tensor2robot.training.signals import DeferredSignals

_REPORT_SECS = 0.25
_SCALAR_SECS = 1
_MODEL_SECS = 60


def save(run: Run, contents: Contents) -> Checkpoint:
    """Writes a checkpoint, and gives the model's eager variables its weights."""
    for path in contents.metadata["trainable"]:
        if not np.isfinite(contents.variables[path]).all():
            raise NonFiniteError(
                f"{path} is not finite at step {contents.step}, so no checkpoint was written. "
                "Lower the learning rate, or clip gradients with the optimizer's global_clipnorm."
            )
    model_state.assign_values(run.model.named_variables, contents.variables)
    checkpoint = write_checkpoint(run.model_dir, contents)
    with writing(f"{run.model_dir}/checkpoint"):
        prune_checkpoints(run.model_dir, run.job.keep_checkpoint_max)
    return checkpoint


class Conductor(tf.compat.v1.train.SessionRunHook):
    """Reports steps, and saves, evaluates and stops when that is due.

    Attributes:
      step: The last step that was taken.
      has_stopped: Whether training ended because that was asked, and not for want of data.
      last_state: The state in which an error left the session.
    """

    def __init__(
        self,
        run: Run,
        model_fn: ModelFn,
        evaluate: Callable[[], None],
        signals: DeferredSignals,
        writer: Any,
        on_tpu: bool,
    ) -> None:
        """`writer` is None where a host call writes the summaries."""
        job = run.job
        self._run, self._model_fn, self._evaluate = run, model_fn, evaluate
        self._signals, self._writer, self._on_tpu = signals, writer, on_tpu
        self._saves = Every(job.save_checkpoints_steps, job.save_checkpoints_secs)
        self._evals = Every(job.eval_every_steps, job.eval_throttle_secs)
        self._scalars = Every(job.save_summary_steps, _SCALAR_SECS)
        self._summaries = Every(job.save_summary_steps, _MODEL_SECS)
        self._asked = [Every(hook.every_steps or 1) for hook in run.hooks if hook.wants_summaries]
        self._watched = [Every(hook.every_steps) for hook in run.hooks]
        self._periods = [job.save_checkpoints_steps, job.save_summary_steps, job.steps_per_call]
        self._periods += [job.eval_every_steps] if job.eval_generators else []
        self._periods += [hook.every_steps for hook in run.hooks]
        self._reports = Every(None, None if job.steps_per_call else _REPORT_SECS)
        self._losses: list[float] = []
        self._unwritten: list[float] = []
        self._since = time.perf_counter()
        self.step, self.has_stopped = run.step, False
        self.last_state: Contents | None = None
        self._has_ended = False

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
            if not self._has_ended:
                self.last_state = self._train.state.read(session)

        thread = threading.Thread(target=keep_last_state, daemon=True)
        coord.register_thread(thread)
        thread.start()

    def before_run(self, run_context: Any) -> Any:
        run, step, fetches = self._run, self.step + 1, {"loss": self._loss}
        if run.checkpoint is None:
            with eagerly():
                self._save()
        is_last = step == run.job.max_train_steps
        is_due = run.job.model_summaries and (is_last or self._summaries.is_due(step))
        if self._writer and (is_due or any(every.is_due(step) for every in self._asked)):
            fetches |= self._model_summaries
        return tf.compat.v1.train.SessionRunArgs(fetches)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        run, results = self._run, run_values.results
        # A TPU takes `iterations_per_loop` steps at a time.
        self.step = (
            int(self._session.run(self._train.state.step)) if self._on_tpu else self.step + 1
        )
        self._losses.append(float(results["loss"]))
        due = run.step + steps_until_due(run.step, self._periods, run.job.max_train_steps)
        stops = run_context.stop_requested or self._signals.received is not None
        if self.step >= due or stops or "values" in results or self._reports.is_due(self.step):
            with eagerly():
                self._report(results, stops)
        if self.has_stopped:
            run_context.request_stop()

    def end(self, session: Any) -> None:
        with eagerly():
            if self._losses:
                self._report({}, stops=False)
            self._save()
        self._has_ended = True

    def _report(self, results: dict[str, Any], stops: bool) -> None:
        run, step, losses = self._run, self.step, self._losses
        self._losses = []
        if any(every.is_due(step) for every in self._watched):
            weights = self._session.run(dict(self._train.state.variables))
            model_state.assign_values(run.model.named_variables, weights)
        run.after_steps(step, float(np.mean(losses)))
        stops = stops or run.wants_stop or self._signals.received is not None
        self.has_stopped = stops or step >= run.job.max_train_steps
        evaluates = bool(run.job.eval_generators) and self._evals.is_due(step)
        if self.has_stopped or evaluates or run.wants_checkpoint or self._saves.is_due(step):
            self._save()
        self._unwritten += losses
        if self._writer:
            with writing(f"the summaries in {run.model_dir}"):
                self._write_summaries(results)
        if "values" in results:
            run.after_summaries({k: np.asarray(v) for k, v in results["values"].items()})
            self._summaries.restart()
        if evaluates and self._signals.received is None:
            self._evaluate()
            self._evals.restart()
        self._reports.restart()

    def _write_summaries(self, results: dict[str, Any]) -> None:
        with self._writer.as_default(step=self.step):
            for summary in results.get("written", ()):
                tf.summary.experimental.write_raw_pb(summary)
        if not (self.has_stopped or self._scalars.is_due(self.step)):
            return
        now, losses = time.perf_counter(), self._unwritten
        values = {"loss": np.mean(losses), "global_step/sec": len(losses) / (now - self._since)}
        if self._train.learning_rate is not None:
            step = {self._train.number: self.step}  # Fed, so that no further step is taken.
            values["learning_rate"] = self._session.run(self._train.learning_rate, step)
        summaries.write_values(self._writer, self.step, values)
        self._unwritten, self._since = [], now
        self._scalars.restart()

    def _save(self) -> None:
        run = self._run
        if run.checkpoint is None or run.checkpoint.step != self.step:
            run.after_checkpoint(save(run, self._train.state.read(self._session)))
            self._saves.restart()
