import functools

import numpy as np
import pytest

from tensor2robot.policies import (
    OUExploreRegressionPolicy,
    PerEpisodeSwitchPolicy,
    RandomPolicy,
    RegressionPolicy,
    ScheduledExplorationRegressionPolicy,
)
from tests.support.fakes import echo


def actions(policy, count):
    return np.array([policy.SelectAction([0, 0]) for _ in range(count)])


def test_ou_noise_follows_its_equation_and_restarts_with_each_episode():
    policy = OUExploreRegressionPolicy(echo(), theta=0.25, sigma=0.5, seed=3)
    random = np.random.default_rng(3)
    for _ in range(2):
        policy.reset()
        x = np.zeros(2)
        for action in actions(policy, 4):
            x = x - 0.25 * x + 0.5 * random.standard_normal(2)
            np.testing.assert_allclose(action, x, rtol=1e-6)
    assert not actions(OUExploreRegressionPolicy(echo(), use_noise=False), 2).any()


@pytest.mark.parametrize(("slope", "deviation"), [(0, 1), (-0.1, 0.3), (-1, 0)])
def test_scheduled_noise_shrinks_with_the_training_step(slope, deviation):
    policy = ScheduledExplorationRegressionPolicy(echo(), stddev_0=1, slope=slope, seed=0)
    assert actions(policy, 500).std() == pytest.approx(deviation, rel=0.1)


@pytest.mark.parametrize("cls", [OUExploreRegressionPolicy, ScheduledExplorationRegressionPolicy])
def test_noise_stays_within_the_limits_and_can_be_turned_off(cls):
    policy = cls(echo(), action_space=(-0.1, 0.1), seed=0)
    assert abs(actions(policy, 50)).max() == np.float32(0.1)
    policy.explore = False
    assert not actions(policy, 5).any()


def test_explore_prob_is_the_share_of_random_actions():
    policy = RegressionPolicy(echo(), action_space=([1, 1], [2, 2]), seed=0)
    is_random = [policy.sample_action([1, 1], 0.3)[0][0] != 1 for _ in range(500)]
    assert np.mean(is_random) == pytest.approx(0.3, abs=0.06)


def test_the_switch_gives_whole_episodes_to_one_policy():
    greedy = functools.partial(RegressionPolicy, echo())
    policy = PerEpisodeSwitchPolicy(
        RandomPolicy, greedy, 0.25, action_space=([-1] * 2, [1] * 2), seed=0
    )

    def explored():
        policy.reset()
        (kind,) = set(actions(policy, 2).any(1))
        return kind

    assert np.mean([explored() for _ in range(300)]) == pytest.approx(0.25, abs=0.07)
    policy.explore = False
    assert not any(explored() for _ in range(30))
    assert policy.global_step == 7


def test_restore_reports_a_failure():
    predictor = echo()
    predictor.restore = lambda: False
    assert not RegressionPolicy(predictor).restore()
    assert not PerEpisodeSwitchPolicy(RandomPolicy, RegressionPolicy, 0.5, predictor).restore()


def test_a_policys_seed_reaches_a_model_that_samples_its_actions():
    def drawn(policy):
        return [policy.SelectAction([0, 0]).tolist() for _ in range(2)]

    def sampler():
        predictor = echo()
        predictor.seed = lambda seed: setattr(predictor, "random", np.random.default_rng(seed))
        predictor.function = lambda batch: predictor.random.normal(size=(1, 2))
        return predictor

    policy = RegressionPolicy(sampler(), seed=1)
    first = drawn(policy)
    assert first == drawn(RegressionPolicy(sampler(), seed=1)) != drawn(policy)
    policy.seed(1)
    assert drawn(policy) == first
