"""Evaluations on disk: `<model_dir>/eval[_<name>]/metrics-<step>.json`, beside the event files."""

import logging
import math
import os
from collections.abc import Iterable

import tensorflow as tf

from tensor2robot._files import read_json, write_json
from tensor2robot.errors import CheckpointError
from tensor2robot.training.job import DEFAULT_EVAL_NAME, Metrics
from tensor2robot.training.model_dir import writing

FORMAT_VERSION = 1


def eval_dir(model_dir: str, name: str) -> str:
    """An evaluation set's folder."""
    return os.path.join(model_dir, name if name == DEFAULT_EVAL_NAME else f"eval_{name}")


def _path(model_dir: str, name: str, step: int) -> str:
    return os.path.join(eval_dir(model_dir, name), f"metrics-{step}.json")


def write_evaluation(model_dir: str, step: int, metrics: Metrics) -> None:
    """Saves and logs a step's metrics. JSON has no NaN or infinity, so those become null."""
    for name, values in metrics.items():
        finite = {key: value if math.isfinite(value) else None for key, value in values.items()}
        path = _path(model_dir, name, step)
        with writing(path):
            tf.io.gfile.makedirs(os.path.dirname(path))
            write_json(path, {"step": step, "metrics": finite}, FORMAT_VERSION)
        logging.getLogger("tensor2robot").info("Step %d, %s: %s", step, name, describe(values))


def read_evaluation(model_dir: str, step: int, names: Iterable[str]) -> Metrics | None:
    """A step's saved metrics, if every one of the sets has them."""
    paths = {name: _path(model_dir, name, step) for name in names}
    if not all(map(tf.io.gfile.exists, paths.values())):
        return None
    saved = {name: read_json(path, CheckpointError, FORMAT_VERSION) for name, path in paths.items()}
    return {
        name: {key: math.nan if v is None else v for key, v in record["metrics"].items()}
        for name, record in saved.items()
    }


def describe(values: dict[str, float]) -> str:
    """One set's metrics on a line."""
    return ", ".join(f"{key} {value:.5g}" for key, value in values.items())
