import gymnasium as gym
import numpy as np
import pytest

from tensor2robot.errors import ConfigError, NonFiniteError, SpecError
from tensor2robot.policies import CEMPolicy, LSTMCEMPolicy
from tests.support.fakes import FunctionPredictor, spec


def critic(action_batch_size=None):
    """The best action is the state: its first two numbers for `move`, and the last for `grip`."""
    lead = (action_batch_size,) if action_batch_size else ()

    def q(batch):
        action = np.concatenate([batch["action/move"], batch["action/grip"]], -1)
        goal = batch["state/goal"][:, None] if lead else batch["state/goal"]
        return {"q_predicted": -np.square(action - goal).sum(-1, keepdims=not lead)}

    specs = {"state/goal": spec(3), "action/move": spec(*lead, 2), "action/grip": spec(*lead, 1)}
    return FunctionPredictor(q, specs)


@pytest.mark.parametrize(
    ("action_batch_size", "cem_samples", "states"),
    [(None, None, 64), (64, None, 1), (64, 50, 1), (32, 80, 3)],
)
@pytest.mark.parametrize("space", [None, gym.spaces.Box(-2, 2, (3,))])
def test_cem_finds_the_peak_in_one_call_an_iteration(action_batch_size, cem_samples, states, space):
    predictor = critic(action_batch_size)
    policy = CEMPolicy(predictor, cem_iters=8, cem_samples=cem_samples, action_space=space, seed=0)
    np.testing.assert_allclose(policy.SelectAction([0.5, -0.3, 0.8]), [0.5, -0.3, 0.8], atol=0.05)
    assert [len(call["state/goal"]) for call in predictor.calls] == [states] * 8


def test_the_search_spans_the_limits_and_the_critic_sees_nothing_outside_them():
    predictor = critic()
    policy = CEMPolicy(predictor, cem_iters=8, action_space=([100] * 3, [200] * 3), seed=0)
    np.testing.assert_allclose(
        policy.SelectAction({"goal": [120, 180, 210]}), [120, 180, 200], atol=3
    )
    tried = np.concatenate([call["action/move"] for call in predictor.calls])
    assert tried.min() >= 100 and tried.max() <= 200


def test_a_discrete_action_is_searched_among_whole_numbers():
    predictor = FunctionPredictor(
        lambda b: {"q_predicted": -abs(b["action"] - b["state"])},
        {"state": spec(1), "action": spec(1, dtype=np.int64)},
    )
    assert (
        CEMPolicy(predictor, action_space=gym.spaces.Discrete(5), seed=0).SelectAction([3.2]) == 3
    )


def test_pack_fn_makes_the_whole_batch():
    def pack(model, state, context, timestep, samples):
        goal = np.full((len(samples), 3), state + timestep)
        return {"state": {"goal": goal}, "action": {"move": samples[:, 1:], "grip": samples[:, :1]}}

    policy = CEMPolicy(critic(), action_size=3, cem_iters=8, pack_fn=pack, seed=0)
    actions = [policy.SelectAction(-0.5) for _ in range(2)]
    np.testing.assert_allclose(actions, [[-0.5] * 3, [0.5] * 3], atol=0.05)


@pytest.mark.parametrize("lead", [(), (64,)])
def test_a_recurrent_critic_carries_the_state_of_the_chosen_action(lead):
    def q(batch):  # It remembers the sum of the actions, and wants that to be the state.
        state, hidden = (batch[k].reshape(-1, *[1] * len(lead), 1) for k in list(specs)[:2])
        total = hidden + batch["action"]
        return {"q_predicted": -np.square(total - state), "lstm_hidden_state": total}

    specs = {"state/x": spec(1), "state/lstm_hidden_state": spec(1), "action": spec(*lead, 1)}
    policy = LSTMCEMPolicy(FunctionPredictor(q, specs), cem_iters=5, seed=0)
    for _ in range(2):
        policy.reset()
        steps = [policy.sample_action([goal]) for goal in (0.5, 0.5, -0.5)]
        actions = np.ravel([action for action, _ in steps])
        np.testing.assert_allclose(actions, [0.5, 0, -1], atol=0.02)
        before = np.ravel([debug["lstm_hidden_state"] for _, debug in steps])
        np.testing.assert_allclose(before, [0, *np.cumsum(actions[:2])], atol=1e-6)


def test_what_cannot_be_searched_is_refused():
    with pytest.raises(ConfigError, match="at most the 4 cem_samples"):
        CEMPolicy(critic(4)).SelectAction([0, 0, 0])
    with pytest.raises(SpecError, match="expected 2 numbers"):
        CEMPolicy(critic(), action_size=2).SelectAction([0, 0, 0])
    with pytest.raises(SpecError, match="expected a critic"):
        CEMPolicy(FunctionPredictor(None, {"state": spec(1)})).SelectAction([0])
    specs = {"state": spec(1), "action": spec(1)}
    broken = FunctionPredictor(lambda b: {"q_predicted": b["action"] * np.nan}, specs)
    with pytest.raises(NonFiniteError):
        CEMPolicy(broken).SelectAction([0])
