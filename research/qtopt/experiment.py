"""Collect and train in turn, over a replay of records, and then grasp unseen objects."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gin
import numpy as np

from tensor2robot.checkpoints import default_init_from_checkpoint_fn
from tensor2robot.data import DefaultRecordInputGenerator
from tensor2robot.policies import RegressionPolicy
from tensor2robot.research import experiment, trials
from tensor2robot.research.qtopt.bellman import QTOptModel
from tensor2robot.research.qtopt.environment import ACTION_SIZES, GraspEnv
from tensor2robot.research.qtopt.rules import ClearanceRule, NearestBlobRule
from tensor2robot.research.shifts import InDimLight
from tensor2robot.rollouts import summarize

_log = logging.getLogger("tensor2robot")


class _Random:
    """Uniform actions."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng([seed, 1])

    def sample_action(self, observation: Any, explore_prob: Any = None) -> tuple[Any, Any]:
        return self._random.uniform(-1, 1, 5), None


class _Exploration(_Random):
    """Blind: wanders as it goes down, and closes near the table."""

    def sample_action(self, observation: Any, explore_prob: Any = None) -> tuple[Any, Any]:
        action, _ = super().sample_action(observation)
        action[0] = 1 if observation["height_to_bottom"][0] < 0.8 else -1
        action[4] = self._random.uniform(-1, -0.6)
        return action, None


class _Perturbed(_Random):
    """A policy that takes a random action now and then, and a noisy one otherwise."""

    def __init__(self, policy: Any, epsilon: float, noise: float, seed: int) -> None:
        super().__init__(seed)
        self._policy, self._epsilon, self._noise = policy, epsilon, noise

    def sample_action(self, observation: Any, explore_prob: Any = None) -> tuple[Any, Any]:
        if self._random.random() < self._epsilon:
            return super().sample_action(observation)
        action, _ = self._policy.sample_action(observation, None)
        return np.clip(action + self._noise * self._random.normal(size=5), -1, 1), None


@gin.configurable
def run_qtopt(
    out: Path,
    seed: int,
    episodes_per_round: Sequence[int] = (4000, 2000, 2000, 2000, 4000, 2000),
    epsilon: float = 0.1,
    noise: float = 0.15,
    num_trials: int = 200,
    subset: str = "test",
    env_cls: Callable[[str], GraspEnv] = GraspEnv,
    explores_with_rule: bool = False,
) -> experiment.Metrics:
    """Collects and trains in rounds, and then grasps the shapes of `subset`.

    Each round adds episodes to the replay, and trains on all of it from the last round's weights.
    The first round's episodes are the exploration script's, and the others the latest export's.

    Args:
      out: The run's folder. What it holds already is not made again.
      seed: Fixes the data, the training and the trials.
      episodes_per_round: One number for each round.
      epsilon: The share of random actions while collecting.
      noise: The deviation of what is added to the others.
      num_trials: For each policy.
      subset: "test", or "validation" to tune settings.
      env_cls: `GraspEnv` or `ClutterGraspEnv`.
      explores_with_rule: Whether the first round's script goes for the nearest blob, or is blind.

    Returns:
      The success rates of the last export, in dim light too, and of four that do not learn.
    """
    env, replay, start = env_cls("train"), out / "replay", None
    behaviour: Callable[[int], Any] = NearestBlobRule if explores_with_rule else _Exploration
    for number, count in enumerate(episodes_per_round):
        model = QTOptModel(action_sizes=ACTION_SIZES, init_from_checkpoint_fn=start)
        specs = experiment.record_specs(model.preprocessor)
        rewards: list[bool] = []
        key = functools.partial(experiment.seed_of, seed, "train", number)
        episode = functools.partial(_transitions, env, behaviour, epsilon, noise, key, rewards)
        experiment.collect(replay, specs, count, episode, f"round{number}")
        if rewards:
            _log.info("Round %d: %.0f%% of new episodes succeeded", number, 100 * np.mean(rewards))
        folder = out / f"round{number}"
        records = [replay / f"round{past}-*.tfrecord" for past in range(number + 1)]
        predictor = experiment.learn(model, DefaultRecordInputGenerator(records), folder, seed)
        start = functools.partial(default_init_from_checkpoint_fn, checkpoint=folder / "model")
        policy = RegressionPolicy(predictor, pack_fn=_pack)
        behaviour = functools.partial(lambda ours, _: ours, policy)

    env, played = env_cls(subset), {}
    keys = [experiment.seed_of(seed, subset, trial) for trial in range(num_trials)]
    policies = {
        "success": behaviour,
        "success_random": _Random,
        "success_exploration": _Exploration,
        "success_nearest_blob": NearestBlobRule,
        "success_clearance_rule": ClearanceRule,
        "success_dim_light": lambda key: InDimLight(behaviour(key)),
    }
    for name, create in policies.items():
        filmed = keys[: 2 * trials.NUM_FILMED] if name == "success" else []
        played[name] = [trials.play(env, create(key), key, key in filmed) for key in keys]
    scenes = [_views(episode) for episode in played["success"] if episode.frames]
    trials.save_gif(out / "qtopt.gif", scenes)
    return {name: summarize(e.success for e in episodes) for name, episodes in played.items()}


def _pack(observation: dict[str, np.ndarray], *_: Any) -> dict[str, np.ndarray]:
    return {f"state/{key}": value for key, value in observation.items()}


def _transitions(
    env: GraspEnv,
    behaviour: Callable[[int], Any],
    epsilon: float,
    noise: float,
    key: Callable[..., int],
    rewards: list[bool],
    number: int,
) -> Iterator[dict[str, Any]]:
    policy = _Perturbed(behaviour(key(number, 1)), epsilon, noise, key(number, 2))
    episode = trials.play(env, policy, key(number))
    rewards.append(episode.success)
    for step in episode.steps:
        yield {
            **_pack(step.obs),
            **{f"next_state/{name}": value for name, value in step.next_obs.items()},
            "action/close_gripper": [1.0 if step.action[0] > 0 else -1.0],
            "action/vertical_rotation": step.action[1:2],
            "action/world_vector": step.action[2:],
            "reward": [step.reward],
            "done": [float(step.terminated)],
        }


def _views(episode: trials.Played) -> dict[str, trials.Played]:
    seen = [episode.steps[0].obs, *(step.next_obs for step in episode.steps)]
    scale = len(episode.frames[0]) // len(seen[0]["image"])
    wrist = [observation["image"].repeat(scale, 0).repeat(scale, 1) for observation in seen]
    return {"the policy's view": episode._replace(frames=wrist), "from the side": episode}
