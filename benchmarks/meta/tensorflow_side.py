"""Ours, through the public trainer with default settings, and a plain `tf.map_fn` script."""

import functools
import itertools
import statistics
import tempfile
import time
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

import tensor2robot as t2r
from benchmarks.meta.workloads import (
    EMBEDDING,
    EPSILON,
    FLOW_BLOCKS,
    FLOW_WIDTH,
    INNER_RATE,
    KERNELS,
    OUTER_RATE,
    Workload,
    serve,
    time_calls,
)
from tensor2robot import meta_learning as meta
from tensor2robot.data import AbstractInputGenerator
from tensor2robot.layers import FlowMatchingDecoder
from tensor2robot.models import create_adam_optimizer
from tensor2robot.training import Hook

_INNER_LOOPS = {
    "maml": meta.MAMLInnerLoopGradientDescent,
    "first_order": functools.partial(meta.MAMLInnerLoopGradientDescent, use_second_order=False),
    "anil": meta.ANILInnerLoop,
    "meta_sgd": meta.MetaSGDInnerLoop,
    "maml++": meta.MAMLPlusPlusInnerLoop,
    "reptile": meta.ReptileInnerLoop,
    "learned_loss": meta.LearnedLossInnerLoop,
    "ridge": lambda learning_rate: meta.RidgeInnerLoop(),
}


