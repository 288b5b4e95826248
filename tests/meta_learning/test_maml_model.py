import keras
import numpy as np
import pytest
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.errors import ConfigError, SpecError
from tensor2robot.meta_learning import MAMLInnerLoopGradientDescent, MAMLModel
from tensor2robot.preprocessors import NoOpPreprocessor
from tests.support.meta import (
    assert_all_close,
    batch,
    gradients,
    line,
    maml,
    point_batch,
    random_batch,
)
from tests.support.toys import Reach, mlp, normalized_mlp

UNADAPTED = "full_inference_output_unconditioned/inference_output"


def one_task(features, index=0):
    parts = (features.condition.features, features.condition.labels, features.inference.features)
    return [{key: value[index] for key, value in part.items()} for part in parts]


def test_predictions_have_the_documented_keys_and_shapes():
    model = maml(mlp, num_inner_loop_steps=2)
    predictions = model.predict_fn(random_batch(model)[0])
    condition = ["full_condition_output", *(f"full_condition_outputs/output_{n}" for n in range(3))]
    assert {key: tuple(value.shape) for key, value in predictions.items()} == {
        **{f"{key}/inference_output": (3, 4, 2) for key in condition},
        "full_inference_output/inference_output": (3, 5, 2),
        UNADAPTED: (3, 5, 2),
        "condition_output": (3, 4, 2),
        "inference_output": (3, 5, 2),
    }


def test_the_base_model_sees_which_pass_it_is_in():
    class Spy(Reach):
        def inference_network_fn(self, features, labels, mode, config=None, params=None):
            seen.append(("forward", len(features.state), params))
            return super().inference_network_fn(features, labels, mode)

        def model_train_fn(self, features, labels, outputs, mode, config=None, params=None):
            seen.append(("loss", len(features.state), params))
            return super().model_train_fn(features, labels, outputs, mode)

    seen = []
    model = MAMLModel(Spy())
    model.build()
    seen.clear()
    gradients(model, *random_batch(model, tasks=1))
    inner = {"maml_inner_loop": True, "use_summaries": False, "is_inner_loop": True}
    assert seen == [
        *[("forward", 4, inner), ("loss", 4, inner)] * 2,
        ("forward", 5, {**inner, "is_inner_loop": False}),
        ("forward", 5, inner),
        ("loss", 5, {"use_summaries": False, "is_outer_loss": True}),
    ]


def test_an_override_must_select_both_outputs():
    class Forgetful(MAMLModel):
        def _select_inference_output(self, predictions):
            predictions.condition_output = predictions.full_condition_output.inference_output
            return predictions

    model = Forgetful(Reach())
    with pytest.raises(ValueError, match="must add 'inference_output'"):
        model.predict_fn(random_batch(model)[0])


def test_summaries_hold_inner_losses_rates_and_deltas():
    model = line(loop=MAMLInnerLoopGradientDescent(0.1, learn_inner_lr=True))
    expected = {
        "inner_loss_0": 4.0,
        "inner_loss_1": 1.6**2,
        "inner_learning_rates/kernel_inner_lr": 0.1,
        "delta/inference_output": [[[0.4]]],
    }
    assert_all_close(model.compute_summaries(*point_batch(1, 2, 1, 1.68)), expected)


def test_scopes_limit_the_inner_and_the_outer_update():
    loop = MAMLInnerLoopGradientDescent(var_scope="inner_loop/dense")
    model = maml(mlp, loop=loop, var_scope="dense_1")
    state = model.adapt_fn(*one_task(random_batch(model)[0])[:2])
    assert [k for k in state if "dense" in k] == ["weights/dense/kernel", "weights/dense/bias"]
    assert list(model.named_trainable_variables) == ["dense_1/kernel", "dense_1/bias"]


def test_bad_settings_name_their_cause():
    with pytest.raises(ConfigError, match=r"'hed' matches no .*dense_1/kernel"):
        maml(mlp, loop=MAMLInnerLoopGradientDescent(var_scope="hed")).build()
    with pytest.raises(ValueError, match="expected a MAMLPreprocessorV2"):
        maml(mlp, preprocessor_cls=NoOpPreprocessor).preprocessor  # noqa: B018
    with pytest.raises(ConfigError, match=r"@Name\(\)"):
        MAMLModel(Reach)
    with pytest.raises(SpecError, match="condition/features/state: expected"):
        maml(mlp).predict_fn(point_batch(1, 2, 1, 2)[0])


