"""The Estimator engine on TensorFlow 2.15 against the default engine on the newest TensorFlow."""

import os
import subprocess
import types

import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot.data import AbstractInputGenerator
from tensor2robot.training import Hook
from tensor2robot.training.estimator import export_saved_model
from tests.support import jobs
from tests.support.docs import ROOT
from tests.training.estimator import other_stack
from tests.training.estimator.helpers import train

pytestmark = pytest.mark.estimator


class OneBatch(AbstractInputGenerator):
    def create_dataset(self, mode, params=None):
        return tf.data.Dataset.from_tensors((other_stack.FEATURES, other_stack.LABELS)).repeat()


class LastLoss(Hook):
    def after_steps(self, run, step, loss):
        self.loss = loss


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    if not (python := os.environ.get("T2R_DEFAULT_PYTHON")):
        pytest.skip("T2R_DEFAULT_PYTHON does not name a Python that has the newest TensorFlow")
    folder, model, hook = tmp_path_factory.mktemp("both"), other_stack.create_model(), LastLoss()
    train(model, folder / "run", 1, OneBatch(), hooks=[hook])
    first = folder / "run/model.ckpt-0"  # The one step is so long that adapting then diverges.
    export_saved_model(model, first, folder / "by_estimator")
    t2r.export_model(model, first, folder / "by_export_model")
    command = [python, "-m", other_stack.__name__, folder]
    subprocess.run(command, cwd=ROOT, check=True, timeout=600)
    with np.load(folder / "found.npz") as found:
        return types.SimpleNamespace(folder=folder, model=model, loss=hook.loss, found=dict(found))


def test_the_engines_agree_on_the_loss_and_the_meta_gradient(both):
    before, after = (jobs.saved(both.folder / f"run/model.ckpt-{n}").variables for n in (0, 1))
    assert both.loss == pytest.approx(both.found["loss"], abs=1e-5)
    assert np.abs(both.found["dense/kernel"]).max() > 0.01
    for path in both.model.named_trainable_variables:
        gradient = before[path] - after[path]
        np.testing.assert_allclose(gradient, both.found[path], rtol=0, atol=1e-5, err_msg=path)


@pytest.mark.parametrize("export", ["by_estimator", "by_export_model"])
def test_an_export_predicts_and_adapts_on_the_newest_tensorflow(both, export):
    t2r.restore_model(model := other_stack.create_model(), both.folder / "run/model.ckpt-0")
    expected = model.predict_fn(other_stack.FEATURES)["inference_output"][0]
    np.testing.assert_allclose(both.found[export], [expected, expected], atol=1e-4)
