"""Teaching a `KernelLearner`: one more demonstration, a long recording, and a restart."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping

import numpy as np

import tensor2robot as t2r
from benchmarks.memory import peak_mb

_STEPS, _STATE, _PICTURE = 200, (39,), (64, 64, 3)
_FIRST_ACTION = """
import sys, time
import tensor2robot as t2r
t2r.load_predictor(sys.argv[1]).predict({"seen": [0.0] * int(sys.argv[2])})
print(time.time())
"""


def _export(folder: str, spec: Mapping[str, object]) -> dict[str, str]:
    from tensor2robot.meta_learning import KernelLearner, TaskModel

    base = t2r.GeneralRegressionModel({"seen": spec}, {"action": {"shape": [4]}}, [256, 256])
    saved = t2r.export_model(TaskModel(base, KernelLearner()), None, folder)
    return {"SavedModel": saved, "LiteRT": t2r.load_predictor(saved).save(f"{folder}.tflite")}


def _episodes(count: int, shape: tuple[int, ...]) -> list[dict[str, np.ndarray]]:
    random, size = np.random.default_rng(0), (_STEPS, *shape)
    return [
        {
            "seen": random.random(size)
            if shape == _STATE
            else random.integers(256, None, size, "B"),
            "action": random.random((_STEPS, 4)),
        }
        for _ in range(count)
    ]


def _adding(export: str, repeats: int) -> dict[str, float]:
    *five, sixth = _episodes(6, _STATE)
    task, seconds = t2r.load_predictor(export).adapt_to_episodes(five), []
    for _ in range(repeats):
        start = time.perf_counter()
        task.add_episodes(sixth)
        seconds.append(time.perf_counter() - start)
    return {"median s": float(np.median(seconds)), "slowest s": max(seconds)}


def _restarting(export: str, path: str, repeats: int) -> dict[str, float]:
    task = t2r.load_predictor(export).adapt_to_episodes(_episodes(5, _STATE))
    task.save(path, keep_demonstrations=True)
    seconds = []
    for _ in range(repeats):
        start = time.time()
        seconds.append(float(_python("-c", _FIRST_ACTION, path, str(_STATE[0]))) - start)
    return {"median s": float(np.median(seconds))}


def _long_recording(export: str, episodes: int) -> dict[str, float]:
    predictor, shown = t2r.load_predictor(export), _episodes(episodes, _PICTURE)
    start = time.perf_counter()
    used = predictor.adapt_to_episodes(shown).report["samples_used"]
    seconds = time.perf_counter() - start
    return {"steps": episodes * _STEPS, "samples used": used, "s": seconds, "peak MB": peak_mb()}


def _python(*arguments: str) -> bytes:
    root = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    return subprocess.check_output([sys.executable, *arguments], cwd=root)


def run(quick: bool = False) -> dict[str, dict[str, float]]:
    results, repeats = {}, 3 if quick else 15
    with tempfile.TemporaryDirectory() as folder:
        exports = _export(os.path.join(folder, "state"), {"shape": _STATE})
        for name, export in exports.items():
            results[f"a sixth demonstration, {name}"] = _adding(export, repeats)
        task = os.path.join(folder, "task.tflite")
        results["from start to a first action"] = _restarting(exports["LiteRT"], task, repeats)
        camera = {"shape": _PICTURE, "data_format": "jpeg"}
        for name, export in _export(os.path.join(folder, "pictures"), camera).items():
            printed = _python("-m", "benchmarks.teaching", export, "2" if quick else "100")
            results[f"adapting on pictures, {name}"] = json.loads(printed)
    return results


if __name__ == "__main__":
    figures = _long_recording(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else run()
    print(json.dumps(figures, indent=2))
