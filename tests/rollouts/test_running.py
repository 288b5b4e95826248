import json

import gin
import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

from tensor2robot.errors import ConfigError, NonFiniteError
from tensor2robot.policies import OUExploreRegressionPolicy, Policy, RandomPolicy
from tensor2robot.rollouts import DemonstrationPolicy, make_env, run_env, run_meta_env
from tests.support.fakes import echo
from tests.support.worlds import Offset


class Learner(Policy):
    """Adds the offset that the first episode shows."""

    def __init__(self):
        super().__init__()
        self.offset, self.shown = 0, []

    def reset_task(self):
        self.offset = 0

    def adapt(self, episodes):
        self.shown.append(len(episodes))
        self.offset = episodes[0][0][1] - episodes[0][0][0]

    def SelectAction(self, state, context=None, timestep=None):
        return state + self.offset


def test_a_report_has_success_rates_with_intervals(tmp_path):
    env = Offset()
    report = run_env(env, DemonstrationPolicy(env), root_dir=tmp_path, num_episodes=20, tag="eval")
    assert report["metrics"]["success"] == pytest.approx({"mean": 1, "ci95": 0.161, "n": 20}, 0.01)
    assert report["metrics"]["length"] == {"mean": 3, "ci95": 0, "n": 20}
    saved = json.loads((tmp_path / "reports/eval_gs0_t0.json").read_text())
    assert saved["format_version"] == 1 and saved["metrics"] == report["metrics"]
    assert [path.name for path in tmp_path.iterdir()] == ["reports"]


def test_evaluations_repeat_their_scenes_and_collections_do_not():
    def rewards(**kwargs):
        return [
            e["reward"] for e in run_env(Offset(), num_episodes=2, seed=1, **kwargs)["episodes"]
        ]

    assert rewards(tag="eval", global_step=1) == rewards(tag="eval", global_step=2)
    assert rewards() == rewards()
    runs = [rewards(), rewards(tag="eval"), rewards(global_step=1), rewards(task=1)]
    assert len(set(np.ravel(runs))) == 8


def test_an_evaluation_does_not_explore_and_leaves_the_policy_as_it_was():
    policy = OUExploreRegressionPolicy(echo())

    def reward(**kwargs):
        return run_env(Offset(), policy, num_episodes=2, **kwargs)["metrics"]["reward"]["mean"]

    assert reward(tag="eval", explore_schedule=1) == 0
    assert reward() < 0 and policy.action_space is None


def test_the_explore_schedule_reads_the_training_step():
    def reward(step):
        report = run_env(Offset(), Learner(), lambda s: s / 10, global_step=step, num_episodes=2)
        return report["metrics"]["reward"]["mean"]

    assert reward(0) == 0 and reward(10) < 0


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1", "Blackjack-v1", "Pendulum-v1"])
def test_gymnasiums_own_environments_run(name):
    metrics = run_env(make_env(name, max_episode_steps=5), num_episodes=2)["metrics"]
    assert 1 <= metrics["length"]["mean"] <= 5 and "success" not in metrics


def test_wrappers_are_set_from_gin_and_do_not_hide_the_tasks():
    gin.parse_config("""
        make_env.env = "tests.support.worlds:Offset"
        make_env.steps = 100
        make_env.wrappers = [@MaxAndSkipObservation, @TimeLimit, @AddRenderObservation]
        MaxAndSkipObservation.skip = 2
        TimeLimit.max_episode_steps = 4
    """)
    env = make_env()
    assert env.reset()[0].shape == (16, 16, 3)
    assert run_meta_env(env, num_tasks=2)["metrics"]["demo_length"]["mean"] == 4
    assert env.unwrapped.time == 8


def test_each_round_adapts_on_all_the_tasks_episodes_so_far():
    policy = Learner()
    options = {"num_tasks": 5, "num_episodes_per_adaptation": 2, "seed": 0}
    metrics = run_meta_env(Offset(), policy, num_demos=3, **options)["metrics"]
    assert policy.shown == [3, 5] * 5
    assert metrics["step_0_success"] == pytest.approx({"mean": 1, "ci95": 0.434, "n": 5}, 0.01)
    assert metrics["step_1_improvement"]["mean"] == pytest.approx(0, abs=1e-5)
    unshown = run_meta_env(Offset(), policy, num_demos=0, **options)["metrics"]
    assert unshown["step_0_reward"]["mean"] < -1 and "demo_reward" not in unshown


def test_demonstrations_may_be_stored_or_come_from_a_policy_that_stops():
    class Stored(Offset):
        get_demonstration = None

        def reset_task(self):
            self.task_data = {"condition_ep0": [(np.zeros(2), np.ones(2))], "inference_ep0": []}
            return "drawer"

        def step(self, action):
            return self.state, float((action - self.state).sum()), True, False, {}

    report = run_meta_env(Stored(), Learner(), num_tasks=1, num_adaptations_per_task=1)
    assert report["episodes"] == [
        {"task": "drawer", "step": 0, "reward": pytest.approx(2), "length": 1}
    ]

    class TwoSteps(DemonstrationPolicy):
        def __init__(self, env):
            super().__init__(env)
            self.env = env

        def SelectAction(self, *args):
            return super().SelectAction(*args) if self.env.time < 2 else None

    env = Offset()
    assert run_env(env, TwoSteps(env), num_episodes=2)["metrics"]["length"]["mean"] == 2


@pytest.mark.parametrize(("steps", "frames"), [(3, 4), (300, 76)])
def test_the_gif_shows_the_first_episodes_at_a_bounded_size(tmp_path, steps, frames):
    report = run_env(Offset(steps), root_dir=tmp_path, num_episodes=3, tag="eval", num_videos=2)
    with Image.open(report["files"][1]) as gif:
        assert (gif.n_frames, gif.width) == (2 * frames, 256)
        assert (np.array(gif.convert("RGB")) == (255, 0, 0)).all(-1).sum() == 32 * 32


def test_demonstrations_leave_room_for_the_policy_in_the_gif(tmp_path):
    options = {"num_tasks": 1, "num_adaptations_per_task": 1, "num_videos": 9, "tag": "eval"}
    report = run_meta_env(Offset(), Learner(), root_dir=tmp_path, num_demos=5, **options)
    with Image.open(report["files"][1]) as gif:
        assert gif.n_frames == 2 * 4


def test_a_renderer_that_fails_costs_only_the_gif(tmp_path, caplog):
    env = Offset()
    env.render = lambda: 1 / 0
    report = run_env(env, root_dir=tmp_path, num_episodes=2, tag="eval", num_videos=2)
    assert len(report["files"]) == 1 and caplog.text.count("Cannot render") == 1


def with_step(result):
    env = Offset()
    env.step = lambda action: result
    return env


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: run_env(with_step((0, 0.0, True, {}))), ConfigError, "found 4 values"),
        (lambda: run_env(with_step((0, np.nan, True, False, {}))), NonFiniteError, "reward nan"),
        (lambda: run_env(Offset), ConfigError, "call it"),
        (lambda: run_env(Offset(), RandomPolicy), ConfigError, "call it"),
        (lambda: run_env(Offset(), num_episodes=0), ConfigError, "num_episodes"),
        (lambda: run_env(Offset(), record=True), ConfigError, "root_dir"),
        (lambda: run_meta_env(gym.make("CartPole-v1")), ConfigError, "reset_task"),
        (lambda: DemonstrationPolicy(gym.make("CartPole-v1")), ConfigError, "get_demonstration"),
        (lambda: make_env("CartPol-v1"), ConfigError, "CartPole"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