def _loss(work: Workload, predictions: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    if work.classifies:
        return -tf.reduce_mean(tf.reduce_sum(y * tf.nn.log_softmax(predictions), -1))
    return tf.reduce_mean(tf.square(predictions - y))


class _Base(t2r.AbstractT2RModel):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.work = work

    def get_feature_specification(self, mode: str) -> Any:
        return t2r.TensorSpecStruct(x=t2r.ExtendedTensorSpec(self.work.input_shape, tf.float32))

    def get_label_specification(self, mode: str) -> Any:
        return t2r.TensorSpecStruct(y=t2r.ExtendedTensorSpec(self.work.outputs, tf.float32))

    def create_network(self) -> Any:
        work, layers, stack = self.work, keras.layers, []
        norms = {"batch": layers.BatchNormalization, "layer": layers.LayerNormalization}
        for _ in range(work.layers):
            if work.is_convolutional:
                stack.append(layers.Conv2D(work.width, 3, strides=2, padding="same"))
            else:
                stack.append(layers.Dense(work.width))
            stack += [norms[work.norm](), layers.ReLU()] if work.norm else [layers.ReLU()]
        return keras.Sequential([*stack, layers.Flatten(), layers.Dense(work.outputs)])

    def inference_network_fn(self, features: Any, labels: Any, mode: str, *_: Any) -> Any:
        return {"inference_output": self.network(features.x, training=mode == "train")}

    def model_train_fn(self, features: Any, labels: Any, outputs: Any, *_: Any) -> tf.Tensor:
        return _loss(self.work, outputs["inference_output"], labels.y)


def create_batch(work: Workload) -> tuple[Any, Any]:
    if work.method == "flow":
        x, y = work.batch()
        return t2r.TensorSpecStruct(x=x), t2r.TensorSpecStruct(y=y)
    x, y, query, target = work.batch()
    features = t2r.TensorSpecStruct(
        condition={"features": {"x": x}, "labels": {"y": y}}, inference={"features": {"x": query}}
    )
    return features, t2r.TensorSpecStruct(y=target)


class _SameBatch(AbstractInputGenerator):
    def __init__(self, work: Workload) -> None:
        super().__init__(len(work.batch()[0]))
        self._work = work

    def create_dataset(self, mode: str, params: Any = None) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensors(create_batch(self._work)).repeat()


class _Stopwatch(Hook):
    """Notes when each compiled call ends, so a step's time includes all the trainer's own work."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.marks: list[tuple[float, int]] = []

    def begin(self, run: Any) -> None:
        self.marks.append((time.perf_counter(), 0))

    def after_steps(self, run: Any, step: int, loss: float) -> None:
        self.marks.append((time.perf_counter(), step))
        if len(self.marks) > 5 and self.marks[-1][0] - self.marks[1][0] > self._seconds:
            run.request_stop()


def _model(work: Workload) -> Any:
    adam = {"create_optimizer_fn": create_adam_optimizer(OUTER_RATE)}
    if work.method == "flow":
        specs = {"x": {"shape": work.input_shape}}, {"y": {"shape": [work.outputs]}}
        decoder = functools.partial(FlowMatchingDecoder, width=FLOW_WIDTH, num_blocks=FLOW_BLOCKS)
        sizes = [work.width] * work.layers
        return t2r.GeneralRegressionModel(*specs, sizes, action_decoder=decoder, **adam)
    if work.method == "kernel":
        return meta.TaskModel(_Base(work), meta.KernelLearner(EMBEDDING, KERNELS), **adam)
    if work.method == "nearest_neighbor":
        return meta.TaskModel(_Base(work), meta.NearestNeighborLearner(), **adam)
    loop = _INNER_LOOPS[work.method](learning_rate=INNER_RATE)
    settings = {"inner_loop": loop, "recompute_inner_steps": work.recomputes, **adam}
    return meta.MAMLModel(_Base(work), None, work.inner_steps, **settings)


def create_model(work: Workload) -> Any:
    model = _model(work)
    weights = work.weights().values()  # A learner with no peer keeps its own first values.
    for variable, value in zip(model.trainable_variables, weights, strict=False):
        variable.assign(value)
    return model


def _ours(work: Workload, seconds: float) -> Any:
    def gradient() -> dict[str, Any]:
        model, batch = create_model(work), create_batch(work)
        use_xla = model.prefers_xla(batch[0])[0]
        step = tf.function(model.compute_gradients, autograph=False, jit_compile=use_xla)
        times, noise = (draw[:, None] for draw in work.draws())
        with mock.patch.multiple(
            tf.random, stateless_uniform=lambda *_: times, stateless_normal=lambda *_: noise
        ):
            return dict(zip(work.weights(), step(*batch).gradients, strict=True))

    watch = _Stopwatch(seconds)
    with tempfile.TemporaryDirectory() as folder:
        t2r.train_eval_model(
            create_model(work), _SameBatch(work), None, 10**9, folder, train_hook_builders=[watch]
        )
    marks = watch.marks
    pairs = itertools.pairwise(marks[1:])
    # One entry for each step, since calls differ in length.
    times = [(t1 - t0) / (n1 - n0) for (t0, n0), (t1, n1) in pairs for _ in range(n1 - n0)]
    step = statistics.median(times)
    return {"ms": 1e3 * step, "compile_s": marks[1][0] - marks[0][0] - step * marks[1][1]}, gradient


def _predict(work: Workload, w: Any, x: tf.Tensor) -> tf.Tensor:
    """Batch norm takes its statistics from the first `work.samples` rows."""
    for i in range(work.layers):
        kernel = w[f"kernel{i}"]
        x = (tf.nn.conv2d(x, kernel, 2, "SAME") if work.is_convolutional else x @ kernel) + w[
            f"bias{i}"
        ]
        if work.norm:
            source, axes = (x[: work.samples], [0, 1, 2]) if work.norm == "batch" else (x, [3])
            mean = tf.reduce_mean(source, axes, keepdims=True)
            variance = tf.reduce_mean(tf.square(source - mean), axes, keepdims=True)
            x = tf.nn.batch_normalization(x, mean, variance, w[f"beta{i}"], w[f"gamma{i}"], EPSILON)
        x = tf.nn.relu(x)
    return tf.reshape(x, [x.shape[0], -1]) @ w[f"kernel{work.layers}"] + w[f"bias{work.layers}"]


def _map_fn(work: Workload, seconds: float) -> Any:
    def task_loss(w: Any, x: Any, y: Any, query: Any, target: Any) -> tf.Tensor:
        for _ in range(work.inner_steps):
            with tf.GradientTape() as tape:
                tape.watch(w)
                loss = _loss(work, _predict(work, w, x), y)
            w = {name: w[name] - INNER_RATE * g for name, g in tape.gradient(loss, w).items()}
        if work.norm == "batch":
            return _loss(work, _predict(work, w, tf.concat([x, query], 0))[work.samples :], target)
        return _loss(work, _predict(work, w, query), target)

    def gradient(w: Any) -> Any:
        w = {name: tf.convert_to_tensor(value) for name, value in w.items()}
        with tf.GradientTape() as tape:
            tape.watch(w)
            losses = tf.map_fn(
                lambda task: task_loss(w, *task), batch, fn_output_signature=tf.float32
            )
            loss = tf.reduce_mean(losses)
        return tape.gradient(loss, w)

    @tf.function(autograph=False)
    def step() -> None:
        adam.apply_gradients([(g, variables[name]) for name, g in gradient(variables).items()])

    batch = tuple(tf.Variable(array, trainable=False) for array in work.batch())
    variables = {name: tf.Variable(value) for name, value in work.weights().items()}
    adam = keras.optimizers.Adam(OUTER_RATE)
    adam.build(list(variables.values()))
    return time_calls(step, 1, seconds), tf.function(
        lambda: gradient(work.weights()), autograph=False
    )


if __name__ == "__main__":
    serve({"t2r": _ours, "tf_map_fn": _map_fn})
