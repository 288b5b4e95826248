import keras
import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning import ANILInnerLoop, KernelLearner, MAMLModel, TaskModel
from tests.support.meta import assert_all_close, batch, gradients, random_batch
from tests.support.toys import Reach, mlp


def kernel_model(base=None, **settings):
    keras.utils.set_random_seed(0)
    return TaskModel(base or Reach(mlp), KernelLearner(**settings))


def by_hand(weights, x, y, query, num_kernels):
    """The docstring's equation, with NumPy in float64."""

    def encode(x):
        hidden = np.tanh(x @ weights["dense/kernel"] + weights["dense/bias"])
        own = hidden @ weights["dense_1/kernel"] + weights["dense_1/bias"]
        return hidden @ weights["kernel/projection"] + x @ weights["kernel/skip"], own

    def kernel(a, b):
        differences = (a[:, None] - b).reshape(len(a), len(b), num_kernels, -1)
        r = np.sqrt(np.sum(differences**2, -1))
        return np.mean((1 + r) * np.exp(-r), -1)

    (shown, prior), (asked, answer) = encode(x), encode(query)
    mean = np.mean(y - prior, 0)
    ridge = (np.exp(weights["kernel/log_ridge"]) + 1e-3) * np.eye(len(x))
    inverse = np.linalg.inv(kernel(shown, shown) + ridge)
    return answer + mean + kernel(asked, shown) @ inverse @ (y - prior - mean)


def test_the_answer_and_the_meta_gradient_match_numpy_in_float64(float64):
    model = kernel_model(Reach(mlp, dtype=tf.float64), embedding_size=3, num_kernels=2)
    features, labels = random_batch(model, tasks=2, conditions=7)
    tasks = list(zip(*features.values(), labels.action, strict=True))
    weights = {path: variable.numpy() for path, variable in model.named_variables.items()}

    x, y, query, _ = tasks[0]
    answer = model.act_fn(model.adapt_fn({"state": x}, {"action": y}), {"state": query})
    expected = by_hand(weights, x, y, query, 2)
    np.testing.assert_allclose(answer["inference_output"], expected, atol=1e-9)

    def loss(path, index, step):
        moved = np.array(weights[path])
        moved[index] += step
        errors = [by_hand(weights | {path: moved}, *task[:3], 2) - task[3] for task in tasks]
        return np.mean(np.square(errors))

    found = gradients(model, features, labels, traced=True).gradients
    assert found.keys() == weights.keys()
    for path, gradient in found.items():
        for index in np.ndindex(gradient.shape):
            slope = (loss(path, index, 1e-6) - loss(path, index, -1e-6)) / 2e-6
            assert gradient[index] == pytest.approx(slope, abs=1e-6), (path, index)


@pytest.mark.parametrize(
    "states",
    [
        pytest.param([[0.3, -1.0, 2.0]], id="one sample"),
        pytest.param([[0.3, -1.0, 2.0]] * 40, id="one sample repeated"),
        pytest.param([[0.0, 0.0, 0.0]] * 40, id="constant inputs"),
        pytest.param([[3e4, -1e4, 2e4], [-3e4, 0.0, 1e4]] * 20, id="large repeated inputs"),
    ],
)
def test_degenerate_demonstrations_give_their_mean_action(states):
    model, states = kernel_model(use_prior=False), np.float32(states)
    actions = np.float32([1, -2]) + np.random.default_rng(0).normal(0, 0.1, (len(states), 2))
    state = model.adapt_fn({"state": states}, {"action": np.float32(actions)})
    outputs = model.act_fn(state, {"state": states[:1]})
    np.testing.assert_allclose(outputs["inference_output"][0], actions.mean(0), atol=0.05)
    assert outputs["novelty"][0] < 1


