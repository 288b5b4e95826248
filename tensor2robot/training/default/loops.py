"""Many steps in one compiled call. The count is a tensor, so there is one trace for any count."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tensor2robot.training.default.step import StepFn

# A block is large enough that the Python around a call costs little beside even the cheapest
# steps, and small enough that fetching one does not hold up the progress bar or Ctrl-C.
_MAX_BLOCK_STEPS = 128
_MAX_BLOCK_BYTES = 8 * 2**20


class Outcome(NamedTuple):
    """What a call did. If a step was refused, `bad_loss` is that step's loss, and it came last."""

    steps: int
    loss_sum: float
    bad_loss: float | None


class InputFailure(Exception):
    """Fetching a batch failed with the TensorFlow error that is this one's cause."""


def _map(function: Callable[[Any], Any], structure: Any) -> Any:
    def apply(leaf: Any) -> Any:
        return None if leaf is None or not hasattr(leaf, "dtype") else function(leaf)

    return tf.nest.map_structure(apply, structure)


def _repeat(
    step_fn: StepFn,
    fetch: Callable[[tf.Tensor], Any],
    first: tf.Tensor,
    count: tf.Tensor,
    kept: Any,
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Takes steps until `count` or a refusal. `kept` are the specs of what to keep of a batch."""

    def body(done: tf.Tensor, total: tf.Tensor, *_: Any) -> Any:
        batch = fetch(done)
        loss, taken = step_fn(batch, first + done)
        loss = tf.reshape(tf.cast(loss, tf.float32), [])
        leaves = [leaf for leaf in tf.nest.flatten(batch) if leaf is not None] if kept else []
        return (
            done + tf.cast(taken, tf.int64),
            total + tf.where(taken, loss, 0),
            loss,
            taken,
            leaves,
        )

    blanks = [tf.zeros([size or 0 for size in spec.shape], spec.dtype) for spec in kept]
    done, total, loss, taken, leaves = tf.while_loop(
        lambda done, total, loss, taken, leaves: taken & (done < count),
        body,
        (tf.constant(0, tf.int64), 0.0, 0.0, True, blanks),
        shape_invariants=(*[tf.TensorShape([])] * 4, [spec.shape for spec in kept]),
        parallel_iterations=1,
    )
    return tf.stack([tf.cast(done, tf.float32), total, loss, tf.cast(taken, tf.float32)]), leaves


def _outcome(report: tf.Tensor) -> Outcome:
    steps, total, loss, taken = report.numpy().tolist()
    return Outcome(int(steps), total, None if taken else loss)


class Loop(abc.ABC):
    """Feeds a data set's batches, in order, to a step function."""

    @abc.abstractmethod
    def compile(self, step_fn: StepFn, jit_compile: bool) -> None:
        """Traces the step function that later calls use."""

    @abc.abstractmethod
    def run(self, step: int, count: int) -> Outcome:
        """Takes up to `count` steps, of which the first is number `step`."""

    @abc.abstractmethod
    def last_batch(self) -> Any:
        """The batch of the last step that was taken or refused."""


class StreamLoop(Loop):
    """Fetches each batch inside the graph. It takes any shapes, and any strategy."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._iterator, self._spec = iter(dataset), _map(lambda spec: spec, dataset.element_spec)
        self._leaves: list[tf.Tensor] = []

    def compile(self, step_fn: StepFn, jit_compile: bool = False) -> None:
        iterator = self._iterator
        specs = [spec for spec in tf.nest.flatten(self._spec) if spec is not None]

        def steps(numbers: tf.Tensor) -> Any:
            return _repeat(step_fn, lambda _: iterator.get_next(), numbers[0], numbers[1], specs)

        function = tf.function(steps, autograph=False)
        self._call = function.get_concrete_function(tf.TensorSpec([2], tf.int64))

    def run(self, step: int, count: int) -> Outcome:
        try:
            report, self._leaves = self._call(tf.constant(np.array([step, count], np.int64)))
        except tf.errors.OpError as error:
            if "IteratorGetNext" in error.message:
                raise InputFailure from error
            raise
        return _outcome(report)

    def last_batch(self) -> Any:
        leaves = iter(self._leaves)
        return _map(lambda _: next(leaves), self._spec)


class BlockLoop(Loop):
    """Stacks batches ahead of time, so that XLA compiles the whole loop with the optimizer."""

    def __init__(self, dataset: tf.data.Dataset, steps_per_call: int | None) -> None:
        self._spec = _map(lambda spec: spec, dataset.element_spec)
        specs = [spec for spec in tf.nest.flatten(self._spec) if spec is not None]
        batch_bytes = sum(spec.shape.num_elements() * spec.dtype.size for spec in specs)
        fitting = min(_MAX_BLOCK_STEPS, max(1, _MAX_BLOCK_BYTES // max(1, batch_bytes)))
        self._size = steps_per_call or fitting
        self._block_specs = [tf.TensorSpec([self._size, *s.shape], s.dtype) for s in specs]
        self._iterator = iter(dataset.batch(self._size).prefetch(1))
        self._block: list[tf.Tensor] = []
        self._filled = self._used = self._last = 0

    @staticmethod
    def takes(dataset: tf.data.Dataset) -> bool:
        """Whether a data set's batches can be stacked and given to XLA."""
        specs = [s for s in tf.nest.flatten(dataset.element_spec) if hasattr(s, "dtype")]
        return all(spec.shape.is_fully_defined() and spec.dtype != tf.string for spec in specs)

    def compile(self, step_fn: StepFn, jit_compile: bool) -> None:
        def steps(numbers: tf.Tensor, *block: tf.Tensor) -> tf.Tensor:
            first, count, offset = tf.unstack(numbers)
            return _repeat(step_fn, lambda i: self._row(block, offset + i), first, count, [])[0]

        function = tf.function(steps, jit_compile=jit_compile, autograph=False)
        numbers = tf.TensorSpec([3], tf.int64)
        self._call = function.get_concrete_function(numbers, *self._block_specs)

    def _row(self, block: Any, index: Any) -> Any:
        leaves = iter(block)
        return _map(lambda _: tf.gather(next(leaves), index), self._spec)

    def _fetch(self) -> None:
        try:
            block = self._iterator.get_next()
        except tf.errors.OpError as error:
            raise InputFailure from error
        self._block = [leaf for leaf in tf.nest.flatten(block) if leaf is not None]
        self._filled, self._used = self._block[0].shape[0], 0
        if self._filled < self._size:  # Another shape would be compiled anew.
            rows = np.minimum(np.arange(self._size), self._filled - 1)
            self._block = [tf.gather(leaf, rows) for leaf in self._block]

    def run(self, step: int, count: int) -> Outcome:
        if self._used == self._filled:
            self._fetch()
        numbers = np.array([step, min(count, self._filled - self._used), self._used], np.int64)
        outcome = _outcome(self._call(tf.constant(numbers), *self._block))
        self._used += outcome.steps
        self._last = self._used - (outcome.bad_loss is None)
        return outcome

    def last_batch(self) -> Any:
        return self._row(self._block, self._last)
