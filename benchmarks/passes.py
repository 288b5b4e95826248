"""Every pass over episodes, at ten times the episodes and at ten times their length.

Each pass's figure at ten times the data is also given as a multiple of its figure at the smaller
size. Time that grows with the data and no faster keeps that multiple near 10, or below.
"""

import collections
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

import h5py
import numpy as np

from tensor2robot import data
from tensor2robot.data.importers import Episode, import_episodes
from tensor2robot.data.inspection import inspect_dataset, inspect_source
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


def _write_hdf5(path: str, episodes: int, steps: int) -> None:
    random = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for number in range(episodes):
            for key in ("joints", "action"):
                file[f"data/demo_{number}/{key}"] = random.random((steps, 7))


def _tasks(folder: str, **options: Any) -> TaskInputGenerator:
    generator = TaskInputGenerator(folder, batch_size=2, **options)
    model = MAMLModel(GeneralRegressionModel(_FEATURES, _LABELS))
    generator.set_specification_from_model(model, "train")
    return generator


def _read_tasks(folder: str) -> None:
    dataset = TaskDataset(folder)
    for name in dataset.names:
        _drain(dataset.read(name, _FEATURES, _LABELS))


def _draw_tasks(folder: str, **options: Any) -> None:
    _drain(_tasks(folder, max_steps_per_episode=16, **options).create_dataset("train").take(20))


def _time(function: Callable[[], Any]) -> float:
    """CPU time, which another process on the machine hardly changes."""
    start = time.process_time()
    function()
    return time.process_time() - start


def _seconds(episodes: int, steps: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as root:
        folder, hdf5 = f"{root}/recorded", f"{root}/demos.hdf5"
        _write_hdf5(hdf5, episodes, steps)
        passes: dict[str, Callable[[], Any]] = {
            "record": lambda: _write(folder, episodes, steps),
            "import HDF5": lambda: import_episodes("hdf5", hdf5, f"{root}/imported"),
            "inspect HDF5": lambda: inspect_source("hdf5", [hdf5]),
            "inspect records": lambda: inspect_dataset(folder),
            "load_episodes": lambda: _drain(data.load_episodes(folder)),
            "read_episodes": lambda: _drain(data.read_episodes(folder)),
            "read by step": lambda: _drain(data.read_dataset(folder, _FEATURES, _LABELS, 256)),
            "find bad records": lambda: data.read_episodes(folder, skip_bad_records=True),
            "index tasks": lambda: TaskDataset(folder).names,
            "read each task": lambda: _read_tasks(folder),
            "draw tasks from memory": lambda: _draw_tasks(folder),
            "draw tasks from disk": lambda: _draw_tasks(folder, max_cache_bytes=0),
            "fit to tasks": lambda: _drain(_tasks(folder, max_cache_bytes=0).fit_batches()),
        }
        return {name: _time(function) for name, function in passes.items()}


def _index(episodes: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        _write(folder, episodes, 2)
        return {"index tasks, CPU s": _time(lambda: TaskDataset(folder).names)}


def _import_frames(count: int) -> dict[str, float]:
    ramp = np.linspace(0, 200, 640)[:, None] + np.random.default_rng(0).random((480, 640, 3)) * 20
    episode = Episode({"camera": [ramp.astype(np.uint8)] * count})
    with tempfile.TemporaryDirectory() as root:
        start = time.perf_counter()
        busy = _time(lambda: import_episodes(lambda _: [episode], root, f"{root}/imported"))
        seconds = time.perf_counter() - start
    return {"frames a second": count / seconds, "cores busy": busy / seconds}


def run(quick: bool = False) -> dict[str, dict[str, float]]:
    many, long, files = (10, 20, 100) if quick else (100, 400, 10_000)
    _seconds(10, 2)  # The first run loads modules.
    results = {}
    for sizes in ([(many, 20), (10 * many, 20)], [(10, long), (10, 10 * long)]):
        small, large = (_seconds(*size) for size in sizes)
        first, second = (f"{count} episodes of {steps} steps" for count, steps in sizes)
        results[f"{first} (CPU s)"], results[f"{second} (CPU s)"] = small, large
        results[f"{second}, over {first}"] = {name: large[name] / small[name] for name in small}
    results[f"{files} episodes of 2 steps, a file each"] = _index(files)
    return results | {"importing 480×640 frames": _import_frames(20 if quick else 500)}


if __name__ == "__main__":
    print(json.dumps(run("--quick" in sys.argv), indent=2))
