"""MAML in JAX: one jitted call runs several steps with `scan`, over tasks by `vmap` or `map`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.meta.workloads import EPSILON, INNER_RATE, OUTER_RATE, Workload, serve, time_calls


def _predict(work: Workload, w: Any, x: Any) -> Any:
    """Batch norm takes its statistics from the first `work.samples` rows."""
    for i in range(work.layers):
        if work.is_convolutional:
            layout = ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, w[f"kernel{i}"], (2, 2), "SAME", None, None, layout)
        else:
            x = x @ w[f"kernel{i}"]
        x = x + w[f"bias{i}"]
        if work.norm:
            source, axes = (x[: work.samples], (0, 1, 2)) if work.norm == "batch" else (x, -1)
            gain = jax.lax.rsqrt(source.var(axes, keepdims=True) + EPSILON) * w[f"gamma{i}"]
            x = (x - source.mean(axes, keepdims=True)) * gain + w[f"beta{i}"]
        x = jax.nn.relu(x)
    return x.reshape(len(x), -1) @ w[f"kernel{work.layers}"] + w[f"bias{work.layers}"]


def _loss(work: Workload, predictions: Any, y: Any) -> Any:
    if work.classifies:
        return optax.softmax_cross_entropy(predictions, y).mean()
    return jnp.mean((predictions - y) ** 2)


def _task_loss(work: Workload, w: Any, task: Any) -> Any:
    x, y, query, target = task
    for _ in range(work.inner_steps):
        gradient = jax.grad(lambda w: _loss(work, _predict(work, w, x), y))(w)
        w = jax.tree.map(lambda a, g: a - INNER_RATE * g, w, gradient)
    if work.norm == "batch":
        return _loss(work, _predict(work, w, jnp.concatenate([x, query]))[len(x) :], target)
    return _loss(work, _predict(work, w, query), target)


def _measure(vectorize: bool, work: Workload, seconds: float) -> Any:
    task_loss = functools.partial(_task_loss, work)

    def gradient(w: Any, batch: Any) -> Any:
        if vectorize:
            return jax.grad(lambda w: jax.vmap(task_loss, (None, 0))(w, batch).mean())(w)
        per_task = jax.lax.map(lambda task: jax.grad(task_loss)(w, task), batch)
        return jax.tree.map(lambda g: g.mean(0), per_task)

    def step(state: Any, batch: Any) -> Any:
        w, moments = state
        updates, moments = adam.update(gradient(w, batch), moments)
        return (optax.apply_updates(w, updates), moments), None

    adam, start = optax.adam(OUTER_RATE), work.weights()
    steps = 1 if work.is_convolutional else 200
    batches = [jnp.stack([array] * steps) for array in work.batch()]
    state = (start, adam.init(start))

    @jax.jit
    def run(state: Any, batches: Any) -> Any:
        if steps == 1:  # XLA's convolutions are slower inside a loop.
            return step(state, [array[0] for array in batches])[0]
        return jax.lax.scan(step, state, batches)[0]

    def call() -> None:
        nonlocal state
        state = jax.block_until_ready(run(state, batches))

    return time_calls(call, steps, seconds), lambda: jax.jit(gradient)(start, work.batch())


if __name__ == "__main__":
    serve(
        {
            "jax_vmap": functools.partial(_measure, True),
            "jax_map": functools.partial(_measure, False),
        }
    )
