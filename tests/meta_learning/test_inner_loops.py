import keras
import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot import meta_learning as meta
from tensor2robot.errors import ConfigError
from tests.support.meta import (
    assert_all_close,
    assert_matches_finite_differences,
    gradients,
    line,
    maml,
    point_batch,
    random_batch,
)
from tests.support.toys import mlp, normalized_mlp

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


def test_layers_that_adapting_cannot_change_run_once(float64):
    class Counted(keras.layers.Dense):
        def call(self, x):
            calls.append((self.name, x.shape[0]))
            return super().call(x)

    class Network(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            names = ("constant", "tied", "dropped", "middle", "after")
            self.parts = {name: Counted(3, "tanh", name=name) for name in names}
            self.dropout = keras.layers.Dropout(0.3)

        def build(self, shape):
            self.parts["middle"].build(shape)

        def call(self, x, training=None):
            parts, x = self.parts, self.parts["constant"](x)
            tied = parts["tied"](x @ parts["middle"].kernel)  # Before that layer's own call.
            dropped = parts["dropped"](self.dropout(x, training=training))
            return parts["after"](parts["middle"](tied + dropped))

    calls, loop = [], meta.MAMLInnerLoopGradientDescent(0.1, var_scope="parts/middle")
    model = maml(Network, 0, loop, {"dtype": tf.float64, "action_size": 3}, num_inner_loop_steps=2)
    data = random_batch(model, tasks=2)
    found = gradients(model, *data).gradients
    assert [calls.count((name, 4)) for name in ("constant", "tied", "dropped")] == [2, 6, 6]
    assert_matches_finite_differences(model, *data, found)


@pytest.mark.parametrize(
    ("name", "how"), [("meta_sgd", {"jit": True}), ("anil", {"traced": True}), ("maml++", {})]
)
def test_many_steps_are_one_loop_with_the_unrolled_results(name, how, monkeypatch):
    def results():
        settings = {"num_inner_loop_steps": 4, "unroll_inner_steps": False}
        model = maml(normalized_mlp, loop=LOOPS[name](), **settings)
        data = random_batch(model, tasks=2)
        demonstrations = [
            {key: value[0] for key, value in data[0].condition[side].items()}
            for side in ("features", "labels")
        ]
        found = gradients(model, *data, **how).gradients
        adapt = tf.function(lambda: model.adapt_fn(*demonstrations), autograph=False)
        predict = tf.function(lambda: dict(model.predict_fn(data[0])), autograph=False)
        return {**found, **adapt(), **predict()}, adapt.get_concrete_function().graph

    expected, unrolled = results()
    monkeypatch.setattr("tensor2robot.meta_learning.maml_model._MOST_UNROLLED", 1)
    found, looped = results()
    assert_all_close(found, expected, atol=1e-4)
    assert len(looped.get_operations()) < len(unrolled.get_operations())


@pytest.mark.both_engines
def test_a_loop_of_many_steps_adapts_in_litert(tmp_path):
    model = maml(mlp, loop=LOOPS["anil"](), num_test_inner_loop_steps=50, use_parallel_for=True)
    features, _ = random_batch(model, tasks=2)
    x, y, queries = (value[0] for value in features.values())
    predictor = t2r.load_predictor(t2r.export_model(model, None, tmp_path / "anil.tflite"))
    task = predictor.adapt({"state": x}, {"action": y})
    assert task.report["best_step"] == 50
    expected = model.predict_fn(features)["inference_output"][0]
    np.testing.assert_allclose(
        task.predict({"state": queries})["inference_output"], expected, atol=1e-4
    )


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


def test_ridge_adapts_in_litert_as_in_tensorflow(tmp_path):
    model = maml(normalized_mlp, loop=meta.RidgeInnerLoop(0.3, 1.5), num_inner_loop_steps=2)
    features, _ = random_batch(model, tasks=1, conditions=30)
    x, y, queries = (value[0] for value in features.values())
    predictor = t2r.load_predictor(t2r.export_model(model, None, tmp_path / "ridge.tflite"))
    found = predictor.adapt({"state": x}, {"action": y}).predict({"state": queries})
    expected = model.predict_fn(features)["inference_output"][0]
    np.testing.assert_allclose(found["inference_output"], expected, atol=1e-4)


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(ConfigError, match="only through the second order"):
        meta.LearnedLossInnerLoop(use_second_order=False)
    with pytest.raises(ConfigError, match="Did you mean 'dense_1'"):
        maml(mlp, loop=meta.ANILInnerLoop(head="dense_2")).build()
    with pytest.raises(ConfigError, match="one for each of 1 inner steps"):
        gradients(line(loop=meta.MAMLPlusPlusInnerLoop([0.5, 0.5])), *point_batch(1, 2, 1, 3))
