"""The default engine's pass over an evaluation set."""

import collections
import contextlib
from typing import Any

import tensorflow as tf

from tensor2robot import randomness
from tensor2robot._internal import run_folder
from tensor2robot.checkpoints import Checkpoint
from tensor2robot.errors import ConfigError
from tensor2robot.models import Mean
from tensor2robot.training import summaries
from tensor2robot.training.evaluator import SEED, Evaluator, Stop, metric_rows, metric_value
from tensor2robot.training.failures import batches_of
from tensor2robot.training.job import Metrics
from tensor2robot.training.model_dir import writing
from tensor2robot.training.run import Run


class EagerEvaluator(Evaluator):
    """Traces the model once for each set."""

    def __init__(self, run: Run, cleanup: contextlib.ExitStack) -> None:
        super().__init__(run)
        self._cleanup = cleanup
        self._functions: dict[str, Any] = {}
        self._writers: dict[str, Any] = {}

    def _one_pass(self, name: str, checkpoint: Checkpoint, stop: Stop) -> dict[str, float]:
        run = self._run
        if not self._datasets:
            self.open_datasets()
        dataset = self._datasets[name].take(run.job.eval_steps or -1)
        sums: dict[str, Any] = collections.defaultdict(float)
        with run.weights_of(checkpoint):
            if name not in self._functions:
                function = tf.function(self._batch_metrics, autograph=False)
                specs = dataset.element_spec, tf.TensorSpec([], tf.int64)
                self._functions[name] = function.get_concrete_function(*specs)
            for index, batch in enumerate(batches_of(dataset, run.job.eval_generators[name])):
                for key, rows in self._functions[name](batch, tf.constant(index, tf.int64)).items():
                    sums[key] += rows.numpy().astype("float64")
                if stop():
                    break
        return {key: float(metric_value(tf.constant(rows))) for key, rows in sums.items()}

    def _show(self, step: int, metrics: Metrics) -> None:
        run = self._run
        for name, values in metrics.items():
            if not run._has_trained and run_folder.read_metrics(run.model_dir, name, step):
                continue  # The curve has this step already.
            folder = run_folder.eval_dir(run.model_dir, name)
            if name not in self._writers:
                self._writers[name] = self._cleanup.enter_context(summaries.summary_writer(folder))
            with writing(folder):
                summaries.write_values(self._writers[name], step, values)
                self._writers[name].flush()

    def _batch_metrics(self, batch: Any, index: tf.Tensor) -> dict[str, tf.Tensor]:
        with randomness.seed_scope(SEED, index):
            metrics = self._run.model.compute_metrics(*batch)
        for key, value in metrics.items():
            if not isinstance(value, Mean):
                raise ConfigError(
                    f"model_eval_fn returned a pair for {key!r}, as tf.compat.v1.metrics do; only "
                    'engine="estimator" runs those. Return a tensor, or Mean(total, count).'
                )
        return {key: metric_rows(mean) for key, mean in metrics.items()}
