"""Running a function of one task over a batch of tasks."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.parallel_for import control_flow_ops as parallel_for

from tensor2robot import randomness
from tensor2robot._internal import compat
from tensor2robot._internal.compat import call_as_traced, map_side_by_side
from tensor2robot.models.compilation import has_accelerator

Tensors = Mapping[str, tf.Tensor]
TaskFunction = Callable[[Tensors], dict[str, tf.Tensor]]

_OPAQUE = re.compile("IdentityN|Call|While|If$|Case")  # A custom gradient is an IdentityN.


def count_of(tensors: Tensors) -> Any:
    """The size of axis 0: an int if it is known while tracing, else a tensor."""
    first = next(iter(tensors.values()))
    return tf.shape(first)[0] if first.shape[0] is None else first.shape[0]


def _seeded(function: TaskFunction, count: Any) -> Callable[[Any], dict[str, tf.Tensor]]:
    """Keys a task's random draws by its place in the global batch, however that is sharded."""
    first = randomness.replica_index() * count

    @tf.autograph.experimental.do_not_convert
    def run(indexed: tuple[Any, Tensors]) -> dict[str, tf.Tensor]:
        index, task = indexed
        with randomness.fold_scope(first + index):
            return dict(function(task))

    return run


def _at(tasks: Tensors, index: Any) -> tuple[Any, Tensors]:
    return index, {key: tf.gather(value, index) for key, value in tasks.items()}


def _traced(run: Callable[[Any], Any], tasks: Tensors, index_shape: list[int]) -> Any:
    """`run` on the tasks at an index. Tracing it first tells a loop what it will return."""
    function = tf.function(lambda index: run(_at(tasks, index)), autograph=False)
    return function.get_concrete_function(tf.TensorSpec(index_shape, tf.int32))


def _vectorized(run: Callable[[Any], Any]) -> Callable[[Any], dict[str, tf.Tensor]]:
    return lambda indexed: tf.vectorized_map(run, indexed, warn=False)


class _Opaque(Exception):
    """The tasks' graph has an op whose gradient vectorising may lose or slow."""


def differentiated_together(
    differentiate: Callable[[TaskFunction, Tensors], dict[str, tf.Tensor]],
    function: TaskFunction,
    tasks: Tensors,
) -> dict[str, tf.Tensor] | None:
    """Calls `differentiate` on the vectorised mean of `function`. None: that would not be safe."""

    def mean(tasks: Tensors) -> dict[str, tf.Tensor]:
        means = mean_over_tasks(function, tasks, vectorize=True, chunk=None)
        if any(_OPAQUE.search(op.type) for op in tf.compat.v1.get_default_graph().get_operations()):
            raise _Opaque
        return means

    # Under XLA, `tf.vectorized_map` would make itself a function, whose gradient is compiled anew
    # at every step. This function prunes its scaffolding just as well.
    with (
        contextlib.suppress(_Opaque),
        compat.swapped([(parallel_for, "_is_under_xla_context", bool)]),
    ):
        return tf.function(lambda: differentiate(mean, tasks), autograph=False)()
    return None


def map_tasks(function: TaskFunction, tasks: Tensors, vectorize: bool) -> dict[str, tf.Tensor]:
    """Stacks the results of `function` on each slice of `tasks`."""
    count = count_of(tasks)
    if isinstance(count, int) and count == 1:
        result = function({key: tf.squeeze(value, 0) for key, value in tasks.items()})
        return {key: tf.expand_dims(value, 0) for key, value in result.items()}
    run = _seeded(function, count)
    if vectorize:
        return _vectorized(run)((tf.range(count), dict(tasks)))
    if tf.executing_eagerly():
        results = [run(_at(tasks, index)) for index in range(count)]
        return {key: tf.stack([result[key] for result in results]) for key in results[0]}
    traced = _traced(run, tasks, [])
    body = tf.autograph.experimental.do_not_convert(lambda index: traced(index))
    return tf.map_fn(body, tf.range(count), fn_output_signature=traced.output_dtypes)


def mean_over_tasks(
    function: TaskFunction, tasks: Tensors, vectorize: bool, chunk: int | None
) -> dict[str, tf.Tensor]:
    """Averages results of a fixed shape, holding those of at most `chunk` tasks at a time."""
    count = count_of(tasks)
    run = _seeded(function, count)
    if vectorize and (chunk is None or (isinstance(count, int) and count <= chunk)):
        stacked = _vectorized(run)((tf.range(count), dict(tasks)))
        return {key: tf.reduce_mean(value, 0) for key, value in stacked.items()}
    if vectorize:
        assert chunk is not None
        total = _sum_chunks(_traced(_vectorized(run), tasks, [chunk]), count, chunk)
    elif tf.executing_eagerly():
        total = run(_at(tasks, 0))
        for index in range(1, count):
            total = tf.nest.map_structure(tf.add, total, run(_at(tasks, index)))
    else:
        total = _sum_side_by_side(_traced(run, tasks, []), count, chunk)
    return {key: value / tf.cast(count, value.dtype) for key, value in total.items()}


def _zeros(like: Tensors, from_axis: int) -> dict[str, tf.Tensor]:
    return {key: tf.zeros(value.shape[from_axis:], value.dtype) for key, value in like.items()}


def _sum(term: Callable[[Any], Any], count: Any, zeros: Any) -> dict[str, tf.Tensor]:
    return tf.while_loop(
        lambda index, _: index < count,
        lambda index, total: (index + 1, tf.nest.map_structure(tf.add, total, term(index))),
        (0, zeros),
        parallel_iterations=1,
    )[1]


def sum_of_turns(traced: Any, count: Any) -> dict[str, tf.Tensor]:
    """Adds up a traced function of 0, 1, ... `count` − 1, one after another."""
    return _sum(traced, count, _zeros(traced.structured_outputs, 0))


def _sum_side_by_side(traced: Any, count: Any, chunk: int | None) -> dict[str, tf.Tensor]:
    """Deals the tasks out to a loop for each core, since the turns of one loop never overlap."""
    zeros = functools.partial(_zeros, traced.structured_outputs, 0)
    cores = _usable_cores()
    lanes = min(cores, chunk or cores, count if isinstance(count, int) else cores)
    if lanes == 1:
        return sum_of_turns(traced, count)

    def lane_total(lane: tf.Tensor) -> dict[str, tf.Tensor]:
        def term(turn: tf.Tensor) -> dict[str, tf.Tensor]:
            return call_as_traced(traced, turn * lanes + lane, cores // lanes)

        return _sum(term, -((lane - count) // lanes), zeros())

    totals = map_side_by_side(lane_total, tf.range(lanes), cores // lanes)
    return {key: tf.reduce_sum(total, 0) for key, total in totals.items()}


def _usable_cores() -> int:
    if has_accelerator() or tf.__internal__.get_enclosing_xla_context() is not None:
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _sum_chunks(traced: Any, count: Any, chunk: int) -> dict[str, tf.Tensor]:
    def chunk_total(number: tf.Tensor) -> dict[str, tf.Tensor]:
        # The last chunk is filled with repeats that count for nothing, so there is one shape.
        indices = number * chunk + tf.range(chunk)
        results = traced(tf.minimum(indices, count - 1))
        return {
            key: tf.tensordot(tf.cast(indices < count, value.dtype), value, 1)
            for key, value in results.items()
        }

    return _sum(chunk_total, -(-count // chunk), _zeros(traced.structured_outputs, 1))
