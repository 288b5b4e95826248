"""A run of a job, and its evaluation: all that the two engines share."""

import abc
import contextlib
import logging
import math
import random
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensor2robot._internal import fs
from tensor2robot.checkpoints import Checkpoint, files, latest_checkpoint, model_state, settings
from tensor2robot.checkpoints.files import Contents, DamagedCheckpointError, read_checkpoint
from tensor2robot.data.record_input_generators import hold_out_training_records
from tensor2robot.errors import CheckpointError, ConfigError, DataError
from tensor2robot.models.results import Mean, terms_of
from tensor2robot.models.tpu_model_wrapper import check_bfloat16
from tensor2robot.training import meaning, model_dir
from tensor2robot.training.devices import Cluster
from tensor2robot.training.inputs import explain_input_errors
from tensor2robot.training.job import Metrics, TrainingJob, TrainingResult
from tensor2robot.training.model_dir import Record

_log = logging.getLogger(__name__)
_POLL_SECS = 0.5
# Not the run's seed: any job that evaluates a checkpoint gets the same figures.
SEED = 0
Stop = Callable[[], Any]


class Run:
    """What hooks see of a job.

    Attributes:
      job: The arguments of `train_eval_model`.
      model: The model.
      model_dir: The run's folder.
      is_chief: Whether this process is the one that writes.
      seed: The seed that was given, resumed or chosen.
      step: How many steps the run has had.
      checkpoint: The last checkpoint that was written or taken up, if any.
      metrics: The last evaluation.
      evaluator: Scores checkpoints. The engine sets it, after the hooks have begun.
    """

    def __init__(self, job: TrainingJob, cluster: Cluster | None = None) -> None:
        self._cluster = cluster or Cluster()
        self.job, self.model, self.model_dir = job, job.t2r_model, job.model_dir
        self.is_chief = self._cluster.is_chief
        self.is_training = job.input_generator_train is not None
        self.seed, self.step = job.seed or 0, 0
        self.checkpoint: Checkpoint | None = None
        self.metrics: Metrics = {}
        self.hooks: list[Any] = []
        self.session_hooks: dict[str, list[Any]] = {"train": [], "eval": []}  # For an Estimator.
        self.wants_checkpoint = self.wants_stop = False
        self._first_step = 0
        self._record: Record | None = None
        self.evaluator: Evaluator

    # What hooks call.

    def request_checkpoint(self) -> None:
        """Asks for a checkpoint of the present step. Call it from `after_steps`."""
        self.wants_checkpoint = True

    def request_stop(self) -> None:
        """Ends training at the present step, as if it were the last."""
        self.wants_stop = True

    @contextlib.contextmanager
    def weights_of(self, checkpoint: Checkpoint, averaged: bool = True) -> Iterator[Any]:
        """Yields the model with a checkpoint's weights, and puts the present ones back after."""
        if not self.is_training and averaged and checkpoint == self.checkpoint:
            yield self.model  # It has them already, and the trainer may have deleted the files.
            return
        variables = self.model.named_variables
        values = read_checkpoint(checkpoint).weights(averaged)
        present = model_state.read_values(variables)
        try:
            model_state.assign_values(variables, values)
            yield self.model
        finally:
            model_state.assign_values(variables, present)

    # What engines call, eagerly.

    @contextlib.contextmanager
    def open(self) -> Iterator[Contents | None]:
        """Locks the folder and readies the model, the input generators and the hooks.

        Yields the checkpoint being resumed, if any. Either way the model's eager variables hold
        the weights to start from: resumed, warm-started or new.
        """
        with contextlib.ExitStack() as cleanup:
            if self.is_training and self.is_chief:
                cleanup.enter_context(model_dir.lock(self.model_dir))
            resumed = self._find_start() if self.is_training else None
            self._build_model()
            if self.job.mixed_precision:
                check_bfloat16(self.model, "mixed_precision")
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
            self._notify("begin")
            yield resumed
            self._notify("end")
            self.save_config()

    def metadata(self) -> dict[str, Any]:
        """Returns what a checkpoint of this run holds besides tensors."""
        return {**model_state.model_metadata(self.model), "seed": self.seed}

    def after_steps(self, step: int, loss: float) -> None:
        """Tells the hooks that the run is at `step`, and of the mean `loss` on the way."""
        is_first, self.step = self.step == self._first_step, step
        if is_first:
            self.save_config()
        self._notify("after_steps", step, loss)

    def after_summaries(self, values: Mapping[str, Any]) -> None:
        """Gives the hooks the `values` of the model's summaries."""
        self._notify("after_summaries", self.step, values)

    def after_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Makes `checkpoint` the run's last, and tells the hooks."""
        self.checkpoint, self.wants_checkpoint = checkpoint, False
        self._notify("after_checkpoint", checkpoint)

    def after_evaluation(self, checkpoint: Checkpoint, metrics: Metrics) -> None:
        """Saves the `metrics` of `checkpoint`, and tells the hooks."""
        self.metrics = metrics
        model_dir.write_evaluation(self.model_dir, checkpoint.step, metrics, self.has_trained)
        self._notify("after_evaluation", checkpoint, metrics)

    def follow_checkpoints(self) -> Iterator[Checkpoint]:
        """For a job that only evaluates: yields each newest checkpoint, restored into the model."""
        job, seen, waiting_since = self.job, None, time.monotonic()
        if job.use_continuous_eval:
            _log.info("Following %s until step %d", self.model_dir, job.max_train_steps)
        find = latest_checkpoint if job.use_continuous_eval else files.find_checkpoint
        while not self.wants_stop:
            newest = find(self.model_dir)
            if newest is not None and newest != seen:
                seen = newest
                if self._restore(newest):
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

    def mark_finished(self) -> None:
        """Has the folder's record say that training ended of its own accord, at this step."""
        if self._record is not None:
            self._record.finished_at = self.step

    def result(self) -> TrainingResult:
        """Returns where the run has got to."""
        return TrainingResult(self.model_dir, self.step, self.metrics)

    @property
    def has_trained(self) -> bool:
        """Whether this call has taken a step."""
        return self.is_training and self.step > self._first_step

    def _notify(self, event: str, *arguments: Any) -> None:
        for hook in self.hooks:
            getattr(hook, event)(self, *arguments)

    def _find_start(self) -> Contents | None:
        found = model_dir.find_newest_usable(self.model_dir) if self.is_chief else None
        saved_seed = found[1].metadata.get("seed") if found else None
        seeds = (self.job.seed, saved_seed, random.randrange(2**31))
        seed = next(seed for seed in seeds if seed is not None)
        step, self.seed = self._cluster.broadcast(found[0].step if found else -1, seed)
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
        with self._cluster.scope():
            self.model.build()
        if self.step:  # Else a Python generator would repeat its first batches at every restart.
            random.seed(f"{self.seed} {self.step}")
            np.random.seed([self.seed, self.step % 2**32])

    def _set_weights(self, resumed: Contents | None) -> None:
        model = self.model
        if resumed is not None and self.checkpoint is not None:
            # A wrapper or a subclass may take a run's weights, but may not go on with the run.
            if problems := settings.compare_identity(model, resumed.metadata):
                raise model_state.different_model(model, self.checkpoint, problems)
            model_state.load_contents(model, resumed, self.checkpoint, averaged=False)
        elif model.init_from_checkpoint_fn is not None:
            model.init_from_checkpoint_fn(model)

    def _prepare_inputs(self) -> None:
        model, train = self.model, self.job.input_generator_train
        writes = self.is_chief and self.is_training
        if not self.is_chief:
            self._cluster.broadcast(0)  # The others read what the chief's generators save.
        if self.is_training:
            meaning.connect(model, train, "train")
            train.prepare(self.model_dir, writes)
            steps = self.job.max_train_steps if self.step < self.job.max_train_steps else 0
            with explain_input_errors(train):
                meaning.learn_from_data(model, train, steps, self.seed)
            meaning.connect(model, train, "train")  # With what it has just learned.
        for name, generator in self.job.eval_generators.items():
            if generator is train:  # Scoring the training set on purpose is no leak.
                continue
            meaning.connect(model, generator, "eval")
            generator.prepare(self.model_dir, writes)
            meaning.check_description(model, generator, f"The evaluation set {name!r}")
            if self.is_training:
                hold_out_training_records(train, generator)
        if self.is_chief:
            self._cluster.broadcast(0)

    def _restore(self, checkpoint: Checkpoint) -> bool:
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
        job = self.job
        if self.is_training:
            self._add_hooks(job.train_hook_builders, "train")
        if self.is_training and self.is_chief:
            self._add_hooks(job.chief_train_hook_builders, "train")
        if self.is_chief and job.eval_generators:
            self._add_hooks(job.eval_hook_builders, "eval")
        if self.is_chief:
            create = job.create_exporters_fn
            self._add_hooks(create(self.model) if callable(create) else create, "train")

    def _add_hooks(self, builders: Any, mode: str) -> None:
        """Takes a hook, a hook builder, a list of those, or None."""
        if builders is None:
            return
        if not isinstance(builders, list | tuple):
            builders = [builders]
        for builder in builders:
            if isinstance(builder, type):
                raise ConfigError(
                    f"Expected a hook or a hook builder, found the class {builder.__name__}. "
                    f"Add the parentheses: {builder.__name__}()"
                )
            is_builder = hasattr(builder, "create_hooks")
            hooks = builder.create_hooks(self.model, self) if is_builder else [builder]
            for hook in hooks:
                if hasattr(hook, "after_steps"):
                    self.hooks.append(hook)
                else:
                    self._check_session_hook(hook)
                    self.session_hooks[mode].append(hook)

    def _check_session_hook(self, hook: Any) -> None:
        if self.job.engine != "estimator":
            raise ConfigError(
                f"Expected a tensor2robot.training.Hook, found {type(hook).__name__}. A "
                'SessionRunHook needs engine="estimator".'
            )
        if not isinstance(hook, tf.compat.v1.train.SessionRunHook):
            raise ConfigError(
                f"Expected an instance of Hook, HookBuilder or SessionRunHook, found {hook!r}"
            )


