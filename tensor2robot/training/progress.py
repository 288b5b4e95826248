"""The progress bar."""

import contextlib
import logging
import sys
from typing import Any

import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from tensor2robot.training.hooks import Hook
from tensor2robot.training.run import Run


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
