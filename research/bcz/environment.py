"""Do what the instruction says, with the object that it names."""

import itertools
from typing import Any, NamedTuple

import gin
import gymnasium
import numpy as np

from tensor2robot.errors import check_choice
from tensor2robot.research.simulation import GRIPPER, RayCamera, Scene, Thing
from tensor2robot.research.simulation.environment import TabletopEnv, observation_space
from tensor2robot.research.simulation.scene import FLOOR, OPEN
from tensor2robot.research.simulation.things import COLORS, list_shapes, scatter

SKILLS = {
    "lift": ("pick up the {} {}", "lift the {} {}", "raise the {} {} into the air"),
    "left": ("move the {} {} to the left", "put the {} {} on the left", "take the {} {} left"),
    "right": ("move the {} {} to the right", "put the {} {} on the right", "take the {} {} right"),
    "mat": ("put the {} {} on the mat", "place the {} {} on the mat", "carry the {} {} to the mat"),
}
_NOUNS = ("object", "thing", "one", "toy")
_EDGE, _CARRY, _HIGH, _STRIDE = 0.15, 0.05, 0.12, 0.05
_MAT = (
    '<geom type="box" size="0.12 0.04 0.0005" pos="0 0.19 0" rgba="0.4 0.4 0.4 1" contype="0" '
    'conaffinity="0"/>'
)


class Task(NamedTuple):
    """A key of `SKILLS`, and the colour of the object to use it on."""

    skill: str
    color: str

    def sentences(self) -> list[str]:
        """Some plain ways in which to ask for it."""
        return [form.format(self.color, n) for form in SKILLS[self.skill] for n in _NOUNS]


def list_tasks(subset: str) -> list[Task]:
    """Of 24 tasks, "validation" and "test" each have one of every skill, and "train" the rest."""
    pairs = itertools.product(enumerate(SKILLS), enumerate(COLORS))
    owner = {0: "test", 3: "validation"}
    check_choice("subset", subset, ("train", *owner.values()))
    return [Task(s, c) for (i, s), (j, c) in pairs if owner.get((j - i) % 6, "train") == subset]


@gin.configurable
class InstructionEnv(TabletopEnv):
    """Three objects of different colours, a mat, and a gripper that has 20 steps to do a `task`.

    An action is (x, y, z, close): where the fingertips should go, in metres, and whether to close.
    A step goes at most 5 cm on each axis. The episode ends when any object is high in the air, or
    lies released at the left, at the right or on the mat; it succeeds if that is the task. An
    observation does not tell the task.

    Args:
      subset: Whose shapes and, for `reset_task`, tasks to use: "train", "validation" or "test".
    """

    view = RayCamera(pitch=80, distance=1.0, field_of_view=24, size=160, target=(0, 0.02, 0))
    horizon = 20

    def __init__(self, subset: str = "train", image_size: int = 49) -> None:
        self.observation_space = observation_space(image_size, xyz=3, sensed_close=1)
        low, high = np.array([[-0.22, -0.22, FLOOR, 0], [0.22, 0.22, _HIGH, 1]], np.float32)
        self.action_space = gymnasium.spaces.Box(low, high)
        self._camera, self._shapes = self.resized_view(image_size), list_shapes(subset)
        self._tasks = list_tasks(subset)
        self.task = self._tasks[0]
        self.colors: list[str] = []

    def reset_task(self, seed: int | None = None) -> None:
        """Draws `task` from `seed`. It may also be set."""
        self.task = self._tasks[np.random.default_rng(seed).integers(len(self._tasks))]

    def get_demonstration(self) -> np.ndarray:
        """Returns the scripted expert's action."""
        hand, thing = self.scene.joints[:3], self.scene.positions[0]
        miss = np.abs(thing - hand)[:2].max()
        if self._closure() > 0.15 and miss < 0.03 and hand[2] - thing[2] < 0.025:
            goal = {"left": (-0.19, hand[1]), "right": (0.19, hand[1]), "mat": (0, 0.19)}
            if self.task.skill == "lift":
                return self._towards([*hand[:2], _HIGH], True)
            place = goal[self.task.skill]
            has_arrived = np.abs(place - hand[:2]).max() < 0.025
            return self._towards(
                [*(place if hand[2] > 0.03 else hand[:2]), _CARRY], not has_arrived
            )
        is_low = hand[2] < 0.02
        height = np.interp(miss, [0.025, 0.045] if is_low else [0.015, 0.035], [FLOOR, _CARRY])
        x, y, _ = hand if is_low and miss > 0.045 else thing
        return self._towards([x, y, height], is_low and miss < 0.025)

    def _towards(self, place: list[float], close: bool) -> np.ndarray:
        hand = self.scene.joints[:3]
        return np.array([*(hand + np.clip(place - hand, -_STRIDE, _STRIDE)), close], np.float32)

    def _closure(self) -> float:
        return 1 - self.scene.joints[4:].mean() / OPEN

    def create_scene(self, options: dict[str, Any]) -> Scene:
        random = self.np_random
        others = [color for color in COLORS if color != self.task.color]
        self.colors = [self.task.color, *random.choice(others, 2, replace=False).tolist()]
        things = [
            Thing(str(random.choice(self._shapes)), (COLORS[color],), random.uniform(0.024, 0.028))
            for color in self.colors
        ]
        start = [*random.uniform(-0.1, 0.1, 2), 0.07, 0, OPEN, OPEN]
        poses = scatter(random, 3, (0.1, 0.1), 0.09)
        return Scene(GRIPPER, start, things, poses, (0.5, 0.5), _MAT)

    def observe(self) -> dict[str, np.ndarray]:
        return {
            "image": self.scene.render(self._camera),
            "xyz": self.scene.joints[:3].astype(np.float32),
            "sensed_close": np.array([self._closure()], np.float32),
        }

    def act(self, action: np.ndarray) -> bool | None:
        opening = 0 if action[3] > 0.5 else OPEN
        self.scene.move([*self._towards(list(action[:3]), False)[:3], 0, opening, opening], 0.2)
        done = [self._skill_done(*position) for position in self.scene.positions]
        return done == [self.task.skill, None, None] if any(done) else None

    def _skill_done(self, x: float, y: float, z: float) -> str | None:
        if z > 0.09:
            return "lift"
        if z > 0.025 or self._closure() > 0.15:
            return None
        if abs(x) > _EDGE:
            return "left" if x < 0 else "right"
        return "mat" if y > _EDGE and abs(x) < 0.12 else None