def test_masked_tasks_equal_the_same_tasks_without_padding():
    model = kernel_model()
    features, labels = random_batch(model)
    parts, sizes = [*features.values(), labels.action], [4, 2, 0]
    alone = [
        gradients(model, *batch(*(p[t : t + 1, : (n, 5)[i // 2]] for i, p in enumerate(parts))))
        for t, n in enumerate(sizes)
    ]
    mask = np.arange(4) < np.array(sizes)[:, None]
    parts[0][~mask] = parts[1][~mask] = np.nan
    features["condition/mask"] = mask
    found = gradients(model, features, labels, traced=True).gradients
    assert_all_close(found, {k: np.mean([a.gradients[k] for a in alone], 0) for k in found})


def test_every_label_is_fitted_and_masked_steps_of_a_chunk_affect_nothing():
    specs = {"joints": {"shape": [3, 2]}, "gripper": {"shape": [3]}, "chunk_mask": {"shape": [3]}}
    model = kernel_model(t2r.GeneralRegressionModel({"state": {"shape": [2]}}, specs, [4]))
    random = np.random.default_rng(0)
    features = {"state": np.float32(100 * random.normal(size=(5, 2)))}  # Far apart.
    labels = {k: np.float32(random.normal(size=(5, *v["shape"]))) for k, v in specs.items()}
    labels["chunk_mask"] = np.float32([[1, 1, 1]] * 4 + [[1, 0, 0]])
    expected = {key: labels[key].copy() for key in ("joints", "gripper")}
    for key, value in expected.items():
        value[4, 1:], labels[key][4, 1:] = value[4, 0], np.nan
    state = model.adapt_fn(features, labels)
    found = model.act_fn(state, features)
    similar = model.act_fn(model.adapt_fn(features, labels | expected), features)
    prior = model.base_model.predict_fn(features)
    for key, value in expected.items():
        np.testing.assert_array_equal(found[key], similar[key])
        assert np.abs(found[key] - value).max() < 0.1 * np.abs(prior[key] - value).max()


def test_past_the_limit_demonstrations_are_thinned_evenly():
    model, random = kernel_model(max_samples=10), np.random.default_rng(0)
    x, y = np.float32(random.normal(size=(30, 3))), np.float32(random.normal(size=(30, 2)))
    state = model.adapt_fn({"state": x}, {"action": y})
    assert state["report/samples_used"] == 10
    assert_all_close(state, model.adapt_fn({"state": x[::3]}, {"action": y[::3]}))


def test_bad_settings_name_their_cause():
    with pytest.raises(ConfigError, match="ridge above"):
        KernelLearner(ridge=0)


@pytest.mark.slow
@pytest.mark.onednn
@pytest.mark.parametrize("learner", ["kernel", "anil"])
def test_many_pictures_adapt_in_litert_as_in_tensorflow(learner, tmp_path):
    features = {"camera": {"shape": [128, 128, 3], "data_format": "png"}, "state": {"shape": [2]}}
    options = {"normalization": "batch", "preprocessor_cls": t2r.NormalizingPreprocessor}
    base = t2r.GeneralRegressionModel(features, {"action": {"shape": [2]}}, [4], [2] * 4, **options)
    random = np.random.default_rng(0)
    shown = {
        "camera": random.integers(0, 256, (100, 128, 128, 3), np.uint8),  # Two chunks.
        "state": np.float32(random.normal(size=(100, 2))),
    }
    labels = {"action": 50 + 10 * shown["state"]}
    base.preprocessor.fit([(t2r.TensorSpecStruct(shown), t2r.TensorSpecStruct(labels))])
    if learner == "kernel":
        model = kernel_model(base)
    else:
        model = MAMLModel(base, inner_loop=ANILInnerLoop(learning_rate=0.1))
    asked = {key: value[-3:] for key, value in shown.items()}
    expected, found = (
        t2r.load_predictor(t2r.export_model(model, None, tmp_path / name))
        .adapt(shown, labels)
        .predict(asked)
        for name in ("export", "policy.tflite")
    )
    assert_all_close(found, expected, atol=1e-2)
    if learner == "kernel":
        np.testing.assert_allclose(found["action"], labels["action"][-3:], atol=5)
