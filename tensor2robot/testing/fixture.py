"""Short training runs for a model's unit tests."""

import os
import tempfile
import unittest
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import gin
import numpy as np

from tensor2robot._internal.fs import PathLike
from tensor2robot.data import DefaultRecordInputGenerator
from tensor2robot.errors import DataError
from tensor2robot.models import AbstractT2RModel, TPUT2RModelWrapper
from tensor2robot.testing.conformance import RandomBatches
from tensor2robot.training import GoldenValuesHookBuilder, predict_from_model, train_eval_model
from tensor2robot.training.hooks import GOLDEN_FORMAT_VERSION

_STEPS = _BATCH_SIZE = 2


class T2RModelFixture:
    """Trains a model for two steps of two examples.

    Its methods make the model as `getattr(module_name, model_name)(**kwargs)`.

    Args:
      test_case: If given, the runs are deleted when this test ends; if not, with the fixture.
      use_tpu: Whether to put the model in a `TPUT2RModelWrapper`. No TPU is used.
      extra_bindings: Gin bindings, parsed now.
      engine: "default" or "estimator".
    """

    def __init__(
        self,
        test_case: unittest.TestCase | None = None,
        use_tpu: bool = False,
        extra_bindings: Sequence[str] | None = None,
        engine: str = "default",
    ) -> None:
        self._use_tpu, self._engine = use_tpu, engine
        self._folder = tempfile.TemporaryDirectory()
        if test_case is not None:
            test_case.addCleanup(self._folder.cleanup)
        if extra_bindings:
            gin.parse_config(extra_bindings)

    def random_train(self, module_name: ModuleType, model_name: str, **kwargs: Any) -> str:
        """Trains and evaluates on random values, and returns the run's folder."""
        return self.random_train_model(getattr(module_name, model_name)(**kwargs))

    def random_train_model(self, tf_model: AbstractT2RModel) -> str:
        """Trains and evaluates `tf_model` on random values, and returns the run's folder."""
        return self._train(self._wrap(tf_model), RandomBatches(_BATCH_SIZE))

    def recordio_train(
        self, module_name: ModuleType, model_name: str, file_patterns: Any, **kwargs: Any
    ) -> str:
        """Trains and evaluates on records, and returns the run's folder."""
        model = self._wrap(getattr(module_name, model_name)(**kwargs))
        return self._train(model, _records(file_patterns))

    def random_predict(
        self, module_name: ModuleType, model_name: str, **kwargs: Any
    ) -> dict[str, np.ndarray]:
        """Returns the untrained model's predictions for a batch of random values."""
        model = self._wrap(getattr(module_name, model_name)(**kwargs))
        data = RandomBatches(_BATCH_SIZE)
        model_dir = self._train(model, data, max_train_steps=0, input_generator_eval=None)
        (batch,) = predict_from_model(model, data, model_dir, False, self._engine)
        return batch

    def train_and_check_golden_predictions(
        self,
        module_name: ModuleType,
        model_name: str,
        file_patterns: Any,
        golden_data_filename: PathLike,
        generate_golden_data: bool = False,
        **kwargs: Any,
    ) -> None:
        """Trains on records, and asserts `GoldenValuesHookBuilder`'s values to five decimals.

        With `generate_golden_data` it writes the `.npz` file in place of reading it. Initial
        weights differ between Keras 2 and 3, so keep a file for each.
        """
        model = self._wrap(getattr(module_name, model_name)(**kwargs))
        hooks = [GoldenValuesHookBuilder()]
        model_dir = self._train(model, _records(file_patterns), train_hook_builders=hooks)
        with np.load(os.path.join(model_dir, "golden_values.npz")) as file:
            found = dict(file)
        if generate_golden_data:
            with open(golden_data_filename, "wb") as output:
                np.savez(output, **found)
            return
        expected = _read_golden(golden_data_filename)
        if expected.keys() != found.keys():
            raise AssertionError(f"Expected the values {sorted(expected)}, found {sorted(found)}")
        for name, values in expected.items():
            np.testing.assert_almost_equal(found[name], values, decimal=5, err_msg=name)

    def _wrap(self, model: AbstractT2RModel) -> AbstractT2RModel:
        return TPUT2RModelWrapper(model) if self._use_tpu else model

    def _train(self, model: AbstractT2RModel, data: Any, **options: Any) -> str:
        options = {"max_train_steps": _STEPS, "input_generator_eval": data, **options}
        model_dir = tempfile.mkdtemp(dir=self._folder.name)
        quiet = {"eval_steps": 1, "progress_bar": False, "jit_compile": False, "seed": 0}
        train_eval_model(model, data, model_dir=model_dir, engine=self._engine, **quiet, **options)
        return model_dir


def _records(file_patterns: Any) -> DefaultRecordInputGenerator:
    return DefaultRecordInputGenerator(file_patterns=file_patterns, batch_size=_BATCH_SIZE)


def _read_golden(path: PathLike) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as file:
            values = dict(file)
    except (OSError, ValueError, TypeError) as error:
        raise DataError(
            f"{os.fspath(path)}: expected golden values in an .npz file ({error}). Write it with "
            "generate_golden_data=True."
        ) from error
    if values.get("format_version", 0) > GOLDEN_FORMAT_VERSION:
        raise DataError(
            f"{os.fspath(path)}: expected format version {GOLDEN_FORMAT_VERSION} or older, found "
            f"{values['format_version']}. Upgrade Tensor2Robot to read it."
        )
    return values
