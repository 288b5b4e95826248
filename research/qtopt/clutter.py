"""Grasping where the nearest object is often the wrong one."""

import dataclasses
from typing import Any

import gin
import numpy as np

from tensor2robot.research.qtopt.environment import GraspEnv
from tensor2robot.research.simulation.things import draw_shape, scatter


@gin.configurable
class ClutterGraspEnv(GraspEnv):
    """Five objects lie close together, and two of them are wider than the gripper opens.

    A finger that comes down on an object stays there, so a grasp needs room for both.

    Args:
      subset: Whose shapes to use. "train" generates its own, and "validation" and "test" each have
        eight of the named ones.
      image_size: The wrist camera's height and width.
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
