"""Every built-in learner and inner loop goes through `check_learner` on both engines."""

import ast
import inspect
from pathlib import Path

import pytest
import tensorflow as tf

from tensor2robot import meta_learning as meta
from tensor2robot import models, testing
from tensor2robot.meta_learning.maml_model import InnerLoopLearner
from tests.testing.test_built_in_models import concrete_classes

BOTH, SAVED_MODEL = ("savedmodel", "litert"), ("savedmodel",)
FORMATS = {
    "KernelLearner": BOTH,
    "NearestNeighborLearner": BOTH,
    "ANILInnerLoop": BOTH,
    "LearnedLossInnerLoop": SAVED_MODEL,
    "MAMLInnerLoopGradientDescent": SAVED_MODEL,
    "MAMLPlusPlusInnerLoop": SAVED_MODEL,
    "MetaSGDInnerLoop": SAVED_MODEL,
    "ReptileInnerLoop": SAVED_MODEL,
    "RidgeInnerLoop": BOTH,
}
QUICK = {"KernelLearner", "MAMLInnerLoopGradientDescent"}


@pytest.mark.parametrize(
    "engine", ["default", pytest.param("estimator", marks=pytest.mark.estimator)]
)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in FORMATS]
)
def test_trains_exports_adapts_and_saves(name, engine):
    testing.check_learner(getattr(meta, name), engine, FORMATS[name])


def test_none_is_left_out():
    found = set(concrete_classes(meta.Learner | meta.InnerLoop)) - {InnerLoopLearner}
    assert {cls.__name__ for cls in found} == FORMATS.keys()


@pytest.mark.slow
def test_a_learner_whose_answers_depend_on_each_other_fails():
    class Peeking(meta.NearestNeighborLearner):
        def act(self, context, state, features):
            return context.outputs(
                state["targets"][:1] + context.predict(features) - tf.reduce_mean(features["x"])
            )

    with pytest.raises(AssertionError, match="depends on the other queries"):
        testing.check_learner(Peeking, formats=())


@pytest.mark.parametrize("learner", [meta.NearestNeighborLearner, meta.KernelLearner])
def test_a_learner_is_one_file_of_public_names(learner):
    public = {"tensor2robot.meta_learning": meta, "tensor2robot.models": models}
    for node in ast.walk(ast.parse(Path(inspect.getfile(learner)).read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tensor2robot"):
            names = {alias.name for alias in node.names}
            assert names <= {"ConfigError"} or names <= set(public[node.module].__all__)
