import shutil
import time
import types

import keras
import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot.errors import ConfigError, DataError, NonFiniteError
from tensor2robot.meta_learning import MAMLInnerLoopGradientDescent, MAMLModel
from tensor2robot.meta_learning.policies import (
    FixedLengthSequentialRegressionPolicy,
    MAMLCEMPolicy,
    MAMLRegressionPolicy,
    ScheduledExplorationMAMLRegressionPolicy,
)
from tensor2robot.policies import RegressionPolicy
from tests.support.fakes import FunctionPredictor, spec
from tests.support.worlds import exported, offset_learner

DEMO = [([1, 0], [3, -1], 0.0, None, False, {}), ([0, 1], [2, 0])]  # The offset is (2, -1).


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    return t2r.load_predictor(exported(tmp_path_factory, offset_learner))


def act(policy, state=(0, 0)):
    return policy.SelectAction(state).round(4).tolist()


@pytest.mark.both_engines
def test_a_policy_adapts_once_and_forgets_with_the_task(predictor, monkeypatch):
    policy = MAMLRegressionPolicy(predictor)
    with pytest.raises(ConfigError, match="no task yet"):
        act(policy)
    policy.adapt([])
    assert act(policy, [1, 1]) == [1, 1]
    policy.adapt([DEMO])
    monkeypatch.setattr(predictor, "adapt", None)
    policy.reset()
    assert act(policy, [1, 1]) == [3, 0]
    assert policy.report["diverged"] is False
    policy.reset_task()
    with pytest.raises(ConfigError, match="no task yet"):
        act(policy)
    policy.adapt([])
    assert act(policy, [1, 1]) == [1, 1] and policy.report == {}


def test_a_policy_keeps_the_task_that_its_predictor_came_with(predictor):
    policy = MAMLRegressionPolicy(predictor.adapt({"state": [[0, 0]]}, {"action": [[2, -1]]}))
    assert act(policy) == [2, -1]


def test_episodes_may_be_dicts_or_recordings_of_unequal_lengths(predictor, tmp_path):
    policy = MAMLRegressionPolicy(predictor)
    policy.adapt([DEMO, {"joints": [[0, 0]], "action": [[5, 2]]}])
    assert act(policy) == [3, 0]
    with t2r.EpisodeWriter(tmp_path) as writer:
        writer.start_episode()
        writer.add_step({"joints": [1.0, 1.0], "action": [0.0, 5.0]})
        writer.end_episode()
    policy.adapt(tmp_path)
    assert act(policy) == [-1, 4]
    policy.adapt([])
    assert act(policy) == [0, 0]


def test_bad_demonstrations_leave_the_policy_as_it_was(predictor):
    policy = MAMLRegressionPolicy(predictor)
    policy.adapt([DEMO])
    with pytest.raises(NonFiniteError):
        policy.adapt([[([0, 0], [np.nan, 0])]])
    with pytest.raises(DataError, match="a list of episodes"):
        policy.adapt([(np.zeros(2), np.zeros(2), 0.0)])
    assert act(policy) == [2, -1]


def test_a_plain_policy_says_that_the_model_adapts(predictor):
    with pytest.raises(ConfigError, match="MAMLRegressionPolicy"):
        act(RegressionPolicy(predictor))


def test_packing_applies_to_the_demonstrations_too(predictor):
    policy = MAMLRegressionPolicy(predictor, pack_fn=lambda state, *_: np.multiply(state, 2))
    policy.adapt([DEMO[:1]])
    assert act(policy, [1, 1]) == [3, 1]

    def pack_features(state, episodes, timestep):
        obs, action = episodes[0][0][:2] if episodes else (state, state)
        condition = {"features": {"state": [[obs]]}, "labels": {"action": [[np.negative(action)]]}}
        return {"condition": condition, "inference/features/state": [[state]]}

    policy = MAMLRegressionPolicy(predictor, types.SimpleNamespace(pack_features=pack_features))
    policy.adapt([])
    assert act(policy, [1, 1]) == [1, 1]
    policy.adapt([DEMO])
    assert act(policy, [1, 1]) == [-3, 2]


