"""Models with several labels: the action covers them all, or the policy says what it needs."""

import gymnasium as gym
import numpy as np
import pytest

from tensor2robot.errors import ConfigError, SpecError
from tensor2robot.policies import OUExploreRegressionPolicy, RandomPolicy, RegressionPolicy
from tensor2robot.specs.window import EpisodeWindow
from tests.support.fakes import FunctionPredictor, spec


def arm(chunk=None, prefix="", **extra):
    """As `GeneralRegressionModel` does, it repeats the first label as `inference_output`."""
    steps = () if chunk is None else (chunk,)
    time = np.arange(chunk)[:, None] if chunk else 0

    def predict(batch):
        gripper, joints = np.array([[9.0] + time * np.ones(1)]), np.array([np.add([1, 2], time)])
        outputs = {f"{prefix}gripper": gripper, f"{prefix}joints": joints}
        return {"inference_output": gripper, **outputs, **extra}

    labels = {f"{prefix}gripper": spec(*steps, 1), f"{prefix}joints": spec(*steps, 2)}
    return FunctionPredictor(predict, {"state": spec(1)}, EpisodeWindow(chunk=chunk), labels)


def listed(action):
    return {key: value.tolist() for key, value in action.items()}


def test_the_action_is_a_dict_of_every_label():
    assert listed(RegressionPolicy(arm()).SelectAction([0])) == {"gripper": [9], "joints": [1, 2]}


def test_every_label_is_played_through_its_chunk():
    policy = RegressionPolicy(arm(chunk=2))
    assert [listed(policy.SelectAction([0])) for _ in range(2)] == [
        {"gripper": [9], "joints": [1, 2]},
        {"gripper": [10], "joints": [2, 3]},
    ]


def test_a_flat_action_needs_the_labels_order():
    box = gym.spaces.Box(-5, 5, (3,))
    with pytest.raises(ConfigError, match=r"\['gripper', 'joints'\].*output_key"):
        RegressionPolicy(arm(), action_space=box).SelectAction([0])
    policy = RegressionPolicy(arm(chunk=2), output_key=["joints", "gripper"], action_space=box)
    assert [policy.SelectAction([0]).tolist() for _ in range(2)] == [[1, 2, 5], [2, 3, 5]]
    assert RegressionPolicy(arm(), output_key="joints").SelectAction([0]).tolist() == [1, 2]


@pytest.mark.parametrize("prefix", ["", "action/"])
def test_each_label_stays_in_its_part_of_a_dict_space(prefix):
    space = gym.spaces.Dict(joints=gym.spaces.Box(0, 1.5, (2,)), gripper=gym.spaces.Discrete(2))
    action = RegressionPolicy(arm(prefix=prefix), action_space=space).SelectAction([0])
    assert listed(action) == {"gripper": 1, "joints": [1, 1.5]} and space.contains(action)


def test_a_space_with_other_parts_is_refused():
    with pytest.raises(SpecError, match=r"parts \['joints'\], found \['gripper', 'joints'\]"):
        RegressionPolicy(arm(), action_space={"joints": (-1, 1)}).SelectAction([0])


def test_a_tuple_space_takes_its_parts_by_position():
    outputs = {"action/0": np.array([[7.0]]), "action/1": np.array([[0.5, 3]])}
    labels = {"action/0": spec(1), "action/1": spec(2)}
    predictor = FunctionPredictor(lambda _: outputs, {"state": spec(1)}, None, labels)
    space = gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Box(0, 1, (2,))])
    choice, move = RegressionPolicy(predictor, action_space=space).SelectAction([0])
    assert (choice, move.tolist()) == (2, [0.5, 1])


def test_a_label_that_is_named_as_the_action_is_the_action():
    predictor = arm()
    predictor.label_specs["joints"] = spec(2, name="action")
    assert RegressionPolicy(predictor).SelectAction([0]).tolist() == [1, 2]


def test_a_model_that_joins_its_labels_itself_keeps_its_order():
    predictor = arm(inference_output=np.array([[1.0, 2, 9]]))
    assert RegressionPolicy(predictor).SelectAction([0]).tolist() == [1, 2, 9]


def test_a_label_with_no_prediction_is_not_passed_over():
    predictor = arm()
    predictor.label_specs["wrist"] = spec(1)
    with pytest.raises(SpecError, match=r"each of the labels.*'wrist'"):
        RegressionPolicy(predictor).SelectAction([0])


def test_noise_and_random_actions_reach_every_label():
    noisy = OUExploreRegressionPolicy(arm(), action_size=3, seed=0).SelectAction([0])
    assert noisy["gripper"] != 9 and (noisy["joints"] != [1, 2]).all()
    limits = {"gripper": ([0], [0]), "joints": ([1, 2], [1, 2])}
    drawn = RandomPolicy(action_space=limits).SelectAction(None)
    assert listed(drawn) == {"gripper": [0], "joints": [1, 2]}


def test_a_stored_config_that_spells_out_the_default_still_gets_every_label():
    assert len(RegressionPolicy(arm(), output_key="inference_output").SelectAction([0])) == 2
    assert RegressionPolicy(arm(), output_key=["inference_output"]).SelectAction([0]) == [9]
