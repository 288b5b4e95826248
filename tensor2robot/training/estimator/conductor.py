"""The session hook that tells a trainer of an Estimator's steps."""

import threading
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot.checkpoints import model_state
from tensor2robot.checkpoints.bundle import Contents
from tensor2robot.training.estimator.graphs import eagerly
from tensor2robot.training.estimator.model_fn import ModelFn
from tensor2robot.training.schedule import Every
from tensor2robot.training.trainer import Trainer

_REPORT_SECS = 0.25


class Conductor(tf.compat.v1.train.SessionRunHook):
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
            with eagerly():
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
            with eagerly():
                self._report(stops)
        if self.has_stopped:
            run_context.request_stop()

    def end(self, session: Any) -> None:
        with eagerly():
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
