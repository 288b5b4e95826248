"""Every built-in model goes through `check_model` on both engines."""

import importlib
import inspect
import pkgutil

import keras
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot import meta_learning, models, research, testing
from tensor2robot.research import omniglot, pose_env, pusht
from tests.support import small
from tests.support.toys import Reach


def general(**options):
    features, labels = {"x": {"shape": [3]}}, {"y": {"shape": [2]}}
    return t2r.GeneralRegressionModel(features, labels, hidden_sizes=[4], **options)


def classifier():
    model = t2r.ClassificationModel()
    model.state_specification = t2r.ExtendedTensorSpec((3,), tf.float32)
    model.label_specification = t2r.ExtendedTensorSpec((1,), tf.float32)
    model.create_network = lambda: keras.Sequential([keras.layers.Dense(1, "sigmoid")])
    return model


SMALL = {"channels": 2, "hidden_sizes": [4]}
BUILT_INS = {
    "ClassificationModel": classifier,
    "GeneralRegressionModel": lambda: general(normalization="batch", dropout_rate=0.1),
    "TPUT2RModelWrapper": lambda: models.TPUT2RModelWrapper(general(), train_in_bfloat16=True),
    "MockT2RModel": testing.MockT2RModel,
    "MAMLModel": lambda: meta_learning.MAMLModel(Reach()),
    "TaskModel": lambda: meta_learning.TaskModel(Reach(), meta_learning.KernelLearner()),
    "OmniglotModel": lambda: omniglot.OmniglotModel(filters=[2], strides=[4]),
    "PoseEnvRegressionModel": lambda: pose_env.PoseEnvRegressionModel(**SMALL),
    "PoseEnvContinuousMCModel": lambda: pose_env.PoseEnvContinuousMCModel(
        action_batch_size=3, **SMALL
    ),
    "PoseEnvRegressionModelMAML": lambda: pose_env.PoseEnvRegressionModelMAML(
        pose_env.PoseEnvRegressionModel(**SMALL)
    ),
    "PushTStateModel": lambda: pusht.PushTStateModel(3, hidden_sizes=[4]),
    **small.MODELS,
}
QUICK = {
    "ClassificationModel",
    "GeneralRegressionModel",
    "MAMLModel",
    "TPUT2RModelWrapper",
}


@pytest.mark.parametrize(
    "engine", ["default", pytest.param("estimator", marks=pytest.mark.estimator)]
)
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in BUILT_INS],
)
def test_trains_checkpoints_exports_and_reloads(name, engine):
    tolerance = 0.02 if name == "TPUT2RModelWrapper" else 1e-4
    testing.check_model(BUILT_INS[name], engine, tolerance=tolerance)


def concrete_classes(kind):
    for package in (models, meta_learning, research, testing):
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            for cls in vars(importlib.import_module(found.name)).values():
                is_kind = inspect.isclass(cls) and issubclass(cls, kind)
                if is_kind and not inspect.isabstract(cls) and cls.__module__ == found.name:
                    yield cls


def test_no_built_in_model_is_left_out():
    checked = {type(create()) for create in BUILT_INS.values()}
    assert set(concrete_classes(t2r.AbstractT2RModel)) == checked
