"""Models written with `get_variable` and `tf.compat.v1.layers`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot import randomness
from tensor2robot.checkpoints.model_state import assign_values, read_values
from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning import MAMLInnerLoopGradientDescent, MAMLModel
from tensor2robot.models import create_gradient_descent_optimizer
from tests.support.toys import Reach

v1 = tf.compat.v1
pytestmark = pytest.mark.filterwarnings("ignore:`tf.layers")

VALUES = np.random.default_rng(0).normal(size=(4, 2, 6, 3)).astype(np.float32)
STATES, ACTIONS = VALUES[0, 0], VALUES[1, 0, :, :2]
TASKS = (
    {
        "condition/features/state": VALUES[0],
        "condition/labels/action": VALUES[1, ..., :2],
        "inference/features/state": VALUES[2],
    },
    {"action": VALUES[3, ..., :2]},
)


class Old(Reach):
    def __init__(self, function, **kwargs):
        super().__init__(lambda: None, **kwargs)
        self.function = function

    def inference_network_fn(self, features, labels, mode, config=None, params=None):
        return {"inference_output": self.function(features.state, mode == "train")}


def twice(x, training):
    """Two passes through one matrix."""
    with v1.variable_scope("tower", regularizer=lambda w: 0.5 * tf.reduce_sum(w**2)):
        x = x @ v1.get_variable("w", [3, 3])
    with v1.variable_scope("tower", reuse=True):
        return (x @ v1.get_variable("w"))[:, :2]


def layered(x, training):
    x = v1.layers.dense(x, 4, kernel_regularizer=keras.regularizers.L2(0.1))
    x = v1.layers.batch_normalization(x, momentum=0.9, training=training)
    return v1.layers.dense(tf.tanh(x), 2)


def the_same_in_keras():
    layers = keras.layers
    return keras.Sequential(
        [
            layers.Dense(4, kernel_regularizer=keras.regularizers.L2(0.1)),
            layers.BatchNormalization(momentum=0.9),
            layers.Activation("tanh"),
            layers.Dense(2),
        ]
    )


def maml(base):
    optimizer = create_gradient_descent_optimizer(0.1)
    return MAMLModel(
        base, inner_loop=MAMLInnerLoopGradientDescent(0.1), create_optimizer_fn=optimizer
    )


@pytest.mark.both_engines
def test_a_reused_variable_is_shared_regularised_and_adapted():
    model = maml(Old(twice))
    assert list(model.named_variables) == ["tower/w"]
    w = tf.identity(model.named_variables["tower/w"])

    def loss(w, states, actions):
        return tf.reduce_mean(tf.square((states @ w @ w)[:, :2] - actions))

    with tf.GradientTape() as outer:
        outer.watch(w)
        total = 0.5 * tf.reduce_sum(w**2)
        for x, y, later_x, later_y in VALUES.swapaxes(0, 1):
            with tf.GradientTape() as inner:
                inner.watch(w)
                shown = loss(w, x, y[:, :2])
            total += loss(w - 0.1 * inner.gradient(shown, w), later_x, later_y[:, :2]) / 2
    found = model.compute_gradients(*TASKS)
    np.testing.assert_allclose(found.loss, total, rtol=1e-5)
    np.testing.assert_allclose(found.gradients[0], outer.gradient(total, w), atol=1e-5)


@pytest.mark.both_engines
def test_two_models_do_not_meet_by_name():
    first, second = Old(twice), Old(twice)
    with tf.Graph().as_default():
        assert first.named_variables["tower/w"] is not second.named_variables["tower/w"]


@pytest.mark.both_engines
def test_one_name_with_two_shapes_is_refused():
    def clash(x, training):
        return x @ v1.get_variable("w", [3, 3]) @ v1.get_variable("w", [3, 2])

    with pytest.raises(ConfigError, match=r"'w'.*\(3, 3\).*found \(3, 2\)"):
        Old(clash).build()


@pytest.mark.estimator
def test_layers_meta_train_on_an_estimator_as_their_keras_twins_do(tmp_path):
    old, new = maml(Old(layered)), maml(Reach(the_same_in_keras))
    assert old.named_variables.keys() == new.named_variables.keys()
    assign_values(new.named_variables, start := read_values(old.named_variables))
    for name, model, engine in (("old", old, "estimator"), ("new", new, "default")):
        data = t2r.DefaultRandomInputGenerator(batch_size=2)
        options = {"model_summaries": False, "jit_compile": False, "seed": 0, "engine": engine}
        t2r.train_eval_model(model, data, None, 3, tmp_path / name, **options)
    for path, variable in old.named_variables.items():
        np.testing.assert_allclose(variable, new.named_variables[path], atol=1e-5, err_msg=path)
    for path in ("dense/kernel", "batch_normalization/moving_mean"):
        assert np.abs(old.named_variables[path] - start[path]).max() > 1e-3


@pytest.mark.estimator
def test_dropout_is_keyed_by_the_seed_and_off_outside_training():
    def dropped(x, training):
        return v1.layers.dropout(v1.layers.dense(x, 2), 0.5, training=training)

    def loss(seed):
        with randomness.seed_scope(seed):
            return float(model.compute_gradients({"state": STATES}, {"action": ACTIONS}).loss)

    model = Old(dropped)
    assert loss(1) == loss(1) != loss(2)
    assert model.predict_fn({"state": STATES})["inference_output"].numpy().all()


@pytest.mark.estimator
def test_an_unnamed_layer_in_the_loss_keeps_its_own_weights():
    class Scored(Old):
        def model_train_fn(self, features, labels, inference_outputs, *args):
            return tf.reduce_mean(
                v1.layers.dense(features.state, 2) * inference_outputs["inference_output"]
            )

    model = maml(Scored(lambda x, training: v1.layers.dense(x, 2)))
    found = dict(zip(model.named_variables, model.compute_gradients(*TASKS).gradients, strict=True))
    outputs = model.predict_fn(TASKS[0])["inference_output"]
    weights = model.named_variables
    expected = tf.reduce_mean((VALUES[2] @ weights["dense_1/kernel"].numpy()) * outputs)
    assert len(found) == 4
    np.testing.assert_allclose(model.compute_gradients(*TASKS).loss, expected, atol=1e-6)


@pytest.mark.estimator
def test_layers_outside_a_model_are_unchanged():
    Old(layered).build()
    with tf.Graph().as_default():
        layered(tf.constant(STATES), True)
        assert len(v1.get_collection(v1.GraphKeys.UPDATE_OPS)) == 2
        assert len(v1.losses.get_regularization_losses()) == 1


@pytest.mark.estimator
def test_the_tf1_librarys_weights_are_read_by_name(samples):
    def mock(x, training):
        for index, size in enumerate((32, 16, 8)):
            x = v1.layers.dense(x, size, tf.nn.elu, name=f"MockT2RModel.dense.{index}")
            x = v1.layers.batch_normalization(x, name=f"MockT2RModel.batch_norm.{index}")
        return v1.layers.dense(x, 1, name="MockT2RModel.dense.4")

    model = Old(mock, action_size=1)
    path = samples / "tf1_library/mock_exported_savedmodel/variables/variables"
    assert t2r.restore_model(model, path) == 1100
    found = model.predict_fn({"state": np.ones((1, 3), np.float32)})["inference_output"]
    np.testing.assert_allclose(found, [[2.2469516]], rtol=1e-5)
