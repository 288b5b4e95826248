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
    """Gives each pixel the flat colour of the geom that it sees. A transparent geom is not seen.

    Attributes:
      yaw: Degrees around the vertical. At 0 the camera looks along +y, with +x to its right.
      pitch: Degrees above the target; 90 looks straight down.
      distance: From the target, in metres.
      field_of_view: In degrees, both across and down.
      size: The image's height and width.
      target: The point at the image's centre.
    """

    yaw: float = 0.0
    pitch: float = 45.0
    distance: float = 2.4
    field_of_view: float = 45.0
    size: int = 64
    target: tuple[float, ...] = (0.0, 0.0, 0.0)

    @functools.cached_property
    def _axes(self) -> np.ndarray:
        yaw, pitch = np.radians([self.yaw, self.pitch])
        right = np.array([np.cos(yaw), np.sin(yaw), 0.0])
        ahead, up = np.array([-np.sin(yaw), np.cos(yaw), 0.0]), np.array([0.0, 0.0, 1.0])
        forward = np.cos(pitch) * ahead - np.sin(pitch) * up
        down = -np.sin(pitch) * ahead - np.cos(pitch) * up
        return np.array([right, down, forward])

    @functools.cached_property
    def _rays(self) -> tuple[np.ndarray, np.ndarray]:
        rays = _pinhole(self.size, self.field_of_view) @ self._axes
        return self.target - self.distance * self._axes[2], rays.ravel()

    def on_plane(self, height: float) -> np.ndarray:
        """Returns the [size, size, 2] places (x, y) at which the rays meet a level of `height`."""
        return self._meeting(self._rays[1].reshape(self.size, self.size, 3), height)

    def locate(self, points: np.ndarray, height: float) -> np.ndarray:
        """Returns the places at `height` of [N, 2] `points`, from −1 to 1 between corner pixels."""
        offsets = points * (1 - 1 / self.size) * np.tan(np.radians(self.field_of_view) / 2)
        return self._meeting(offsets @ self._axes[:2] + self._axes[2], height)

    def _meeting(self, rays: np.ndarray, height: float) -> np.ndarray:
        origin = self._rays[0]
        return origin[:2] + rays[..., :2] * (height - origin[2]) / rays[..., 2:]

    def segment(self, model: mujoco.MjModel, data: mujoco.MjData) -> np.ndarray:
        """Returns the [size, size] ids of the geoms of `model` and `data` in view; −1 is sky."""
        origin, rays = self._rays
        count = self.size**2
        geoms, distances = np.empty(count, np.int32), np.empty(count)
        mujoco.mj_multiRay(
            model, data, origin, rays, None, 1, -1, geoms, distances,
            nray=count, cutoff=_FAR, **_NO_NORMALS,
        )  # fmt: skip
        return geoms.reshape(self.size, self.size)

    def render(self, model: mujoco.MjModel, data: mujoco.MjData) -> np.ndarray:
        """Returns a uint8 [size, size, 3] image of MuJoCo's `model` in the state `data`."""
        palette = np.vstack([model.geom_rgba[:, :3], _SKY])
        return np.round(255 * palette).astype(np.uint8)[self.segment(model, data)]


@functools.cache
def _pinhole(size: int, field_of_view: float) -> np.ndarray:
    """Each pixel's unit ray as (right, down, forward)."""
    offsets = ((2 * np.arange(size) + 1) / size - 1) * np.tan(np.radians(field_of_view) / 2)
    rays = np.stack([*np.meshgrid(offsets, offsets), np.ones((size, size))], -1)
    return rays / np.linalg.norm(rays, axis=-1, keepdims=True)
