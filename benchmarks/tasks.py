"""The time and memory that drawing task batches takes."""

import concurrent.futures
import io
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.memory import peak_mb

Figures = dict[str, float]

_CAMERAS = ("front", "wrist")
_FRAME_SHAPE = (128, 128, 3)
_STEP_SECS = 0.2


def run(quick: bool = False) -> dict[str, Figures]:
    """Few-shot tasks the size of Omniglot's, and tasks from a lab's two-camera episodes."""
    tasks, episodes, count = (3, 3, 3) if quick else (30, 20, 20)
    results = {"5-way 1-shot, 32 tasks": _in_new_process(_few_shot, 200 if quick else 2000)}
    with tempfile.TemporaryDirectory() as folder:
        _in_new_process(_write_episodes, folder, tasks, episodes)
        name = f"{tasks} tasks of {episodes} episodes, two 128×128 cameras"
        results[f"{name}; 8 tasks, 32 steps of each episode"] = _in_new_process(
            _episodic, folder, 8, 32, count
        )
        results[f"{name}; 1 task, whole episodes"] = _in_new_process(
            _episodic, folder, 1, None, count
        )
    return results


def _in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def _few_shot(count: int) -> Figures:
    from tensor2robot.meta_learning.tasks import FewShotInputGenerator

    drawings = np.random.default_rng(0).integers(256, size=(1028, 20, 28, 28, 1), dtype=np.uint8)
    generator = FewShotInputGenerator(
        arrays=[({"image": images}, None) for images in drawings], rotations=True
    )
    image = {"shape": [28, 28, 1], "data_format": "png"}
    return _measure(generator, {"image": image}, {"label": {"shape": [5]}}, count)


def _episodic(folder: str, batch_size: int, max_steps: int | None, count: int) -> Figures:
    from tensor2robot.meta_learning.tasks import TaskInputGenerator

    generator = TaskInputGenerator(
        folder, batch_size=batch_size, max_steps_per_episode=max_steps, max_cache_bytes=0
    )
    cameras = {camera: {"shape": _FRAME_SHAPE, "data_format": "jpeg"} for camera in _CAMERAS}
    features = {**cameras, "joints": {"shape": [7]}}
    return _measure(generator, features, {"action": {"shape": [7]}}, count)


def _measure(generator: Any, features: Any, labels: Any, count: int) -> Figures:
    """Times preprocessed batches, as a trainer gets them."""
    from tensor2robot.meta_learning import MAMLModel
    from tensor2robot.models import GeneralRegressionModel

    model = MAMLModel(GeneralRegressionModel(features, labels))
    generator.set_specification_from_model(model, "train")
    start = time.perf_counter()
    batches = iter(generator.create_dataset_input_fn("train")())
    next(batches)
    first, first_cpu = time.perf_counter(), time.process_time()
    for _ in range(count):
        next(batches)
    seconds, cpu_seconds = time.perf_counter() - first, time.process_time() - first_cpu
    waits = []
    for _ in range(min(count, 20)):
        time.sleep(_STEP_SECS)
        asked = time.perf_counter()
        next(batches)
        waits.append(time.perf_counter() - asked)
    return {
        "seconds to the first batch": first - start,
        "ms per batch": seconds / count * 1000,
        "CPU ms per batch": cpu_seconds / count * 1000,
        "ms waited after a step that leaves the CPU free": float(np.mean(waits)) * 1000,
        "peak MB": peak_mb(),
    }


def _write_episodes(folder: str, tasks: int, episodes: int) -> None:
    """Episodes of 100 to 600 steps, which reuse a few encoded frames."""
    import tensorflow as tf

    rng = np.random.default_rng(0)
    frames = [_frame(rng) for _ in range(16)]
    for task in range(tasks):
        with tf.io.TFRecordWriter(f"{folder}/task-{task:02}.tfrecord") as writer:
            for length in rng.integers(100, 601, episodes):
                episode = tf.train.SequenceExample()
                episode.context.feature["task"].bytes_list.value.append(b"task %d" % task)
                lists = episode.feature_lists.feature_list
                for step, values in enumerate(rng.random((length, 7)).tolist()):
                    for camera in _CAMERAS:
                        lists[camera].feature.add().bytes_list.value.append(frames[step % 16])
                    for key in ("joints", "action"):
                        lists[key].feature.add().float_list.value.extend(values)
                writer.write(episode.SerializeToString())


def _frame(rng: np.random.Generator) -> bytes:
    blobs = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8))
    encoded = io.BytesIO()
    blobs.resize(_FRAME_SHAPE[:2]).save(encoded, "jpeg")
    return encoded.getvalue()
