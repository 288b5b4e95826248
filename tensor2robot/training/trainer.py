"""What is due when in training, on either engine, and what to say when a step fails."""

import abc
import contextlib
import logging
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot.checkpoints.files import Checkpoint, Contents, prune_checkpoints, write_checkpoint
from tensor2robot.errors import CheckpointError, ConfigError, DataError, NonFiniteError, T2RError
from tensor2robot.models.abstract_model import list_models
from tensor2robot.training.hooks import Every, Profiler, ProgressBar
from tensor2robot.training.inputs import summarize_error
from tensor2robot.training.model_dir import write_values, writing
from tensor2robot.training.run import Run

SIGNALS = (signal.SIGINT, signal.SIGTERM)
_log = logging.getLogger(__name__)
_SCALAR_SECS = 1
_MODEL_SUMMARY_SECS = 60
_TF1_METHODS = {
    "create_optimizer": "create_optimizer_fn",
    "create_train_op": "create_optimizer_fn or gradients_fn",
    "get_eval_hooks": "train_eval_model.eval_hook_builders",
    "host_call_fn": "model_train_fn's train outputs",
    "maybe_init_from_checkpoint": "init_from_checkpoint_fn",
    "scaffold_fn": "init_from_checkpoint_fn or use_avg_model_params",
}
_DIVERGENCE_ADVICE = (
    "lower the learning rate, clip gradients with the optimizer's global_clipnorm, or look for a "
    "log or a division in the loss."
)


