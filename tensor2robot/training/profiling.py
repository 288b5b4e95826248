"""Shows where a run's time goes."""

import contextlib
import logging
import os
from collections.abc import Sequence

import tensorflow as tf

from tensor2robot._internal import fs
from tensor2robot.training.hooks import Hook
from tensor2robot.training.model_dir import writing
from tensor2robot.training.run import Run

_log = logging.getLogger("tensor2robot")
_WINDOW_SECS = 20
_WORTH_SAYING = 0.5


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


class InputWatch:
    """Says once, if it is so, that steps spend most of their time waiting for batches."""

    def __init__(self, source: str) -> None:
        self._source, self._has_said = source, False
        self._waited = self._total = 0.0

    def add(self, waited: float, total: float) -> None:
        """Counts a call that took `total` seconds, of which it `waited` some for its batches."""
        self._waited, self._total = self._waited + waited, self._total + total
        if self._total < _WINDOW_SECS:
            return
        if (share := self._waited / self._total) > _WORTH_SAYING and not self._has_said:
            self._has_said = True
            _log.warning(
                f"Training spent {share:.0%} of the last {self._total:.0f} s waiting for data from "
                f"{self._source}. Reading, decoding or preprocessing is the bottleneck; "
                "train_eval_model.profile_steps shows which."
            )
        self._waited = self._total = 0.0
