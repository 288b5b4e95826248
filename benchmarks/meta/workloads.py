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
EPSILON = 1e-3  # Keras's default for both normalisations.


@dataclasses.dataclass(frozen=True)
class Workload:
    """A net of `layers` hidden layers of `width`, each with `norm` and ReLU, and a linear head.

    On images the hidden layers are 3×3, stride-2 convolutions. Batch norm uses the condition
    samples' statistics for the inference samples too.
    """

    tasks: int
    samples: int  # On each side.
    input_shape: tuple[int, ...]
    layers: int
    width: int
    outputs: int
    norm: str | None = None
    classifies: bool = False
    inner_steps: int = 1

    @property
    def is_convolutional(self) -> bool:
        return len(self.input_shape) == 3

    def weights(self) -> dict[str, np.ndarray]:
        """`kernel<i>`, `bias<i>`, `gamma<i>` and `beta<i>`, in Keras's layout and order."""
        random = np.random.default_rng(0)
        weights, channels, side = {}, self.input_shape[-1], self.input_shape[0]
        for i in range(self.layers + 1):
            is_head = i == self.layers
            window = (3, 3) if self.is_convolutional and not is_head else ()
            if is_head and self.is_convolutional:
                channels *= side * side
            shape = (*window, channels, self.outputs if is_head else self.width)
            weights[f"kernel{i}"] = random.normal(size=shape) / np.sqrt(np.prod(shape[:-1]))
            weights[f"bias{i}"] = random.normal(size=shape[-1]) / 10
            if self.norm and not is_head:
                weights |= {f"gamma{i}": np.ones(self.width), f"beta{i}": np.zeros(self.width)}
            channels, side = self.width, -(-side // 2)
        return {name: value.astype(np.float32) for name, value in weights.items()}

    def batch(self) -> tuple[np.ndarray, ...]:
        """The condition side's inputs and targets, then the inference side's."""
        random = np.random.default_rng(1)
        shape = (self.tasks, self.samples)

        def side() -> list[np.ndarray]:
            x = random.normal(size=(*shape, *self.input_shape))
            if self.classifies:
                return [x, np.eye(self.outputs)[random.integers(self.outputs, size=shape)]]
            return [x, random.normal(size=(*shape, self.outputs))]

        return tuple(array.astype(np.float32) for array in side() + side())


WORKLOADS = {
    "sinusoid": Workload(25, 10, (1,), 2, 40, 1),
    "omniglot": Workload(32, 5, (28, 28, 1), 4, 64, 5, "batch", classifies=True),
    "pose": Workload(16, 4, (64, 64, 3), 4, 32, 2, "layer"),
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
