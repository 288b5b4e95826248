"""What one would do without meta-learning: train on all tasks, then fine-tune on the new one."""

import functools
import itertools
import logging
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot import _keras
from tensor2robot._files import PathLike
from tensor2robot.checkpoints import restore_model
from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning.evaluation.pretraining import pretrain
from tensor2robot.meta_learning.evaluation.scoring import Predict, Record, Scorer, joined
from tensor2robot.meta_learning.tasks.split import some
from tensor2robot.models import AbstractT2RModel, AdaptiveT2RModel
from tensor2robot.models.results import dense_gradients
from tensor2robot.predictors.checks import Arrays
from tensor2robot.specs import TensorSpecStruct, flatten_spec_structure

Tensors = dict[str, tf.Tensor]

_MAX_TUNING_TASKS = 10
_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8

_log = logging.getLogger("tensor2robot")


@gin.configurable
class FineTuningControl:
    """Pre-trains a model on the training tasks, and fine-tunes all of it with Adam on each new one.

    The learning rate and the number of steps are chosen on the validation tasks, for each number
    of demonstrations. While fine-tuning, dropout is off and batch norm is frozen.

    Args:
      t2r_model: The base model, which the meta model wraps.
      model_dir: For the pre-training run. One that is there already is resumed.
      split: The task names of "train" and "validation", as `load_task_split` returns them.
      pretrain_steps: The step to train to. None: use the checkpoint in `model_dir` as it is.
      learning_rates: Those to choose from.
      num_steps: Likewise.
      batch_size: Of pre-training, and the most samples in a step of fine-tuning.
    """

    def __init__(
        self,
        t2r_model: AbstractT2RModel,
        model_dir: PathLike,
        split: Mapping[str, Sequence[str]],
        pretrain_steps: int | None = None,
        learning_rates: Sequence[float] = (1e-4, 1e-3, 1e-2),
        num_steps: Sequence[int] = (10, 100),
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
        self._chosen: dict[int, tuple[float, int]] = {}

    def prepare(
        self, scorer: Scorer, tasks: Sequence[str], counts: Sequence[int]
    ) -> dict[str, Any]:
        """Pre-trains and tunes, never on `tasks`, and returns what it chose."""
        train, validation = (list(self._split.get(key, ())) for key in ("train", "validation"))
        if seen := sorted(set(tasks) & set(train)):
            raise ConfigError(f"Expected held-out tasks, found the training tasks {some(seen)}")

        def usable(names: list[str]) -> list[str]:
            fit = [n for n in names if n not in tasks and scorer.dataset.count(n) > max(counts)]
            return fit[:_MAX_TUNING_TASKS]

        if not (tuning := usable(validation)) and len(self._grid) > 1:
            _log.warning("No validation task is free, so fine-tuning is tuned on training tasks.")
            if not (tuning := usable(train)):
                raise ConfigError(f"No task to tune on has more than {max(counts)} records")
        if self._pretrain_steps is not None:
            _log.info("Pre-training the control in %s", self._model_dir)
            steps, size = self._pretrain_steps, self._batch_size
            pretrain(self._model, scorer.dataset, train, self._model_dir, steps, size, scorer.seed)
        step = restore_model(self._model, self._model_dir)
        self._tune(scorer, tuning, counts)
        chosen = {
            str(count): {"learning_rate": rate, "num_steps": steps}
            for count, (rate, steps) in self._chosen.items()
        }
        return {"model_dir": self._model_dir, "step": step, "tuned_on": tuning, "chosen": chosen}

    def fine_tune(self, demonstrations: Sequence[Record]) -> Predict:
        """Returns the `predict` of the model after fine-tuning. The model does not change."""
        return self._fine_tuned(demonstrations, *self._chosen[len(demonstrations)])

    def _tune(self, scorer: Scorer, names: Sequence[str], counts: Sequence[int]) -> None:
        totals = {count: dict.fromkeys(self._grid, 0.0) for count in counts}
        for name in names if len(self._grid) > 1 else ():
            records = scorer.read(name)
            records = [records[index] for index in scorer.order(name, 0)]
            for count, setting in itertools.product(counts, self._grid):
                predict = self._fine_tuned(records[:count], *setting)
                error = float(np.mean(scorer.errors(predict, records[max(counts) :])))
                totals[count][setting] += error if math.isfinite(error) else math.inf
        self._chosen = {count: min(self._grid, key=totals[count].__getitem__) for count in counts}

    def _fine_tuned(self, demonstrations: Sequence[Record], rate: float, steps: int) -> Predict:
        weights = self._descend(
            *joined(demonstrations), tf.constant(rate, "float32"), tf.constant(steps)
        )

        def predict(features: Arrays) -> Arrays:
            return {key: value.numpy() for key, value in self._predict(weights, features).items()}

        return predict

    @functools.cached_property
    def _descend(self) -> Any:
        model = self._model

        def descend(
            features: Tensors, labels: Tensors, rate: tf.Tensor, steps: tf.Tensor
        ) -> Tensors:
            batch = model.preprocessor.preprocess(_struct(features), _struct(labels), "eval")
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
                    packed = model._pack(drawn[0], drawn[1], "eval")
                    loss = model._forward(*packed, "eval", values=values).loss
                gradients = dense_gradients(tape, loss, weights)
                moved = [
                    _adam(*parts, rate, number + 1)
                    for parts in zip(weights, means, squares, gradients, strict=True)
                ]
                return number + 1, *map(list, zip(*moved, strict=True))

            start = [tf.convert_to_tensor(_keras.tf_variable(v)) for v in variables.values()]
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
            prepared, _ = model.preprocessor.preprocess(_struct(features), None, "infer")
            prepared, _ = model._pack(prepared, None, "infer")
            outputs = model._forward(prepared, None, "infer", values=weights).outputs
            outputs = model.preprocessor.postprocess(model._export_outputs(prepared, outputs))
            return dict(flatten_spec_structure(outputs))

        return tf.function(predict, autograph=False, reduce_retracing=True)


def _struct(tensors: Tensors) -> TensorSpecStruct:
    return TensorSpecStruct(tensors.items())


def _adam(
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
