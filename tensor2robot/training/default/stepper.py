"""Chooses how the steps are compiled and how many go in a call, and explains a step that fails."""

import contextlib
import math
import time
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot.errors import NonFiniteError, T2RError
from tensor2robot.specs import flatten_spec_structure
from tensor2robot.training import failures
from tensor2robot.training.default.cluster import Cluster
from tensor2robot.training.default.loops import BlockLoop, InputFailure, Loop, Outcome, StreamLoop
from tensor2robot.training.default.state import TrainState
from tensor2robot.training.default.step import Step
from tensor2robot.training.profiling import InputWatch
from tensor2robot.training.run import Run

_CALL_SECS = 0.25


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
        self._generator.set_specification_from_model(run.model, "train")
        with failures.explained(self._generator):
            input_fn = self._generator.create_dataset_input_fn("train")
            dataset = input_fn({"seed": run.seed, "start_step": run.step})
            dataset = dataset.take(job.max_train_steps - run.step)
            self.batch_spec = dataset.element_spec
            on_tpu = isinstance(self._strategy, tf.distribute.TPUStrategy)  # It compiles by itself.
            self._uses_xla = not on_tpu and failures.choose_xla(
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
            failures.give_up_xla(error, self._run.job.jit_compile)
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
            return failures.input_error(self._generator, error)
        step, last_step = int(self._state.step), self._run.job.max_train_steps
        return failures.out_of_batches(self._generator, step, last_step)

    def _non_finite(self, steps_taken: int, loss: float) -> NonFiniteError:
        what = "A gradient or an update is not finite"
        what = what if math.isfinite(loss) else f"The loss is {loss}"
        keys = [
            key
            for part in self.last_batch()
            for key, value in flatten_spec_structure(part or {}).items()
            if value.dtype.is_floating and not np.isfinite(tf.cast(value, tf.float64)).all()
        ]
        return failures.refused_step(what, steps_taken + 1, keys, self._run.checkpoint)
