import itertools
import unittest
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot import testing
from tensor2robot.checkpoints import latest_checkpoint
from tensor2robot.errors import ConfigError, DataError
from tensor2robot.models import create_adam_optimizer
from tests.support import toys
from tests.support.toys import Reach


def test_state_outside_the_variables_is_caught():
    offsets = itertools.count()

    class Forgetful(Reach):
        def __init__(self):
            super().__init__()
            self.offset = next(offsets)

        def create_export_outputs_fn(self, features, inference_outputs, *args):
            return {"action": inference_outputs["inference_output"] + self.offset}

    with pytest.raises(AssertionError, match=r"export's prediction differs .* in 'action'"):
        testing.check_model(Forgetful)


def test_a_model_that_cannot_learn_is_caught():
    class Flat(Reach):
        def model_train_fn(self, features, labels, inference_outputs, *args):
            return 0 * tf.reduce_mean(inference_outputs["inference_output"])

    with pytest.raises(AssertionError, match="changed no trainable variable"):
        testing.check_model(Flat)


def test_an_instance_is_refused():
    with pytest.raises(ConfigError, match="lambda: Reach"):
        testing.check_model(Reach())


def test_the_mock_model_learns_the_mock_data(tmp_path):
    model = testing.MockT2RModel(True, create_optimizer_fn=create_adam_optimizer(0.02))
    data = testing.MockInputGenerator(multi_dataset=True)
    options = {"jit_compile": False, "model_summaries": False, "progress_bar": False, "seed": 0}
    result = t2r.train_eval_model(model, data, data, 60, tmp_path, **options)
    assert result.metrics["eval"]["accuracy"] == 1


def test_the_fixture_trains_predicts_and_cleans_up():
    case = unittest.TestCase()
    fixture = testing.T2RModelFixture(case, use_tpu=True)
    model_dir = fixture.random_train(toys, "Reach")
    assert latest_checkpoint(model_dir).step == 2
    assert fixture.random_predict(toys, "Reach", shape=(5,))["inference_output"].shape == (2, 2)
    case.doCleanups()
    assert not Path(model_dir).exists()


def test_golden_values_catch_a_change(tmp_path):
    model, records, golden = Reach(), tmp_path / "data.tfrecord", tmp_path / "golden.npz"
    specs = model.get_feature_specification("train"), model.get_label_specification("train")
    with t2r.RecordWriter(records, *specs) as writer:
        for row in np.random.default_rng(0).normal(size=(6, 5)).astype(np.float32):
            writer.write({"state": row[:3]}, {"action": row[3:]})
    check = testing.T2RModelFixture().train_and_check_golden_predictions
    check(toys, "Reach", records, golden, generate_golden_data=True)
    check(toys, "Reach", records, golden)
    with pytest.raises(AssertionError, match="loss"):
        check(toys, "Reach", records, golden, create_optimizer_fn=create_adam_optimizer(0.1))
    with pytest.raises(DataError, match="generate_golden_data=True"):
        check(toys, "Reach", records, tmp_path / "absent.npz")
