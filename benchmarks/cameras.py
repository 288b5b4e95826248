"""`t2r teach` from five 200-step demonstrations of two 640×480 cameras, and the task's actions."""

import subprocess
import sys
import tempfile
import time

import numpy as np

import tensor2robot as t2r
from benchmarks.memory import peak_mb
from tensor2robot.bin import t2r as command

_ROOM = np.kron(np.random.default_rng(0).integers(60, 160, (12, 16, 3)), np.ones((40, 40, 1)))


def _observe(to_goal: np.ndarray) -> dict[str, np.ndarray]:
    frame, (top, left) = _ROOM.astype(np.uint8), (200 + 150 * to_goal).astype(int)
    frame[top : top + 60, left : left + 60] = 220, 30, 30
    return {"wrist": frame, "side": frame[::-1], "joints": np.tile(to_goal, 3)}


def _record(folder: str, count: int, steps: int) -> None:
    with t2r.EpisodeWriter(folder) as writer:
        for start in np.random.default_rng(0).uniform(-1, 1, (count, 2)):
            writer.start_episode("reach")
            for to_goal in np.linspace(start, 0, steps):
                writer.add_step({**_observe(to_goal), "action": np.tile(to_goal / 50, 3)})
            writer.end_episode()


def run(quick: bool = False) -> dict[str, dict[str, float]]:
    results = {}
    for count in (2,) if quick else (5, 50):
        with tempfile.TemporaryDirectory() as folder:
            demos, path = f"{folder}/demos", f"{folder}/task.tflite"
            _record(demos, count, 20 if quick else 200)
            start = time.perf_counter()
            printed = subprocess.check_output([sys.executable, "-m", __name__, demos, path])
            figures = {"s": time.perf_counter() - start, "peak MB": float(printed.split()[-1])}
            task, seen, seconds = t2r.load_predictor(path), _observe(np.full(2, 0.2)), []
            for _ in range(100):
                start = time.perf_counter()
                task.predict(seen)
                seconds.append(time.perf_counter() - start)
        results[f"teaching from {count}"] = figures | {"predict ms": 1e3 * np.median(seconds)}
    return results


if __name__ == "__main__":
    t2r.configure_tensorflow()
    status = command.run(["teach", sys.argv[1], "--out", sys.argv[2]])
    print(peak_mb())
    sys.exit(status)
