import json

import numpy as np
import pytest
import tensorflow as tf

from tensor2robot.errors import CheckpointError, ConfigError, DataError, NonFiniteError
from tensor2robot.preprocessors import NormalizingPreprocessor
from tensor2robot.specs import ExtendedTensorSpec as Spec

FEATURES = {"joints": Spec(3, tf.float32), "mode": Spec((), tf.int64)}
LABELS = {"action": Spec(2, tf.float32), "grip": Spec((), tf.float32)}


def create(features=FEATURES, labels=LABELS, **kwargs):
    return NormalizingPreprocessor(lambda _: features, lambda _: labels, **kwargs)


def data(size=90):
    rng = np.random.default_rng(0)
    joints = rng.normal([1000, 0.1, -3], [0.5, 0, 20], (size, 3)).astype(np.float32)
    action, grip = rng.normal(50, 9, (size, 2)), rng.uniform(2, 4, size)
    labels = {"action": action.astype(np.float32), "grip": grip.astype(np.float32)}
    return {"joints": joints, "mode": np.arange(size)}, labels


def fitted(**kwargs):
    preprocessor = create(**kwargs)
    parts = (slice(0, 7), slice(7, 7), slice(7, None))
    preprocessor.fit(tf.nest.map_structure(lambda x, p=part: x[p], data()) for part in parts)
    return preprocessor


@pytest.mark.both_engines
def test_training_data_gets_mean_0_and_deviation_1_and_a_constant_joint_stays_finite():
    features, labels = fitted().preprocess(*data(), "train")
    np.testing.assert_allclose(np.mean(features.joints, 0), 0, atol=1e-3)
    np.testing.assert_allclose(np.std(features.joints, 0), [1, 0, 1], atol=1e-4)
    np.testing.assert_allclose(np.std(labels.grip), 1, atol=1e-4)
    np.testing.assert_array_equal(features.mode, np.arange(90))


def test_the_range_method_fills_minus_1_to_1():
    features, _ = fitted(method="range").preprocess(*data(), "train")
    np.testing.assert_allclose(np.min(features.joints, 0), [-1, 0, -1], atol=1e-3)
    np.testing.assert_allclose(np.max(features.joints, 0), [1, 0, 1], atol=1e-3)


def test_predictions_return_to_the_robots_units():
    preprocessor, (features, raw) = fitted(), data()
    _, labels = preprocessor.preprocess(features, raw, "eval")
    outputs = preprocessor.postprocess(
        {"inference_output": labels.action, "grip": labels.grip, "hidden": labels.action}
    )
    np.testing.assert_allclose(outputs["inference_output"], raw["action"], rtol=1e-5)
    np.testing.assert_allclose(outputs["grip"], raw["grip"], rtol=1e-5)
    assert outputs["hidden"] is labels.action
    outputs = fitted(outputs={"q": "grip"}).postprocess({"q": labels.grip, "grip": labels.grip})
    np.testing.assert_allclose(outputs["q"], raw["grip"], rtol=1e-5)
    assert outputs["grip"] is labels.grip


def test_predictions_are_never_left_normalised_silently():
    with pytest.raises(ConfigError, match=r"no prediction would be mapped back.*found \['q'\]"):
        fitted().postprocess({"q": tf.zeros([1, 2])})
    with pytest.raises(ConfigError, match=r"last axis of 2, found shape \(1, 3\)"):
        fitted().postprocess({"inference_output": tf.zeros([1, 3])})


def test_padding_and_masked_steps_count_for_nothing():
    preprocessor = create(
        {"path": Spec(1, tf.float32, is_sequence=True)},
        {"action": Spec((2, 1), tf.float32), "chunk_mask": Spec(2, tf.float32)},
    )
    values = np.float32([[[1], [3]], [[5], [999]]])
    mask = np.float32([[1, 1], [1, 0]])
    batch = (
        {"path": values, "path_length": np.int64([2, 1])},
        {"action": values, "chunk_mask": mask},
    )
    preprocessor.fit([batch])
    state = preprocessor.get_state()
    expected = {"offset": [3], "scale": [pytest.approx(np.std([1, 3, 5]))]}
    assert (state["features"], state["labels"]) == ({"path": expected}, {"action": expected})
    features, labels = preprocessor.preprocess(*batch, "train")
    assert features.path[1, 1, 0] == 0
    np.testing.assert_array_equal(labels.chunk_mask, mask)


def test_state_survives_json_and_must_suit_the_model():
    state, restored = json.loads(json.dumps(fitted().get_state())), create()
    assert restored.needs_fit
    restored.set_state(state)
    assert not restored.needs_fit
    np.testing.assert_array_equal(
        *(p.preprocess(*data(), "eval")[0].joints for p in (restored, fitted()))
    )
    with pytest.raises(CheckpointError, match=r"features {'joints': \[4\]}, found {'joints': \[3"):
        create({"joints": Spec(4, tf.float32)}).set_state(state)
    with pytest.raises(CheckpointError, match="format version 1, found 2"):
        create().set_state(state | {"format_version": 2})


def test_bad_input_is_named():
    with pytest.raises(ConfigError, match="no statistics yet"):
        create().preprocess(*data(), "eval")
    with pytest.raises(ConfigError, match="Did you mean 'joints'"):
        fitted(feature_keys=["joint"])
    with pytest.raises(ConfigError, match=r"outputs\['q'\].*found 'reward'"):
        fitted(outputs={"q": "reward"})
    with pytest.raises(DataError, match="no value"):
        create().fit([])
    features, labels = data()
    features["joints"][4, 1] = np.nan
    with pytest.raises(NonFiniteError, match="'joints'"):
        create().fit([(features, labels)])


@pytest.mark.parametrize(
    ("widths", "predicted"),
    [
        ({"aux": 3, "move": 2}, "move"),
        ({"aux": 2, "target": 2}, "target"),
        ({"a": 2, "b": 2}, None),
    ],
)
def test_inference_output_gets_the_units_of_the_label_that_it_predicts(widths, predicted):
    preprocessor = create(labels={key: Spec(n, tf.float32) for key, n in widths.items()})
    labels = {
        key: np.float32([[7 if key == predicted else 0] * n] * 90) for key, n in widths.items()
    }
    preprocessor.fit([(data()[0], labels)])
    outputs = {"inference_output": tf.zeros([1, 2])}
    if predicted:
        np.testing.assert_array_equal(preprocessor.postprocess(outputs)["inference_output"], 7)
    else:
        with pytest.raises(ConfigError, match=r"any of \['a', 'b'\]"):
            preprocessor.postprocess(outputs)
