"""The scene: a table whose top is the plane z = 0, above a floor."""

import mujoco

_SCENE = """
<mujoco>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1" pos="0 0 -0.6" rgba="0.2 0.22 0.26 1"/>
    <geom name="table" type="box" size="{x} {y} 0.02" pos="0 0 -0.02" rgba="0.62 0.5 0.4 1"/>
    {bodies}
  </worldbody>
</mujoco>
"""


def tabletop(bodies: str, half_size: tuple[float, float]) -> mujoco.MjModel:
    """Compiles the scene with `bodies`, which is MJCF, on a table of that half width and depth."""
    x, y = half_size
    return mujoco.MjModel.from_xml_string(_SCENE.format(x=x, y=y, bodies=bodies))