def test_noise_is_added_to_the_adapted_action(predictor):
    policy = ScheduledExplorationMAMLRegressionPolicy(predictor, stddev_0=0.1, seed=0)
    policy.adapt([DEMO])
    expected = [2, -1] + 0.1 * np.random.default_rng(0).standard_normal(2)
    np.testing.assert_allclose(policy.SelectAction([0, 0]), expected, atol=1e-5)


@pytest.mark.slow
def test_a_new_version_adapts_and_waits_for_the_next_episode(tmp_path_factory, tmp_path):
    first, second = (exported(tmp_path_factory, offset_learner, *v) for v in [(), (2.0, 5)])
    shutil.copytree(first, tmp_path / "1")
    options = {"follow": True, "poll_secs": 0.05, "swap_between_episodes": True}
    with t2r.load_predictor(tmp_path, **options) as following:
        policy = MAMLRegressionPolicy(following)
        policy.adapt([DEMO[:1]])
        shutil.copytree(second, tmp_path / "partial").rename(tmp_path / "2")
        deadline = time.monotonic() + 120
        while policy.global_step == 0 and time.monotonic() < deadline:
            policy.reset()
            expected = [1, -1] if policy.global_step else [2, -1]
            time.sleep(0.2)  # The new version gets ready during some episode, and must not show.
            assert act(policy) == expected
        assert policy.global_step == 5
        policy.adapt([])
        policy.reset()
        assert act(policy, [1, 1]) == [2, 2]


def test_a_fixed_length_model_gets_the_episode_so_far():
    def adapt(features=None, labels=None):
        shown.append((features, labels))
        return inner

    inner, shown = FunctionPredictor(lambda b: b["state"].cumsum(1), {"state": spec(3, 1)}), []
    json = {"shape": [3, 1], "dtype": "float32"}
    manifest = types.SimpleNamespace(
        sample_feature_spec={"state": json},
        sample_label_spec={"action": json},
        adapts_with_labels=True,
    )
    policy = FixedLengthSequentialRegressionPolicy(
        types.SimpleNamespace(predict=None, adapt=adapt, adaptable_manifest=manifest)
    )
    policy.adapt([[([t], [-t]) for t in range(5)]])
    assert shown[0][0]["state"].tolist() == [[[0], [2], [4]]]
    assert shown[0][1]["action"].tolist() == [[[0], [-2], [-4]]]
    assert [policy.SelectAction([x]).item() for x in (1, 2, 3, 4)] == [1, 3, 6, 9]
    passed = [call["state"].ravel().tolist() for call in inner.calls]
    assert passed == [[1, 1, 1], [1, 2, 2], [1, 2, 3], [2, 3, 4]]


class Slope(t2r.CriticModel):
    """Q is linear in the action, with a slope of zero until it adapts."""

    def get_state_specification(self):
        return t2r.TensorSpecStruct(x=t2r.ExtendedTensorSpec((1,), "float32"))

    def get_action_specification(self):
        return t2r.TensorSpecStruct(move=t2r.ExtendedTensorSpec((1,), "float32"))

    def create_network(self):
        return keras.layers.Dense(1, kernel_initializer="zeros")

    def q_func(self, features, mode, params=None):
        return {"q_predicted": self.network(features.action.move)}


@pytest.mark.slow
def test_cem_searches_the_adapted_critic(tmp_path):
    model = MAMLModel(Slope(), inner_loop=MAMLInnerLoopGradientDescent(learning_rate=0.5))
    predictor = t2r.load_predictor(t2r.export_model(model, None, tmp_path))
    policy = MAMLCEMPolicy(predictor, action_space=([-1], [1]), seed=0)
    for sign in (1, -1):
        policy.adapt([[([0], [1], sign), ([0], [-1], -sign)]])
        assert policy.SelectAction([0]) == [sign]
