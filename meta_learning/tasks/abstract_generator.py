"""What every generator of task batches shares."""

import abc
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.data import AbstractInputGenerator
from tensor2robot.data.streams import plain
from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning.tasks.meta_specs import (
    join_features,
    join_samples,
    under,
)
from tensor2robot.meta_learning.tasks.pools import Samples
from tensor2robot.meta_learning.tasks.preprocessors import (
    FixedLenMetaExamplePreprocessor,
    MAMLPreprocessorV2,
)
from tensor2robot.specs import TensorSpecStruct
from tensor2robot.specs.keys import CONDITION_MASK, INFERENCE_MASK
from tensor2robot.specs.structure import flat_specs

# Makes the condition and inference sides of the batch with a given number: [tasks, samples, ...].
DrawFn = Callable[[tf.Tensor], tuple[Samples, Samples]]

MASK = "mask"
DEFAULT_EVAL_BATCHES = 10
_TRAIN_STREAM, _EVAL_STREAM = 7001, 7002


class AbstractTaskInputGenerator(AbstractInputGenerator):
    """Yields batches of `batch_size` tasks. Batch n depends on the seed and on n alone."""

    def __init__(self, batch_size: int, num_eval_batches: int | None) -> None:
        super().__init__(batch_size=batch_size)
        self._check_counts(num_eval_batches=num_eval_batches)
        self._num_eval_batches = num_eval_batches
        self._base_specs: TensorSpecStruct | None = None

    @abc.abstractmethod
    def _create_draw_fn(self, mode: str, batch_size: int) -> DrawFn:
        """Returns a function that takes all its randomness from `randomness.next_seed`."""

    def _default_eval_batches(self, mode: str, batch_size: int) -> int:
        return DEFAULT_EVAL_BATCHES

    def set_specification_from_model(self, t2r_model: Any, mode: str) -> None:
        super().set_specification_from_model(t2r_model, mode)
        preprocessor = getattr(t2r_model.preprocessor, "preprocessor", t2r_model.preprocessor)
        name = type(self).__name__
        if isinstance(preprocessor, FixedLenMetaExamplePreprocessor):
            raise ConfigError(
                f"{name} builds tasks itself, but the model's FixedLenMetaExamplePreprocessor "
                "expects records that each hold one. Remove it, or use DefaultRecordInputGenerator."
            )
        if not isinstance(preprocessor, MAMLPreprocessorV2):
            raise ConfigError(
                f"{name} yields batches of tasks, so it expected a meta model, found "
                f"{type(t2r_model).__name__}. Wrap that in TaskModel or MAMLModel."
            )
        base = preprocessor.base_preprocessor
        self._base_specs = join_samples(
            flat_specs(base.get_in_feature_specification(mode)),
            flat_specs(base.get_in_label_specification(mode)),
        )

    @property
    def _sample_specs(self) -> TensorSpecStruct:
        """One sample's in-specs, under `features/` and `labels/`."""
        if self._base_specs is None:
            raise ConfigError(f"{type(self).__name__}: call set_specification_from_model first")
        return self._base_specs

    def create_dataset(self, mode: str, params: Mapping[str, Any] | None = None) -> tf.data.Dataset:
        request = self.resolve_params(mode, params)
        batch_size = request.batch_size
        draw = self._create_draw_fn(mode, batch_size)
        if mode == "train":
            numbers = tf.data.Dataset.range(request.start_step, 2**62)
        else:
            count = self._num_eval_batches or self._default_eval_batches(mode, batch_size)
            numbers = tf.data.Dataset.range(count)

        @plain
        def batch(number: tf.Tensor) -> tuple[TensorSpecStruct, TensorSpecStruct]:
            stream = _TRAIN_STREAM if mode == "train" else _EVAL_STREAM
            with randomness.seed_scope(request.seed, stream, number):
                return task_batch(*draw(number))

        return numbers.map(batch, num_parallel_calls=2, deterministic=True)

    def _check_counts(self, **counts: int | None) -> None:
        for name, count in counts.items():
            if count is not None and (not isinstance(count, int) or count < 1):
                raise ConfigError(
                    f"{type(self).__name__}.{name}: expected 1 or more, found {count!r}"
                )


def task_batch(condition: Samples, inference: Samples) -> tuple[TensorSpecStruct, TensorSpecStruct]:
    """Lays out two sides, each with or without a `MASK`, as a meta model's features and labels."""
    features = join_features(
        under(condition, "features"), under(condition, "labels"), under(inference, "features")
    )
    for key, side in ((CONDITION_MASK, condition), (INFERENCE_MASK, inference)):
        if MASK in side:
            features[key] = side[MASK]
    return features, under(inference, "labels")