class DeferredSignals:
    """Inside, a signal only sets `received`, and acts as the block ends. Ctrl-C again acts now.

    Attributes:
      received: The first signal, or None. A worker sets it when another worker got one.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "DeferredSignals":
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if kind is None and self.received is not None:
            self._act(self.received, None)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # Job schedulers send SIGTERM more than once; only a person means "now" by repeating it.
        if self.received is not None and number == signal.SIGINT:
            self._act(number, frame)
        self.received = number

    def _act(self, number: int, frame: FrameType | None) -> None:
        if callable(handler := self._previous.get(number)):
            handler(number, frame)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


class Trainer(abc.ABC):
    """Saves, summarises, evaluates and stops at the right steps. An engine supplies the steps.

    Attributes:
      signals: What has asked the process to end.
      writer: Where summaries go, if this process writes any.
    """

    def __init__(self, run: Run) -> None:
        job = run.job
        self.run = run
        self.signals = DeferredSignals()
        self.writer: Any = None
        self._evaluates = run.is_chief and bool(job.eval_generators)
        if self._evaluates:
            run.evaluator.open_datasets()
        self._saves = Every(job.save_checkpoints_steps, job.save_checkpoints_secs)
        self._evals = Every(job.eval_every_steps, job.eval_throttle_secs)
        self._scalars = Every(job.save_summary_steps, _SCALAR_SECS)
        self._summaries = Every(job.save_summary_steps, _MODEL_SUMMARY_SECS)
        for hook in run.hooks:
            if (every := hook.every_steps or 0) < 0 or every != int(every):
                raise ConfigError(
                    f"{type(hook).__name__}.every_steps: expected a whole number above 0 or None, "
                    f"found {every!r}"
                )
        self._asked = [Every(hook.every_steps or 1) for hook in run.hooks if hook.wants_summaries]
        self._periods = [job.save_checkpoints_steps, job.save_summary_steps]
        if self._evaluates:
            self._periods.append(job.eval_every_steps)
        self._periods += [hook.every_steps for hook in run.hooks]
        self._evaluated_step: int | None = None
        self._steps, self._loss_sum, self._since = 0, 0.0, time.perf_counter()

    # What an engine writes.

    @abc.abstractmethod
    def _take_steps(self) -> None:
        """Trains until the end or until asked to stop, and calls `after_steps` as it goes."""

    @abc.abstractmethod
    def _contents(self) -> Contents | None:
        """The present state, if it can be had."""

    @abc.abstractmethod
    def _more_scalars(self) -> dict[str, float]:
        """What TensorBoard shows beside the loss and the speed, such as `learning_rate`."""

    @abc.abstractmethod
    def _write_model_summaries(self, is_due: bool) -> dict[str, Any] | None:
        """Writes the model's own summaries of the present step, and returns their values."""

    # What an engine calls.

    def train(self) -> None:
        """Does the whole of a run's training and evaluation. Enter `signals` first."""
        run = self.run
        if run.checkpoint is not None and run.is_chief:  # What a killed run may have left undone.
            run.after_checkpoint(run.checkpoint)
            if run.step and self._evals.steps and self._evals.is_due(run.step):
                self._evaluate()
        if run.step < run.job.max_train_steps:
            try:
                with self._show_progress():
                    self._take_steps()
            except Exception as error:
                self._save_before_raising(error)
                raise
        else:
            _log.info("Nothing to train: max_train_steps is %d", run.job.max_train_steps)
        self.save()
        self._evaluate()
        if self.signals.received is None:
            run.mark_finished()
        elif run.checkpoint is not None and run.is_chief:
            _log.info("Stopped at %s. Run again to resume.", run.checkpoint.path)

    def steps_until_due(self) -> int:
        """How many steps may be taken before `after_steps` must hear of them."""
        step, job = self.run.step, self.run.job
        marks = [job.max_train_steps, *(mark for mark in job.profile_steps or () if mark > step)]
        marks += [step + period - step % period for period in self._periods if period]
        return int(min(marks)) - step

    def wants_model_summaries(self, step: int, is_last: bool) -> bool:
        """Whether the model's own summaries are due at a step."""
        is_due = self.run.job.model_summaries and (is_last or self._summaries.is_due(step))
        return self.writer is not None and (is_due or any(e.is_due(step) for e in self._asked))

    def after_steps(self, step: int, mean_loss: float, stops: bool = False) -> bool:
        """Does what is due now that training is at `step`, and returns whether that is the last."""
        run = self.run
        self._steps += step - run.step
        self._loss_sum += (step - run.step) * mean_loss
        run.after_steps(step, mean_loss)
        is_last = stops or run.wants_stop or step >= run.job.max_train_steps
        evaluates = self._evaluates and self._evals.is_due(step)
        if is_last or evaluates or run.wants_checkpoint or self._saves.is_due(step):
            self.save()
        if self.writer is not None:
            self._summarize(is_last)
        if evaluates:
            self._evaluate()
        return is_last

    def save(self) -> None:
        """Writes the present step's checkpoint, unless there is one."""
        run = self.run
        is_saved = run.checkpoint is not None and run.checkpoint.step == run.step
        if not is_saved and (checkpoint := self._write()):
            run.after_checkpoint(checkpoint)
            self._saves.restart()

    @contextlib.contextmanager
    def _show_progress(self) -> Iterator[None]:
        """Adds the progress bar and the profiler to the hooks, and closes both come what may."""
        run, job = self.run, self.run.job
        with contextlib.ExitStack() as cleanup:
            if run.is_chief and job.progress_bar:
                run.hooks.append(ProgressBar(cleanup))
            if run.is_chief and job.profile_steps:
                run.hooks.append(Profiler(run, job.profile_steps, cleanup))
            yield

    def _write(self) -> Checkpoint | None:
        run = self.run
        contents = self._contents() if run.is_chief else None
        if contents is None or (run.checkpoint and run.checkpoint.step >= contents.step):
            return None
        for path in contents.metadata["trainable"]:
            if not np.isfinite(contents.variables[path]).all():
                raise NonFiniteError(
                    f"{path} is not finite at step {contents.step}, so no checkpoint was written. "
                    f"To mend that, {_DIVERGENCE_ADVICE}"
                )
        checkpoint = write_checkpoint(run.model_dir, contents)
        with writing(f"{run.model_dir}/checkpoint"):
            prune_checkpoints(run.model_dir, run.job.keep_checkpoint_max)
        return checkpoint

    def _save_before_raising(self, error: Exception) -> None:
        """Keeps the steps so far if the data or a hook is at fault, and not the weights."""
        suspect = (NonFiniteError, CheckpointError, tf.errors.OpError)
        if isinstance(error, DataError) or not isinstance(error, suspect):
            with contextlib.suppress(T2RError):
                if checkpoint := self._write():
                    _log.info("Saved %s before stopping.", checkpoint.path)

    def _summarize(self, is_last: bool) -> None:
        run, now = self.run, time.perf_counter()
        with writing(f"the summaries in {run.model_dir}"):
            if is_last or self._scalars.is_due(run.step):
                speed = self._steps / (now - self._since)
                scalars = {"loss": self._loss_sum / self._steps, "global_step/sec": speed}
                write_values(self.writer, run.step, scalars | self._more_scalars())
                self._steps, self._loss_sum, self._since = 0, 0.0, now
                self._scalars.restart()
            values = self._write_model_summaries(self.wants_model_summaries(run.step, is_last))
        if values is not None:
            run.after_summaries({name: np.asarray(value) for name, value in values.items()})
            self._summaries.restart()

    def _evaluate(self) -> None:
        run, signals = self.run, self.signals
        is_wanted = self._evaluates and self._evaluated_step != run.step and not signals.received
        if is_wanted and run.checkpoint is not None:
            run.evaluator.evaluate(run.checkpoint, stop=lambda: signals.received)
            self._evaluated_step = run.step
            self._evals.restart()


