"""Lowers our training step as it is traced for a GPU, and has JAX run it or count its launches.

The steps stay in `runs/gpu`. A GPU machine needs those, the peers' environment and no TensorFlow:

    python -m benchmarks.meta.stablehlo runs/gpu
"""

import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

from benchmarks.meta.tensorflow_side import create_batch, create_model
from benchmarks.meta.workloads import WORKLOADS, Workload
from tensor2robot.training.default.step import Step, TrainState
from tensor2robot.training.devices import Cluster

_FOLDER = Path("runs/gpu")
_GPU = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")


def lower(work: Workload, count: int, path: Path) -> None:
    """Writes the HLO of `count` steps with Adam, its arguments, and their loss here."""
    model = create_model(work)
    state = TrainState(model, Cluster())
    step = Step(model, state, 0, None)

    @tf.function(jit_compile=True, autograph=False)
    def take_steps(batch: Any, first: tf.Tensor) -> tf.Tensor:
        def turn(number: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return number + 1, step.unguarded(batch, number)

        if count == 1:
            return step.unguarded(batch, first)
        return tf.while_loop(lambda number, _: number < first + count, turn, (first, 0.0))[1]

    batch = [{key: tf.constant(x) for key, x in side.items()} for side in create_batch(work)]
    given = batch, tf.constant(0, tf.int64)
    with mock.patch.object(tf.config, "get_visible_devices", lambda *_: [_GPU]):
        traced = take_steps.get_concrete_function(*given)
    values = {id(variable.handle): variable.numpy() for variable in traced.variables}
    arguments = [*tf.nest.flatten(given), *(values[id(h)] for h in traced.captured_inputs)]
    path.write_bytes(take_steps.experimental_get_compiler_ir(*given)("hlo_serialized"))
    np.savez(path.with_suffix(".npz"), *arguments, loss=take_steps(*given))


def run(quick: bool, peers: str, workloads: Sequence[str]) -> dict[str, dict[str, float]]:
    names = workloads or (["sinusoid"] if quick else list(WORKLOADS))
    _FOLDER.mkdir(parents=True, exist_ok=True)
    for name in names:
        for count in {1, WORKLOADS[name].steps_per_call}:
            lower(WORKLOADS[name], count, _FOLDER / f"{name}-{count}.hlo")
    command = [peers, "-m", "benchmarks.meta.stablehlo", str(_FOLDER), *names]
    env = os.environ | {"JAX_PLATFORMS": ""}
    return json.loads(subprocess.check_output(command, text=True, env=env).splitlines()[-1])
