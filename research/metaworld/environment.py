"""Meta-World (Yu et al., 2019) with its scripted experts, as tasks for imitation."""

import contextlib
import pickle
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from PIL import Image, ImageDraw

from tensor2robot.errors import check_choice, import_extra
from tensor2robot.research.simulation.environment import box

_HAND, _GRIP, _OBJECT, _GOAL = slice(0, 3), slice(3, 4), slice(4, 7), slice(-3, None)
_SECOND = slice(11, 14)
CENTRE = np.array([0.0, 0.7, 0.1])
_GAP = 0.15  # Meta-World never starts an object nearer its goal.


def benchmark() -> Any:
    """The `metaworld` package."""
    return import_extra("metaworld", "metaworld", "This experiment")


class MetaWorldEnv(gymnasium.Env):
    """One kind of task, from state. An episode ends at its first success.

    The observation `gripper_pose` holds the hand, its opening, the object, and the way from hand to
    object; and, if the goal is visible, the goal and the ways to it from both. Lengths are in
    decimetres.

    Args:
      kind: Such as "push-v3".
      goals: The `metaworld.Task`s of "reach-v3", "push-v3" or "pick-place-v3". `reset_task` picks a
        goal from them, which is hidden, and each episode draws a new object position. None: each
        episode draws a whole layout, and the goal is visible.
      horizon: The most steps in an episode.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, kind: str, goals: list[Any] | None = None, horizon: int = 200) -> None:
        kinds = benchmark().ALL_V3_ENVIRONMENTS
        self._env = kinds[check_choice("MetaWorldEnv.kind", kind, kinds)]()
        experts = import_extra("metaworld.policies", "metaworld", "This experiment").ENV_POLICY_MAP
        self._expert, self._horizon = experts[kind](), horizon
        # These are Meta-World's own pickles, made in this process.
        self._goals = [pickle.loads(task.data)["rand_vec"][3:] for task in goals or ()]
        self._goal = self._goals[0] if goals else None
        pose = box(10 if goals else 19, np.inf)
        self.observation_space = gymnasium.spaces.Dict(gripper_pose=pose)
        self.action_space = box(4)
        # Its public way to a layout is a fixed task, which cannot keep a goal and move the object.
        self._env._set_task_called, self._env._partially_observable = True, False
        self._env.seeded_rand_vec, self._env._freeze_rand_vec = True, bool(goals)
        del self._env.sawyer_observation_space  # The cached one clips the goal to zero.

    def reset_task(self, seed: int | None = None) -> None:
        """Picks one of the goals, by `seed`."""
        if self._goals:
            self._goal = self._goals[np.random.default_rng(seed).integers(len(self._goals))]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        super().reset(seed=seed)
        self._env.np_random = self.np_random
        if self._goal is not None:
            limits, place = self._env._random_reset_space, self._goal
            while np.linalg.norm(place[:2] - self._goal[:2]) < _GAP:
                place = self.np_random.uniform(limits.low[:3], limits.high[:3])
            self._env._last_rand_vec = np.r_[place, self._goal]
        self._state, self._steps = self._env.reset()[0], 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[dict[str, np.ndarray], float, bool, bool, dict[str, Any]]:
        self._state, _, _, _, info = self._env.step(np.clip(action, -1, 1))
        self._steps += 1
        success = bool(info["success"])
        is_late = not success and self._steps >= self._horizon
        return self._observe(), float(success), success, is_late, {"success": success}

    def get_demonstration(self) -> np.ndarray:
        """Returns the scripted expert's action. The expert always sees the goal."""
        with _quietly():
            return np.clip(self._expert.get_action(self._state.copy()), -1, 1).astype(np.float32)

    def _observe(self) -> dict[str, np.ndarray]:
        hand, thing, goal = (10 * (self._state[part] - CENTRE) for part in (_HAND, _OBJECT, _GOAL))
        parts = [hand, self._state[_GRIP], thing, thing - hand]
        parts += [] if self._goals else [goal, goal - hand, goal - thing]
        return {"gripper_pose": np.concatenate(parts).astype(np.float32)}

    def render(self) -> Any:
        """A diagram that needs no GL: a ring for the goal, red and blue objects, a white hand."""
        image = Image.new("RGB", (180, 180), (40, 44, 52))
        draw = ImageDraw.Draw(image)
        second = [(_SECOND, 6, "royalblue")] if self._state[_SECOND].any() else []
        marks = [(_GOAL, 11, None), *second, (_OBJECT, 6, "red"), (_HAND, 4, "white")]
        for part, radius, fill in marks:
            x, y, z = self._state[part]
            u, floor = 90 + 170 * x, 170 - 200 * (y - 0.45)
            v = floor - 200 * z
            draw.line([u, floor, u, v], "gray")
            draw.ellipse([u - radius, v - radius, u + radius, v + radius], fill, fill or "lime")
        return np.asarray(image)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Constant.s. may be too high")  # We clip, as it asks.
        yield
