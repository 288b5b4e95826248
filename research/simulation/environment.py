"""What the tabletop's multi-step environments share."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from tensor2robot.errors import ConfigError, SpecError
from tensor2robot.research.simulation.camera import RayCamera
from tensor2robot.research.simulation.scene import Scene
from tensor2robot.research.simulation.things import Thing

Observation = dict[str, np.ndarray]


def box(size: int, limit: float = 1.0) -> gymnasium.spaces.Box:
    """The space of vectors within ±`limit`."""
    return gymnasium.spaces.Box(-limit, limit, (size,), np.float32)


def observation_space(image_size: int, **vector_sizes: int) -> gymnasium.spaces.Dict:
    """The space of an `image` and some named vectors."""
    image = gymnasium.spaces.Box(0, 255, (image_size, image_size, 3), np.uint8)
    vectors = {name: box(size, 10.0) for name, size in vector_sizes.items()}
    return gymnasium.spaces.Dict({"image": image, **vectors})


class TabletopEnv(gymnasium.Env, abc.ABC):
    """A new `Scene` for each episode, and a reward of 1 for a success, which `info` tells too.

    A seed given to `reset` fixes the episode, and leaves the task as it is.

    Attributes:
      view: The camera of `render`. A subclass sets it.
      horizon: The most steps that an episode has. A subclass sets it.
      num_steps: Of the present episode so far.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    render_mode = "rgb_array"
    view: RayCamera
    horizon: int
    _scene: Scene | None = None

    @abc.abstractmethod
    def create_scene(self, options: dict[str, Any]) -> Scene:
        """Returns a new episode's world, drawn from `np_random` with `reset`'s `options`."""

    @abc.abstractmethod
    def observe(self) -> Observation:
        """Returns what the policy is given."""

    @abc.abstractmethod
    def act(self, action: np.ndarray) -> bool | None:
        """Takes `action`. Returns whether the episode succeeded, or None if it goes on."""

    @property
    def scene(self) -> Scene:
        """The present episode's world. Before the first `reset` it is a `ConfigError`."""
        if self._scene is None:
            raise ConfigError(f"{type(self).__name__} has no episode yet. Call reset() first.")
        return self._scene

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._scene, self.num_steps = self.create_scene(options or {}), 0
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        action, space = np.asarray(action, float), self.action_space
        assert isinstance(space, gymnasium.spaces.Box)
        if action.shape != space.shape or not np.isfinite(action).all():
            raise SpecError(
                f"{type(self).__name__}: expected a finite action of shape {space.shape}, "
                f"found {action}"
            )
        verdict = self.act(np.clip(action, space.low, space.high))
        self.num_steps += 1
        is_over, success = verdict is not None, bool(verdict)
        is_late = not is_over and self.num_steps >= self.horizon
        return self.observe(), float(success), is_over, is_late, {"success": success}

    def render(self) -> Any:
        return self.scene.render(self.view)

    def resized_view(self, size: int) -> RayCamera:
        """Returns the camera `view` with images of `size` × `size` pixels."""
        return dataclasses.replace(self.view, size=size)


_CONTRAST = 0.35  # The least distance between the table's colour and a thing's.


class Look:
    """Draws a table of planks, a tinted and uneven light, and a place for the camera.

    The camera turns up to 8° each way from the given one, and moves 3 cm and 6% of its distance.
    `table_color`, which is before the planks' shades and the light, is unlike that of `things`.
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
