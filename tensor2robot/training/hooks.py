"""Code that reacts to a run's events, on either engine."""

import abc
import collections
import contextlib
import contextvars
import io
import logging
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gin
import numpy as np
import tensorflow as tf
import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from tensor2robot._internal import fs
from tensor2robot.checkpoints import Checkpoint
from tensor2robot.errors import ConfigError
from tensor2robot.training.job import Metrics
from tensor2robot.training.model_dir import writing
from tensor2robot.training.run import Run

_log = logging.getLogger(__name__)
GOLDEN_FORMAT_VERSION = 1
_collected: contextvars.ContextVar[dict[str, tf.Tensor]] = contextvars.ContextVar("golden tensors")


class Every:
    """Due at each multiple of `steps`; without those, `secs` after the last time; else never."""

    def __init__(self, steps: int | None, secs: float | None = None) -> None:
        self.steps, self._secs = steps, secs
        self.restart()

    def restart(self) -> None:
        """Counts the seconds from now."""
        self._since = time.monotonic()

    def is_due(self, step: int) -> bool:
        if self.steps:
            return step % self.steps == 0
        return self._secs is not None and time.monotonic() - self._since >= self._secs


class Hook:
    """Override the events that you need. They are called eagerly, between compiled calls.

    Attributes:
      every_steps: If set, a compiled call ends at each multiple of it, so `after_steps` sees those.
      wants_summaries: Whether the model's summaries are computed at those steps too.
    """

    every_steps: int | None = None
    wants_summaries: bool = False

    def begin(self, run: Run) -> None:
        """The model is built and restored, and `run` is at the step that it starts from."""

    def after_steps(self, run: Run, step: int, loss: float) -> None:
        """A compiled call has brought `run` to `step`. `loss` is the mean over its steps."""

    def after_summaries(self, run: Run, step: int, values: Mapping[str, np.ndarray]) -> None:
        """The model's summaries gave these `values` at this `step` of `run`."""

    def after_checkpoint(self, run: Run, checkpoint: Checkpoint) -> None:
        """`checkpoint` was written, or `run` has taken it up from its folder."""

    def after_evaluation(self, run: Run, checkpoint: Checkpoint, metrics: Metrics) -> None:
        """`run` has evaluated `checkpoint`. `metrics` goes by the set's name, then by metric."""

    def end(self, run: Run) -> None:
        """`run` has reached its last step, or was asked to stop. Not called after an error."""


class HookBuilder(abc.ABC):
    """Makes hooks once the model and the run are known."""

    @abc.abstractmethod
    def create_hooks(self, t2r_model: Any, run: Run) -> Sequence[Any]:
        """Returns `Hook`s for `t2r_model` in `run`; on Estimator, `SessionRunHook`s too."""


class _OperativeConfigLogger(Hook):
    def __init__(self) -> None:
        self._has_logged = False

    def after_steps(self, run: Run, step: int, loss: float) -> None:
        if not self._has_logged:
            _log.info("%s", gin.operative_config_str())
        self._has_logged = True


@gin.configurable
class OperativeGinConfigLoggerHookBuilder(HookBuilder):
    """Logs the gin values in use, once the first steps have called every configurable."""

    def create_hooks(self, t2r_model: Any, run: Run) -> list[Hook]:
        return [_OperativeConfigLogger()]


@gin.configurable
class VariableLoggerHook(Hook):
    """Logs each variable's mean, deviation and first `max_num_variable_values` when saved."""

    def __init__(self, max_num_variable_values: int = 4) -> None:
        self._count = max_num_variable_values

    def after_checkpoint(self, run: Run, checkpoint: Checkpoint) -> None:
        with run.weights_of(checkpoint, averaged=False) as model:
            for path, variable in model.named_variables.items():
                values = np.ravel(variable.numpy()).astype(np.float64)
                _log.info(
                    f"Step {checkpoint.step}, {path}: mean {values.mean():.4g}, "
                    f"deviation {values.std():.4g}, values {values[: self._count]}"
                )


