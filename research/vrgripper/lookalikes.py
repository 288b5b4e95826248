"""The pushing task where colour is not enough, and no two episodes look the same."""

import dataclasses
from typing import Any

import gin
import numpy as np

from tensor2robot.research.simulation import PADDLE, RayCamera, Scene, Thing
from tensor2robot.research.simulation.looks import Look
from tensor2robot.research.simulation.things import draw_shape
from tensor2robot.research.simulation.tools import hand
from tensor2robot.research.vrgripper.environment import REACH, START, PushEnv

_FLAT = 'type="box" contype="0" conaffinity="0"'
_STRIP = f'<geom {_FLAT} size="0.7 0.15 0.0005" pos="0 0.3 0" rgba="{{}} {{}} {{}} 1"/>'


@gin.configurable
class LookalikePushEnv(PushEnv):
    """Of three objects, two share a colour and two a shape. Each episode has its own `Look`.

    Args:
      subset: Whose objects to use. "train" generates its shapes, and "validation" and "test" each
        have eight of the named ones. No two share a cell of a 5 × 5 × 5 grid of colours.
      same_color: Whether both distractors have the object's colour.
      image_size: The camera's height and width.
    """

    view = RayCamera(pitch=80, distance=0.95, field_of_view=39, size=160)

    def __init__(
        self, subset: str = "train", same_color: bool = False, image_size: int = 80
    ) -> None:
        super().__init__(subset, 3, image_size)
        self._subset, self._has_one_color = subset, same_color

    def _draw_shape(self, random: np.random.Generator, others: list[Thing]) -> Any:
        return draw_shape(self._subset, random, [thing.shape for thing in others])

    def _draw_things(self, count: int) -> list[Thing]:
        target, first, second = super()._draw_things(count)
        tinted = dataclasses.replace(first, colors=target.colors)
        if self._has_one_color:
            return [target, tinted, dataclasses.replace(second, colors=target.colors)]
        # Three corners of a table of two shapes and two colours. The task's may be any of them.
        corners = [tinted, dataclasses.replace(first, shape=target.shape), first]
        return [target, *(corners[n] for n in self.np_random.permutation(3)[:2])]

    def _scene_of(self, things: list[Thing], poses: np.ndarray, fixtures: str) -> Scene:
        self._look = Look(self.np_random, self.view, things)
        strip = _STRIP.format(*(1.06 * self._look.table_color))
        return Scene(*self._draw_tool(), things, poses, (0.9, 0.9), strip + fixtures)

    def _draw_tool(self) -> tuple[Any, list[float]]:
        return PADDLE, [self.np_random.uniform(-0.2, 0.2), START]

    def _picture(self) -> np.ndarray:
        return self._look.render(self.scene, self._camera.size)

    def render(self) -> Any:
        return self._look.render(self.scene, self.view.size)


@gin.configurable
class HandPushEnv(LookalikePushEnv):
    """The same tasks, done by a person: a hand and forearm, of any skin tone, with no sensor.

    The expert comes in from a corner, sways, pushes on a slant and keeps no steady pace. Its
    `gripper_pose` is always zero.
    """

    horizon = 24

    def _draw_tool(self) -> tuple[Any, list[float]]:
        random = self.np_random
        skin = np.array([0.95, 0.75, 0.62]) * random.uniform(0.3, 1) ** np.array([0.9, 1.1, 1.2])
        self._slant, self._phase = random.uniform(-0.3, 0.3), random.uniform(0, 2 * np.pi)
        return hand(skin, random.uniform(-25, 25)), [random.choice([-0.24, 0.24]), -0.24]

    def get_demonstration(self) -> np.ndarray:
        """Returns the person's next move."""
        place, beat = self.scene.joints, self._phase + 1.3 * self.num_steps
        way = REACH * super().get_demonstration() - place
        way *= min(1, (0.055 + 0.025 * np.sin(beat)) / (np.abs(way).max() + 1e-9))
        is_pushing = place[1] > self.scene.positions[self._choice(), 1] - 0.07
        way += [self._slant * way[1], 0] if is_pushing else [0, 0.02 * np.cos(beat)]
        return ((place + way) / REACH).astype(np.float32)

    def observe(self) -> dict[str, np.ndarray]:
        return super().observe() | {"gripper_pose": np.zeros(2, np.float32)}
