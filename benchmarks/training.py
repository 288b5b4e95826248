"""The trainer on second-order MAML: its cost beside a bare XLA loop, its memory, and its traces."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

import tensor2robot as t2r
from benchmarks.memory import resident_mb
from tensor2robot.data import AbstractInputGenerator
from tensor2robot.meta_learning import MAMLInnerLoopGradientDescent, MAMLModel
from tensor2robot.models import RegressionModel
from tensor2robot.training import Hook, Run, train_eval_model

_TASKS, _SHOTS, _BLOCK = 25, 10, 256


class _Sine(RegressionModel):
    def get_feature_specification(self, mode: str) -> Any:
        return t2r.TensorSpecStruct(state=t2r.ExtendedTensorSpec(1, tf.float32))

    def get_label_specification(self, mode: str) -> Any:
        return t2r.TensorSpecStruct(target=t2r.ExtendedTensorSpec(1, tf.float32))

    def create_network(self) -> Any:
        dense = keras.layers.Dense
        return keras.Sequential([dense(40, "relu"), dense(40, "relu"), dense(1)])


class _CountingMAML(MAMLModel):
    traces = 0

    def __init__(self) -> None:
        super().__init__(_Sine(), inner_loop=MAMLInnerLoopGradientDescent(learning_rate=0.01))

    def compute_gradients(self, features: Any, labels: Any) -> Any:
        self.traces += 1
        return super().compute_gradients(features, labels)


def _block() -> tuple[Any, Any]:
    """`_BLOCK` batches of sine waves, stacked."""
    tasks = (_BLOCK, _TASKS)
    x = tf.random.stateless_uniform((2, *tasks, _SHOTS, 1), (0, 0), -5, 5)
    amplitude = tf.random.stateless_uniform((*tasks, 1, 1), (0, 1), 0.1, 5)
    y = amplitude * tf.sin(x + tf.random.stateless_uniform((*tasks, 1, 1), (0, 2), 0, 3.14))
    features = t2r.TensorSpecStruct(
        condition={"features/state": x[0], "labels/target": y[0]},
        inference={"features/state": x[1]},
    )
    return features, t2r.TensorSpecStruct(target=y[1])


class _Waves(AbstractInputGenerator):
    def create_dataset(self, mode: str, params: Any = None) -> tf.data.Dataset:
        batches = tf.data.Dataset.from_tensor_slices(_block())
        return batches.repeat() if mode == "train" else batches.take(2)


class _Watch(Hook):
    def __init__(self) -> None:
        self.times: dict[int, float] = {}
        self.memory: dict[int, float] = {}

    def after_steps(self, run: Run, step: int, loss: float) -> None:
        self.times[step] = time.perf_counter()

    def after_evaluation(self, run: Run, checkpoint: Any, metrics: Any) -> None:
        self.memory[checkpoint.step] = resident_mb()


def _train(steps: int, **options: Any) -> tuple[_Watch, int]:
    watch, model = _Watch(), _CountingMAML()
    with tempfile.TemporaryDirectory() as folder:
        options |= {"model_dir": folder, "max_train_steps": steps, "train_hook_builders": [watch]}
        train_eval_model(model, _Waves(_TASKS), seed=0, progress_bar=False, **options)
    return watch, model.traces


def _bare_ms(steps: int) -> float:
    """The same step with nothing around it: no input pipeline, guard, hook or summary."""
    model, block = _CountingMAML(), _block()
    optimizer, variables = model.create_optimizer_fn(), model.trainable_variables
    optimizer.build(variables)

    def step(index: tf.Tensor) -> list[tf.Tensor]:
        batch = tf.nest.map_structure(lambda stacked: stacked[index], block)
        optimizer.apply(model.compute_gradients(*batch).gradients, variables)
        return [index + 1]

    @tf.function(jit_compile=True, autograph=False)
    def steps_of_a_block() -> tf.Tensor:
        return tf.while_loop(lambda index: index < _BLOCK, step, [0])[0]

    steps_of_a_block().numpy()
    start, calls = time.perf_counter(), steps // _BLOCK
    for _ in range(calls):
        steps_of_a_block().numpy()
    return 1000 * (time.perf_counter() - start) / (calls * _BLOCK)


def _speed(steps: int, rounds: int) -> dict[str, float]:
    bare, ours, start_up = [], [], []
    for _ in range(rounds):
        bare.append(_bare_ms(steps))
        start = time.perf_counter()
        times = _train(steps)[0].times
        first = min(step for step in times if step >= 2 * _BLOCK)
        ours.append(1000 * (times[steps] - times[first]) / (steps - first))
        start_up.append(times[min(times)] - start)
    return {
        "bare_xla_step_ms": statistics.median(bare),
        "trainer_step_ms": statistics.median(ours),
        "trainer_to_bare_ratio": statistics.median(ours) / statistics.median(bare),
        "first_step_s": statistics.median(start_up),
    }


def _memory(steps: int, jit_compile: bool) -> dict[str, float]:
    """Ten checkpoints, evaluations and summaries on the way. The first two are the warm-up."""
    tenth = steps // 10
    options = {"eval_every_steps": tenth, "save_summary_steps": tenth, "jit_compile": jit_compile}
    watch, traces = _train(steps, input_generator_eval=_Waves(_TASKS), **options)
    warm, peak = watch.memory[2 * tenth], max(watch.memory.values())
    return {
        "steps": steps,
        "warm_mb": warm,
        "peak_mb": peak,
        "growth_percent": 100 * (peak / warm - 1),
        "traces": traces,
    }


def _in_new_process(steps: int, jit_compile: bool) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.training", json.dumps([steps, jit_compile])]
    output = subprocess.run(
        command, check=True, stdout=subprocess.PIPE, cwd=Path(__file__).parent.parent
    )
    return json.loads(output.stdout)


def run(quick: bool = False) -> dict[str, dict[str, float]]:
    steps = 1000 if quick else 10_000
    return {
        "maml_step": _speed(steps, rounds=1 if quick else 2),
        "memory_with_xla": _in_new_process(steps, True),
        "memory_without_xla": _in_new_process(steps, False),
    }


if __name__ == "__main__":
    print(json.dumps(_memory(*json.loads(sys.argv[1]))))
