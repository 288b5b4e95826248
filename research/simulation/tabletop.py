"""The scene: a table whose top is the plane z = 0, above a floor."""

import mujoco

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


def tabletop(bodies: str, half_size: tuple[float, float], actuators: str = "") -> mujoco.MjModel:
    """Compiles a scene.

    Args:
      bodies: What is on the table, as MJCF.
      half_size: Half of the table's width and depth.
      actuators: As MJCF.

    Returns:
      MuJoCo's model.
    """
    (x, y), (r, g, b) = half_size, TABLE_COLOR
    text = _SCENE.format(x=x, y=y, r=r, g=g, b=b, bodies=bodies, actuators=actuators)
    return mujoco.MjModel.from_xml_string(text)
