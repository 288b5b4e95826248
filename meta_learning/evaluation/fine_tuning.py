"""What one would do without meta-learning: train on all tasks, then fine-tune on the new one."""

import functools
import inspect
import itertools
import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot._internal.fs import PathLike
from tensor2robot.checkpoints import restore_model
from tensor2robot.data import AbstractInputGenerator
from tensor2robot.data.input_generators import Params
from tensor2robot.data.storage import some
from tensor2robot.errors import ConfigError, T2RError
from tensor2robot.meta_learning.evaluation.scoring import Predict, Record, Scorer, join_records
from tensor2robot.meta_learning.maml_model import MAMLModel
from tensor2robot.meta_learning.tasks import TaskDataset, TaskInputGenerator, TaskSplit
from tensor2robot.meta_learning.tasks.meta_specs import (
    CONDITION_FEATURES,
    CONDITION_LABELS,
    INFERENCE_FEATURES,
    under,
)
from tensor2robot.models import AbstractT2RModel, AdaptiveT2RModel
from tensor2robot.models.results import dense_gradients
from tensor2robot.predictors.checks import Arrays
from tensor2robot.specs import TensorSpecStruct, flatten_spec_structure
from tensor2robot.specs.structure import flat_specs
from tensor2robot.training import train_eval_model

Tensors = dict[str, tf.Tensor]

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8


class FineTuner:
    """Fine-tunes all of a model, from its present weights. Dropout is off and batch norm frozen.

    The model does not change. A step of Adam takes at most `batch_size` samples.
    """

    def __init__(self, t2r_model: AbstractT2RModel, batch_size: int = 64) -> None:
        self._model, self._batch_size = t2r_model, batch_size

    def fine_tune(
        self, features: Arrays, labels: Arrays, learning_rate: float, num_steps: int
    ) -> Callable[[Arrays], Arrays]:
        """Fits a copy of the weights to samples in the data's own units. Returns its `predict`."""
        rate, steps = tf.constant(learning_rate, "float32"), tf.constant(num_steps)
        weights = self._descend(features, labels, rate, steps)

        def predict(batch: Arrays) -> Arrays:
            return {key: value.numpy() for key, value in self._predict(weights, batch).items()}

        return predict

    @functools.cached_property
    def _descend(self) -> Any:
        model = self._model

        def descend(
            features: Tensors, labels: Tensors, rate: tf.Tensor, steps: tf.Tensor
        ) -> Tensors:
            batch = model.preprocessor.preprocess(
                TensorSpecStruct(features), TensorSpecStruct(labels), "eval"
            )
            sides = [dict(flatten_spec_structure(side)) for side in batch]
            size = tf.shape(next(iter(sides[0].values())))[0]
            variables = model.named_trainable_variables

            def step(number: tf.Tensor, weights: Any, means: Any, squares: Any) -> Any:
                order = tf.argsort(tf.random.stateless_uniform([size], [0, number]))
                drawn = tf.nest.map_structure(
                    lambda x: tf.gather(x, order[: self._batch_size]), sides
                )
                with tf.GradientTape() as tape:
                    tape.watch(weights)
                    values = dict(zip(variables, weights, strict=True))
                    packed = model.pure.check(drawn[0], drawn[1], "eval")
                    loss = model.pure.apply(*packed, "eval", weights=values).loss
                gradients = dense_gradients(tape, loss, weights)
                moved = [
                    _step_adam(*parts, rate, number + 1)
                    for parts in zip(weights, means, squares, gradients, strict=True)
                ]
                return number + 1, *map(list, zip(*moved, strict=True))

            start = list(model.pure.read(variables).values())
            zeros = [tf.zeros_like(weight) for weight in start]
            end = tf.while_loop(
                lambda n, *_: n < steps, step, (tf.constant(0), start, zeros, zeros)
            )
            return dict(zip(variables, end[1], strict=True))

        return tf.function(descend, autograph=False, reduce_retracing=True)

    @functools.cached_property
    def _predict(self) -> Any:
        model = self._model

        def predict(weights: Tensors, features: Tensors) -> Tensors:
            prepared, _ = model.preprocessor.preprocess(TensorSpecStruct(features), None, "infer")
            prepared, _ = model.pure.check(prepared, None, "infer")
            outputs = model.pure.apply(prepared, None, "infer", weights=weights).outputs
            outputs = model.preprocessor.postprocess(model.pure.export_outputs(prepared, outputs))
            return dict(flatten_spec_structure(outputs))

        return tf.function(predict, autograph=False, reduce_retracing=True)


