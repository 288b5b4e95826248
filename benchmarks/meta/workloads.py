"""The problems that every implementation solves, as NumPy data, and how one is timed."""

import dataclasses
import json
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from benchmarks.memory import peak_mb

INNER_RATE = 0.01
OUTER_RATE = 1e-3
KERNELS, EMBEDDING = 3, 12
FLOW_WIDTH, FLOW_BLOCKS = 192, 3
FREQUENCIES = (np.pi * np.geomspace(0.5, 16, 8)).astype(np.float32)
EPSILON = 1e-3  # Keras's default for both normalisations.


@dataclasses.dataclass(frozen=True)
class Workload:
    """A net of `layers` hidden layers of `width`, each with `norm` and ReLU, and a linear head.

    On images the hidden layers are 3×3, stride-2 convolutions. Batch norm uses the condition
    samples' statistics for the inference samples too.

    The `method` "maml" takes second-order inner steps. "kernel" is `KernelLearner` over the net.
    "flow" has no tasks: the head gives the context of a `FlowMatchingDecoder`. Other methods name
    our other learners, which have no peers.
    """

    tasks: int
    samples: int  # On each side, unless `queries` is set.
    input_shape: tuple[int, ...]
    layers: int
    width: int
    outputs: int
    norm: str | None = None
    classifies: bool = False
    inner_steps: int = 1
    method: str = "maml"
    queries: int | None = None
    recomputes: bool = False

    @property
    def is_convolutional(self) -> bool:
        return len(self.input_shape) == 3

    @property
    def steps_per_call(self) -> int:
        """How many steps a compiled loop takes, so that the call itself costs little."""
        return 1 if self.is_convolutional else 200 if self.method == "maml" else 20

    def weights(self) -> dict[str, np.ndarray]:
        """`kernel<i>`, `bias<i>`, `gamma<i>` and `beta<i>`, in Keras's layout and order."""
        random = np.random.default_rng(0)
        weights, channels, side = {}, self.input_shape[-1], self.input_shape[0]
        head = FLOW_WIDTH if self.method == "flow" else self.outputs
        for i in range(self.layers + 1):
            is_head = i == self.layers
            window = (3, 3) if self.is_convolutional and not is_head else ()
            if is_head and self.is_convolutional:
                channels *= side * side
            shape = (*window, channels, head if is_head else self.width)
            weights[f"kernel{i}"] = random.normal(size=shape) / np.sqrt(np.prod(shape[:-1]))
            weights[f"bias{i}"] = random.normal(size=shape[-1]) / 10
            if self.norm and not is_head:
                weights |= {f"gamma{i}": np.ones(self.width), f"beta{i}": np.zeros(self.width)}
            channels, side = self.width, -(-side // 2)
        for name, shape in self._further_shapes().items():
            weights[name] = random.normal(size=shape) / np.sqrt(shape[0] * 4 if shape else 1)
            weights[name] += name.startswith("norm_gamma")
        return {name: np.asarray(value, np.float32) for name, value in weights.items()}

    def _further_shapes(self) -> dict[str, tuple[int, ...]]:
        if self.method == "kernel":
            sizes = {"projection": self.width, "skip": self.input_shape[0]}
            return {k: (n, KERNELS * EMBEDDING) for k, n in sizes.items()} | {"log_ridge": ()}
        if self.method != "flow":
            return {}
        width, blocks = FLOW_WIDTH, range(FLOW_BLOCKS)
        shapes: dict[str, tuple[int, ...]] = {"entry": (self.outputs + 2 * len(FREQUENCIES), width)}
        shapes |= {f"norm_{part}{i}": (width,) for i in blocks for part in ("gamma", "beta")}
        for name in (f"{layer}{i}" for layer in ("first", "second") for i in blocks):
            shapes |= {name: (width, width), f"{name}_bias": (width,)}
        return shapes | {"velocity": (width, self.outputs), "velocity_bias": (self.outputs,)}

    def draws(self) -> tuple[np.ndarray, np.ndarray]:
        """The flow's times and noise for comparing gradients. A timed step draws its own."""
        random = np.random.default_rng(2)
        times = random.random((self.samples, 1), np.float32)
        return times, random.standard_normal((self.samples, self.outputs), np.float32)

    def batch(self) -> tuple[np.ndarray, ...]:
        """The condition side's inputs and targets, then the inference side's, if any."""
        random = np.random.default_rng(1)

        def side(*shape: int) -> list[np.ndarray]:
            x = random.normal(size=(*shape, *self.input_shape))
            if self.classifies:
                return [x, np.eye(self.outputs)[random.integers(self.outputs, size=shape)]]
            return [x, random.normal(size=(*shape, self.outputs))]

        if self.method == "flow":
            arrays = side(self.samples)
        else:
            arrays = side(self.tasks, self.samples) + side(self.tasks, self.queries or self.samples)
        return tuple(array.astype(np.float32) for array in arrays)


WORKLOADS = {
    "sinusoid": Workload(25, 10, (1,), 2, 40, 1),
    "omniglot": Workload(32, 5, (28, 28, 1), 4, 64, 5, "batch", classifies=True),
    "pose": Workload(16, 4, (64, 64, 3), 4, 32, 2, "layer"),
    "kernel": Workload(4, 160, (34,), 2, 128, 32, method="kernel", queries=96),
    "flow": Workload(1, 256, (26,), 1, 256, 32, method="flow"),
}


def time_calls(call: Callable[[], Any], steps_per_call: int, seconds: float) -> dict[str, float]:
    """The first call's time, and the median time of a step over the calls of the next `seconds`."""
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    step = statistics.median(times[1:])
    return {"ms": 1e3 * step / steps_per_call, "compile_s": max(0.0, times[0] - step)}


Measure = Callable[[Workload, float], tuple[dict[str, float], Callable[[], Mapping[str, Any]]]]


def serve(implementations: Mapping[str, Measure]) -> None:
    """A worker's main function: measures as its arguments ask, and writes what it found.

    An implementation returns its figures, and a function that gives the meta-gradient at the
    starting weights.
    """
    name, fields, seconds, out = sys.argv[1:]
    workload = Workload(**json.loads(fields))
    figures, gradient = implementations[name](workload, float(seconds))
    figures["peak_mb"] = peak_mb()
    if out:
        np.savez(out, **{key: np.asarray(value) for key, value in gradient().items()})
    print(json.dumps(figures))
