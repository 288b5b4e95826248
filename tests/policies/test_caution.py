import numpy as np
import pytest

from tensor2robot.errors import ConfigError, NoActionError, SpecError
from tensor2robot.policies import OUExploreRegressionPolicy, RegressionPolicy
from tensor2robot.specs.window import EpisodeWindow
from tests.support.fakes import FunctionPredictor, echo, spec


def doubter(chunk=None):
    """Seeing s, its novelty is s, and it plans 10 + s, 11 + s, ..."""

    def predict(batch):
        state = batch["state"]
        action = state[:, None] + np.arange(chunk)[:, None] if chunk else state
        return {"inference_output": 10 + action, "novelty": state[:, 0]}

    return FunctionPredictor(predict, {"state": spec(1)}, EpisodeWindow(chunk=chunk))


def play(policy, states):
    return [(policy.SelectAction([state]).item(), policy.status) for state in states]


@pytest.mark.parametrize(
    ("hold", "held"), [("zero", 0), ("last", 11), (lambda state, last: np.negative(state), -2)]
)
def test_a_policy_holds_still_above_the_threshold_and_says_so_once(hold, held, caplog):
    policy = RegressionPolicy(doubter(), max_novelty=1, hold=hold)
    assert play(policy, [1, 2, 2, 0]) == [
        (11, "acting"),
        (held, "unsure"),
        (held, "unsure"),
        (10, "acting"),
    ]
    assert caplog.text.count("unsure (novelty 2, above 1). Holding still") == 1


def test_a_chunk_that_was_planned_while_unsure_is_never_played():
    policy = RegressionPolicy(doubter(chunk=3), max_novelty=1, hold="zero")
    assert [action for action, _ in play(policy, [5, 5, 0, 5])] == [0, 0, 10, 11]


def test_the_users_function_gets_the_observation_and_may_give_the_action():
    calls = []

    def ask(observation, novelty):
        calls.append((observation, novelty))
        return [99] if novelty > 2 else None

    policy = RegressionPolicy(doubter(), on_unsure=ask, hold="last", action_space=([0], [50]))
    assert play(policy, [0.5, 2, 3]) == [(10.5, "acting"), (10.5, "unsure"), (50, "unsure")]
    assert calls == [([2], 2), ([3], 3)] and policy.novelty == 3
    policy.reset()
    assert (policy.novelty, policy.status) == (None, "acting")


def test_a_held_action_gets_no_noise_and_is_not_the_callers_array():
    policy = OUExploreRegressionPolicy(doubter(), max_novelty=1, hold="last", seed=0)
    first = policy.SelectAction([0])
    sent, first[:] = first.copy(), 0
    assert policy.SelectAction([2]) == sent == policy.SelectAction([2])


def test_the_last_action_of_another_episode_is_never_held():
    policy = RegressionPolicy(doubter(), max_novelty=1, hold="last")
    policy.SelectAction([0])
    policy.reset()
    with pytest.raises(NoActionError, match="first step"):
        policy.SelectAction([2])


def test_a_threshold_on_a_model_with_no_novelty_is_refused():
    with pytest.raises(SpecError, match="need the prediction 'novelty'"):
        RegressionPolicy(echo(), max_novelty=1, hold="zero").SelectAction([0, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_novelty": np.nan, "hold": "zero"}, "a number"),
        ({"max_novelty": 1, "hold": True}, "hold: expected"),
        ({"on_unsure": "hold"}, "a function"),
    ],
)
def test_what_holding_still_means_is_never_guessed(options, message):
    with pytest.raises(ConfigError, match=message):
        RegressionPolicy(doubter(), **options)


@pytest.mark.parametrize("options", [{}, {"max_novelty": 1}, {"on_unsure": lambda *_: None}])
def test_an_unsure_policy_that_cannot_hold_still_raises(options):
    with pytest.raises(NoActionError, match=r"novelty 2, above 1.*relative actions"):
        play(RegressionPolicy(doubter(), **options), [0.5, 2])


def test_acting_regardless_must_be_asked_for():
    assert play(RegressionPolicy(doubter(), max_novelty=np.inf), [200]) == [(210, "acting")]
