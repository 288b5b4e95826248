import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tensor2robot.meta_learning import MAMLInnerLoopGradientDescent, MAMLModel
from tests.support.meta import (
    assert_all_close,
    assert_matches_finite_differences,
    gradients,
    line,
    loss,
    maml,
    point_batch,
    random_batch,
)
from tests.support.toys import Reach, mlp

pytestmark = pytest.mark.both_engines
FLOAT64 = {"dtype": tf.float64}


class Nested(layers.Layer):
    def __init__(self):
        super().__init__()
        self.blocks = [keras.Sequential([layers.Dense(4, "tanh")]), layers.Dense(4, "tanh")]
        self.head = layers.Dense(2)

    def call(self, x):
        return self.head(self.blocks[1](self.blocks[1](self.blocks[0](x))))  # One is shared.


@pytest.mark.parametrize(("second_order", "expected"), [(True, -2.048), (False, -2.56)])
def test_meta_gradient_equals_the_hand_calculation(second_order, expected):
    loop = MAMLInnerLoopGradientDescent(0.1, use_second_order=second_order, learn_inner_lr=True)
    found = gradients(line(loop=loop), *point_batch(1, 2, 1, 1.68)).gradients
    # The adapted weight is 4α, so the rate's gradient is 4 · 2 · (0.4 − 1.68) in both orders.
    assert_all_close(
        found, {"kernel": [[expected]], "inner_learning_rates/kernel_inner_lr": -10.24}
    )


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize(
    ("vectorize", "chunk", "how"),
    [
        (False, None, {}),
        (False, 2, {"traced": True}),
        (True, None, {"jit": True}),
        (True, 2, {"traced": True}),
    ],
    ids=["eager", "loop", "vectorised-xla", "chunks"],
)
def test_meta_gradient_matches_finite_differences(float64, steps, vectorize, chunk, how):
    loop = MAMLInnerLoopGradientDescent(0.1, learn_inner_lr=True)
    settings = {"num_inner_loop_steps": steps, "tasks_per_chunk": chunk}
    model = maml(Nested, loop=loop, base=FLOAT64, use_parallel_for=vectorize, **settings)
    data = random_batch(model)
    found = gradients(model, *data, **how).gradients
    model._use_parallel_for = False  # The differences come from plain eager passes.
    assert_matches_finite_differences(model, *data, found)


@pytest.mark.parametrize(("vectorize", "traced"), [(False, False), (False, True), (True, False)])
def test_a_users_own_tape_gives_the_same_gradient(vectorize, traced):
    model = maml(mlp, use_parallel_for=vectorize)
    data = random_batch(model)

    def by_tape():
        with tf.GradientTape() as tape:
            value = loss(model, *data)
        return tape.gradient(value, model.trainable_variables)

    model.build()
    found = tf.function(by_tape, autograph=False)() if traced else by_tape()
    named = dict(zip(model.named_trainable_variables, found, strict=True))
    model._use_parallel_for = False
    assert_all_close(named, gradients(model, *data).gradients)


def functional(shape, *stack):
    def network():
        x = inputs = keras.Input(shape)
        for make in stack:
            layer = make()
            x = layer(x, x) if isinstance(layer, layers.MultiHeadAttention) else layer(x)
        return keras.Model(inputs, layers.Dense(2)(layers.Flatten()(x)))

    return network, shape


BASES = {
    "lstm": functional((3, 2), lambda: layers.LSTM(3, dropout=0.25)),
    "gru": functional((3, 2), lambda: layers.GRU(3)),
    "attention": functional((3, 2), lambda: layers.MultiHeadAttention(2, 2, dropout=0.25)),
    "conv_pool_norms": functional(
        (6, 6, 2),
        lambda: layers.Conv2D(3, 3, strides=1, activation="tanh"),
        layers.BatchNormalization,
        layers.MaxPooling2D,
        lambda: layers.Conv2D(3, 3, strides=2, padding="same", activation="tanh"),
        layers.LayerNormalization,
        lambda: layers.Dropout(0.25),
    ),
}


@pytest.mark.parametrize("name", BASES)
def test_stock_layers_adapt_in_second_order(float64, name):
    network, shape = BASES[name]
    model = maml(network, rate=0.02, base={**FLOAT64, "shape": shape})
    data = random_batch(model, tasks=2)
    found = gradients(model, *data, traced=True).gradients
    assert_matches_finite_differences(model, *data, found, rtol=1e-4)


@pytest.mark.slow
def test_a_keras_applications_backbone_adapts_in_second_order(float64):
    def network():
        shape = (32, 32, 3)
        backbone = keras.applications.MobileNet(shape, 0.125, include_top=False, weights=None)
        return keras.Sequential([backbone, layers.Flatten(), layers.Dense(2)])

    model = maml(network, rate=1e-4, base={**FLOAT64, "shape": (32, 32, 3)})
    data = random_batch(model, tasks=1, conditions=8, queries=2)
    found = gradients(model, *data).gradients
    assert_matches_finite_differences(model, *data, found, step=1e-10, rtol=1e-3)


def test_a_variable_that_only_the_outer_loss_uses_gets_its_gradient():
    class Scaled(Reach):
        def create_network(self):
            self.scale = tf.Variable(2.0)
            return mlp()

        def model_train_fn(self, features, labels, outputs, mode, config=None, params=None):
            error = super().model_train_fn(features, labels, outputs, mode)
            return error * self.scale if params.get("is_outer_loss") else error

    model = MAMLModel(Scaled())
    result = gradients(model, *random_batch(model), traced=True)
    np.testing.assert_allclose(result.gradients["scale"], result.loss / 2, rtol=1e-5)


def test_frozen_layers_neither_adapt_nor_train():
    def network():
        return keras.Sequential([layers.Dense(4, trainable=False, name="body"), layers.Dense(2)])

    model = maml(network)
    features, _ = random_batch(model, tasks=1)
    demos = [{k: v[0] for k, v in features.condition[s].items()} for s in ("features", "labels")]
    assert list(model.named_trainable_variables) == ["dense/kernel", "dense/bias"]
    adapted = [key for key in model.adapt_fn(*demos) if key.startswith("weights/")]
    assert adapted == ["weights/dense/kernel", "weights/dense/bias"]


def test_regularisers_reach_the_outer_gradient_once():
    def network():
        start, l2 = keras.initializers.Constant(1.0), keras.regularizers.L2(0.5)
        return layers.Dense(
            1,
            use_bias=False,
            kernel_initializer=start,
            kernel_regularizer=l2,
            activity_regularizer=l2,
        )

    model = maml(network, base={"shape": (1,), "action_size": 1})
    result = gradients(model, *point_batch(1, 2, 1, 1.68), traced=True)
    adapted, slope = 1.2, 0.8
    expected = (2 * (adapted - 1.68) + adapted) * slope + 1
    assert_all_close(result.gradients, {"kernel": [[expected]]})


def test_vectorised_tasks_keep_a_custom_gradient():
    @tf.custom_gradient
    def straight_through(x):
        return tf.round(x), lambda upstream: upstream

    def network():
        layers = keras.layers
        return keras.Sequential([layers.Dense(6), layers.Lambda(straight_through), layers.Dense(2)])

    models = [maml(network, use_parallel_for=vectorize) for vectorize in (False, True)]
    found = []
    for model in models:
        keras.utils.set_random_seed(0)
        found.append(gradients(model, *random_batch(model), traced=True).gradients)
    assert_all_close(*found)
    assert np.any(found[1]["dense/kernel"])