class NonFiniteInputError(NonFiniteError, DataError):
    """A batch is at fault, so the weights are worth saving."""


def explain_refused_step(what: str, step: int, keys: Sequence[str], kept: Any) -> NonFiniteError:
    """Says why a step was not taken. `keys` are its batch's that are not finite."""
    start = f"{what} at step {step}, so that step was not taken."
    if keys:
        return NonFiniteInputError(
            f"{start} Its batch has NaN or infinity in {', '.join(keys)}: mend the data or the "
            "preprocessor."
        )
    last = f" The last checkpoint is {kept.path}." if kept else ""
    return NonFiniteError(f"{start} Its batch is finite: {_DIVERGENCE_ADVICE}{last}")


def check_trainable(model: Any) -> None:
    """Raises if training would change nothing, or would pass over a method that the model has."""
    if not model.named_trainable_variables:
        raise ConfigError(
            f"{type(model).__name__} has no trainable variable, so nothing would be learned"
        )
    for part in list_models(model):
        for name, replacement in _TF1_METHODS.items():
            if hasattr(type(part), name) and getattr(part, name) != part.create_optimizer_fn:
                raise ConfigError(
                    f"{type(part).__name__}.{name} would never run: only the TF1 library called "
                    f"it. Use {replacement} instead, or rename it if your own code calls it."
                )


def choose_xla(asked: bool | None, model: Any, features: Any) -> bool:
    """Whether to compile the step with XLA: as asked, or else as the model prefers."""
    choice, reason = (
        model.prefers_xla(features) if asked is None else (asked, "jit_compile says so")
    )
    _log.info("Compiling the step %s XLA: %s", "with" if choice else "without", reason)
    return bool(choice)


def give_up_xla(error: Any, was_asked_for: bool | None) -> None:
    """Says why a step runs without XLA after all, or raises if the user asked for XLA."""
    reason = next((s for s in error.message.splitlines() if "XLA" in s), summarize_error(error))[
        :300
    ]
    if was_asked_for:
        raise ConfigError(
            f"XLA cannot compile this model's step: {reason}\n"
            "Set train_eval_model.jit_compile = False."
        ) from error
    _log.warning("XLA cannot compile the step, so it runs without: %s", reason)
