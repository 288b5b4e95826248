"""What differs between two visits to one table: the light, the table's top and the camera."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tensor2robot.research.simulation.camera import RayCamera
from tensor2robot.research.simulation.scene import Scene
from tensor2robot.research.simulation.things import Thing

_CONTRAST = 0.35  # The least distance between the table's colour and a thing's.


class Look:
    """Draws a table of planks, a tinted and uneven light, and a place for the camera.

    Args:
      random: What they are drawn from.
      camera: The average one. This turns up to 8° each way, and moves 3 cm and 6% of its distance.
      things: The table's colour is unlike theirs.

    Attributes:
      camera: The one that was drawn.
      table_color: Before the planks' shades and the light.
    """

    def __init__(
        self, random: np.random.Generator, camera: RayCamera, things: Sequence[Thing]
    ) -> None:
        yaw, pitch, distance, *shift = random.uniform(-1, 1, 5)
        self.camera = dataclasses.replace(
            camera,
            yaw=camera.yaw + 8 * yaw,
            pitch=camera.pitch + 8 * pitch,
            distance=camera.distance * (1 + 0.06 * distance),
            target=tuple(camera.target + 0.03 * np.r_[shift, 0]),
        )
        colors = random.uniform(0.4, 0.65, (50, 1)) + random.uniform(-0.13, 0.13, (50, 3))
        gaps = np.linalg.norm(colors[:, None] - [thing.colors[0] for thing in things], axis=-1)
        self.table_color = colors[np.minimum(gaps.min(1), _CONTRAST).argmax()]
        self._light = random.uniform(0.8, 1.1) * random.uniform(0.9, 1.1, 3)
        self._slope = random.uniform(-0.2, 0.2, 2)
        turn, width = random.uniform(0, np.pi), random.uniform(0.05, 0.12)
        self._grain = np.array([np.cos(turn), np.sin(turn)]) / width
        self._shades = random.uniform(0.95, 1.05, 16)
        self._layers: dict[int, tuple[RayCamera, np.ndarray, np.ndarray]] = {}

    def render(self, scene: Scene, size: int) -> np.ndarray:
        """Returns a uint8 picture of `scene`, `size` pixels each way."""
        if size not in self._layers:
            camera = dataclasses.replace(self.camera, size=size)
            places = camera.on_plane(0)
            planks = self._shades[np.floor(places @ self._grain).astype(int) % len(self._shades)]
            light = 255 * self._light * (1 + places @ self._slope)[..., None]
            self._layers[size] = camera, planks[..., None] * self.table_color, light
        camera, table, light = self._layers[size]
        geoms = camera.segment(scene.model, scene.data)
        is_table = (geoms == scene.model.geom("table").id)[..., None]
        colors = np.where(is_table, table, scene.model.geom_rgba[geoms, :3])
        return np.minimum(colors * light + 0.5, 255).astype(np.uint8)
