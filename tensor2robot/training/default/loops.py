"""Many steps in one compiled call, traced once for any count, and the choice of how to run them."""

import abc
import contextlib
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tensor2robot._internal import compat
from tensor2robot.data.pipelines import READ_ERRORS
from tensor2robot.errors import NonFiniteError, T2RError
from tensor2robot.specs import flatten_spec_structure
from tensor2robot.training import meaning
from tensor2robot.training.default.step import Step, TrainState
from tensor2robot.training.devices import Cluster
from tensor2robot.training.inputs import (
    InputWatch,
    explain_end_of_data,
    explain_input_error,
    explain_input_errors,
    message_of,
)
from tensor2robot.training.run import Run
from tensor2robot.training.trainer import choose_xla, explain_refused_step, give_up_xla

# A block is large enough that the Python around a call costs little beside even the cheapest
# steps. It is fetched in parts, so that slow input does not hold up the progress bar or Ctrl-C.
_MAX_BLOCK_STEPS = 256
_MAX_PART_STEPS = 32
_MAX_BLOCK_BYTES = 8 * 2**20
_CALL_SECS = 0.25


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
    return tf.constant(0, tf.float64) if compat.is_deterministic() else tf.timestamp()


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


class Stepper:
    """Takes a run's steps.

    Attributes:
      steps_per_call: How many the next call should take, if nothing is due before then.
      batch_spec: The specs of a batch.
    """

    def __init__(
        self, run: Run, state: TrainState, cluster: Cluster, cleanup: contextlib.ExitStack
    ) -> None:
        job = run.job
        self._run, self._state, self._strategy = run, state, cluster.strategy
        self._step = Step(run.model, state, run.seed, cluster.strategy)
        self._generator = job.input_generator_train
        meaning.connect(run.model, self._generator, "train")
        with explain_input_errors(self._generator):
            input_fn = self._generator.create_dataset_input_fn("train")
            dataset = input_fn({"seed": run.seed, "start_step": run.step})
            dataset = dataset.take(job.max_train_steps - run.step)
            self.batch_spec = dataset.element_spec
            on_tpu = isinstance(self._strategy, tf.distribute.TPUStrategy)  # It compiles by itself.
            self._uses_xla = not on_tpu and choose_xla(
                job.jit_compile, run.model, self.batch_spec[0]
            )
            in_blocks = self._uses_xla and self._strategy is None and BlockLoop.takes(dataset)
            self._loop: Loop = (
                BlockLoop(dataset, job.steps_per_call) if in_blocks else StreamLoop(dataset)
            )
        cleanup.callback(lambda: self._loop.close())  # A fallback may replace the loop.
        self._loop.compile(self._step, self._uses_xla)
        self._has_run = False
        self._watch = InputWatch(type(self._generator).__name__)
        self.steps_per_call = job.steps_per_call or 1

    def take(self, step: int, count: int) -> Outcome:
        """Takes between one and `count` steps from `step`, or raises."""
        start = time.perf_counter()
        try:
            outcome = self._call(step, count)
        except InputFailure as failure:
            raise self._input_error(failure.__cause__) from failure.__cause__
        if outcome.bad_loss is not None:
            raise self._non_finite(step + outcome.steps, outcome.bad_loss)
        seconds = time.perf_counter() - start
        if self._has_run:  # The first call compiles, and waits for the shuffle buffer to fill.
            self._watch.add(self._loop.waited, seconds)
        if self._has_run and self._run.job.steps_per_call is None:
            fitting = int(_CALL_SECS * outcome.steps / seconds)
            # Prefetched batches make a short call look faster than a long one will be.
            most = max(self.steps_per_call, 2 * outcome.steps)
            self.steps_per_call = max(1, min(fitting, most))
        self._has_run = True
        return outcome

    def _call(self, step: int, count: int) -> Outcome:
        try:
            return self._loop.run(step, count)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            if self._has_run or not self._uses_xla:
                raise
            give_up_xla(error, self._run.job.jit_compile)
        self._uses_xla = False
        if isinstance(self._loop, StreamLoop):  # The failed step has used up its batch.
            self._loop.close()
            params = {"seed": self._run.seed, "start_step": step}
            self._loop = StreamLoop(self._generator.create_dataset_input_fn("train")(params))
        self._loop.compile(self._step, self._uses_xla)
        return self._loop.run(step, count)

    def last_batch(self) -> Any:
        return self._loop.last_batch()

    def _input_error(self, error: Any) -> T2RError:
        if not isinstance(error, tf.errors.OutOfRangeError):
            return explain_input_error(self._generator, error)
        step, last_step = int(self._state.step), self._run.job.max_train_steps
        return explain_end_of_data(self._generator, step, last_step)

    def _non_finite(self, steps_taken: int, loss: float) -> NonFiniteError:
        what = "A gradient or an update is not finite"
        what = what if math.isfinite(loss) else f"The loss is {loss}"
        keys = [
            key
            for part in self.last_batch()
            for key, value in flatten_spec_structure(part or {}).items()
            if value.dtype.is_floating and not np.isfinite(tf.cast(value, tf.float64)).all()
        ]
        return explain_refused_step(what, steps_taken + 1, keys, self._run.checkpoint)
