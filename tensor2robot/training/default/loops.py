"""Many steps in one compiled call. The count is a tensor, so there is one trace for any count."""

import abc
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.config import is_op_determinism_enabled

from tensor2robot.data.diagnosis import READ_ERRORS
from tensor2robot.training.default.step import Step
from tensor2robot.training.failures import message_of

# A block is large enough that the Python around a call costs little beside even the cheapest
# steps. It is fetched in parts, so that slow input does not hold up the progress bar or Ctrl-C.
_MAX_BLOCK_STEPS = 256
_MAX_PART_STEPS = 32
_MAX_BLOCK_BYTES = 8 * 2**20


class Outcome(NamedTuple):
    """What a call did. If it ended by refusing a step, `bad_loss` is that step's loss."""

    steps: int
    loss_sum: float
    bad_loss: float | None


class InputFailure(Exception):
    """Fetching a batch failed with the TensorFlow error that is this one's cause."""


def _leaves(structure: Any) -> list[Any]:
    """The tensors or specs of a batch, without its absent labels."""
    return [leaf for leaf in tf.nest.flatten(structure) if hasattr(leaf, "dtype")]


def _scalar(loss: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.cast(loss, tf.float32), [])


def _clock() -> tf.Tensor:
    """Under `enable_op_determinism` a graph may not read the time, so it stands still."""
    return tf.constant(0, tf.float64) if is_op_determinism_enabled() else tf.timestamp()


class Loop(abc.ABC):
    """Feeds a data set's batches, in order, to a step.

    Attributes:
      waited: The seconds that the last `run` spent waiting for batches.
    """

    waited = 0.0

    def __init__(self, batch_spec: Any, source: tf.data.Dataset) -> None:
        self._spec, self._source, self._iterator = batch_spec, source, iter(source)

    def close(self) -> None:
        """Stops prefetching. Python hangs at exit if a prefetching thread is still calling it."""
        (handle,) = tf.nest.flatten(self._iterator, expand_composites=True)
        nothing = tf.data.experimental.to_variant(self._source.take(0))
        tf.raw_ops.MakeIterator(dataset=nothing, iterator=handle)

    @abc.abstractmethod
    def compile(self, step: Step, jit_compile: bool) -> None:
        """Traces what later calls run."""

    @abc.abstractmethod
    def run(self, first: int, count: int) -> Outcome:
        """Takes up to `count` steps, of which the first is number `first`."""

    @abc.abstractmethod
    def last_batch(self) -> Any:
        """The batch of the last step that was taken or refused."""

    def _batch(self, leaves: list[tf.Tensor]) -> Any:
        take: Callable[[], tf.Tensor] = iter(leaves).__next__
        return tf.nest.map_structure(lambda s: take() if hasattr(s, "dtype") else None, self._spec)