def metric_rows(mean: Mean) -> tf.Tensor:
    """A batch's `[total, count]` for each term of a metric. A pass adds them up."""
    rows = [[tf.cast(tf.reduce_sum(part), tf.float32) for part in term] for term in terms_of(mean)]
    return tf.convert_to_tensor(rows)


def metric_value(sums: tf.Tensor) -> tf.Tensor:
    """A metric from its rows' sums. It is NaN if the first term counted nothing."""
    totals, counts = tf.unstack(sums, axis=1)
    first = tf.where(counts[0] != 0, totals[0] / counts[0], tf.constant(math.nan, sums.dtype))
    return first + tf.reduce_sum(tf.math.divide_no_nan(totals[1:], counts[1:]))


class Evaluator(abc.ABC):
    """Evaluates a run's checkpoints. An engine supplies the pass."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._datasets: dict[str, Any] = {}

    @abc.abstractmethod
    def _one_pass(self, name: str, checkpoint: Checkpoint, stop: Stop) -> Mapping[str, float]:
        """A set's metrics, or none if it has no batch. It may end early once `stop` is true."""

    def open_datasets(self) -> None:
        """Makes the data sets, which finds a bad file pattern before any training is spent."""
        for name, generator in self._run.job.eval_generators.items():
            meaning.connect(self._run.model, generator, "eval")
            with explain_input_errors(generator):
                self._datasets[name] = generator.create_dataset_input_fn("eval")({"seed": SEED})

    def score(self, name: str, checkpoint: Checkpoint, stop: Stop = bool) -> dict[str, float]:
        """A checkpoint's metrics on one set, the loss first. The run is not told."""
        values = self._one_pass(name, checkpoint, stop)
        if not values:
            kind = type(self._run.job.eval_generators[name]).__name__
            raise DataError(f"The evaluation set {name!r} ({kind}) is empty")
        return {key: values[key] for key in sorted(values, key=lambda key: (key != "loss", key))}

    def evaluate(self, checkpoint: Checkpoint, stop: Stop = bool) -> None:
        """Scores every set and tells the run, unless `stop` turns true on the way."""
        metrics = Metrics()
        for name in self._run.job.eval_generators:
            metrics[name] = self.score(name, checkpoint, stop)
            if stop():
                return
        self._show(checkpoint.step, metrics)
        self._run.after_evaluation(checkpoint, metrics)

    def _show(self, step: int, metrics: Metrics) -> None:  # noqa: B027
        """Writes TensorBoard's events, unless the pass has."""
