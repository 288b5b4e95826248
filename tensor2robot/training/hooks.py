"""Code that reacts to a run's events, on either engine."""

import abc
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import gin
import numpy as np

from tensor2robot.checkpoints import Checkpoint
from tensor2robot.training.job import Metrics
from tensor2robot.training.run import Run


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
            logging.getLogger("tensor2robot").info("%s", gin.operative_config_str())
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
                logging.getLogger("tensor2robot").info(
                    f"Step {checkpoint.step}, {path}: mean {values.mean():.4g}, "
                    f"deviation {values.std():.4g}, values {values[: self._count]}"
                )
