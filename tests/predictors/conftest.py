import types

import keras
import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot.meta_learning import (
    ANILInnerLoop,
    KernelLearner,
    MAMLInnerLoopGradientDescent,
    MAMLModel,
    TaskModel,
)
from tests.support.kernel_toy import KernelToy
from tests.support.toys import Reach, normalized_mlp


@pytest.fixture(scope="package")
def task():
    generator = np.random.default_rng(0)
    states, queries = generator.normal(size=(2, 6, 3)).astype(np.float32)
    return types.SimpleNamespace(
        features={"state": states}, labels={"action": states[:, :2] + 1}, queries={"state": queries}
    )


@pytest.fixture(scope="package")
def maml(tmp_path_factory):
    """A model with batch norm and dropout, and its SavedModel."""
    keras.utils.set_random_seed(0)
    model = MAMLModel(Reach(normalized_mlp), inner_loop=MAMLInnerLoopGradientDescent(0.1))
    path = t2r.export_model(model, None, tmp_path_factory.mktemp("maml"), global_step=5)
    return types.SimpleNamespace(model=model, path=path, predictor=t2r.load_predictor(path))


@pytest.fixture(scope="package")
def anil(tmp_path_factory):
    """Two versions of an ANIL model as LiteRT files, and the model with the second's weights."""

    def network():
        return keras.Sequential([keras.layers.Dense(8, "relu"), keras.layers.Dense(2)])

    keras.utils.set_random_seed(0)
    model = MAMLModel(
        Reach(network), num_inner_loop_steps=2, inner_loop=ANILInnerLoop(learning_rate=0.1)
    )
    folder = tmp_path_factory.mktemp("anil")
    first = t2r.export_model(model, None, folder, "litert")
    model.named_variables["dense_1/bias"].assign([5, -5])
    return types.SimpleNamespace(
        model=model, paths=[first, t2r.export_model(model, None, folder, "litert")]
    )


@pytest.fixture(scope="package")
def plain(tmp_path_factory):
    """Two SavedModels of a model that does not adapt."""
    folder = tmp_path_factory.mktemp("plain")
    return [t2r.export_model(Reach(), None, folder, global_step=step) for step in (1, 2)]


@pytest.fixture(scope="package")
def teachable(tmp_path_factory):
    """A `KernelLearner` with a window, as a SavedModel and as a LiteRT file."""
    keras.utils.set_random_seed(0)
    base = t2r.GeneralRegressionModel(
        {"state": {"shape": [2, 3], "name": "joints"}},
        {"action": {"shape": [2]}},
        hidden_sizes=[32, 32],
        episode_window=t2r.EpisodeWindow(history=2),
    )
    model = TaskModel(base, KernelLearner(embedding_size=4, max_samples=40))
    folder = tmp_path_factory.mktemp("teachable")
    saved = t2r.load_predictor(t2r.export_model(model, None, folder / "saved"))
    lite = t2r.load_predictor(saved.save(folder / "learner.tflite"))
    return types.SimpleNamespace(model=model, savedmodel=saved, litert=lite)


@pytest.fixture(scope="package")
def kernel(tmp_path_factory):
    """A model whose state grows: its SavedModel, that converted, and its own LiteRT file."""
    keras.utils.set_random_seed(0)
    model, folder = KernelToy(), tmp_path_factory.mktemp("kernel")
    saved = t2r.export_model(model, None, folder / "saved")
    return types.SimpleNamespace(
        model=model,
        savedmodel=saved,
        converted=t2r.load_predictor(saved).save(folder / "converted.tflite"),
        litert=t2r.export_model(model, None, folder / "kernel.tflite"),
    )