@pytest.mark.both_engines
class TestBatchNormAndDropout:
    @pytest.fixture
    def model(self):
        return maml(normalized_mlp)

    def test_a_prediction_depends_on_neither_other_queries_nor_other_tasks(self, model):
        features, _ = random_batch(model)
        together = model.predict_fn(features)["inference_output"]
        demo_features, demo_labels, queries = one_task(features, 2)
        state = model.adapt_fn(demo_features, demo_labels)
        alone = model.act_fn(state, {"state": queries["state"][3:4]})["inference_output"]
        np.testing.assert_allclose(alone[0], together[2, 3], atol=1e-5)

    def test_queries_are_normalised_by_the_condition_samples(self):
        def network():
            return keras.layers.BatchNormalization(epsilon=1e-9)

        model = maml(network, rate=0.0, base={"action_size": 3})
        features, _ = random_batch(model, tasks=1)
        x, queries = features.condition.features.state[0], features.inference.features.state[0]
        found = model.predict_fn(features)["inference_output"][0]
        np.testing.assert_allclose(found, (queries - x.mean(0)) / x.std(0), atol=1e-4)

        model = maml(network, rate=0.0, base={"action_size": 3}, transductive_batch_norm=True)
        found = model.predict_fn(features)["inference_output"][0]
        np.testing.assert_allclose(found, (queries - queries.mean(0)) / queries.std(0), atol=1e-4)

    def test_only_the_outer_step_moves_the_averages(self):
        model = maml(lambda: keras.layers.BatchNormalization(momentum=0.9), base={"action_size": 3})
        features, labels = random_batch(model)
        updates = gradients(model, features, labels, traced=True).updates
        x = features.condition.features.state.reshape(-1, 3)
        expected = {"moving_mean": 0.1 * x.mean(0), "moving_variance": 0.9 + 0.1 * x.var(0)}
        assert_all_close(updates, expected)
        assert not np.any(model.named_variables["moving_mean"].numpy())

    def test_frozen_batch_norm_uses_its_averages(self):
        def network():
            frozen = keras.layers.BatchNormalization(epsilon=1e-9, trainable=False)
            return keras.Sequential([frozen, keras.layers.Dense(2)])

        model = maml(network, rate=0.0)
        features, labels = random_batch(model, tasks=1)
        expected = model.network(features.inference.features.state[0])
        found = model.predict_fn(features)["inference_output"][0]
        np.testing.assert_allclose(found, expected, atol=1e-5)
        assert gradients(model, features, labels).updates == {}

    @pytest.mark.parametrize("vectorize", [False, True])
    def test_dropout_masks_differ_between_steps_tasks_and_passes(self, vectorize):
        def network():
            ones = keras.initializers.Constant(1.0)
            return keras.Sequential([keras.layers.Dense(64, bias_initializer=ones), drop])

        drop = keras.layers.Dropout(0.5)
        model = maml(network, rate=0.0, base={"action_size": 64}, use_parallel_for=vectorize)
        x, y = np.zeros((2, 1, 3), np.float32), np.zeros((2, 1, 64), np.float32)

        def masks(step, mode="train"):
            with randomness.seed_scope(0, step):
                outputs = model.inference_network_fn(*batch(x, y, x, y), mode)
            keys = ["condition_output", "inference_output"]
            return [tuple(row.numpy() > 0) for key in keys for row in outputs[key][:, 0]]

        assert len(set(masks(0) + masks(1))) == 8
        assert masks(0) == masks(0)
        assert np.all(masks(0, "eval"))

    def test_no_demonstrations_give_the_plain_models_prediction(self, model):
        features, labels = random_batch(model, conditions=0)
        found = model.predict_fn(features)["inference_output"]
        expected = model.network(features.inference.features.state[1], training=False)
        np.testing.assert_allclose(found[1], expected, atol=1e-5)
        result = gradients(model, features, labels, traced=True)
        assert all(np.isfinite(g).all() and g.any() for g in result.gradients.values())

    def test_demonstrations_of_zero_weight_count_as_none(self):
        class Weighted(Reach):
            def model_train_fn(self, features, labels, outputs, *args):
                errors = tf.square(outputs["inference_output"] - labels.action)
                return tf.reduce_mean(tf.abs(labels.action[:, :1]) * errors)

        model = MAMLModel(Weighted(normalized_mlp), inner_loop=MAMLInnerLoopGradientDescent(0.5))
        features, labels = random_batch(model)
        features.condition.labels.action[..., 0] = 0
        predictions = model.predict_fn(features)
        expected = model.network(features.inference.features.state[0], training=False)
        np.testing.assert_allclose(predictions["inference_output"][0], expected, atol=1e-5)
        np.testing.assert_array_equal(predictions["inference_output"], predictions[UNADAPTED])
        found = gradients(model, features, labels).gradients
        assert all(np.isfinite(gradient).all() for gradient in found.values())


