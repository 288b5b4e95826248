"""Running a function of one task over a batch of tasks."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot._internal import compat
from tensor2robot._internal.compat import call_as_traced, map_side_by_side
from tensor2robot.models.compilation import has_accelerator
from tensor2robot.specs.keys import CONDITION_MASK, INFERENCE_MASK

Tensors = Mapping[str, tf.Tensor]
TaskFunction = Callable[[Tensors], dict[str, tf.Tensor]]

_OPAQUE = re.compile("IdentityN|Call|While|If$|Case")  # A custom gradient is an IdentityN.


def count_of(tensors: Tensors) -> Any:
    """The size of axis 0: an int if it is known while tracing, else a tensor."""
    first = next(iter(tensors.values()))
    return tf.shape(first)[0] if first.shape[0] is None else first.shape[0]


def has_masks(tasks: Tensors) -> bool:
    return CONDITION_MASK in tasks or INFERENCE_MASK in tasks


def _seed_by_index(function: TaskFunction, count: Any) -> Callable[[Any], dict[str, tf.Tensor]]:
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


def _trace(run: Callable[[Any], Any], tasks: Tensors, index_shape: list[int]) -> Any:
    """`run` on the tasks at an index. Tracing it first tells a loop what it will return."""
    function = tf.function(lambda index: run(_at(tasks, index)), autograph=False)
    return function.get_concrete_function(tf.TensorSpec(index_shape, tf.int32))


def _vectorize(run: Callable[[Any], Any]) -> Callable[[Any], dict[str, tf.Tensor]]:
    return lambda indexed: tf.vectorized_map(run, indexed, warn=False)


class _OpaqueError(Exception):
    """The tasks' graph has an op whose gradient vectorising may lose or slow."""


def differentiate_together(
    differentiate: Callable[[TaskFunction, Tensors], dict[str, tf.Tensor]],
    function: TaskFunction,
    tasks: Tensors,
) -> dict[str, tf.Tensor] | None:
    """Calls `differentiate` on the vectorised mean of `function`. None: that would not be safe."""

    def mean(tasks: Tensors) -> dict[str, tf.Tensor]:
        means = mean_over_tasks(function, tasks, vectorize=True, chunk=None)
        if any(_OPAQUE.search(op.type) for op in tf.compat.v1.get_default_graph().get_operations()):
            raise _OpaqueError
        return means

    with contextlib.suppress(_OpaqueError), compat.vectorize_inline():
        return tf.function(lambda: differentiate(mean, tasks), autograph=False)()
    return None


def map_tasks(function: TaskFunction, tasks: Tensors, vectorize: bool) -> dict[str, tf.Tensor]:
    """Stacks the results of `function` on each slice of `tasks`."""
    count = count_of(tasks)
    if isinstance(count, int) and count == 1:
        result = function({key: tf.squeeze(value, 0) for key, value in tasks.items()})
        return {key: tf.expand_dims(value, 0) for key, value in result.items()}
    run = _seed_by_index(function, count)
    if vectorize:
        return _vectorize(run)((tf.range(count), dict(tasks)))
    if tf.executing_eagerly():
        results = [run(_at(tasks, index)) for index in range(count)]
        return {key: tf.stack([result[key] for result in results]) for key in results[0]}
    traced = _trace(run, tasks, [])
    body = tf.autograph.experimental.do_not_convert(lambda index: traced(index))
    return tf.map_fn(body, tf.range(count), fn_output_signature=traced.output_dtypes)


def mean_over_tasks(
    function: TaskFunction, tasks: Tensors, vectorize: bool, chunk: int | None
) -> dict[str, tf.Tensor]:
    """Averages results of a fixed shape, holding those of at most `chunk` tasks at a time."""
    count = count_of(tasks)
    run = _seed_by_index(function, count)
    if vectorize and has_masks(tasks):
        total = _sum_groups(run, tasks, count, chunk)
    elif vectorize and (chunk is None or (isinstance(count, int) and count <= chunk)):
        stacked = _vectorize(run)((tf.range(count), dict(tasks)))
        return {key: tf.reduce_mean(value, 0) for key, value in stacked.items()}
    elif vectorize:
        assert chunk is not None
        total = _sum_chunks(_trace(_vectorize(run), tasks, [chunk]), count, chunk)
    elif tf.executing_eagerly():
        total = run(_at(tasks, 0))
        for index in range(1, count):
            total = tf.nest.map_structure(tf.add, total, run(_at(tasks, index)))
    else:
        total = _sum_side_by_side(_trace(run, tasks, []), count, chunk)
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


