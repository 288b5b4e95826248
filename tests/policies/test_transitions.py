import numpy as np
import pytest

from tensor2robot.errors import SpecError
from tensor2robot.policies import Transition
from tensor2robot.policies.transitions import StepFiller
from tests.support.fakes import spec

STEP = Transition(np.array([1, 2]), np.array([3, 4]), -0.5, None, True, {"pose": [7, 8]})


def filled(features, labels, step=STEP, is_privileged=False):
    sides = StepFiller(features, labels, is_privileged)(step)
    return [{key: value.tolist() for key, value in side.items()} for side in sides]


@pytest.mark.parametrize(("is_privileged", "pose"), [(True, [7, 8]), (False, [3, 4])])
def test_only_records_may_take_the_right_answer_from_the_info(is_privileged, pose):
    labels = {"reward": spec(1), "pose": spec(2)}
    assert filled({"state": spec(2)}, labels, STEP, is_privileged) == [
        {"state": [1, 2]},
        {"reward": [-0.5], "pose": pose},
    ]


def test_a_critics_action_is_never_taken_from_the_observation():
    features = {"state/pose": spec(2), "action/pose": spec(1), "action/grip": spec()}
    assert filled(features, {"done": spec()}, STEP._replace(obs={"pose": [1, 2]})) == [
        {"state/pose": [1, 2], "action/pose": [3], "action/grip": 4},
        {"done": True},
    ]


def test_a_label_that_nothing_supplies_is_named():
    with pytest.raises(SpecError, match=r"no value for the model's 'force'.*'pose'"):
        filled({"state": spec(2)}, {"action": spec(2), "force": spec(1)})


ARM = {"gripper": spec(1), "joints": spec(2)}
SEEN = {"state": [0], "joints": [-1, -1]}


def test_a_dict_action_fills_every_label_although_the_observation_has_their_names():
    step = Transition(SEEN, {"joints": [1, 2], "gripper": [9]})
    assert filled({"state": spec(1)}, ARM, step)[1] == {"gripper": [9], "joints": [1, 2]}


def test_a_flat_action_is_split_only_in_an_order_that_was_given():
    step = Transition(SEEN, np.array([1, 2, 9]))
    with pytest.raises(SpecError, match="nothing says which of the labels"):
        filled({"state": spec(1)}, ARM, step)
    _, labels = StepFiller({"state": spec(1)}, ARM, False, ["joints", "gripper"])(step)
    assert (labels["joints"].tolist(), labels["gripper"].tolist()) == ([1, 2], [9])


def test_the_action_is_the_one_label_that_nothing_else_supplies():
    labels = {"pose": spec(2), "velocity": spec(2)}
    assert filled({"state": spec(2)}, labels)[1] == {"pose": [7, 8], "velocity": [3, 4]}


def test_a_critic_gets_the_next_state_and_whether_to_bootstrap_from_it():
    step = STEP._replace(next_obs=np.array([5, 6]), debug={"truncated": True})
    features = {"state": spec(2), "action": spec(2), "next_state": spec(2)}
    assert filled(features, {"terminated": spec(), "done": spec()}, step) == [
        {"state": [1, 2], "action": [3, 4], "next_state": [5, 6]},
        {"terminated": False, "done": True},
    ]


def test_a_transition_still_unpacks_into_six_and_done_alone_means_terminated():
    *_, done, _ = STEP
    assert (len(STEP), done, STEP.terminated, STEP.truncated) == (6, True, True, False)
