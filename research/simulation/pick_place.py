"""Put a block on a mat, seen from the wrist."""

from typing import Any

import gymnasium
import numpy as np

from tensor2robot.research.simulation import scene
from tensor2robot.research.simulation.camera import RayCamera
from tensor2robot.research.simulation.environment import Observation, TabletopEnv, box
from tensor2robot.research.simulation.things import COLORS, Thing

_STEP, _SECONDS = 0.02, 0.1  # The longest move in one step, in metres, and how long a step takes.
_MAT, _CARRY_HEIGHT = 0.035, 0.07
_SIDE = 64
_MAT_GEOM = """<geom type="cylinder" size="{} 0.001" pos="{} {} 0" rgba="{} {} {} 1"
                     contype="0" conaffinity="0"/>"""


class PickPlaceEnv(TabletopEnv):
    """The block and the mat are somewhere else in each episode.

    An action is a move of the hand, from −1 to 1, and a grip that closes above 0. It succeeds when
    the block stands on the mat and the hand has let go.

    Args:
      colors: Of the block, the mat and a third thing, which lies aside.
    """

    view = RayCamera(pitch=40, distance=0.5, size=160)
    horizon = 80

    def __init__(self, colors: tuple[str, ...] = ("red", "green", "blue")) -> None:
        self._colors = [COLORS[name] for name in colors]
        wrist = gymnasium.spaces.Box(0, 255, (_SIDE, _SIDE, 3), np.uint8)
        self.observation_space = gymnasium.spaces.Dict(wrist=wrist, hand=box(4))
        self.action_space = box(4)

    def create_scene(self, options: dict[str, Any]) -> scene.Scene:
        usual = np.array([[-0.08, 0], [0.08, 0], [0, 0.17]])
        block, self._mat, other = usual + self.np_random.uniform(-0.05, 0.05, (3, 2))
        things = [Thing("block", (self._colors[0],), 0.03), Thing("disc", (self._colors[2],), 0.03)]
        mat = _MAT_GEOM.format(_MAT, *self._mat, *self._colors[1])
        start = [0, 0, _CARRY_HEIGHT, 0, scene.OPEN, scene.OPEN]
        return scene.Scene(scene.GRIPPER, start, things, [[*block, 0], [*other, 0]], fixtures=mat)

    def observe(self) -> Observation:
        joints = self.scene.joints
        camera = RayCamera(
            pitch=90, distance=0.25, field_of_view=60, size=_SIDE, target=tuple(joints[:3])
        )
        return {"wrist": self.scene.render(camera), "hand": joints[[0, 1, 2, 4]].astype(np.float32)}

    def act(self, action: np.ndarray) -> bool | None:
        target = self.scene.joints[:3] + _STEP * action[:3]
        opening = 0 if action[3] > 0 else scene.OPEN
        self.scene.move([*target[:2], max(target[2], scene.FLOOR), 0, opening, opening], _SECONDS)
        block = self.scene.positions[0]
        is_on_mat = np.linalg.norm(block[:2] - self._mat) < _MAT and block[2] < 0.005
        return True if is_on_mat and self.scene.joints[4] > 0.03 else None

    def get_demonstration(self) -> np.ndarray:
        """The expert's action. It knows where everything is."""
        joints, block = self.scene.joints, self.scene.positions[0]
        hand, is_closed = joints[:3], joints[4] < 0.022
        is_around = np.linalg.norm(block[:2] - hand[:2]) < 0.015 and hand[2] - block[2] < 0.015
        is_over_mat = np.linalg.norm(block[:2] - self._mat) < 0.015
        if is_around and is_closed and not is_over_mat:
            goal, grip = np.r_[self._mat + hand[:2] - block[:2], 0.03], 1
        elif is_around and is_over_mat:
            goal, grip = np.r_[hand[:2], scene.FLOOR], 1 if block[2] > 0.004 else -1
        elif is_around:
            goal, grip = np.r_[block[:2], scene.FLOOR], 1
        else:
            is_above = np.linalg.norm(block[:2] - hand[:2]) < 0.015
            goal, grip = np.r_[block[:2], scene.FLOOR if is_above else 0.05], -1
        return np.r_[np.clip(0.5 * (goal - hand) / _STEP, -1, 1), grip].astype(np.float32)
