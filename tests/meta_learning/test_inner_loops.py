import keras
import numpy as np
import pytest
import tensorflow as tf

from tensor2robot import meta_learning as meta
from tensor2robot.errors import ConfigError
from tests.meta_learning.helpers import (
    assert_all_close,
    assert_matches_finite_differences,
    gradients,
    line,
    maml,
    point_batch,
    random_batch,
)
from tests.toys import mlp, normalized_mlp

pytestmark = pytest.mark.both_engines

LOOPS = {
    "anil": lambda: meta.ANILInnerLoop(learning_rate=0.1),
    "meta_sgd": lambda: meta.MetaSGDInnerLoop(learning_rate=0.1),
    "maml++": lambda: meta.MAMLPlusPlusInnerLoop(learning_rate=0.1, clip_norm=1.0),
    "learned_loss": lambda: meta.LearnedLossInnerLoop(learning_rate=0.1),
    "unlabelled": lambda: meta.LearnedLossInnerLoop(learning_rate=0.1, use_labels=False),
    "ridge": meta.RidgeInnerLoop,
}


@pytest.mark.parametrize("name", LOOPS)
def test_meta_gradient_matches_finite_differences(float64, name):
    model = maml(normalized_mlp, 0, LOOPS[name](), {"dtype": tf.float64}, num_inner_loop_steps=2)
    data = random_batch(model, tasks=2)
    found = gradients(model, *data, traced=True).gradients
    assert_matches_finite_differences(model, *data, found)
    own = set(found) - set(model.base_model.named_variables)
    assert all(found[path].any() for path in own if "dense_bias" not in path)


def test_anil_equals_maml_on_the_head_and_runs_the_body_once():
    class Counted(keras.layers.Dense):
        def call(self, x):
            sizes.append(x.shape[0])
            return super().call(x)

    def network():
        return keras.Sequential([Counted(8, "tanh"), keras.layers.Dense(2, name="head")])

    sizes = []
    scoped = meta.MAMLInnerLoopGradientDescent(0.1, var_scope="head")
    plain = maml(network, loop=scoped, num_inner_loop_steps=3)
    data = random_batch(plain, tasks=1)
    expected = gradients(plain, *data).gradients
    anil = maml(network, loop=LOOPS["anil"](), num_inner_loop_steps=3)
    anil.build()
    sizes.clear()
    assert_all_close(gradients(anil, *data).gradients, expected)
    assert sizes.count(4) == 1


def test_meta_sgd_has_a_rate_for_each_weight():
    variables = maml(mlp, loop=LOOPS["meta_sgd"]()).named_trainable_variables
    assert tuple(variables["inner_learning_rates/dense_kernel_inner_lr"].shape) == (3, 8)


def test_maml_plus_plus_weights_each_steps_loss_and_reuses_the_last_rate():
    loop = meta.MAMLPlusPlusInnerLoop(step_weights=[0.25, 0.75])
    model = line(loop=loop, num_inner_loop_steps=2, num_test_inner_loop_steps=3)
    model.named_variables["inner_learning_rates/kernel_inner_lr"].assign([0.1, 0.25])
    features, labels = point_batch(1, 2, 1, 3)  # The weight goes 0, 0.4, 1.2, 1.6.
    expected = 0.25 * (3 - 0.4) ** 2 + 0.75 * (3 - 1.2) ** 2
    np.testing.assert_allclose(gradients(model, features, labels).loss, expected, rtol=1e-6)
    np.testing.assert_allclose(model.predict_fn(features)["inference_output"], 1.6, rtol=1e-6)


def test_reptile_moves_towards_the_adapted_weights():
    model = line(loop=meta.ReptileInnerLoop(learning_rate=0.1), num_inner_loop_steps=2)
    result = gradients(
        model, *point_batch(1, 2, 1, 3), traced=True
    )  # The weight goes 0, 0.4, 0.72.
    assert_all_close(result.gradients, {"kernel": [[-0.72]]})
    np.testing.assert_allclose(result.loss, (3 - 0.72) ** 2, rtol=1e-6)


def test_a_loss_without_labels_adapts_from_observations_alone():
    model = maml(mlp, loop=LOOPS["unlabelled"]())
    observations = {"state": np.ones((4, 3), np.float32)}
    adapted = model.act_fn(model.adapt_fn(observations), observations)["inference_output"]
    assert not np.allclose(adapted, model.network(observations["state"]), atol=1e-5)
    with pytest.raises(ConfigError, match="pass their labels"):
        maml(mlp).adapt_fn(observations)


@pytest.mark.parametrize("samples", [2, 9], ids=["fewer-than-features", "more-than-features"])
def test_ridge_equals_the_closed_form(samples):
    model = maml(lambda: keras.layers.Dense(2), loop=meta.RidgeInnerLoop(regularization=0.3))
    features, _ = random_batch(model, tasks=1, conditions=samples)
    x, y, queries = (value[0] for value in features.values())
    x, queries = (np.c_[rows, np.ones(len(rows))] for rows in (x, queries))
    expected = queries @ np.linalg.solve(x.T @ x + 0.3 * np.eye(4), x.T @ y)
    np.testing.assert_allclose(
        model.predict_fn(features)["inference_output"][0], expected, atol=1e-5
    )


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(ConfigError, match="only through the second order"):
        meta.LearnedLossInnerLoop(use_second_order=False)
    with pytest.raises(ConfigError, match="Did you mean 'dense_1'"):
        maml(mlp, loop=meta.ANILInnerLoop(head="dense_2")).build()
    with pytest.raises(ConfigError, match="one for each of 1 inner steps"):
        gradients(line(loop=meta.MAMLPlusPlusInnerLoop([0.5, 0.5])), *point_batch(1, 2, 1, 3))
