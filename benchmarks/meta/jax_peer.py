"""JAX: one jitted call runs several steps with `scan`, over tasks by `vmap` or `map`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.meta.workloads import (
    EMBEDDING,
    EPSILON,
    FLOW_BLOCKS,
    FREQUENCIES,
    INNER_RATE,
    KERNELS,
    OUTER_RATE,
    Workload,
    serve,
    time_calls,
)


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


def _maml_loss(work: Workload, w: Any, task: Any) -> Any:
    x, y, query, target = task
    for _ in range(work.inner_steps):
        gradient = jax.grad(lambda w: _loss(work, _predict(work, w, x), y))(w)
        w = jax.tree.map(lambda a, g: a - INNER_RATE * g, w, gradient)
    if work.norm == "batch":
        return _loss(work, _predict(work, w, jnp.concatenate([x, query]))[len(x) :], target)
    return _loss(work, _predict(work, w, query), target)


def _kernel_loss(work: Workload, w: Any, task: Any) -> Any:
    x, y, query, target = task
    count, hidden = len(x), jnp.concatenate([x, query])
    z = hidden @ w["skip"]
    for i in range(work.layers):
        hidden = jax.nn.relu(hidden @ w[f"kernel{i}"] + w[f"bias{i}"])
    prior = hidden @ w[f"kernel{work.layers}"] + w[f"bias{work.layers}"]
    z = (z + hidden @ w["projection"]).reshape(-1, KERNELS, EMBEDDING).swapaxes(0, 1)
    norms = jnp.sum(z * z, -1)
    squares = norms[..., None] + norms[:, None, :count] - 2 * z @ z[:, :count].mT
    r = jnp.sqrt(jnp.maximum(squares, 0) + 1e-6)
    kernel, residuals = jnp.mean((1 + r) * jnp.exp(-r), 0), y - prior[:count]
    matrix = kernel[:count] + (jnp.exp(w["log_ridge"]) + 1e-3) * jnp.eye(count)
    solved = jax.scipy.linalg.solve(matrix, residuals - residuals.mean(0), assume_a="pos")
    return _loss(work, prior[count:] + residuals.mean(0) + kernel[count:] @ solved, target)


def _flow_loss(work: Workload, w: Any, batch: Any) -> Any:
    x, y, times, noise = batch
    phases = times * FREQUENCIES
    entries = [(1 - times) * noise + times * y, jnp.sin(phases), jnp.cos(phases)]
    hidden = jnp.concatenate(entries, -1) @ w["entry"] + _predict(work, w, x)
    for i in range(FLOW_BLOCKS):
        normal = jax.nn.standardize(hidden, epsilon=EPSILON)
        inner = (normal * w[f"norm_gamma{i}"] + w[f"norm_beta{i}"]) @ w[f"first{i}"]
        hidden += jax.nn.silu(inner + w[f"first{i}_bias"]) @ w[f"second{i}"] + w[f"second{i}_bias"]
    return _loss(work, hidden @ w["velocity"] + w["velocity_bias"], y - noise)


def _measure(vectorize: bool, scan: bool, work: Workload, seconds: float) -> Any:
    losses = {"maml": _maml_loss, "kernel": _kernel_loss, "flow": _flow_loss}
    loss, is_flow = functools.partial(losses[work.method], work), work.method == "flow"

    def gradient(w: Any, batch: Any) -> Any:
        if is_flow:
            return jax.grad(loss)(w, batch)
        if vectorize:
            return jax.grad(lambda w: jax.vmap(loss, (None, 0))(w, batch).mean())(w)
        per_task = jax.lax.map(lambda task: jax.grad(loss)(w, task), batch)
        return jax.tree.map(lambda g: g.mean(0), per_task)

    def step(state: Any, batch: Any) -> Any:
        w, moments = state
        if is_flow:
            first, second = jax.random.split(jax.random.key(moments[0].count))
            times = jax.random.uniform(first, (work.samples, 1))
            batch = *batch, times, jax.random.normal(second, batch[1].shape)
        updates, moments = adam.update(gradient(w, batch), moments)
        return (optax.apply_updates(w, updates), moments), None

    adam, start = optax.adam(OUTER_RATE), work.weights()
    steps = work.steps_per_call if scan else 1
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

    fixed = work.batch() + (work.draws() if is_flow else ())
    return time_calls(call, steps, seconds), lambda: jax.jit(gradient)(start, fixed)


if __name__ == "__main__":
    serve(
        {
            "jax_vmap": functools.partial(_measure, True, True),
            "jax_map": functools.partial(_measure, False, True),
            "jax_unscanned": functools.partial(_measure, True, False),
        }
    )