@pytest.mark.both_engines
def test_masked_tasks_equal_the_same_tasks_without_padding():
    def network():
        return keras.Sequential([keras.layers.BatchNormalization(), keras.layers.Dense(2)])

    model = maml(network)
    features, labels = random_batch(model)
    sizes = [(4, 5), (2, 1), (0, 3)]
    parts = [*features.values(), labels.action]
    alone = [
        gradients(model, *batch(*(p[t : t + 1, : size[i // 2]] for i, p in enumerate(parts))))
        for t, size in enumerate(sizes)
    ]
    masks = [np.arange(n) < np.array(sizes)[:, [side]] for side, n in enumerate((4, 5))]
    for index, part in enumerate(parts):
        part[~masks[index // 2]] = np.nan
    features["condition/mask"], features["inference/mask"] = masks

    found = gradients(model, features, labels, traced=True).gradients
    assert_all_close(found, {k: np.mean([a.gradients[k] for a in alone], 0) for k in found})
    assert model.prefers_xla(features)[0] is False


class TestDivergence:
    DEMO = ({"state": np.float32([[10.0]])}, {"action": np.float32([[1.0]])})

    def test_the_best_step_is_kept_and_reported(self):
        model = line(num_test_inner_loop_steps=40)  # Each step multiplies the error by −19.
        state = model.adapt_fn(*self.DEMO)
        assert state["report/diverged"] and state["report/best_step"] == 0
        features, labels = point_batch(10, 1, 1, 1)
        assert all(np.isfinite(value).all() for value in model.predict_fn(features).values())
        assert model.compute_metrics(features, labels)["diverged"].total == 1

    def test_without_the_best_step_the_last_finite_one_is_kept(self):
        state = line(num_test_inner_loop_steps=40, keep_best_step=False).adapt_fn(*self.DEMO)
        assert state["report/diverged"] and 0 < state["report/best_step"] < 40
        assert np.isfinite(state["weights/kernel"]).all()

    @pytest.mark.parametrize("jump", [0.05, 100.0])
    def test_a_worse_last_step_after_a_descent_is_no_divergence(self, jump):
        class Overshooting(MAMLInnerLoopGradientDescent):
            def step(self, condition, weights, learned, index):
                stepped = super().step(condition, weights, learned, index)
                return {path: w + jump * (index == 4) for path, w in stepped.items()}

        state = line(loop=Overshooting(0.004), num_test_inner_loop_steps=5).adapt_fn(*self.DEMO)
        assert state["report/best_step"] == 4 and not state["report/diverged"]

    @pytest.mark.parametrize("keep_best_step", [True, False])
    @pytest.mark.parametrize(("rate", "diverged"), [(0.0, False), (0.0105, False), (0.1, True)])
    def test_a_slight_rise_is_noise_and_a_large_one_is_not(self, keep_best_step, rate, diverged):
        state = line(rate=rate, keep_best_step=keep_best_step).adapt_fn(*self.DEMO)
        assert state["report/diverged"] == diverged  # The loss grows 1, 1.21 and 361 times.

    def test_more_steps_at_test_time_continue_the_descent(self):
        state = line(rate=0.001, num_test_inner_loop_steps=3).adapt_fn(*self.DEMO)
        np.testing.assert_allclose(state["weights/kernel"], [[0.1 * (1 - 0.8**3)]], rtol=1e-5)
        assert not state["report/diverged"]

    def test_clipping_bounds_a_step(self):
        loop = MAMLInnerLoopGradientDescent(0.1, clip_norm=0.5)
        state = line(loop=loop).adapt_fn(*self.DEMO)
        np.testing.assert_allclose(state["weights/kernel"], [[0.05]], rtol=1e-5)
        at_rest = gradients(line(loop=loop), *point_batch(1, 0, 1, 1)).gradients
        assert np.isfinite(at_rest["kernel"]).all()


def test_the_compiled_path_suits_the_network():
    def convolutional():
        return keras.Sequential([keras.layers.Conv2D(2, 3), keras.layers.GlobalAveragePooling2D()])

    dense, conv = maml(mlp), maml(convolutional, base={"shape": (4, 4, 1)})
    use_xla, reason = dense.prefers_xla(random_batch(dense)[0])
    assert use_xla and "vectorised" in reason
    use_xla, reason = conv.prefers_xla(random_batch(conv)[0])
    assert not use_xla and "looped" in reason
