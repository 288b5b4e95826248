"""`KernelLearner` with a camera, under the default settings."""

import gin
import keras
import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot.checkpoints import files, model_state
from tensor2robot.meta_learning import KernelLearner, TaskModel
from tensor2robot.models.optimizers import create_optimization


def create_model():
    features = {"eye": {"shape": [24, 24, 3], "data_format": "png"}, "hand": {"shape": [2]}}
    return TaskModel(t2r.GeneralRegressionModel(features, {"way": {"shape": [1]}}), KernelLearner())


def show(sides, seed):
    frames = np.full((len(sides), 24, 24, 3), 0.4, np.float32)
    for frame, side in zip(frames, sides, strict=True):
        frame[9:15, 9 + 6 * side : 15 + 6 * side] = 1, 0, 0
    hand = np.random.default_rng(seed).normal(size=(len(sides), 2))
    return {"eye": frames, "hand": np.float32(hand)}


def predict(model, sides):
    state = model.adapt_fn(show(sides, 0), {"way": np.float32(sides)[:, None]})
    return model.act_fn(state, show(sides, 1))["way"].numpy()[:, 0]


def test_it_follows_the_picture_before_any_training():
    keras.utils.set_random_seed(0)
    sides = np.array([1, -1] * 15)
    np.testing.assert_allclose(predict(create_model(), sides), sides, atol=0.5)


def test_a_checkpoint_with_no_thumbnails_predicts_as_it_did(tmp_path):
    old, new, sides = create_model(), create_model(), np.array([1, -1, 1])
    thumbnails = old.named_variables["kernel/thumbnails"]
    thumbnails.assign(0 * thumbnails)
    values = model_state.read_values(old.named_variables)
    del values["kernel/thumbnails"]
    files.write_checkpoint(
        tmp_path, files.Contents(1, values, metadata=model_state.model_metadata(old))
    )
    model_state.restore_model(new, tmp_path)
    np.testing.assert_allclose(predict(new, sides), predict(old, sides), atol=1e-6)


def test_its_default_learning_rate_gives_way_to_gins():
    def find_rate():
        return float(create_optimization(create_model()).optimizer.learning_rate)

    assert find_rate() == pytest.approx(1e-3)
    gin.bind_parameter("default_create_optimizer_fn.learning_rate", 1e-4)
    assert find_rate() == pytest.approx(1e-4)
