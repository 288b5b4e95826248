import json

import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot.errors import CheckpointError, ConfigError, DataError
from tensor2robot.preprocessors import NormalizingPreprocessor

pytestmark = pytest.mark.both_engines
RANDOM = np.random.default_rng(0)


def quaternions(*shape):
    drawn = RANDOM.normal(size=(*shape, 4))
    return np.float32(drawn / np.linalg.norm(drawn, axis=-1, keepdims=True))


def fitted(parts, features, labels, **options):
    specs = [
        {key: {"shape": np.shape(x)[1:], "dtype": x.dtype.name} for key, x in batch.items()}
        for batch in (features, labels)
    ]
    model = t2r.GeneralRegressionModel(*specs, [4], action_parts=parts, **options)
    model.preprocessor.fit(iter([(features, labels)]))
    return model


def there_and_back(model, features, labels):
    """The labels as the model gets them, and what a perfect model would return."""
    features, labels = model.preprocessor.preprocess(features, labels, "eval")
    outputs = model.create_export_outputs_fn(features, dict(labels))
    return labels, model.preprocessor.postprocess(outputs)


@pytest.mark.parametrize("kind", ["quaternion_xyzw", "quaternion_wxyz"])
@pytest.mark.parametrize("relative_to", [None, "now"])
def test_q_and_minus_q_are_one_label_and_come_back_as_that_rotation(kind, relative_to):
    now, goal = quaternions(204), np.concatenate([quaternions(200), np.eye(4, dtype=np.float32)])
    model = fitted({"q": {"kind": kind, "relative_to": relative_to}}, {"now": now}, {"q": goal})
    encoded, back = there_and_back(model, {"now": now}, {"q": goal})
    np.testing.assert_allclose(there_and_back(model, {"now": -now}, {"q": -goal})[0].q, encoded.q)
    np.testing.assert_allclose(there_and_back(model, {"now": now}, {"q": -goal})[0].q, encoded.q)
    np.testing.assert_allclose(np.abs(np.sum(back["q"] * goal, -1)), 1, atol=1e-5)
    assert list(back) == ["q"]


@pytest.mark.parametrize(("kind", "shift"), [("quaternion_xyzw", 0), ("quaternion_wxyz", 1)])
def test_a_relative_rotation_is_the_turn_in_the_hands_own_frame(kind, shift):
    h = 0.5**0.5  # A quarter turn about x, and then one about the hand's z.
    now, goal = (np.roll(np.float32([q]), shift, -1) for q in ([h, 0, 0, h], [0.5, -0.5, 0.5, 0.5]))
    part = {"kind": kind, "relative_to": "now", "normalization": None}
    batch = {"now": now}, {"q": goal}
    encoded, back = there_and_back(fitted({"q": part}, *batch), *batch)
    np.testing.assert_allclose(encoded.q, [[0, 1, 0, -1, 0, 0]], atol=1e-6)
    np.testing.assert_allclose(back["q"], goal, atol=1e-6)


@pytest.mark.parametrize("low", [-np.pi, 0])
def test_angles_average_across_the_seam_and_come_back_in_the_datas_range(low):
    angles = np.float32(low + np.linspace(0.1, 2 * np.pi - 0.1, 9))[:, None]
    batch = {"x": angles}, {"turn": angles}
    model = fitted({"turn": {"kind": "angle"}}, *batch)
    encoded, back = there_and_back(model, *batch)
    np.testing.assert_allclose(back["turn"], angles, atol=1e-5)
    between = model.preprocessor.postprocess({"turn": (encoded.turn[:1] + encoded.turn[-1:]) / 2})
    np.testing.assert_allclose(np.cos(between["turn"]), np.cos(low), atol=1e-5)


