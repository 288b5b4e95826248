"""What one would do without meta-learning: train on all tasks, then fine-tune on the new one."""

import itertools
import logging
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import gin
import numpy as np

from tensor2robot._internal.fs import PathLike
from tensor2robot.checkpoints import restore_model
from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning.evaluation.fine_tuner import FineTuner
from tensor2robot.meta_learning.evaluation.pretraining import pretrain
from tensor2robot.meta_learning.evaluation.scoring import Predict, Record, Scorer, joined
from tensor2robot.meta_learning.tasks.split import some
from tensor2robot.models import AbstractT2RModel, AdaptiveT2RModel

_MAX_TUNING_TASKS = 10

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

    Raises:
      ConfigError: If `t2r_model` adapts, or there are no settings to choose from.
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
        self._tuner = FineTuner(t2r_model, batch_size)
        self._chosen: dict[int, tuple[float, int]] = {}

    def prepare(
        self, scorer: Scorer, tasks: Sequence[str], counts: Sequence[int]
    ) -> dict[str, Any]:
        """Pre-trains, and chooses how to fine-tune.

        Args:
          scorer: Reads the tasks and scores predictions.
          tasks: Those that will be scored. It neither trains nor tunes on them.
          counts: The numbers of demonstrations that they will have.

        Returns:
          What it chose.

        Raises:
          ConfigError: If one of `tasks` is a training task, or no task has enough records to tune
            on.
        """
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
        """Returns the `predict` of a copy of the model that is fine-tuned on `demonstrations`."""
        return self._tuner.fine_tune(*joined(demonstrations), *self._chosen[len(demonstrations)])

    def _tune(self, scorer: Scorer, names: Sequence[str], counts: Sequence[int]) -> None:
        totals = {count: dict.fromkeys(self._grid, 0.0) for count in counts}
        for name in names if len(self._grid) > 1 else ():
            records = scorer.read(name)
            records = [records[index] for index in scorer.order(name, 0)]
            for count, setting in itertools.product(counts, self._grid):
                predict = self._tuner.fine_tune(*joined(records[:count]), *setting)
                error = float(np.mean(scorer.errors(predict, records[max(counts) :])))
                totals[count][setting] += error if math.isfinite(error) else math.inf
        self._chosen = {count: min(self._grid, key=totals[count].__getitem__) for count in counts}
