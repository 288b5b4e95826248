"""Training a base model in the ordinary way, on the samples of the training tasks."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tensor2robot.data import AbstractInputGenerator
from tensor2robot.data.abstract_input_generator import Params
from tensor2robot.errors import T2RError
from tensor2robot.meta_learning.maml_model import MAMLModel
from tensor2robot.meta_learning.tasks import TaskDataset, TaskInputGenerator, TaskSplit
from tensor2robot.meta_learning.tasks.meta_specs import (
    CONDITION_FEATURES,
    CONDITION_LABELS,
    INFERENCE_FEATURES,
    under,
)
from tensor2robot.specs import TensorSpecStruct
from tensor2robot.specs.structure import flat_specs
from tensor2robot.training import train_eval_model


class _PooledSamples(AbstractInputGenerator):
    """Batches of one sample from each of several tasks, with nothing to tell the tasks apart."""

    def __init__(self, dataset: TaskDataset, tasks: Sequence[str], batch_size: int) -> None:
        super().__init__(batch_size)
        self._dataset, self._split = dataset, TaskSplit(list(tasks), 0, 0)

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
        self._tasks.set_specification_from_model(MAMLModel(t2r_model, None), mode)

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


def pretrain(
    model: Any,
    dataset: TaskDataset,
    tasks: Sequence[str],
    model_dir: str,
    steps: int,
    batch_size: int,
    seed: int,
) -> None:
    """Trains `model` up to `steps`, from wherever `model_dir` has got to."""
    # Gin's bindings of the trainer describe the meta-training run, with its exports and hooks.
    train = inspect.unwrap(train_eval_model)
    train(model, _PooledSamples(dataset, tasks, batch_size), None, steps, model_dir, seed=seed)
