"""A camera that casts one ray for each pixel."""

import dataclasses
import functools

import mujoco
import numpy as np

_SKY = (0.1, 0.1, 0.12)
_FAR = 20.0
# Newer MuJoCo versions take one more argument.
_NO_NORMALS = {"normal": None} if "normal:" in (mujoco.mj_multiRay.__doc__ or "") else {}


@dataclasses.dataclass(frozen=True)
class RayCamera:
    """Looks at the origin and gives each pixel the flat colour of the geom that it sees.

    Attributes:
      yaw: Degrees around the vertical. At 0 the camera looks along +y, with +x to its right.
      pitch: Degrees above the table.
      distance: From the origin, in metres.
      field_of_view: In degrees, both across and down.
      size: The image's height and width.
    """

    yaw: float = 0.0
    pitch: float = 45.0
    distance: float = 2.4
    field_of_view: float = 45.0
    size: int = 64

    @functools.cached_property
    def _rays(self) -> tuple[np.ndarray, np.ndarray]:
        yaw, pitch = np.radians([self.yaw, self.pitch])
        forward = np.array([-np.sin(yaw), np.cos(yaw), -np.tan(pitch)]) * np.cos(pitch)
        right = np.array([np.cos(yaw), np.sin(yaw), 0.0])
        down = np.cross(forward, right)
        centres = (2 * np.arange(self.size) + 1) / self.size - 1
        offsets = centres * np.tan(np.radians(self.field_of_view) / 2)
        rays = forward + offsets[None, :, None] * right + offsets[:, None, None] * down
        rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
        return -self.distance * forward, rays.ravel()

    def render(self, model: mujoco.MjModel, data: mujoco.MjData) -> np.ndarray:
        """Returns a uint8 [size, size, 3] image."""
        origin, rays = self._rays
        count = self.size**2
        geoms, distances = np.empty(count, np.int32), np.empty(count)
        mujoco.mj_multiRay(
            model, data, origin, rays, None, 1, -1, geoms, distances,
            nray=count, cutoff=_FAR, **_NO_NORMALS,
        )  # fmt: skip
        palette = np.vstack([model.geom_rgba[:, :3], _SKY])  # A miss is geom -1: the last row.
        return np.round(255 * palette).astype(np.uint8)[geoms].reshape(self.size, self.size, 3)