def sum_in_turn(traced: Any, count: Any) -> dict[str, tf.Tensor]:
    """Adds up a traced function of 0, 1, ... `count` − 1, one after another."""
    return _sum(traced, count, _zeros(traced.structured_outputs, 0))


def _sum_side_by_side(traced: Any, count: Any, chunk: int | None) -> dict[str, tf.Tensor]:
    """Deals the tasks out to a loop for each core, since the turns of one loop never overlap."""
    zeros = functools.partial(_zeros, traced.structured_outputs, 0)
    cores = _usable_cores()
    lanes = min(cores, chunk or cores, count if isinstance(count, int) else cores)
    if lanes == 1:
        return sum_in_turn(traced, count)

    def lane_total(lane: tf.Tensor) -> dict[str, tf.Tensor]:
        def term(turn: tf.Tensor) -> dict[str, tf.Tensor]:
            return call_as_traced(traced, turn * lanes + lane, cores // lanes)

        return _sum(term, -((lane - count) // lanes), zeros())

    totals = map_side_by_side(lane_total, tf.range(lanes), cores // lanes)
    return {key: tf.reduce_sum(total, 0) for key, total in totals.items()}


def _usable_cores() -> int:
    if has_accelerator() or compat.is_inside_xla():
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


def _sum_groups(run: Any, tasks: Tensors, count: Any, chunk: int | None) -> dict[str, tf.Tensor]:
    """Vectorises the tasks whose masks are equal, a group at a time.

    A base model sees no padding, so only tasks of one size can share its ops.
    """
    masks = {key: tasks[key] for key in (CONDITION_MASK, INFERENCE_MASK) if key in tasks}
    rest = {key: value for key, value in tasks.items() if key not in masks}
    rows = tf.concat([tf.cast(mask, tf.bool) for mask in masks.values()], 1)
    is_alike = tf.cast(tf.reduce_all(tf.equal(rows[:, None], rows), -1), tf.int32)
    keys = count * tf.argmax(is_alike, 1, tf.int32)
    if chunk is not None:
        keys += tf.linalg.diag_part(tf.cumsum(is_alike, 1, exclusive=True)) // chunk
    distinct, _ = tf.unique(keys)

    def group_total(number: tf.Tensor) -> dict[str, tf.Tensor]:
        members = tf.cast(tf.where(tf.equal(keys, distinct[number]))[:, 0], tf.int32)
        _, shared = _at(masks, members[0])
        results = _vectorize(lambda pair: run((pair[0], {**pair[1], **shared})))(_at(rest, members))
        return {key: tf.reduce_sum(value, 0) for key, value in results.items()}

    function = tf.function(group_total, autograph=False)
    return sum_in_turn(
        function.get_concrete_function(tf.TensorSpec([], tf.int32)), tf.size(distinct)
    )


def convolve_by_products(layers: Iterable[Any]) -> contextlib.AbstractContextManager[None]:
    """Inside, Conv2D layers multiply patches by their kernels.

    A convolution whose kernel or gradient differs by task is vectorised as a loop over tasks. A
    matrix product becomes one batched op.
    """
    swaps = []
    for layer in layers:
        is_conv = type(layer) is keras.layers.Conv2D
        if is_conv and layer.groups == 1 and layer.data_format == "channels_last":
            swaps.append((layer, "convolution_op", functools.partial(_multiply_patches, layer)))
    return compat.swapped(swaps)


def _multiply_patches(layer: Any, images: tf.Tensor, kernel: Any) -> tf.Tensor:
    if images.shape.rank != 4 or not images.shape[1:].is_fully_defined():
        return keras.layers.Conv2D.convolution_op(layer, images, kernel)
    paddings, taps, sizes = [[0, 0]], [], []
    for length, width, stride, rate in zip(
        images.shape[1:3], layer.kernel_size, layer.strides, layer.dilation_rate, strict=True
    ):
        span = (width - 1) * rate + 1
        size = -(-length // stride) if layer.padding == "same" else (length - span) // stride + 1
        last = (size - 1) * stride
        extra = max(last + span - length, 0)
        paddings.append([extra // 2, extra - extra // 2])
        taps.append([slice(start, start + last + 1, stride) for start in range(0, span, rate)])
        sizes.append(size)
    padded = tf.pad(images, [*paddings, [0, 0]])
    patches = tf.concat([padded[:, rows, columns] for rows in taps[0] for columns in taps[1]], -1)
    matrix = tf.reshape(tf.convert_to_tensor(kernel), [-1, layer.filters])
    products = tf.reshape(patches, [-1, patches.shape[-1]]) @ matrix
    return tf.reshape(products, [-1, *sizes, layer.filters])
