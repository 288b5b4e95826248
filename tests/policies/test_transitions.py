import numpy as np
import pytest

from tensor2robot.errors import SpecError
from tensor2robot.policies import Transition
from tensor2robot.policies.transitions import StepFiller
from tests.policies.fakes import spec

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
