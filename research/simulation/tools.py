"""What touches the things: tools on position servos, with no arm and no weight."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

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
