"""What a served call adds, a control loop with a slow model, and many clients through many swaps.

`python -m benchmarks.serving [call] [loop] [swaps] [--quick]` runs some of them.
"""

import argparse
import collections
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import tensor2robot as t2r
from benchmarks.memory import resident_mb
from tensor2robot.export.versions import write_version
from tensor2robot.policies import RegressionPolicy
from tensor2robot.serving import protocol
from tensor2robot.specs.array_spec import ArraySpec

Results = dict[str, dict[str, float]]

_CHUNK, _CLIENTS, _CLIENT_HZ = 16, 8, 5


@contextlib.contextmanager
def _server(export: str) -> Iterator[tuple[str, int]]:
    """Yields the URL and the process id of `t2r serve`."""
    command = [sys.executable, "-m", "tensor2robot.bin.t2r", "serve", export, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1], process.pid
        finally:
            process.terminate()


def _model(features: Mapping[str, Any]) -> Any:
    labels, window = {"action": {"shape": [_CHUNK, 7]}}, t2r.EpisodeWindow(chunk=_CHUNK)
    return t2r.GeneralRegressionModel(features, labels, [64], episode_window=window)


def call(folder: str, quick: bool) -> Results:
    from websockets.sync.client import connect

    model = _model({"image": {"shape": [224, 224, 3], "dtype": "uint8"}, "state": {"shape": [7]}})
    export = t2r.export_model(model, None, os.path.join(folder, "camera.tflite"))
    image = np.random.default_rng(0).integers(256, size=(224, 224, 3), dtype=np.uint8)
    observation = {"image": image, "state": np.zeros(7, np.float32)}
    with _server(export) as (url, _), connect(url, compression=None, proxy=None) as connection:
        connection.recv()

        def as_openpi(observation: Mapping[str, np.ndarray]) -> None:
            connection.send(protocol.encode(observation))
            protocol.decode(connection.recv())

        calls = {
            "local": t2r.load_predictor(export).predict,
            "remote predictor": t2r.load_predictor(url).predict,
            "openpi's messages": as_openpi,
        }
        times = collections.defaultdict(list)
        for _ in range(20 if quick else 1000):  # In turn, so that drift touches all alike.
            for name, predict in calls.items():
                start = time.perf_counter()
                predict(observation)
                times[name].append((time.perf_counter() - start) * 1e3)
    local = times.pop("local")
    figures = {"local p50 ms": float(np.median(local))}
    for name, values in times.items():
        for share in (50, 99):
            added = np.percentile(values, share) - np.percentile(local, share)
            figures[f"{name}: added to p{share}, ms"] = float(added)
    return {"a served call with a 224x224 camera": figures}


