"""What runs only beside an accelerator, simulated on the CPU."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tensor2robot.meta_learning import KernelLearner, TaskModel, distances, task_map
from tensor2robot.models import compilation
from tests.support.meta import assert_all_close, gradients, maml, random_batch
from tests.support.toys import Reach, mlp, normalized_mlp


def test_the_kernel_keeps_its_precision_under_tf32(monkeypatch):
    def to_tf32(x):
        bits = np.asarray(x, np.float32).view(np.uint32)
        return tf.constant(((bits + 0x1000) & np.uint32(0xFFFFE000)).view(np.float32))

    def predict():
        state = model.adapt_fn({"state": x}, {"action": np.sin(x[:, :2])})
        return model.act_fn(state, {"state": x + 0.1})["inference_output"]

    keras.utils.set_random_seed(0)
    model = TaskModel(Reach(mlp), KernelLearner(ridge=0.005))
    x = np.float32(np.linspace(-20, 20, 200)[:, None] * [1, 0.5, -0.7])
    expected, matmul = predict(), tf.matmul
    monkeypatch.setattr(tf, "matmul", lambda a, b, **kw: matmul(to_tf32(a), to_tf32(b), **kw))
    assert np.abs(predict() - expected).max() > 0.02
    monkeypatch.setattr(distances, "has_gpu", lambda: True)
    np.testing.assert_allclose(predict(), expected, atol=2e-3)


@pytest.mark.both_engines
@pytest.mark.parametrize("has_gpu", [False, True])
def test_a_matrix_that_is_not_positive_definite_gives_no_nan(has_gpu, monkeypatch):
    monkeypatch.setattr(distances, "has_gpu", lambda: has_gpu)
    rhs = tf.constant([[1.0], [2.0]])
    found = distances.solve_positive_definite(tf.constant([[2.0, 1.0], [1.0, 2.0]]), rhs)
    np.testing.assert_allclose(found, [[0], [1]], atol=1e-6)
    for off_diagonal in (1.0, 1.001, 50.0):
        matrix = tf.Variable([[1, off_diagonal], [off_diagonal, 1]])
        with tf.GradientTape() as tape:
            found = distances.solve_positive_definite(1 * matrix, rhs)
        assert np.isfinite(found).all() and np.isfinite(tape.gradient(found, matrix)).all()


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize("options", [{"strides": (2, 3)}, {"dilation_rate": 2}, {}])
def test_patches_times_the_kernel_is_the_convolution(padding, options):
    layer = keras.layers.Conv2D(2, (3, 2), padding=padding, **options)
    images = np.float32(np.random.default_rng(0).normal(size=(2, 8, 9, 3)))
    expected = layer(images)
    with task_map.convolve_by_products([layer]):
        np.testing.assert_allclose(layer(images), expected, atol=1e-5)


def convolutional():
    layers = keras.layers
    stack = [layers.Conv2D(3, 3, 2, "same"), layers.BatchNormalization(), layers.ReLU()]
    return keras.Sequential([*stack, layers.MaxPooling2D(), layers.Flatten(), layers.Dense(2)])


@pytest.mark.both_engines
@pytest.mark.parametrize(
    ("create", "is_masked"),
    [
        (lambda: maml(convolutional, base={"shape": (8, 8, 2)}), False),
        (lambda: maml(normalized_mlp, tasks_per_chunk=2), True),
        (lambda: TaskModel(Reach(convolutional, (8, 8, 2)), KernelLearner()), False),
        (lambda: TaskModel(Reach(convolutional, (8, 8, 2)), KernelLearner()), True),
    ],
    ids=["maml", "masked maml", "kernel", "masked kernel"],
)
def test_tasks_side_by_side_give_the_looped_gradient(create, is_masked, monkeypatch):
    model = create()
    features, labels = random_batch(model, tasks=6)
    if is_masked:
        features["condition/mask"] = np.arange(4) < np.array([[4], [2], [4], [0], [4], [2]])
        features["inference/mask"] = np.arange(5) < np.array([[5], [3], [5], [1], [5], [0]])
    assert "looped" in model.prefers_xla(features)[1]
    expected = gradients(model, features, labels, traced=True)

    monkeypatch.setattr(compilation, "has_accelerator", lambda: True)
    monkeypatch.setattr(distances, "has_gpu", lambda: True)
    assert "vectorised" in model.prefers_xla(features)[1]
    found = gradients(model, features, labels, traced=True)
    assert_all_close(found.gradients, expected.gradients, atol=1e-4)
    assert_all_close(found.updates, expected.updates)
    if not is_masked:
        step = tf.function(lambda: model.compute_gradients(features, labels), autograph=False)
        operations = step.get_concrete_function().graph.get_operations()
        assert not [op.name for op in operations if "While" in op.type]
