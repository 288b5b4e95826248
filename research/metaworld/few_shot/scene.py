"""The task types, what a policy sees of them, and the expert's demonstrations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from tensor2robot.errors import DataError, check_choice
from tensor2robot.meta_learning.experiments import runs, trials
from tensor2robot.research.metaworld.environment import CENTRE, MetaWorldEnv, benchmark
from tensor2robot.research.simulation.environment import box
from tensor2robot.specs import EpisodeWindow

TEST_TYPES = ("box-close", "disassemble", "hand-insert", "pick-place-wall", "stick-pull")
# Like the test types, each of these has an object to grasp and carry.
VALIDATION_TYPES = ("assembly", "bin-picking", "push-wall", "shelf-place", "stick-push")
HORIZON = 500  # The benchmark's own limit.
NOISE = 0.2
WINDOW = EpisodeWindow(chunk=8)
STATE_SIZE = 34

_POINTS = [slice(0, 3), slice(4, 7), slice(11, 14), slice(36, 39)]
_ATTEMPTS = 20


def list_task_types() -> list[str]:
    """The benchmark's 50 task types. A type's place among them keys its seeds."""
    return sorted(name.removesuffix("-v3") for name in benchmark().ALL_V3_ENVIRONMENTS)


def split_task_types(subset: str, chosen: Sequence[str] | None) -> tuple[list[str], Sequence[str]]:
    """The types that train (`chosen`, or all that may), and those that `subset` holds out."""
    subsets = {"test": TEST_TYPES, "validation": VALIDATION_TYPES}
    new = subsets[check_choice("subset", subset, subsets)]
    allowed = [task_type for task_type in list_task_types() if task_type not in (*new, *TEST_TYPES)]
    return [
        check_choice("training_types", task_type, allowed) for task_type in chosen or allowed
    ], new


def encode_state(points: np.ndarray, grip: np.ndarray, has_second: bool) -> np.ndarray:
    """What every policy sees: the points, and the ways between them.

    `points` are the [..., 4, 3] hand, object, second object and goal, in metres from the table's
    centre. The ways come twice: squashed, they keep the last centimetres of an approach apart.
    """
    hand, thing, second, goal = np.moveaxis(10 * points, -2, 0)
    ways = np.concatenate([thing - hand, goal - hand, goal - thing], -1)
    places = np.concatenate([hand, thing, has_second * second, goal], -1) / 2
    parts = [places, 4 * (grip - 0.6), ways, has_second * (second - hand), np.tanh(3 * ways)]
    return np.concatenate(parts, -1).astype(np.float32)


def decode_state(state: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """The inverse of `encode_state`, for the [samples, size] states of one type."""
    points = state[:, :12].reshape(-1, 4, 3) / 5
    return points, state[:, 12:13] / 4 + 0.6, bool(points[:, 2].any())


class FewShotEnv(MetaWorldEnv):
    """One task type, with a new layout for each episode. It observes `state`."""

    def __init__(self, task_type: str, horizon: int = HORIZON) -> None:
        super().__init__(f"{task_type}-v3", horizon=horizon)
        self.observation_space = gymnasium.spaces.Dict(state=box(STATE_SIZE, np.inf))
        # Orientations cost up to half of a step, and no policy, expert or success test reads them.
        blank = np.zeros_like(self._env._get_quat_objects())
        self._env._get_quat_objects = lambda: blank
        self._env.touching_object = self._is_gripped

    def _is_gripped(self, geom: int) -> bool:
        """The benchmark's test of a grasp, without its slow walk over every contact."""
        data = self._env.data
        pairs, addresses = data.contact.geom, data.contact.efc_address
        touches = (pairs == geom).any(1)
        return all(
            data.efc_force[addresses[touches & (pairs == data.geom(pad).id).any(1)]].sum() > 0
            for pad in ("leftpad_geom", "rightpad_geom")
        )

    def _observe(self) -> dict[str, np.ndarray]:
        points = np.stack([self._state[part] for part in _POINTS])
        return {"state": encode_state(points - CENTRE, self._state[3:4], bool(points[2].any()))}


class Episode(NamedTuple):
    """A demonstration.

    Attributes:
      states: One for each step.
      actions: The chunk that starts at each step, as it was played: with the noise.
      intended: That chunk as the expert meant it. Only training types may use these.
    """

    states: np.ndarray
    actions: np.ndarray
    intended: np.ndarray


def demonstrate(env: FewShotEnv, seed: int, noise: float = NOISE) -> tuple[Episode, bool]:
    """Plays the expert with noise on its actions, and says whether it succeeded."""
    played = trials.play(env, trials.NoisyExpert(env, noise, seed), seed)
    actions = {
        "actions": np.clip([step.action for step in played.steps], -1, 1),
        "intended": np.array([step.debug["label"] for step in played.steps]),
    }
    chunks = WINDOW.window_labels(actions)
    states = np.array([step.obs["state"] for step in played.steps])
    return Episode(states, *(chunks[key].astype(np.float32) for key in actions)), played.success


def demonstrate_until_success(env: FewShotEnv, seed: int, subset: str, *key: int) -> Episode:
    """The first successful demonstration among the layouts that the key gives."""
    for attempt in range(_ATTEMPTS):
        episode, success = demonstrate(env, runs.derive_seed(seed, subset, *key, attempt))
        if success:
            return episode
    raise DataError(f"The expert of {env} failed {_ATTEMPTS} times in a row. Raise its horizon.")


def join_episodes(episodes: list[Episode]) -> Episode:
    return Episode(*map(np.concatenate, zip(*episodes, strict=True)))


def to_samples(episodes: list[Episode]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The features and labels that a learner adapts on."""
    whole = join_episodes(episodes)
    return {"state": whole.states}, {"action": whole.actions}