def test_one_label_is_cut_into_parts_over_a_chunk_relative_to_the_last_step_of_a_history():
    state = np.float32(RANDOM.uniform(-3, 3, (50, 2, 4)) * [100, 100, 1, 1])
    action = state[:, 1:] + np.float32(RANDOM.normal(0, 0.01, (50, 3, 4)))
    action[..., 3] = RANDOM.choice([0.0, 0.08], (50, 3))
    mask = np.float32([[1, 1, 0]] * 50)
    action[:, 2, :2] += 50  # Padding, which must not count.
    parts = [
        {"size": 2, "relative_to": "state"},
        {"size": 1, "kind": "angle", "relative_to": "state", "normalization": "range"},
        {"kind": "binary"},
    ]
    options = {
        "episode_window": t2r.EpisodeWindow(2, 3),
        "preprocessor_cls": NormalizingPreprocessor,
    }
    batch = {"state": state}, {"action": action, "chunk_mask": mask}
    model = fitted({"action": parts}, *batch, **options)
    encoded, back = there_and_back(model, *batch)
    real = encoded.action.numpy()[:, :2].reshape(100, 5)
    np.testing.assert_allclose(real[:, :2].std(0), 1, atol=1e-3)
    np.testing.assert_allclose([real[:, 3].min(), real[:, 3].max()], [-1, 1], atol=1e-3)
    assert set(real[:, 4]) == {-1, 1}
    np.testing.assert_allclose(back["action"], action, atol=1e-4)
    features = model.preprocessor.preprocess(*batch, "eval")[0]
    np.testing.assert_allclose(np.std(features.state, (0, 1)), 1, atol=1e-4)

    restored = fitted({"action": parts}, {"state": -state}, batch[1], **options)
    restored.preprocessor.set_state(json.loads(json.dumps(model.preprocessor.get_state())))
    np.testing.assert_array_equal(there_and_back(restored, *batch)[0].action, encoded.action)
    with pytest.raises(CheckpointError, match="as it was trained"):
        fitted({}, *batch).preprocessor.set_state(model.preprocessor.get_state())


def test_each_part_has_its_own_loss_and_weight():
    labels = {"grip": np.array([0, 1]), "move": np.float32([[1, -3], [2, 0]])}
    plain = {"size": 1, "normalization": None}
    parts = {
        "grip": {"kind": "binary"},
        "move": [plain, {**plain, "loss": "absolute", "weight": 10}],
    }
    model = fitted(parts, {"x": np.zeros((2, 1), np.float32)}, labels)
    encoded, back = there_and_back(model, {"x": tf.zeros([2, 1])}, labels)
    outputs = {"grip": tf.constant([2.0, 2.0]), "move": tf.zeros([2, 2])}
    expected = np.log1p(np.exp([2, -2])).mean() + 2.5 + 10 * 1.5
    np.testing.assert_allclose(model.loss_fn(encoded, outputs, "train"), expected, rtol=1e-6)
    np.testing.assert_array_equal(back["grip"], [0, 1])


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"actoin": {}}, "Did you mean 'action'"),
        ({"action": "angle"}, "expected a dict"),
        ({"action": {"knd": "angle"}}, "Did you mean 'kind'"),
        ({"action": {"kind": "quaternion"}}, "quaternion_xyzw"),
        ({"action": {"kind": "quaternion_xyzw"}}, "4 entries, found 3"),
        ({"action": [{"size": 1}, {"size": 1}]}, "add up to 3"),
        ({"action": {"relative_to": "state"}}, "Set relative_start"),
        ({"action": {"relative_to": "state", "relative_start": 3}}, "Set relative_start"),
        ({"action": {"relative_to": "hand"}}, "relative_to: expected one of"),
        ({"action": {"loss": "logistic"}}, "loss: expected one of"),
    ],
)
def test_parts_that_do_not_fit_are_refused(parts, message):
    with pytest.raises(ConfigError, match=message):
        t2r.GeneralRegressionModel(
            {"state": {"shape": [5]}}, {"action": {"shape": [3]}}, action_parts=parts
        )


@pytest.mark.parametrize(
    ("kind", "message"), [("angle", "radians"), ("quaternion_xyzw", "length 1")]
)
def test_data_of_another_kind_is_refused_before_training(kind, message):
    degrees = np.float32([[0, 45, 90, 10]])
    with pytest.raises(DataError, match=message):
        fitted({"turn": {"kind": kind}}, {"x": degrees}, {"turn": degrees})
