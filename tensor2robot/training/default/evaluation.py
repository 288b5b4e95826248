"""Evaluation: one exact pass over each named set."""

import collections
import contextlib
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.checkpoints import Checkpoint
from tensor2robot.errors import ConfigError, DataError
from tensor2robot.models import Mean
from tensor2robot.training import summaries
from tensor2robot.training.eval_records import eval_dir
from tensor2robot.training.failures import batches_of, explained
from tensor2robot.training.job import Metrics
from tensor2robot.training.model_dir import writing
from tensor2robot.training.run import Run

# Not the run's seed: any job that evaluates a checkpoint gets the same figures.
_SEED = 0


class Evaluator:
    """Evaluates checkpoints, tracing the model once for each set."""

    def __init__(self, run: Run, cleanup: contextlib.ExitStack) -> None:
        self._run, self._cleanup = run, cleanup
        self._datasets: dict[str, tf.data.Dataset] = {}
        self._functions: dict[str, Any] = {}
        self._writers: dict[str, Any] = {}

    def open_datasets(self) -> None:
        """Makes the data sets, which finds a bad file pattern before any training is spent."""
        run = self._run
        for name, generator in run.job.eval_generators.items():
            generator.set_specification_from_model(run.model, "eval")
            with explained(generator):
                dataset = generator.create_dataset_input_fn("eval")({"seed": _SEED})
            self._datasets[name] = dataset.take(run.job.eval_steps or -1)

    def evaluate(self, checkpoint: Checkpoint, stop: Callable[[], Any] = lambda: False) -> None:
        """Evaluates every set and tells the run, unless `stop` turns true on the way."""
        run, metrics = self._run, Metrics()
        if not self._datasets:
            self.open_datasets()
        with run.weights_of(checkpoint):
            for name in self._datasets:
                metrics[name] = self._one_pass(name, stop)
                if stop():
                    return
        for name, values in metrics.items():
            folder = eval_dir(run.model_dir, name)
            if name not in self._writers:
                self._writers[name] = self._cleanup.enter_context(summaries.summary_writer(folder))
            with writing(folder):
                summaries.write_values(self._writers[name], checkpoint.step, values)
                self._writers[name].flush()
        run.after_evaluation(checkpoint, metrics)

    def _one_pass(self, name: str, stop: Callable[[], Any]) -> dict[str, float]:
        dataset, generator = self._datasets[name], self._run.job.eval_generators[name]
        if name not in self._functions:
            function = tf.function(self._batch_metrics, autograph=False)
            index = tf.TensorSpec([], tf.int64)
            self._functions[name] = function.get_concrete_function(dataset.element_spec, index)
        totals: dict[str, float] = collections.defaultdict(float)
        counts: dict[str, float] = collections.defaultdict(float)
        for index, batch in enumerate(batches_of(dataset, generator)):
            for key, mean in self._functions[name](batch, tf.constant(index, tf.int64)).items():
                totals[key] += float(mean.total)
                counts[key] += float(mean.count)
            if stop():
                break
        if not totals:
            raise DataError(f"The evaluation set {name!r} ({type(generator).__name__}) is empty")
        keys = sorted(totals, key=lambda key: (key != "loss", key))
        return {key: totals[key] / counts[key] if counts[key] else math.nan for key in keys}

    def _batch_metrics(self, batch: Any, index: tf.Tensor) -> dict[str, Mean]:
        with randomness.seed_scope(_SEED, index):
            metrics = self._run.model.compute_metrics(*batch)
        for key, value in metrics.items():
            if not isinstance(value, Mean):
                raise ConfigError(
                    f"model_eval_fn returned a pair for {key!r}, as tf.compat.v1.metrics do; only "
                    'engine="estimator" runs those. Return a tensor, or Mean(total, count).'
                )
        return {key: Mean(*map(tf.reduce_sum, mean)) for key, mean in metrics.items()}
