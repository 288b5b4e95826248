"""Saves evaluations, and keeps a checkpoint's first figures from being overwritten."""

import logging
from collections.abc import Iterable

from tensor2robot._internal import run_folder
from tensor2robot.training.job import Metrics
from tensor2robot.training.model_dir import writing

_log = logging.getLogger("tensor2robot")


def write_evaluation(model_dir: str, step: int, metrics: Metrics, is_new_step: bool) -> None:
    """Saves and logs a step's metrics. Only a step that was just trained replaces other figures."""
    for name, values in metrics.items():
        _log.info("Step %d, %s: %s", step, name, run_folder.describe_metrics(values))
        before = None if is_new_step else run_folder.read_metrics(model_dir, name, step)
        agrees = before is None or run_folder.same_metrics(before, values)
        with writing(run_folder.eval_dir(model_dir, name)):
            stem = "metrics" if agrees else "rescored"
            path = run_folder.write_metrics(model_dir, name, step, values, stem)
        if before is not None and not agrees:
            _log.warning(
                f"Step {step} scored {run_folder.describe_metrics(before)} on {name!r} before, so "
                "the data or a setting of the evaluation has changed. That record stays, and the "
                f"new figures are in {path}. Give other data a name of its own."
            )


def read_evaluation(model_dir: str, step: int, names: Iterable[str]) -> Metrics | None:
    """A step's saved metrics, if every one of the sets has them."""
    saved = {name: run_folder.read_metrics(model_dir, name, step) for name in names}
    found = {name: values for name, values in saved.items() if values is not None}
    return found if len(found) == len(saved) else None
