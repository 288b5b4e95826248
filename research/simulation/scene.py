"""One episode's world."""

from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from tensor2robot.research.simulation.camera import RayCamera
from tensor2robot.research.simulation.tabletop import tabletop
from tensor2robot.research.simulation.things import Thing
from tensor2robot.research.simulation.tools import Tool


class Scene:
    """A tool and some things on the table. Only contacts move the things.

    Args:
      tool: `PADDLE` or `GRIPPER`.
      joints: Where the tool starts.
      things: The objects.
      poses: Each one's (x, y, yaw).
      half_size: Of the table.
      fixtures: More MJCF, such as a mat.
    """

    def __init__(
        self,
        tool: Tool,
        joints: Sequence[float],
        things: Sequence[Thing],
        poses: Any,
        half_size: tuple[float, float] = (0.32, 0.32),
        fixtures: str = "",
    ) -> None:
        names = [f"thing{number}" for number in range(len(things))]
        bodies = [t.mjcf(name, *pose) for t, name, pose in zip(things, names, poses, strict=True)]
        self.model = tabletop(tool.body + "".join(bodies) + fixtures, half_size, tool.actuators)
        self.data = mujoco.MjData(self.model)
        self._bodies = np.array([self.model.body(name).id for name in names], int)
        self.place(joints)

    @property
    def joints(self) -> np.ndarray:
        """Where the tool is."""
        return self.data.qpos[: self.model.nu].copy()

    @property
    def positions(self) -> np.ndarray:
        """The [things, 3] centres of the things' undersides."""
        return self.data.xpos[self._bodies]

    @property
    def yaws(self) -> np.ndarray:
        """How far each thing has turned around the vertical, in radians."""
        rotations = self.data.xmat[self._bodies]
        return np.arctan2(rotations[:, 3], rotations[:, 0])

    @property
    def lifted(self) -> int | None:
        """The thing that is highest, if it is well clear of the table."""
        highest = int(self.positions[:, 2].argmax())
        return highest if self.positions[highest, 2] > 0.07 else None

    def move(self, setpoints: Any, seconds: float) -> None:
        """Drives the tool's joints towards `setpoints` for `seconds`."""
        self.data.ctrl[:] = setpoints
        mujoco.mj_step(self.model, self.data, round(seconds / self.model.opt.timestep))
        mujoco.mj_kinematics(self.model, self.data)

    def place(self, joints: Sequence[float]) -> None:
        """Sets the tool's `joints` at once, touching nothing on the way."""
        self.data.qpos[: self.model.nu] = self.data.ctrl[:] = joints
        self.data.qvel[: self.model.nu] = 0
        mujoco.mj_kinematics(self.model, self.data)

    def put_away(self, thing: int) -> None:
        """Takes the thing numbered `thing` off the table, to where no camera looks."""
        self.carry(thing, 50 + thing, 0)

    def carry(self, thing: int, x: float, y: float) -> None:
        """Sets the thing numbered `thing` down at `x`, `y`, touching nothing on the way."""
        joint = self.data.joint(self.model.body_jntadr[self._bodies[thing]])
        joint.qpos[:], joint.qvel[:] = (x, y, 0, 1, 0, 0, 0), 0
        mujoco.mj_kinematics(self.model, self.data)

    def render(self, camera: RayCamera) -> np.ndarray:
        """Returns what `camera` sees."""
        return camera.render(self.model, self.data)

    def segment(self, camera: RayCamera) -> np.ndarray:
        """Returns which thing each pixel of `camera` shows, or −1."""
        owners = np.full(self.model.nbody, -1)
        owners[self._bodies] = range(len(self._bodies))
        return np.append(owners[self.model.geom_bodyid], -1)[camera.segment(self.model, self.data)]
