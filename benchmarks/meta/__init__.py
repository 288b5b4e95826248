"""One whole training step, in milliseconds, beside JAX, PyTorch and plain TensorFlow.

Each implementation runs alone in a process of its own. They take turns for several rounds, so that
a busy minute does not fall on one alone, and the median is reported. No figure is reported unless
its gradient agrees with ours.
"""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.meta.workloads import WORKLOADS, Workload

_ROUNDS = 3
_MODULES = {
    "t2r": "tensorflow_side",
    "tf": "tensorflow_side",
    "jax": "jax_peer",
    "torch": "torch_peer",
}
_DENSE = {
    "maml": ("t2r", "tf_map_fn", "jax_vmap", "jax_map", "torch_func", "torch_compile"),
    "kernel": ("t2r", "jax_vmap", "jax_map", "torch_func", "torch_compile"),
    "flow": ("t2r", "jax_vmap", "jax_unscanned", "torch_func", "torch_compile"),
}
# Vectorised convolutions take JAX about ten times as long as mapped ones on a CPU.
_CONVOLUTIONAL = (
    "t2r",
    "tf_map_fn",
    "jax_map",
    "torch_func",
    "torch_compile",
    "torch_loop_fused_norm",
)


def measure(
    name: str, work: Workload, seconds: float, peers: str = "", gradient: Path | None = None
) -> dict[str, float]:
    """Returns `ms`, `compile_s` and `peak_mb`, and saves the meta-gradient if asked to."""
    module = _MODULES[name.split("_")[0]]
    python = peers if module.endswith("peer") else sys.executable
    arguments = [name, json.dumps(dataclasses.asdict(work)), str(seconds), str(gradient or "")]
    command = [python, "-m", f"benchmarks.meta.{module}", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    if done.returncode:
        raise RuntimeError(f"{name} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def _check_agreement(name: str, ours: Path, theirs: Path) -> None:
    with np.load(ours) as expected, np.load(theirs) as found:
        difference = sum(np.sum(np.square(found[key] - expected[key])) for key in expected)
        error = np.sqrt(difference / sum(np.sum(np.square(expected[key])) for key in expected))
    # In float32, a few ReLUs near zero fall on different sides.
    if not error < 1e-2:
        raise RuntimeError(f"{name}'s meta-gradient differs from ours by {error:.1e} of its norm")


def run(
    quick: bool = False, peers: str = "", workloads: Sequence[str] = ()
) -> dict[str, dict[str, float]]:
    os.environ["JAX_PLATFORMS"] = "cpu"
    results: dict[str, dict[str, float]] = {}
    for workload in workloads or WORKLOADS:
        work = WORKLOADS[workload]
        work = dataclasses.replace(work, tasks=2) if quick else work
        names = _CONVOLUTIONAL if work.is_convolutional else _DENSE[work.method]
        seconds, figures = 0.1 if quick else 4.0, {}
        with tempfile.TemporaryDirectory() as folder:
            for name in names:
                gradient = Path(folder, f"{name}.npz")
                figures[name] = [measure(name, work, seconds, peers, gradient)]
                _check_agreement(name, Path(folder, "t2r.npz"), gradient)
        for name in () if quick else names * (_ROUNDS - 1):
            figures[name].append(measure(name, work, seconds, peers))
        for suffix, key in (("", "ms"), ("_compile_s", "compile_s"), ("_peak_mb", "peak_mb")):
            results[workload + suffix] = {
                name: statistics.median(found[key] for found in figures[name]) for name in names
            }
    return results
