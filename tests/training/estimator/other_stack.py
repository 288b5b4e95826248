"""Run under the newest TensorFlow: does there what the test did under Estimator."""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot.meta_learning import MAMLInnerLoopGradientDescent, MAMLModel
from tensor2robot.models import create_gradient_descent_optimizer
from tests.support.toys import Reach

_VALUES = np.random.default_rng(0).normal(size=(4, 3, 5, 3)).astype(np.float32)
FEATURES = {
    "condition/features/state": _VALUES[0],
    "condition/labels/action": _VALUES[1, ..., :2],
    "inference/features/state": _VALUES[2],
}
LABELS = {"action": _VALUES[3, ..., :2]}


def network():
    layers = keras.layers
    return keras.Sequential(
        [layers.Dense(8), layers.BatchNormalization(), layers.Activation("tanh"), layers.Dense(2)]
    )


def create_model():
    """One step of its optimizer subtracts exactly the meta-gradient."""
    return MAMLModel(
        Reach(network),
        num_inner_loop_steps=2,
        inner_loop=MAMLInnerLoopGradientDescent(0.1, learn_inner_lr=True),
        create_optimizer_fn=create_gradient_descent_optimizer(1.0),
    )


def serve(export):
    """The first task's predictions: in one call, and by adapting first."""
    predictor = t2r.load_predictor(export)
    task = predictor.adapt({"state": _VALUES[0, 0]}, {"action": _VALUES[1, 0, :, :2]})
    whole = predictor.predict(FEATURES)["inference_output"][0]
    return np.stack([whole, task.predict({"state": _VALUES[2, 0]})["inference_output"]])


if __name__ == "__main__":
    assert not hasattr(tf, "estimator")
    folder, model = Path(sys.argv[1]), create_model()
    t2r.restore_model(model, folder / "run/model.ckpt-0")
    loss, gradients, _ = model.compute_gradients(FEATURES, LABELS)
    found = dict(zip(model.named_trainable_variables, gradients, strict=True))
    served = {name: serve(folder / name) for name in ("by_estimator", "by_export_model")}
    np.savez(folder / "found.npz", loss=loss, **found, **served)
