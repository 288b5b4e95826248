"""Batches and measurements that the MAML tests share."""

import keras
import numpy as np
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot import randomness
from tensor2robot.meta_learning import MAMLInnerLoopGradientDescent, MAMLModel
from tests.support.toys import Reach


def maml(network_fn, rate=0.1, loop=None, base=None, **kwargs):
    keras.utils.set_random_seed(0)
    loop = loop or MAMLInnerLoopGradientDescent(learning_rate=rate)
    return MAMLModel(Reach(network_fn, **(base or {})), inner_loop=loop, **kwargs)


def line(**kwargs):
    """MAML over the prediction w·x, from w = 0."""

    def network():
        return keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")

    return maml(network, base={"shape": (1,), "action_size": 1}, **kwargs)


def batch(x, y, query, target):
    features = t2r.TensorSpecStruct(
        condition={"features": {"state": x}, "labels": {"action": y}},
        inference={"features": {"state": query}},
    )
    return features, t2r.TensorSpecStruct(action=target)


def point_batch(*values):
    """One task with one condition sample (x, y) and one inference sample (query, target)."""
    return batch(*(np.full((1, 1, 1), value, np.float32) for value in values))


def random_batch(model, tasks=3, conditions=4, queries=5, seed=0):
    base, random = model.base_model, np.random.default_rng(seed)

    def draw(count, shape):
        return random.normal(size=(tasks, count, *shape)).astype(base.dtype.as_numpy_dtype)

    return batch(
        *(draw(n, s) for n in (conditions, queries) for s in (base.shape, [base.action_size]))
    )


def gradients(model, features, labels, step=0, traced=False, jit=False):
    """`compute_gradients` as a trainer calls it, with the gradients by path."""

    def compute(features, labels):
        with randomness.seed_scope(0, step):
            return model.compute_gradients(features, labels)

    model.build()
    run = tf.function(compute, autograph=False, jit_compile=jit) if traced or jit else compute
    result = run(features, labels)
    named = zip(model.named_trainable_variables, result.gradients, strict=True)
    return result._replace(gradients={path: gradient.numpy() for path, gradient in named})


def loss(model, features, labels, mode="train"):
    with randomness.seed_scope(0, 0):
        outputs = model.inference_network_fn(features, labels, mode)
        return model.model_train_fn(features, labels, outputs, mode)[0]


def assert_matches_finite_differences(model, features, labels, found, step=1e-6, rtol=1e-5):
    """Compares the slope along one random direction through all the variables."""
    random, variables = np.random.default_rng(1), model.named_trainable_variables
    start = {path: variable.numpy() for path, variable in variables.items()}
    direction = {path: random.normal(size=value.shape) for path, value in start.items()}

    def loss_at(distance):
        for path, variable in variables.items():
            variable.assign(start[path] + distance * direction[path])
        return float(loss(model, features, labels))

    slope = (loss_at(step) - loss_at(-step)) / (2 * step)
    loss_at(0)
    assert abs(slope) > 1e-4
    np.testing.assert_allclose(
        sum(np.sum(found[p] * direction[p]) for p in start), slope, rtol=rtol
    )


def assert_all_close(found, expected, atol=1e-5):
    assert set(found) == set(expected), list(found)
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], atol=atol, rtol=1e-4, err_msg=key)
