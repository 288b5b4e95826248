"""Grasp any object, seen from the wrist."""

import dataclasses
import math
from typing import Any

import gin
import numpy as np

from tensor2robot.research.simulation import GRIPPER, RayCamera, Scene, Thing
from tensor2robot.research.simulation.environment import TabletopEnv, box, observation_space
from tensor2robot.research.simulation.scene import FLOOR, OPEN, close_and_lift
from tensor2robot.research.simulation.things import COLORS, HEIGHT, draw_shape, list_shapes, scatter

# An action's parts, in the order in which `QTOptModel` joins them.
ACTION_SIZES = {"close_gripper": 1, "vertical_rotation": 1, "world_vector": 3}
_TOP, _REACH = 0.1, 0.2
STRIDE, TURN = 0.05, np.pi / 4
_ABOVE, _FIELD = 0.1, 80  # The camera's height over the fingertips, and its degrees of view.


def half_view(height: Any) -> Any:
    """How far to each side the camera sees objects' tops, with the fingertips at `height`."""
    return (height + _ABOVE - HEIGHT) * math.tan(math.radians(_FIELD / 2))


@gin.configurable
class GraspEnv(TabletopEnv):
    """A parallel gripper starts 10 cm above some objects, and has 6 steps to lift one.

    An action is (close, turn, x, y, z), each from −1 to 1: up to 45° and 5 cm in the camera's
    frame. If `close` is positive, the gripper then closes and lifts, and the episode ends. The only
    reward is 1, for an object that is still in the air after that. The policy sees the time, so
    running out of it is a failure that terminates the episode, and no truncation.

    Args:
      subset: Whose shapes to use: "train", "validation" or "test". Sizes and colours are random.
      num_objects: On the table.
    """

    view = RayCamera(pitch=35, distance=0.55, size=128, target=(0, 0, 0.05))
    horizon = 6

    def __init__(self, subset: str = "train", num_objects: int = 2, image_size: int = 32) -> None:
        self.observation_space = observation_space(image_size, height_to_bottom=1, time=1)
        self.action_space = box(5)
        self._shapes, self._count, self._size = list_shapes(subset), num_objects, image_size

    def create_scene(self, options: dict[str, Any]) -> Scene:
        random, palette = self.np_random, np.array(list(COLORS.values()))

        def thing(number: int) -> Thing:
            colors = np.clip(random.choice(palette, 2) + random.uniform(-0.2, 0.2, (2, 3)), 0, 1)
            shape, size = self._draw_form(number)
            return Thing(shape, tuple(map(tuple, colors)), size)

        things = [thing(number) for number in range(self._count)]
        poses = self._draw_poses()
        start = [*random.uniform(-0.03, 0.03, 2), _TOP, random.uniform(-np.pi, np.pi), OPEN, OPEN]
        return Scene(GRIPPER, start, things, poses, (0.5, 0.5))

    def _draw_form(self, number: int) -> tuple[Any, float]:
        return str(self.np_random.choice(self._shapes)), self.np_random.uniform(0.034, 0.042)

    def _draw_poses(self) -> np.ndarray:
        return scatter(self.np_random, self._count, [0.07 * self._count**0.5] * 2, 0.1)

    def observe(self) -> dict[str, np.ndarray]:
        x, y, z, yaw, *_ = self.scene.joints
        camera = RayCamera(np.degrees(yaw), 90, _ABOVE, _FIELD, self._size, (x, y, z))
        return {
            "image": self.scene.render(camera),
            "height_to_bottom": np.array([z / STRIDE], np.float32),
            "time": np.array([self.num_steps / self.horizon], np.float32),
        }

    def act(self, action: np.ndarray) -> bool | None:
        close, turn, right, ahead, up = action
        *place, yaw, _, _ = self.scene.joints
        cos, sin = np.cos(yaw), np.sin(yaw)
        step = np.array([cos * right - sin * ahead, sin * right + cos * ahead, up])
        place = np.clip(place + STRIDE * step, [-_REACH, -_REACH, FLOOR], [_REACH, _REACH, _TOP])
        self.scene.move([*place, yaw + TURN * turn, OPEN, OPEN], 0.25)
        if close <= 0:
            return False if self.num_steps + 1 == self.horizon else None
        close_and_lift(self.scene)
        return self.scene.lifted is not None


@gin.configurable
class ClutterGraspEnv(GraspEnv):
    """Five objects lie close together, and two of them are wider than the gripper opens.

    A finger that comes down on an object stays there, so a grasp needs room for both. The `subset`
    "train" generates its shapes, and "validation" and "test" each have eight of the named ones.
    """

    view = dataclasses.replace(GraspEnv.view, size=144)  # Three times the wrist's, for GIFs.

    def __init__(self, subset: str = "train", image_size: int = 48) -> None:
        super().__init__(subset, 5, image_size)
        self._subset = subset

    def _draw_form(self, number: int) -> tuple[Any, float]:
        random = self.np_random
        if number < 2:
            return str(random.choice(["disc", "block"])), random.uniform(0.068, 0.075)
        return draw_shape(self._subset, random), random.uniform(0.034, 0.042)

    def _draw_poses(self) -> np.ndarray:
        radii = np.array([0.056, 0.056, 0.038, 0.038, 0.038])
        return scatter(self.np_random, 5, (0.1, 0.1), radii[:, None] + radii)
