import collections
import types

import gymnasium as gym
import numpy as np
import pytest

from tensor2robot.errors import ConfigError, NonFiniteError, SpecError
from tensor2robot.policies import RandomPolicy, RegressionPolicy
from tensor2robot.specs.window import EpisodeWindow
from tests.support.fakes import FunctionPredictor, echo, spec


@pytest.mark.parametrize(
    "observation",
    [
        np.array([1.0, 2.0]),
        [1, 2],
        (1.0, 2.0),
        {"state": [1, 2], "other": "ignored"},
        {"joints": [1, 2]},
        collections.namedtuple("Observation", "state")([1, 2]),
    ],
)
def test_an_observation_that_matches_the_specs_needs_no_packing(observation):
    action = RegressionPolicy(echo()).SelectAction(observation)
    assert action.tolist() == [1, 2] and action.dtype == np.float32


def test_the_end_of_a_path_names_a_feature_unless_two_share_it():
    specs = {"state/arm": spec(1), "state/hand": spec(1)}
    policy = RegressionPolicy(FunctionPredictor(lambda b: b["state/arm"] - b["state/hand"], specs))
    assert policy.SelectAction({"arm": [5], "hand": [2]}) == [3]
    with pytest.raises(SpecError, match=r"expected a dict with \['state/arm', 'state/hand'\]"):
        policy.SelectAction([5, 2])
    cameras = FunctionPredictor(None, {"left/image": spec(1), "right/image": spec(1)})
    with pytest.raises(SpecError, match=r"(?s)left/image: missing.*pack_fn"):
        RegressionPolicy(cameras).SelectAction({"image": [1]})


def test_a_models_pack_features_may_return_a_batch_of_one():
    model = types.SimpleNamespace(pack_features=lambda s, context, t: {"state": [[s + context, t]]})
    policy = RegressionPolicy(echo(), t2r_model=model)
    assert [policy.SelectAction(1, 10).tolist() for _ in range(2)] == [[11, 0], [11, 1]]
    with pytest.raises(SpecError, match="expected one observation"):
        RegressionPolicy(echo()).SelectAction(np.zeros((3, 2)))


def test_history_is_windowed_as_in_training_even_from_a_reused_buffer():
    window = EpisodeWindow(history=3)
    specs = {"state": spec(3, 2), "history_mask": spec(3, is_optional=True)}
    predictor = FunctionPredictor(lambda batch: batch["state"][:, -1], specs, window)
    policy, buffer = RegressionPolicy(predictor), np.zeros(2, np.float32)
    states = np.arange(10, dtype=np.float32).reshape(5, 2)
    for _ in range(2):
        policy.reset()
        predictor.calls.clear()
        for state in states:
            with pytest.raises(NonFiniteError):  # A refused observation leaves no trace.
                policy.SelectAction([np.nan, 0])
            buffer[:] = state
            policy.SelectAction(buffer)
        for key, expected in window.window_features({"state": states}).items():
            np.testing.assert_array_equal([call[key][0] for call in predictor.calls], expected)
    assert predictor.episodes == 2


def test_a_sequence_model_sees_the_episode_so_far():
    specs = {"state": spec(1, is_sequence=True)}
    predictor = FunctionPredictor(lambda b: b["state"].cumsum(1), specs, label_specs=specs)
    policy = RegressionPolicy(predictor)
    assert [policy.SelectAction([x]).item() for x in (1, 2, 3)] == [1, 3, 6]


def chunked():
    """Seeing s, it plans the actions 10 s, 10 s + 1 and 10 s + 2."""
    return FunctionPredictor(
        lambda batch: 10 * batch["state"][:, None] + np.arange(3)[:, None],
        {"state": spec(1)},
        EpisodeWindow(chunk=3),
    )


@pytest.mark.parametrize(
    ("options", "expected", "calls"),
    [
        ({}, [0, 1, 2, 30], 2),
        ({"replan_every": 2}, [0, 1, 20, 21], 2),
        ({"blend": 0}, [0, 11 / 2, 33 / 3, 63 / 3], 4),
        ({"blend": 0, "replan_every": 2}, [0, 1, 22 / 2, 21], 2),
        ({"blend": np.log(2)}, [0, (2 + 10) / 3, (8 + 22 + 20) / 7, (48 + 42 + 30) / 7], 4),
        ({"blend": -1000}, [0, 10, 20, 30], 4),
    ],
)
def test_chunks_are_played_and_blended(options, expected, calls):
    policy = RegressionPolicy(chunked(), **options)
    for episode in (1, 2):
        policy.reset()
        actions = [policy.SelectAction([step]).item() for step in range(4)]
        assert actions == pytest.approx(expected)
        assert len(policy.predictor.calls) == calls * episode


@pytest.mark.parametrize(
    ("predictor", "options", "message"),
    [
        (chunked(), {"replan_every": 4}, "at most the model's chunk of 3"),
        (chunked(), {"replan_every": 0}, "1 or more"),
        (chunked(), {"blend": True}, "a number"),
        (echo(), {"blend": 0.1}, "need action chunks"),
        (echo(), {"action_space": (1, -1)}, "low <= high"),
        (echo(), {"action_space": "wide"}, "expected a Gymnasium space"),
        (None, {}, "needs a predictor"),
        ("exports/reach", {}, "load_predictor"),
    ],
)
def test_unusable_settings_are_refused(predictor, options, message):
    with pytest.raises(ConfigError, match=message):
        RegressionPolicy(predictor, **options).SelectAction([0])


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (gym.spaces.Box(-1, 2, (2,), np.float64), [-1, 2]),
        (gym.spaces.Box(-9, 9, (2,), np.int32), [-3, 5]),
        (([-1, 0], [0, np.inf]), [-1, 4.75]),
        ((-2, 2), [-2, 2]),
        (gym.spaces.Discrete(2, start=5), 6),
        (gym.spaces.MultiDiscrete([3, 4]), [0, 3]),
        (gym.spaces.MultiBinary(2), [0, 1]),
    ],
)
def test_actions_stay_in_the_action_space(space, expected):
    action = RegressionPolicy(echo(), action_space=space).SelectAction([-3, 4.75])
    assert action.tolist() == expected
    assert isinstance(space, tuple) or space.contains(action)


def test_an_action_of_another_size_is_not_broadcast():
    with pytest.raises(SpecError, match=r"shape \[3\], found \[1\]"):
        RegressionPolicy(chunked(), action_space=gym.spaces.Box(-1, 1, (3,))).SelectAction([0])


@pytest.mark.parametrize(("value", "space"), [(np.nan, (-1, 1)), (np.inf, (-1, 1)), (1e300, None)])
def test_a_non_finite_output_never_becomes_an_action(value, space):
    predictor = FunctionPredictor(lambda batch: np.full((1, 2), value), {"state": spec(2)})
    with pytest.raises(NonFiniteError, match="No action"):
        RegressionPolicy(predictor, action_space=space).SelectAction([0, 0])


def test_random_actions_cover_the_space_and_follow_the_seed():
    def draws(space, seed):
        policy = RandomPolicy(action_space=space, seed=seed)
        return np.array([policy.SelectAction(None) for _ in range(600)])

    box = draws(([0, 10], [1, 20]), 0)
    np.testing.assert_allclose([box.min(0), box.max(0)], [[0, 10], [1, 20]], atol=0.1)
    np.testing.assert_array_equal(box, draws(([0, 10], [1, 20]), 0))
    np.testing.assert_allclose(np.bincount(draws(gym.spaces.Discrete(3), 1)), 200, atol=40)
    with pytest.raises(ConfigError, match="finite limits"):
        draws(None, 0)
