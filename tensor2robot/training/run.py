"""A job under way: all that the two engines share."""

import contextlib
import logging
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tensor2robot._internal import fs
from tensor2robot.checkpoints import Checkpoint, files, latest_checkpoint, model_state
from tensor2robot.checkpoints.bundle import Contents, DamagedCheckpointError, read_checkpoint
from tensor2robot.data.record_input_generators import warn_of_shared_records
from tensor2robot.errors import CheckpointError, ConfigError
from tensor2robot.training import eval_records, inputs, model_dir
from tensor2robot.training.failures import explained
from tensor2robot.training.job import Metrics, TrainingJob, TrainingResult
from tensor2robot.training.record import Record

_log = logging.getLogger("tensor2robot")
_POLL_SECS = 0.5


class Workers:
    """The processes that train together: here, just one. Only the chief writes."""

    is_chief = True

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Where variables are made."""
        return contextlib.nullcontext()

    def from_chief(self, *values: int) -> Sequence[int]:
        """Waits for every worker, and returns the values that the chief gave."""
        return values


class Run:
    """What hooks see of a job.

    Args:
      job: The arguments of `train_eval_model`.
      workers: The processes that train together. None: just this one.

    Attributes:
      job: As given.
      model: The model.
      model_dir: The run's folder.
      is_chief: Whether this process is the one that writes.
      seed: The seed that was given, resumed or chosen.
      step: How many steps the run has had.
      checkpoint: The last checkpoint that was written or taken up, if any.
      metrics: The last evaluation.
    """

    def __init__(self, job: TrainingJob, workers: Workers | None = None) -> None:
        self._workers = workers or Workers()
        self.job, self.model, self.model_dir = job, job.t2r_model, job.model_dir
        self.is_chief = self._workers.is_chief
        self.is_training = job.input_generator_train is not None
        self.seed, self.step = job.seed or 0, 0
        self.checkpoint: Checkpoint | None = None
        self.metrics: Metrics = {}
        self.hooks: list[Any] = []
        self.engine_hooks: list[Any] = []  # What builders made that is no `Hook`.
        self.wants_checkpoint = self.wants_stop = False
        self._first_step = 0
        self._record: Record | None = None
        self._score: Callable[[str, Checkpoint], dict[str, float]]  # The evaluator sets it.

    # What hooks call.

    def request_checkpoint(self) -> None:
        """Asks for a checkpoint of the present step. Call it from `after_steps`."""
        self.wants_checkpoint = True

    def request_stop(self) -> None:
        """Ends training at the present step, as if it were the last."""
        self.wants_stop = True

    @contextlib.contextmanager
    def weights_of(self, checkpoint: Checkpoint, averaged: bool = True) -> Iterator[Any]:
        """Yields the model with a checkpoint's weights, and puts the present ones back after.

        Args:
          checkpoint: One of this model's.
          averaged: Whether to take the weights' moving averages, if it has them.
        """
        if not self.is_training and averaged and checkpoint == self.checkpoint:
            yield self.model  # It has them already, and the trainer may have deleted the files.
            return
        variables, values = (
            self.model.named_variables,
            read_checkpoint(checkpoint).weights(averaged),
        )
        present = model_state.read_values(variables)
        try:
            model_state.assign_values(variables, values)
            yield self.model
        finally:
            model_state.assign_values(variables, present)

    # What engines call, eagerly.

    @contextlib.contextmanager
    def opened(self) -> Iterator[Contents | None]:
        """Locks the folder and readies the model, the input generators and the hooks.

        Yields the checkpoint being resumed, if any. Either way the model's eager variables hold
        the weights to start from: resumed, warm-started or new.
        """
        with contextlib.ExitStack() as cleanup:
            if self.is_training and self.is_chief:
                cleanup.enter_context(model_dir.locked(self.model_dir))
            resumed = self._find_start() if self.is_training else None
            self._build_model()
            if self.is_training:
                self._set_weights(resumed)
                self._prepare_inputs()
                if self.is_chief:
                    with model_dir.writing(self.model_dir):
                        files.remove_leftovers(self.model_dir)
                        files.prune_checkpoints(self.model_dir, keep=None)
                    self._record = Record(self.job, self.seed, self.step, resumed is not None)
            self._create_hooks()
            self.save_config()
            self._tell("begin")
            yield resumed
            self._tell("end")
            self.save_config()

    def metadata(self) -> dict[str, Any]:
        """Returns what a checkpoint of this run holds besides tensors."""
        return {**model_state.model_metadata(self.model), "seed": self.seed}

    def after_steps(self, step: int, loss: float) -> None:
        """Tells the hooks that the run is at `step`, and of the mean `loss` on the way."""
        is_first, self.step = self.step == self._first_step, step
        if is_first:
            self.save_config()
        self._tell("after_steps", step, loss)

    def after_summaries(self, values: Mapping[str, Any]) -> None:
        """Gives the hooks the `values` of the model's summaries."""
        self._tell("after_summaries", self.step, values)

    def after_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Makes `checkpoint` the run's last, and tells the hooks."""
        self.checkpoint, self.wants_checkpoint = checkpoint, False
        self._tell("after_checkpoint", checkpoint)

    def after_evaluation(self, checkpoint: Checkpoint, metrics: Metrics) -> None:
        """Saves the `metrics` of `checkpoint`, and tells the hooks."""
        self.metrics = metrics
        eval_records.write_evaluation(self.model_dir, checkpoint.step, metrics, self._has_trained)
        self._tell("after_evaluation", checkpoint, metrics)

    def follow_checkpoints(self) -> Iterator[Checkpoint]:
        """For a job that only evaluates: yields each newest checkpoint, restored into the model.

        Raises:
          CheckpointError: If one does not fit the model, or none comes in `eval_timeout_secs`.
        """
        job, seen, waiting_since = self.job, None, time.monotonic()
        if job.use_continuous_eval:
            _log.info("Following %s until step %d", self.model_dir, job.max_train_steps)
        find = latest_checkpoint if job.use_continuous_eval else files.find_checkpoint
        while not self.wants_stop:
            newest = find(self.model_dir)
            if newest is not None and newest != seen:
                seen = newest
                if self._take_up(newest):
                    yield newest
                    if not job.use_continuous_eval or newest.step >= job.max_train_steps:
                        return
                waiting_since = time.monotonic()
            elif job.eval_timeout_secs is None or (
                time.monotonic() - waiting_since < job.eval_timeout_secs
            ):
                time.sleep(_POLL_SECS)
            elif self.checkpoint is None:
                raise CheckpointError(
                    f"{self.model_dir}: no usable checkpoint came in {job.eval_timeout_secs} s"
                )
            else:
                _log.info("No new checkpoint came in %g s", job.eval_timeout_secs)
                return

    def save_config(self) -> None:
        """Writes the operative gin config. It grows as configurables are first called."""
        if self._record is not None:
            self._record.save(self.step)

    def result(self) -> TrainingResult:
        """Returns where the run has got to."""
        return TrainingResult(self.model_dir, self.step, self.metrics)

    @property
    def _has_trained(self) -> bool:
        return self.is_training and self.step > self._first_step

    def _tell(self, event: str, *arguments: Any) -> None:
        for hook in self.hooks:
            getattr(hook, event)(self, *arguments)

    def _find_start(self) -> Contents | None:
        found = model_dir.newest_usable(self.model_dir) if self.is_chief else None
        saved_seed = found[1].metadata.get("seed") if found else None
        seeds = (self.job.seed, saved_seed, random.randrange(2**31))
        seed = next(seed for seed in seeds if seed is not None)
        step, self.seed = self._workers.from_chief(found[0].step if found else -1, seed)
        if step < 0:
            _log.info("Training in %s with seed %d", self.model_dir, self.seed)
            return None
        self.checkpoint = files.checkpoint_at(self.model_dir, step)
        self.step = self._first_step = step
        _log.info("Resuming from %s with seed %d", self.checkpoint.path, self.seed)
        return found[1] if found else read_checkpoint(self.checkpoint)

    def _build_model(self) -> None:
        if self.is_training:
            keras.utils.set_random_seed(self.seed)
        with self._workers.scope():
            self.model.build()
        if self.step:  # Else a Python generator would repeat its first batches at every restart.
            random.seed(f"{self.seed} {self.step}")
            np.random.seed([self.seed, self.step % 2**32])

    def _set_weights(self, resumed: Contents | None) -> None:
        model = self.model
        if resumed is not None and self.checkpoint is not None:
            model_dir.check_same_class(model, self.checkpoint, resumed)
            model_state.load_contents(model, resumed, self.checkpoint, averaged=False)
        elif model.init_from_checkpoint_fn is not None:
            model.init_from_checkpoint_fn(model)

    def _prepare_inputs(self) -> None:
        model, train = self.model, self.job.input_generator_train
        writes = self.is_chief and self.is_training
        if not self.is_chief:
            self._workers.from_chief(0)  # The others read what the chief's generators save.
        if self.is_training:
            train.set_specification_from_model(model, "train")
            train.prepare(self.model_dir, writes)
            inputs.adopt_description(model, train)
        for name, generator in self.job.eval_generators.items():
            if generator is train:  # Scoring the training set on purpose is no leak.
                continue
            generator.set_specification_from_model(model, "eval")
            generator.prepare(self.model_dir, writes)
            inputs.check_description(model, generator, f"The evaluation set {name!r}")
            if writes:
                warn_of_shared_records(train, generator)
        if self.is_chief:
            self._workers.from_chief(0)
        if not self.is_training:
            return
        with explained(train):
            if model.preprocessor.needs_fit:
                _log.info("Fitting %s to the training data", type(model.preprocessor).__name__)
                model.preprocessor.fit(train.fit_batches())
            if self.is_chief and (not self.step or self.step < self.job.max_train_steps):
                inputs.widen_label_ranges(model, train, self.job.max_train_steps, self.seed)

    def _take_up(self, checkpoint: Checkpoint) -> bool:
        try:
            contents = read_checkpoint(checkpoint)
        except CheckpointError as error:
            is_gone = not fs.exists(f"{checkpoint.path}.index")
            if self.job.use_continuous_eval and (
                is_gone or isinstance(error, DamagedCheckpointError)
            ):
                _log.warning("%s Waiting for the next checkpoint.", error)
                return False
            raise
        model_state.load_contents(self.model, contents, checkpoint, averaged=True)
        if self.checkpoint is None:
            self._prepare_inputs()  # Only now has the trainer saved what generators read.
        self.step = checkpoint.step
        self.after_checkpoint(checkpoint)
        return True

    def _create_hooks(self) -> None:
        job, builders = self.job, []
        if self.is_training:
            builders += _listed(job.train_hook_builders)
        if self.is_training and self.is_chief:
            builders += _listed(job.chief_train_hook_builders)
        if self.is_chief and job.eval_generators:
            builders += _listed(job.eval_hook_builders)
        if self.is_chief and job.create_exporters_fn is not None:
            create = job.create_exporters_fn
            builders += _listed(create(self.model) if callable(create) else create)
        for builder in builders:
            if isinstance(builder, type):
                raise ConfigError(
                    f"Expected a hook or a hook builder, found the class {builder.__name__}. "
                    f"Add the parentheses: {builder.__name__}()"
                )
            is_builder = hasattr(builder, "create_hooks")
            for hook in builder.create_hooks(self.model, self) if is_builder else [builder]:
                (self.hooks if hasattr(hook, "after_steps") else self.engine_hooks).append(hook)


def _listed(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple) else [] if items is None else [items]
