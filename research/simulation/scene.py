"""One episode's world: a table at z = 0, a tool on position servos, and some things."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np

from tensor2robot.research.simulation.camera import RayCamera
from tensor2robot.research.simulation.things import Thing

TABLE_COLOR = (0.62, 0.5, 0.4)

# Things rest on an unseen plane, whose contacts are cheaper and steadier than a box's.
_SCENE = """
<mujoco>
  <option timestep="0.01" integrator="implicitfast"/>
  <size memory="1M"/>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1" pos="0 0 -0.6" rgba="0.2 0.22 0.26 1"
          contype="0" conaffinity="0"/>
    <geom name="table" type="box" size="{x} {y} 0.02" pos="0 0 -0.02" rgba="{r} {g} {b} 1"
          contype="0" conaffinity="0"/>
    <geom type="plane" size="0 0 1" rgba="0 0 0 0" friction="0.5" priority="1"/>
    {bodies}
  </worldbody>
  <actuator>{actuators}</actuator>
</mujoco>
"""


def create_tabletop(
    bodies: str, half_size: tuple[float, float], actuators: str = ""
) -> mujoco.MjModel:
    """Compiles the MJCF of what is on a table of `half_size`, half its width and depth."""
    (x, y), (r, g, b) = half_size, TABLE_COLOR
    text = _SCENE.format(x=x, y=y, r=r, g=g, b=b, bodies=bodies, actuators=actuators)
    return mujoco.MjModel.from_xml_string(text)


OPEN = 0.04  # Each finger's distance from the middle.
FLOOR = 0.003  # The lowest that fingertips should go.


class Tool(NamedTuple):
    """MJCF of a body, and of one servo for each of its joints, in the same order."""

    body: str
    actuators: str


def _slide(name: str, axis: str, damping: float) -> str:
    return f'<joint name="{name}" type="slide" axis="{axis}" damping="{damping}"/>'


def _servo(name: str, gain: float, force: float) -> str:
    """The joint's top speed is `force` divided by its damping."""
    return f'<position joint="{name}" kp="{gain}" forcerange="{-force} {force}"/>'


def _finger(name: str, side: int) -> str:
    return f"""
    <body gravcomp="1" pos="0 {side * 0.004} 0.025">{_slide(name, f"0 {side} 0", 40)}
      <geom type="box" size="0.009 0.004 0.025" mass="0.1" rgba="0.1 0.1 0.1 1" condim="4"
            friction="1 0.005"/>
    </body>"""


_PLANAR = _slide("x", "1 0 0", 50) + _slide("y", "0 1 0", 50)
_PLANAR_SERVOS = _servo("x", 2000, 20) + _servo("y", 2000, 20)
_PADDLE_PART = 'type="box" mass="0.1" rgba="0.05 0.05 0.05 1" contype="2"'

# Joints x and y, at up to 0.4 m/s. Its lips keep a thing from sliding off.
PADDLE = Tool(
    f"""
    <body gravcomp="1" pos="0 0 0.016">{_PLANAR}
      <geom size="0.05 0.008 0.013" {_PADDLE_PART}/>
      <geom size="0.016 0.005 0.013" pos="0.056 0.014 0" euler="0 0 55" {_PADDLE_PART}/>
      <geom size="0.016 0.005 0.013" pos="-0.056 0.014 0" euler="0 0 -55" {_PADDLE_PART}/>
    </body>""",
    _PLANAR_SERVOS,
)


def hand(skin: Sequence[float], degrees: float) -> Tool:
    """A hand with `PADDLE`'s joints. Its forearm, `degrees` off straight, touches nothing."""
    flesh = f'type="capsule" rgba="{" ".join(map(str, skin))} 1" mass="0.1"'
    x, y = 0.5 * np.sin(np.radians(degrees)), -0.5 * np.cos(np.radians(degrees))
    return Tool(
        f"""
        <body gravcomp="1" pos="0 0 0.016">{_PLANAR}
          <geom size="0.013" fromto="-0.03 -0.008 0 0.03 -0.008 0" {flesh} contype="2"/>
          <geom size="0.009" fromto="0.035 -0.008 0 0.065 0.03 0" {flesh} contype="2"/>
          <geom size="0.011" fromto="-0.035 -0.008 0 -0.06 0.018 0" {flesh} contype="2"/>
          <geom size="0.028" fromto="0 -0.035 0.015 {x} {y} 0.1" {flesh} contype="4"
                conaffinity="0"/>
        </body>""",
        _PLANAR_SERVOS,
    )


# Joints x, y, the height of the fingertips, yaw, and each finger's distance from the middle. At yaw
# 0 the fingers close along y.
GRIPPER = Tool(
    f"""
    <body gravcomp="1">{_PLANAR}{_slide("z", "0 0 1", 20)}
      <joint name="yaw" axis="0 0 1" damping="0.2"/>
      <inertial pos="0 0 0.05" mass="0.2" diaginertia="0.001 0.001 0.001"/>
      {_finger("left", 1)}{_finger("right", -1)}
    </body>""",
    _PLANAR_SERVOS
    + _servo("z", 800, 6)
    + _servo("yaw", 6, 1.5)
    + _servo("left", 1500, 8)
    + _servo("right", 1500, 8),
)


def close_and_lift(scene: Any) -> None:
    """Closes a scene's `GRIPPER` where it is, and raises it to 12 cm."""
    x, y, z, yaw, *_ = scene.joints
    scene.move([x, y, z, yaw, 0, 0], 0.2)
    scene.move([x, y, 0.12, yaw, 0, 0], 0.45)


class Scene:
    """A tool and some things on the table. Only contacts move the things.

    The tool starts at `joints`, and each thing at its (x, y, yaw) in `poses`. `fixtures` is more
    MJCF, such as a mat.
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
        self.model = create_tabletop(
            tool.body + "".join(bodies) + fixtures, half_size, tool.actuators
        )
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
