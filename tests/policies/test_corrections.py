import contextlib

import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot.errors import ConfigError
from tensor2robot.policies import CorrectablePolicy
from tensor2robot.serving import PolicyServer
from tests.support.scenes import GOALS, demonstrate, look

FAR = np.array([135.0, -95])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("corrections") / "task.tflite"
    t2r.teach([demonstrate(goal / 2) for goal in GOALS], path, verbose=False)
    return path


@pytest.mark.parametrize("is_served", [False, True])
def test_it_asks_learns_what_the_person_did_hands_back_and_can_forget(path, is_served):
    driven = []

    def person(seen, is_asked):
        if (is_asked or driven) and len(driven) < 20:
            driven.append(seen["hand"] + 0.3 * (FAR - seen["hand"]))
            return driven[-1]

    def miss():
        policy.reset()
        hand = np.zeros(2)
        for _ in range(40):
            hand = (hand + policy.SelectAction({"wrist": look(FAR - hand), "hand": hand})) / 2
        return np.linalg.norm(FAR - hand)

    with contextlib.ExitStack() as stack:
        task = t2r.load_predictor(path)
        if is_served:
            task = t2r.load_predictor(stack.enter_context(PolicyServer(task, port=0)).url)
        policy = CorrectablePolicy(task, person)
        assert miss() < 15 and policy.status == "acting"
        *earlier, correction = policy.predictor.demonstrations
        np.testing.assert_allclose(correction.arrays["labels/action"], driven, rtol=1e-6)
        assert len(earlier) == 5 and miss() < 15  # Alone, this time.
        policy.undo()
        assert miss() == np.linalg.norm(FAR) and policy.status == "unsure"
        with pytest.raises(ConfigError, match="no correction"):
            policy.undo()


def test_after_a_correction_doubt_has_the_limit_that_a_new_episode_would_have(path):
    hands = list(np.linspace(0, FAR, 20))
    policy = CorrectablePolicy(t2r.load_predictor(path), lambda *_: hands[0] if hands else None)

    def find_limit(hand):
        policy.SelectAction({"wrist": look(FAR - hand), "hand": hand})
        return policy._caution._task_max_doubt

    before = [find_limit(hands.pop(0)) for _ in range(19)][-1]
    hands.clear()
    after = find_limit(FAR)
    policy.reset()
    assert before != after == find_limit(FAR)