class _SlowClock:
    """A predictor whose every action is the number of the tick that it is meant for."""

    can_adapt, episode_window = False, t2r.EpisodeWindow(chunk=_CHUNK)

    def __init__(self) -> None:
        self.feature_specs = {"tick": ArraySpec((1,), np.dtype(np.float32))}
        self.label_specs: dict[str, ArraySpec] = {}
        self._seconds = 0.7

    def predict(self, features: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        time.sleep(self._seconds)
        self._seconds = 0.1
        return {"inference_output": features["tick"] + np.arange(_CHUNK)[:, None]}

    def start_episode(self) -> None:
        pass


def loop(folder: str, quick: bool) -> Results:
    policy, period = RegressionPolicy(_SlowClock(), background=True, hold="last"), 1 / 30
    policy.reset()
    first, start = policy.SelectAction([0]), time.monotonic()
    ticks, steps = np.arange(1, 30 if quick else 1800), []
    for tick in ticks:
        time.sleep(max(0, start + tick * period - time.monotonic()))
        before, action = time.monotonic(), policy.SelectAction([tick])
        steps.append((before, time.monotonic(), action[0], policy.status == "waiting"))
    began, ended, actions, waited = np.transpose(steps)
    figures = {
        "ticks": len(ticks),
        "missed ticks": int(np.sum(ended > start + (ticks + 1) * period)),
        "ticks with no action": int(waited.sum()),
        "actions meant for another tick": int(np.sum(actions != ticks)),
        "first actions skipped": int(first[0]),
        "slowest SelectAction, ms": float((ended - began).max() * 1e3),
    }
    return {"30 Hz, with 100 ms of inference and a first call of 700 ms": figures}


def swaps(folder: str, quick: bool) -> Results:
    from tensor2robot.meta_learning import KernelLearner, TaskModel

    model = TaskModel(_model({"state": {"shape": [7]}}), learner=KernelLearner())
    exports: dict[str, list[str]] = {"savedmodel": [], "litert": []}
    for step in range(2):
        model.named_variables["kernel/log_ridge"].assign(-float(step))
        for format, paths in exports.items():
            path = os.path.join(folder, format)
            paths.append(t2r.export_model(model, None, path, format, global_step=step))
    count, seconds = (2, 10) if quick else (20, 30)
    with ThreadPoolExecutor() as pool:  # Side by side, since each mostly sleeps.
        runs = {name: pool.submit(_swaps, paths, count, seconds) for name, paths in exports.items()}
        return {f"eight clients through swaps, {name}": run.result() for name, run in runs.items()}


def _swaps(exports: list[str], count: int, seconds: float) -> dict[str, float]:
    served, stop = f"{os.path.dirname(exports[0])}-served", threading.Event()
    local = [t2r.load_predictor(path) for path in exports]

    def publish(number: int) -> None:
        write_version(
            served, lambda to: shutil.copytree(exports[number % 2], to, dirs_exist_ok=True)
        )

    def client(seed: int) -> collections.Counter[str]:
        states, actions = np.random.default_rng(seed).normal(size=(2, 5, 100, 7))
        episodes = [{"state": s, "action": a} for s, a in zip(states, actions, strict=True)]
        query, counts = {"state": states[0, 0] + 0.1}, collections.Counter[str]()
        right = [p.adapt_to_episodes(episodes).predict(query)["inference_output"] for p in local]
        with t2r.load_predictor(url) as remote:
            task = remote.adapt_to_episodes(episodes)
        ready.wait(600)
        last = 0
        while not stop.wait(1 / _CLIENT_HZ):
            counts["calls"] += 1
            try:
                action = task.predict(query)["inference_output"]
            except t2r.T2RError:
                counts["failed calls"] += 1
                continue
            matches = [np.allclose(action, answer, atol=1e-4) for answer in right]
            counts["wrong answers"] += sum(matches) != 1
            counts["swaps"] += not matches[last]
            last = int(matches[1])
        return counts

    publish(0)
    ready, memory = threading.Barrier(_CLIENTS + 1), []
    with _server(served) as (url, pid), ThreadPoolExecutor(_CLIENTS) as pool:
        clients = pool.map(client, range(_CLIENTS))
        try:
            ready.wait(600)
            for number in range(1, count + 1):
                publish(number)
                time.sleep(seconds)
                memory.append((resident_mb(pid), resident_mb()))
        finally:
            stop.set()
        counts = list(clients)
    figures = {"seconds": count * seconds, "fewest swaps seen": min(c["swaps"] for c in counts)}
    for name in ("calls", "failed calls", "wrong answers"):
        figures[name] = sum(c[name] for c in counts)
    for side, who in enumerate(("server", "clients")):
        for number in (1, count // 2, count):
            figures[f"{who} MB after swap {number}"] = memory[number - 1][side]
    return figures


PARTS = {"call": call, "loop": loop, "swaps": swaps}


def run(quick: bool = False, parts: tuple[str, ...] = ()) -> Results:
    results: Results = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in parts or PARTS:
            results |= PARTS[name](folder, quick)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {list(PARTS)}; default: all")
    parser.add_argument("--quick", action="store_true", help="only check that it all runs")
    args = parser.parse_args()
    print(json.dumps(run(args.quick, args.parts), indent=2))