def _step_adam(
    weight: tf.Tensor,
    mean: tf.Tensor,
    square: tf.Tensor,
    gradient: tf.Tensor,
    rate: tf.Tensor,
    count: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """One step on tensors, since a Keras optimizer would change the pre-trained variables."""
    rate, count = tf.cast(rate, weight.dtype), tf.cast(count, weight.dtype)
    mean = _BETA_1 * mean + (1 - _BETA_1) * gradient
    square = _BETA_2 * square + (1 - _BETA_2) * tf.square(gradient)
    change = mean / (1 - _BETA_1**count) / (tf.sqrt(square / (1 - _BETA_2**count)) + _EPSILON)
    return weight - rate * change, mean, square


class _PooledSamples(AbstractInputGenerator):
    """Batches of one sample from each of several tasks, with nothing to tell the tasks apart."""

    def __init__(self, dataset: TaskDataset, split: TaskSplit, batch_size: int) -> None:
        super().__init__(batch_size)
        self._dataset, self._split = dataset, split

    def set_specification_from_model(self, t2r_model: Any, mode: str) -> None:
        super().set_specification_from_model(t2r_model, mode)
        specs = [*flat_specs(self._feature_spec).values(), *flat_specs(self._label_spec).values()]
        self._tasks = TaskInputGenerator(
            file_patterns=self._dataset._file_patterns,
            task_key=self._dataset._task_key,
            num_condition_samples_per_task=1,
            num_inference_samples_per_task=1,
            batch_size=self.batch_size,
            split=self._split,
            max_steps_per_episode=None if any(spec.is_sequence for spec in specs) else 1,
            skip_small_tasks=True,
        )
        wrapper = MAMLModel(t2r_model, None)
        wrapper.description = t2r_model.description
        self._tasks.set_specification_from_model(wrapper, mode)

    def create_dataset(self, mode: str, params: Params = None) -> tf.data.Dataset:
        def samples(features: Any, _: Any) -> tuple[TensorSpecStruct, TensorSpecStruct]:
            first = {key: value[:, 0] for key, value in features.items()}
            return under(first, CONDITION_FEATURES), under(first, CONDITION_LABELS)

        return self._tasks.create_dataset(mode, params).map(samples)

    def fit_batches(self) -> Iterable[tuple[Any, Any]]:
        for features, labels in self._tasks.fit_batches():
            sides = under(features, INFERENCE_FEATURES), labels
            first, second = (under({k: v[0] for k, v in side.items()}) for side in sides)
            yield first, second

    def explain_failure(self, error: tf.errors.OpError) -> T2RError | None:
        return self._tasks.explain_failure(error)


_MAX_TUNING_TASKS = 10

_log = logging.getLogger(__name__)


@gin.configurable
class FineTuningControl:
    """Pre-trains a model on the training tasks, and fine-tunes all of it with Adam on each new one.

    The learning rate and the number of steps are chosen for each number of demonstrations, on the
    validation tasks or, if none is free, on training tasks. The report says which.

    Args:
      t2r_model: The base model, which the meta model wraps.
      model_dir: For the pre-training run. One that is there already is resumed.
      split: The task names of "train" and "validation", as `load_task_split` returns them.
      pretrain_steps: The step to train to. None: use the checkpoint in `model_dir` as it is.
      learning_rates: Adam's, to choose from.
      num_steps: The numbers of steps to choose from.
      batch_size: Of pre-training, and the most samples in a step of fine-tuning.
    """

    def __init__(
        self,
        t2r_model: AbstractT2RModel,
        model_dir: PathLike,
        split: Mapping[str, Sequence[str]],
        pretrain_steps: int | None = None,
        learning_rates: Sequence[float] = (1e-4, 1e-3, 1e-2),
        num_steps: Sequence[int] = (10, 100, 500, 1500),
        batch_size: int = 64,
    ) -> None:
        if not isinstance(t2r_model, AbstractT2RModel) or isinstance(t2r_model, AdaptiveT2RModel):
            raise ConfigError(
                f"FineTuningControl.t2r_model: expected a model that does not adapt, such as a "
                f"MAMLModel's base_model, found {t2r_model!r}"
            )
        self._model, self._model_dir, self._split = t2r_model, os.fspath(model_dir), split
        self._pretrain_steps, self._batch_size = pretrain_steps, batch_size
        self._grid = list(itertools.product(learning_rates, num_steps))
        if not self._grid:
            raise ConfigError(
                "FineTuningControl: expected learning_rates and num_steps, found none"
            )
        self._tuner = FineTuner(t2r_model, batch_size)
        self._chosen: dict[int, tuple[float, int]] = {}

    def prepare(
        self, scorer: Scorer, tasks: Sequence[str], counts: Sequence[int]
    ) -> dict[str, Any]:
        """Pre-trains, and reports how it will fine-tune for each count. `tasks` play no part."""
        train, validation = (list(self._split.get(key, ())) for key in ("train", "validation"))
        if seen := sorted(set(tasks) & set(train)):
            raise ConfigError(f"Expected held-out tasks, found the training tasks {some(seen)}")

        def select(names: list[str]) -> list[str]:
            fit = [n for n in names if n not in tasks and scorer.dataset.count(n) > max(counts)]
            return fit[:_MAX_TUNING_TASKS]

        tuning = []
        if len(self._grid) > 1:
            tuning = select(validation) or select(train)
            if not tuning:
                raise ConfigError(f"No task to tune on has more than {max(counts)} records")
        if self._pretrain_steps is not None:
            _log.info("Pre-training the baseline in %s", self._model_dir)
            self._pretrain(scorer, train)
        step = restore_model(self._model, self._model_dir)
        self._tune(scorer, tuning, counts)
        chosen = {
            str(count): {"learning_rate": rate, "num_steps": steps}
            for count, (rate, steps) in self._chosen.items()
        }
        return {"model_dir": self._model_dir, "step": step, "tuned_on": tuning, "chosen": chosen}

    def fine_tune(self, demonstrations: Sequence[Record]) -> Predict:
        """Returns the `predict` of a copy of the model that is fine-tuned on `demonstrations`."""
        return self._tuner.fine_tune(
            *join_records(demonstrations), *self._chosen[len(demonstrations)]
        )

    def _pretrain(self, scorer: Scorer, tasks: list[str]) -> None:
        split = TaskSplit(tasks, 0, 0)
        # This refuses a folder that was pre-trained on other tasks, which may be held out now.
        split.divide_for_run(scorer.dataset.names, self._model_dir, is_chief=True)
        self._model.description = scorer.description  # So that columns come in the same order.
        samples = _PooledSamples(scorer.dataset, split, self._batch_size)
        # Gin's bindings of the trainer describe the meta-training run, with its exports and hooks.
        train = inspect.unwrap(train_eval_model)
        train(self._model, samples, None, self._pretrain_steps, self._model_dir, seed=scorer.seed)

    def _tune(self, scorer: Scorer, names: Sequence[str], counts: Sequence[int]) -> None:
        totals = {count: dict.fromkeys(self._grid, 0.0) for count in counts}
        for name in names:
            records = scorer.read(name)
            records = [records[index] for index in scorer.order(name, 0)]
            for count, setting in itertools.product(counts, self._grid):
                predict = self._tuner.fine_tune(*join_records(records[:count]), *setting)
                error = float(np.mean(scorer.errors(predict, records[max(counts) :])))
                totals[count][setting] += error if math.isfinite(error) else math.inf
        self._chosen = {count: min(self._grid, key=totals[count].__getitem__) for count in counts}