class StreamLoop(Loop):
    """Fetches each batch inside the graph. It takes any shapes, and any strategy."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        super().__init__(dataset.element_spec, dataset)
        self._last: list[tf.Tensor] = []

    def compile(self, step: Step, jit_compile: bool) -> None:
        iterator, specs = self._iterator, _leaves(self._spec)

        def steps(numbers: tf.Tensor) -> Any:
            first, count = tf.unstack(numbers)

            def body(done: tf.Tensor, total: tf.Tensor, waited: tf.Tensor, *_: Any) -> Any:
                with tf.control_dependencies([asked := _clock()]):
                    batch = iterator.get_next()
                with tf.control_dependencies(_leaves(batch)):
                    waited += _clock() - asked
                with tf.control_dependencies([waited]):  # Or the clock may be read after the step.
                    loss, taken = step.guarded(batch, first + done, jit_compile)
                total += tf.where(taken, _scalar(loss), 0)
                done += tf.cast(taken, tf.int64)
                return done, total, waited, _scalar(loss), taken, _leaves(batch)

            blanks = [tf.zeros([size or 0 for size in s.shape or ()], s.dtype) for s in specs]
            *report, last = tf.while_loop(
                lambda done, total, waited, loss, taken, last: taken & (done < count),
                body,
                (tf.constant(0, tf.int64), 0.0, tf.constant(0, tf.float64), 0.0, True, blanks),
                shape_invariants=(*[tf.TensorShape([])] * 5, [spec.shape for spec in specs]),
                parallel_iterations=1,
            )
            return tf.stack([tf.cast(value, tf.float64) for value in report]), last

        function = tf.function(steps, autograph=False)
        self._call = function.get_concrete_function(tf.TensorSpec([2], tf.int64))

    def run(self, first: int, count: int) -> Outcome:
        try:
            report, self._last = self._call(tf.constant(np.array([first, count], np.int64)))
        except READ_ERRORS as error:
            if "IteratorGetNext" in message_of(error):
                raise InputFailure from error
            raise
        steps, total, self.waited, loss, taken = report.numpy().tolist()
        return Outcome(int(steps), total, None if taken else loss)

    def last_batch(self) -> Any:
        return self._batch(self._last)


class BlockLoop(Loop):
    """Stacks batches ahead of time, so that XLA compiles the whole loop with the optimizer.

    A test in every step would cost a small model a tenth of its speed. So a call tests once, and
    keeps all of its steps or none; a call that keeps none is repeated one step at a time.
    """

    def __init__(self, dataset: tf.data.Dataset, steps_per_call: int | None) -> None:
        specs = _leaves(dataset.element_spec)
        batch_bytes = sum(spec.shape.num_elements() * spec.dtype.size for spec in specs)
        fitting = min(_MAX_BLOCK_STEPS, max(1, _MAX_BLOCK_BYTES // max(1, batch_bytes)))
        self._part = steps_per_call or min(fitting, _MAX_PART_STEPS)
        parts = 1 if steps_per_call else fitting // self._part
        self._size = parts * self._part
        super().__init__(dataset.element_spec, dataset.batch(self._part).prefetch(parts))
        self._failure: Exception | None = None
        self._block: list[tf.Tensor] = []
        self._filled = self._used = self._last = 0

    @staticmethod
    def takes(dataset: tf.data.Dataset) -> bool:
        """Whether a data set's batches can be stacked and given to XLA."""
        specs = _leaves(dataset.element_spec)
        return all(spec.shape.is_fully_defined() and spec.dtype != tf.string for spec in specs)

    def compile(self, step: Step, jit_compile: bool) -> None:
        @tf.function(jit_compile=jit_compile, autograph=False)
        def loop(numbers: tf.Tensor, *block: tf.Tensor) -> tf.Tensor:
            first, count, offset = tf.unstack(numbers)

            def body(done: tf.Tensor, total: tf.Tensor) -> Any:
                loss = step.unguarded(self._row(block, offset + done), first + done)
                return done + 1, total + _scalar(loss)

            start = (tf.constant(0, tf.int64), 0.0)
            return tf.while_loop(lambda done, _: done < count, body, start, None, 1)[1]

        def steps(numbers: tf.Tensor, *block: tf.Tensor) -> tf.Tensor:
            # The test stays outside XLA, which would compile several kernels for each variable.
            total, kept = step.all_or_nothing(lambda: loop(numbers, *block), numbers[1])
            return tf.stack([total, tf.cast(kept, tf.float32)])

        function = tf.function(steps, autograph=False)
        block = [tf.TensorSpec([self._size, *s.shape], s.dtype) for s in _leaves(self._spec)]
        self._call = function.get_concrete_function(tf.TensorSpec([3], tf.int64), *block)

    def _row(self, block: Any, index: Any) -> Any:
        return self._batch([tf.gather(leaf, index) for leaf in block])

    def _fetch(self, count: int) -> None:
        parts, self._filled, self._used = [], 0, 0
        while self._failure is None and self._filled < min(count, self._size):
            try:
                parts.append(_leaves(self._iterator.get_next()))
                self._filled += parts[-1][0].shape[0]
            except READ_ERRORS as error:
                self._failure = error  # The batches before it are good, and are used first.
        if not parts:
            raise InputFailure from self._failure
        if spare := self._size - self._filled:  # Another shape would be compiled anew.
            parts.append([tf.zeros([spare, *x.shape[1:]], x.dtype) for x in parts[0]])
        self._block = [tf.concat(leaves, 0) for leaves in zip(*parts, strict=True)]

    def run(self, first: int, count: int) -> Outcome:
        asked = time.perf_counter()
        if self._used == self._filled:
            self._fetch(count)
        self.waited = time.perf_counter() - asked
        count = min(count, self._filled - self._used)
        total, kept = self._attempt(first, count)
        if kept:
            return Outcome(count, total, None)
        total = 0.0
        for done in range(count):
            loss, kept = self._attempt(first + done, 1)
            if not kept:
                return Outcome(done, total, loss)
            total += loss
        return Outcome(count, total, None)

    def _attempt(self, first: int, count: int) -> tuple[float, bool]:
        numbers = tf.constant(np.array([first, count, self._used], np.int64))
        total, kept = self._call(numbers, *self._block).numpy().tolist()
        self._last = self._used + count - 1
        self._used += count if kept else 0
        return total, bool(kept)

    def last_batch(self) -> Any:
        return self._row(self._block, self._last)
