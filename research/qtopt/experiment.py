"""Collect and train in turn, over a replay of records, and then grasp unseen objects."""

import abc
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot.checkpoints import default_init_from_checkpoint_fn
from tensor2robot.data import DefaultRecordInputGenerator
from tensor2robot.meta_learning.experiments import runs, trials
from tensor2robot.policies import RegressionPolicy
from tensor2robot.research.qtopt.environment import ACTION_SIZES, STRIDE, TURN, GraspEnv, half_view
from tensor2robot.research.qtopt.model import QTOptModel
from tensor2robot.research.qtopt.networks import glimpses, occupancy
from tensor2robot.research.shifts import InDimLight
from tensor2robot.research.simulation.scene import OPEN
from tensor2robot.rollouts import summarize

_CLEAR = 0.045  # The least height at which the fingers pass over objects.
_occupancy = tf.function(lambda image: occupancy(tf.cast(image[None], tf.float32) / 255))


class _Baseline(abc.ABC):
    def __init__(self, seed: int | None = None) -> None:
        self._left, self._looks = np.zeros(3), 2

    @abc.abstractmethod
    def _plan(self, occupied: tf.Tensor, height: float) -> np.ndarray:
        """The turn, and the way to the right and ahead, for a [1, H, W] occupancy."""

    def sample_action(self, observation: Any, explore_prob: Any = None) -> tuple[Any, Any]:
        height = STRIDE * float(observation["height_to_bottom"][0])
        if self._looks and np.abs(self._left).max() < 1e-3:
            self._left = self._plan(_occupancy(observation["image"]), height)
            self._looks -= 1
        is_there = not self._looks and np.abs(self._left).max() < 1e-3
        is_there |= observation["time"][0] > 0.8
        units = np.array([TURN, STRIDE, STRIDE])
        move = np.clip(self._left, -units, units)
        (turn, x, y), cos, sin = self._left - move, np.cos(move[0]), np.sin(move[0])
        self._left = np.array([turn, cos * x + sin * y, cos * y - sin * x])
        rise = -1 if is_there else max(-1, (_CLEAR - height) / STRIDE)
        return np.array([1 if is_there and height < 0.053 else -1, *move / units, rise]), None


class NearestBlobBaseline(_Baseline):
    """Closes across the middle of the nearest blob."""

    def _plan(self, occupied: tf.Tensor, height: float) -> np.ndarray:
        size = occupied.shape[1]
        pixels = np.argwhere(occupied[0].numpy() > 0.5)
        if not len(pixels):
            return np.zeros(3)
        places = (pixels + 0.5 - size / 2) @ [-1j, 1] * 2 * half_view(height) / size
        middle = 0j
        for reach in (np.abs(places).min() + 0.01, *[0.045] * 6):
            blob = places[np.abs(places - middle) < reach]
            middle = blob.mean()
        return np.array([np.angle(np.square(blob - middle).sum()) / 2, middle.real, middle.imag])


class ClearanceBaseline(_Baseline):
    """Tries every place and turn for an object between the fingers, and free table under them."""

    def _plan(self, occupied: tf.Tensor, height: float) -> np.ndarray:
        moves, points, weights = _list_candidates()
        seen = glimpses(occupied, np.full((1, 1), height, np.float32), moves[None], points)[
            0
        ].numpy()
        return moves[np.argmax(seen @ weights - 0.5 * np.hypot(*moves[:, 1:].T))]


@functools.cache
def _list_candidates() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The moves to try, the points around the gripper, and what an object at each is worth."""
    ways = np.linspace(-0.12, 0.12, 25)
    moves = np.stack(np.meshgrid(np.radians(np.arange(-90, 90, 22.5)), ways, ways), -1)
    between = [(x, y) for x in np.linspace(-0.024, 0.024, 5) for y in np.linspace(-0.015, 0.015, 5)]
    reaches = OPEN + np.array([-0.004, 0.004, 0.012])
    under = [(x, y) for x in (-0.012, 0, 0.012) for y in (*reaches, *-reaches)]
    weights = np.r_[np.full(len(between), 1 / len(between)), np.full(len(under), -4 / len(under))]
    return moves.reshape(-1, 3).astype(np.float32), np.array(between + under, np.float32), weights


_log = logging.getLogger(__name__)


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
) -> runs.Metrics:
    """Collects and trains in rounds, and then grasps the shapes of `subset`.

    Each round adds episodes to the replay, and trains on all of it from the last round's weights.
    The first round's episodes are the exploration script's, and the others the latest export's.

    Args:
      episodes_per_round: One number for each round.
      epsilon: The share of random actions while collecting.
      noise: The deviation of what is added to the others.
      num_trials: For each policy.
      env_cls: `GraspEnv` or `ClutterGraspEnv`.
      explores_with_rule: Whether the first round's script goes for the nearest blob, or is blind.

    Returns:
      The success rates of the last export, in dim light too, and of four that do not learn.
    """
    env, replay, start = env_cls("train"), out / "replay", None
    behaviour: Callable[[int], Any] = NearestBlobBaseline if explores_with_rule else _Exploration
    for number, count in enumerate(episodes_per_round):
        model = QTOptModel(action_sizes=ACTION_SIZES, init_from_checkpoint_fn=start)
        specs = runs.get_record_specs(model.preprocessor)
        rewards: list[bool] = []
        key = functools.partial(runs.derive_seed, seed, "train", number)
        episode = functools.partial(_transitions, env, behaviour, epsilon, noise, key, rewards)
        runs.collect(replay, specs, count, episode, f"round{number}")
        if rewards:
            _log.info("Round %d: %.0f%% of new episodes succeeded", number, 100 * np.mean(rewards))
        folder = out / f"round{number}"
        records = [replay / f"round{past}-*.tfrecord" for past in range(number + 1)]
        predictor = runs.learn(model, DefaultRecordInputGenerator(records), folder, seed)
        start = functools.partial(default_init_from_checkpoint_fn, checkpoint=folder / "model")
        policy = RegressionPolicy(predictor, pack_fn=_pack)
        behaviour = functools.partial(lambda ours, _: ours, policy)

    env, played = env_cls(subset), {}
    keys = [runs.derive_seed(seed, subset, trial) for trial in range(num_trials)]
    policies = {
        "success": behaviour,
        "success_random": _Random,
        "success_exploration": _Exploration,
        "success_nearest_blob": NearestBlobBaseline,
        "success_clearance_rule": ClearanceBaseline,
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


def _views(episode: trials.Rollout) -> dict[str, trials.Rollout]:
    seen = [episode.steps[0].obs, *(step.next_obs for step in episode.steps)]
    scale = len(episode.frames[0]) // len(seen[0]["image"])
    wrist = [observation["image"].repeat(scale, 0).repeat(scale, 1) for observation in seen]
    return {"the policy's view": episode._replace(frames=wrist), "from the side": episode}
