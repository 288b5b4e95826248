import gin
import numpy as np
import pytest
import tensorflow as tf

from tensor2robot._internal import compat
from tensor2robot.errors import ConfigError
from tensor2robot.models import optimizers
from tests.support.toys import Reach

pytestmark = pytest.mark.both_engines

# Where two steps from 0 end, at rate 0.1, when the gradient is always 2.
FACTORIES = [
    (optimizers.create_gradient_descent_optimizer(0.1), -0.4),
    (optimizers.create_gradient_descent_optimizer(lambda: 0.1, global_clipnorm=1.0), -0.2),
    (optimizers.create_momentum_optimizer(0.1, momentum=0.5), -0.5),
    (optimizers.create_adam_optimizer(0.1), -0.2),
    (lambda: optimizers.default_create_optimizer_fn(0.1), -0.2),
    (optimizers.create_gradient_descent_optimizer(optimizers.exponential_decay(0.1, 1, 0.5)), -0.3),
]


@pytest.mark.parametrize(("create", "expected"), FACTORIES)
def test_two_steps_match_the_arithmetic(create, expected):
    optimizer, variable = create(), tf.Variable([0.0])
    for _ in range(2):
        optimizer.apply_gradients([(tf.constant([2.0]), variable)])
    np.testing.assert_allclose(variable.numpy(), expected, rtol=1e-4)


@pytest.mark.skipif(compat.KERAS_3, reason="only Keras 2 has optimizers for graph mode")
@pytest.mark.parametrize(("create", "expected"), FACTORIES)
def test_they_work_in_graph_mode(create, expected):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        optimizer, variable = create(), tf.Variable([0.0])
        step = optimizer.apply_gradients([(tf.constant([2.0]), variable)])
        session.run(tf.compat.v1.global_variables_initializer())
        for _ in range(2):
            session.run(step)
        np.testing.assert_allclose(session.run(variable), expected, rtol=1e-4)


def test_piecewise_linear_interpolates_and_is_flat_outside():
    boundaries, values, steps = [10, 20, 40], [1.0, 3.0, 0.0], [0, 10, 15, 20, 35, 40, 99]
    schedule = optimizers.piecewise_linear(boundaries, values)
    np.testing.assert_allclose([schedule(s) for s in steps], np.interp(steps, boundaries, values))
    assert optimizers.piecewise_linear([5], [2.0])(0) == 2


def test_exponential_decay_moves_in_stairs_unless_told_not_to():
    assert float(optimizers.create_exp_decaying_learning_rate(1, 10, 0.25)(15)) == 0.25
    assert float(optimizers.exponential_decay(1, 10, 0.25, False)(15)) == pytest.approx(0.125)


@pytest.mark.parametrize(
    "create",
    [
        optimizers.create_adam_optimizer,
        optimizers.create_adam_optimizer(),
        lambda use_summaries: optimizers.default_create_optimizer_fn(),
    ],
    ids=["uncalled", "called", "tf1"],
)
def test_each_way_to_name_an_optimizer_works_and_gin_sets_the_decay(create):
    gin.bind_parameter("create_moving_average_optimizer.average_decay", 0.5)
    model = Reach(create_optimizer_fn=create, use_avg_model_params=True)
    made = optimizers.create_optimization(model)
    assert type(made.optimizer).__name__ == "Adam"
    assert made.next_average(tf.constant(1.0), 3.0, 1000) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optimizers.piecewise_linear([1, 2], [1]), "found 2 and 1"),
        (lambda: optimizers.piecewise_linear([2, 2], [1, 1]), "rising"),
        (lambda: optimizers.exponential_decay(decay_steps=0), "decay_steps"),
        (lambda: optimizers.default_create_optimizer_fn("1e-3"), "found '1e-3'"),
        (lambda: optimizers.default_create_optimizer_fn(-1), "0 or more"),
        (lambda: optimizers.default_create_optimizer_fn(global_clipnorm=0), "above 0"),
        (lambda: optimizers.create_moving_average_optimizer(None, 1.0), "below 1"),
        (lambda: optimizers.create_optimization(Reach(create_optimizer_fn=list)), "found list"),
    ],
)
def test_bad_settings_are_refused(call, message):
    with pytest.raises(ConfigError, match=message):
        call()
