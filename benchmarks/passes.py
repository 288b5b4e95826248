"""Every pass over recorded episodes, at ten times the episodes and at ten times their length."""

import collections
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

from tensor2robot import data  # isort: skip  It quiets TensorFlow, so it loads first.
import numpy as np

from tensor2robot.data.inspection import inspect_dataset
from tensor2robot.meta_learning import MAMLModel
from tensor2robot.meta_learning.tasks import TaskDataset, TaskInputGenerator
from tensor2robot.models import GeneralRegressionModel
from tensor2robot.specs import ExtendedTensorSpec

_FEATURES = {"joints": ExtendedTensorSpec(7, "float32")}
_LABELS = {"action": ExtendedTensorSpec(7, "float32")}


def _drain(items: Iterable[Any]) -> None:
    collections.deque(items, 0)


def _write(folder: str, episodes: int, steps: int) -> None:
    random = np.random.default_rng(0)
    with data.EpisodeWriter(folder) as writer:
        for number in range(episodes):
            writer.start_episode(f"task {number % 5}")
            writer.add_steps({key: random.random((steps, 7)) for key in ("joints", "action")})
            writer.end_episode()


def _tasks(folder: str, **options: Any) -> TaskInputGenerator:
    generator = TaskInputGenerator(folder, batch_size=2, **options)
    model = MAMLModel(GeneralRegressionModel(_FEATURES, _LABELS))
    generator.set_specification_from_model(model, "train")
    return generator


def _read_tasks(folder: str) -> None:
    dataset = TaskDataset(folder)
    for name in dataset.names:
        _drain(dataset.read(name, _FEATURES, _LABELS))


def _seconds(episodes: int, steps: int) -> dict[str, float]:
    """The CPU time of each pass, which another process on the machine hardly changes."""
    passes: dict[str, Callable[[str], Any]] = {
        "record": lambda folder: _write(folder, episodes, steps),
        "load_episodes": lambda folder: _drain(data.load_episodes(folder)),
        "read_episodes": lambda folder: _drain(data.read_episodes(folder)),
        "read by step": lambda folder: _drain(data.read_dataset(folder, _FEATURES, _LABELS, 256)),
        "find bad records": lambda folder: data.read_episodes(folder, skip_bad_records=True),
        "inspect": inspect_dataset,
        "index tasks": lambda folder: TaskDataset(folder).names,
        "read each task": _read_tasks,
        "cache tasks": lambda folder: next(iter(_tasks(folder).create_dataset("train"))),
        "fit to tasks": lambda folder: _drain(_tasks(folder, max_cache_bytes=0).fit_batches()),
    }
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, function in passes.items():
            start = time.process_time()
            function(folder)
            seconds[f"{name}, CPU s"] = time.process_time() - start
    return seconds


def run(quick: bool = False) -> dict[str, dict[str, float]]:
    many, long = (50, 500) if quick else (1000, 5000)
    _seconds(10, 2)  # The first run loads modules.
    sizes = [(many, 20), (10 * many, 20), (10, long), (10, 10 * long)]
    return {f"{count} episodes of {steps} steps": _seconds(count, steps) for count, steps in sizes}


if __name__ == "__main__":
    print(json.dumps(run("--quick" in sys.argv), indent=2))
