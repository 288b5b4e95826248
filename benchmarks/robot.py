"""pose_env's policy on one observation: latency by format, the checks' share, and memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import tensor2robot as t2r
from benchmarks.memory import resident_mb

_DEMONSTRATIONS, _BLOCK = 4, 50


def _task() -> tuple[dict[str, np.ndarray], dict[str, np.ndarray], np.ndarray]:
    """Demonstrations' features and labels, and one observation."""
    generator = np.random.default_rng(0)
    images = generator.integers(256, size=(_DEMONSTRATIONS + 1, 64, 64, 3), dtype=np.uint8)
    labels = {
        "target_pose": generator.uniform(-0.5, 0.5, (_DEMONSTRATIONS, 2)).astype(np.float32),
        "reward": np.zeros((_DEMONSTRATIONS, 1), np.float32),
    }
    return {"state": images[1:]}, labels, images[0]


def _export(folder: str) -> str:
    import gin

    from tensor2robot.research.pose_env import PoseEnvRegressionModelMAML

    t2r.parse_gin_config("tensor2robot/research/pose_env/configs/pose_env.gin")
    try:
        return t2r.export_model(PoseEnvRegressionModelMAML(), None, folder)
    finally:
        gin.clear_config()


def _latencies(calls: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, np.ndarray]:
    """Milliseconds for each call. They take turns in blocks, so that drift touches all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats // _BLOCK):
        for name, call in calls.items():
            call()
            for _ in range(_BLOCK):
                start = time.perf_counter()
                call()
                times[name].append((time.perf_counter() - start) * 1e3)
    return {name: np.array(values) for name, values in times.items()}


def _speed(export: str, folder: str, repeats: int) -> dict[str, dict[str, float]]:
    import tensorflow as tf
    from ai_edge_litert.interpreter import Interpreter

    features, labels, image = _task()
    predictor = t2r.load_predictor(export)
    adapted = predictor.adapt(features, labels)
    lite_path = adapted.save(os.path.join(folder, "policy.tflite"))
    frozen_path = adapted.save(os.path.join(folder, "frozen"))
    observation, batch = {"state": image}, image[None]
    whole_task = {
        "condition/features/state": features["state"][None],
        **{f"condition/labels/{key}": value[None] for key, value in labels.items()},
        "inference/features/state": batch[None],
    }

    def loaded(path: str) -> tuple[Any, float]:
        """A predictor, and the milliseconds of its first call."""
        policy = t2r.load_predictor(path)
        start = time.perf_counter()
        policy.predict(observation)
        return policy, (time.perf_counter() - start) * 1e3

    (frozen, frozen_first), (lite, lite_first) = loaded(frozen_path), loaded(lite_path)
    saved_model = tf.saved_model.load(frozen_path)
    signature = saved_model.signatures["serving_default"]
    runner = Interpreter(lite_path).get_signature_runner("serving_default")
    times = _latencies(
        {
            "serving_default": lambda: predictor.predict(whole_task),
            "adapt": lambda: predictor.adapt(features, labels),
            "adapted SavedModel": lambda: adapted.predict(observation),
            "frozen SavedModel": lambda: frozen.predict(observation),
            "adapted LiteRT": lambda: lite.predict(observation),
            "bare SavedModel": lambda: signature(state=tf.constant(batch))[
                "inference_output"
            ].numpy(),
            "bare LiteRT": lambda: runner(state=batch),
        },
        repeats,
    )
    median = {name: float(np.median(values)) for name, values in times.items()}
    results = {
        name: {"p50 ms": median[name], "p99 ms": float(np.percentile(values, 99))}
        for name, values in times.items()
    }
    for name in ("adapted SavedModel", "frozen SavedModel", "adapted LiteRT"):
        results[name]["times faster than serving_default"] = (
            median["serving_default"] / median[name]
        )
    for name, bare, first in [
        ("frozen SavedModel", "bare SavedModel", frozen_first),
        ("adapted LiteRT", "bare LiteRT", lite_first),
    ]:
        results[name]["% over the bare call"] = 100 * (median[name] / median[bare] - 1)
        results[name]["first call ms"] = first
    return results


def _memory(export: str, cycles: int) -> dict[str, float]:
    features, labels, image = _task()
    predictor = t2r.load_predictor(export)

    def resident_after(count: int) -> float:
        for _ in range(count):
            predictor.adapt(features, labels).predict({"state": image})
        return resident_mb()

    start = resident_after(cycles // 20)
    return {"cycles": cycles, "resident MB": start, "growth MB": resident_after(cycles) - start}


def run(quick: bool = False) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        export = _export(os.path.join(folder, "export"))
        results = _speed(export, folder, 100 if quick else 1000)
        command = [sys.executable, "-m", "benchmarks.robot", export, str(100 if quick else 2000)]
        root = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
        printed = subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE).stdout
    return {**results, "adapt-and-predict memory": json.loads(printed)}


if __name__ == "__main__":
    print(json.dumps(_memory(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else run(), indent=2))