class ProgressBar(Hook):
    """Shows the step, the speed and the loss on stderr, until `cleanup` closes."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self._cleanup = cleanup
        self._bar: Any = None

    def after_steps(self, run: Run, step: int, loss: float) -> None:
        # It starts after the first call, so that tracing does not count against the speed.
        if self._bar is None:
            self._bar = self._open(step, run.job.max_train_steps, f"loss {loss:.4g}")
        self._bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
        self._bar.update(step - self._bar.n)

    def _open(self, step: int, total: int, postfix: str) -> Any:
        is_terminal, logger = sys.stderr.isatty(), logging.getLogger("tensor2robot")
        if is_terminal and logger.handlers:
            self._cleanup.enter_context(logging_redirect_tqdm([logger]))
        seconds = 0.2 if is_terminal else 30  # A log file keeps every redrawing.
        bar = tqdm.tqdm(
            desc="Training",
            total=total,
            initial=step,
            unit="step",
            postfix=postfix,
            mininterval=seconds,
            maxinterval=2 * seconds,
            miniters=1,
            dynamic_ncols=True,
        )
        return self._cleanup.enter_context(bar)


class Profiler(Hook):
    """Writes a TensorBoard profile of the steps after the first of `steps`, up to the second."""

    def __init__(self, run: Run, steps: Sequence[int], cleanup: contextlib.ExitStack) -> None:
        self._first, self._last = steps
        self._profiling = cleanup.enter_context(contextlib.ExitStack())
        self._has_started = False
        if not max(run.step, self._first) < min(run.job.max_train_steps, self._last):
            _log.warning("This call takes none of profile_steps, so it writes no profile")
        self.after_steps(run, run.step, 0.0)

    def after_steps(self, run: Run, step: int, loss: float) -> None:
        if step >= min(self._last, run.job.max_train_steps):
            self._profiling.close()
        elif step >= self._first and not self._has_started:
            self._has_started = True
            with writing(folder := os.path.join(run.model_dir, "plugins", "profile")):
                plain = self._profiling.enter_context(fs.without_wildcards(run.model_dir))
                self._profiling.enter_context(tf.profiler.experimental.Profile(plain))
            _log.info("Profiling from step %d into %s", step, folder)


def add_golden_tensor(tensor: tf.Tensor, name: str) -> None:
    """In a model's methods, has `GoldenValuesHookBuilder` record `tensor` under `name`."""
    _collected.get({})[name] = tensor


@contextlib.contextmanager
def golden_tensors() -> Iterator[dict[str, tf.Tensor]]:
    """Yields a dict that holds, afterwards, what was given to `add_golden_tensor` inside."""
    tensors: dict[str, tf.Tensor] = {}
    token = _collected.set(tensors)
    try:
        yield tensors
    finally:
        _collected.reset(token)
    graph = tf.compat.v1.get_default_graph()
    for name, tensor in tensors.items():
        if getattr(tensor, "graph", graph) is not graph:
            raise ConfigError(
                f"add_golden_tensor({name!r}) was called inside a loop, such as a meta model's "
                "over tasks. Return it among model_train_fn's train outputs instead."
            )


class _GoldenValues(Hook):
    every_steps = 1
    wants_summaries = True

    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, "golden_values.npz")
        self._values: dict[str, list[Any]] = collections.defaultdict(list)

    def after_steps(self, run: Run, step: int, loss: float) -> None:
        self._values["step"].append(step)
        self._values["loss"].append(loss)

    def after_summaries(self, run: Run, step: int, values: Mapping[str, np.ndarray]) -> None:
        for name, value in values.items():
            if name not in ("step", "loss"):
                self._values[name].append(value)

    def end(self, run: Run) -> None:
        if not self._values or not run.is_chief:
            return
        arrays: dict[str, Any] = {"format_version": GOLDEN_FORMAT_VERSION}
        for name, values in self._values.items():
            if len({np.shape(value) for value in values}) == 1:
                arrays[name] = np.stack(values)
            else:
                steps = self._values["step"]
                arrays |= {f"{name}/{s}": value for s, value in zip(steps, values, strict=False)}
        data = io.BytesIO()
        np.savez(data, **arrays)
        with writing(self._path):
            fs.write_bytes(self._path, data.getvalue())


@gin.configurable
class GoldenValuesHookBuilder(HookBuilder):
    """Saves `golden_values.npz` when training ends.

    It has a row for each step of this call: `step`, `loss`, each of the model's summaries, and each
    tensor given to `add_golden_tensor`. It slows training, so it is for short regression tests.

    Args:
      log_directory: Where to save it. None: the `model_dir`.
    """

    def __init__(self, log_directory: str | None = None) -> None:
        self._folder = log_directory

    def create_hooks(self, t2r_model: Any, run: Run) -> list[Hook]:
        return [_GoldenValues(self._folder or run.model_dir)]
