"""Meta-World through two cameras and the hand's own state, and what may change at test time."""

import io
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np
from PIL import Image

from tensor2robot.errors import check_choice
from tensor2robot.research.metaworld.few_shot.scene import FewShotEnv
from tensor2robot.research.teaching.rendering import HIDDEN_GROUP, Renderer, simplify_mesh

CHANGES = ("dim", "tinted", "moved_light", "clutter", "noisy")
# Each stream's camera and the side of its frames.
CAMERAS = {"wrist": ("gripperPOV", 64), "corner": ("corner2", 96)}
# "corner2" is turned upright, and moved to where PRISE and QueST have it.
_CORNER_PLACE, _CORNER_EULER = (0.75, 0.075, 0.7), (3.9, 2.3, 0.6 + np.pi)
# The arm is behind the wrist camera, and its meshes are slow to draw.
_ARM = ("right_l", "right_arm", "head", "pedestal")
_DETAILED, _MESH_CELL = (*_ARM, "right_hand"), 0.02


class CameraEnv(FewShotEnv):
    """One task type. It observes `hand`, which is its position and opening, and the cameras.

    Attributes:
      cameras: Which of `CAMERAS` are observed.
      change: One of `CHANGES`, drawn anew for each episode, or None.
      frame_skip: Cameras give a new frame once in this many steps, for a policy that looks no more
        often than that.
      takes_targets: Whether an action has the hand's target in metres, in place of its move.
    """

    def __init__(
        self, task_type: str, horizon: int, cameras: Sequence[str] = tuple(CAMERAS)
    ) -> None:
        super().__init__(task_type, horizon)
        self.cameras, self.frame_skip = [check_choice("cameras", c, CAMERAS) for c in cameras], 1
        self.change: str | None = None
        self.takes_targets = False
        model = self._env.model
        corner = model.cam("corner2")
        corner.pos = _CORNER_PLACE
        mujoco.mju_euler2Quat(corner.quat, np.array(_CORNER_EULER), "xyz")
        for geom in np.flatnonzero(model.geom_group < 3):
            if (name := model.body(model.geom_bodyid[geom]).name).startswith(_ARM):
                model.geom_group[geom] = HIDDEN_GROUP
            if model.geom_type[geom] == mujoco.mjtGeom.mjGEOM_MESH and name.startswith(_DETAILED):
                simplify_mesh(model, model.geom_dataid[geom], _MESH_CELL)
        self._lamps = model.light_diffuse.copy(), model.light_dir.copy()
        self._headlight = model.vis.headlight.diffuse.copy(), model.vis.headlight.ambient.copy()
        self._renderer = Renderer(model, self._env.data)
        self._clutter: list[tuple[np.ndarray, np.ndarray]] = []
        self._frames: dict[str, np.ndarray] = {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._change_random = np.random.default_rng([seed or 0, 7])
        self._change_scene(self._change_random)
        # A reset lays the scene out twice. The benchmark's `set_task` gives both the same layout.
        self._env.np_random, self._env._freeze_rand_vec = np.random.default_rng(seed), False
        self._env.reset_model()
        self._env._freeze_rand_vec = True
        return super().reset(seed=seed)

    def step(self, action: Any) -> Any:
        if self.takes_targets:
            action = np.r_[
                (action[:3] - self._env.data.mocap_pos[0]) / self._env.action_scale, action[3]
            ]
        *results, info = super().step(action)
        return *results, info | {
            "target": np.r_[self._env.data.mocap_pos[0], np.clip(action[3], -1, 1)]
        }

    def render(self, camera: str = "corner", side: int = 128) -> np.ndarray:
        return self._renderer.render(CAMERAS[camera][0], side, camera != "wrist", self._clutter)

    def close(self) -> None:
        self._renderer.close()

    def _observe(self) -> dict[str, np.ndarray]:
        if self._steps % self.frame_skip == 0:
            self._frames = {name: self._take_frame(name) for name in self.cameras}
        return {"hand": self._state[:4].astype(np.float32), **self._frames}

    def _take_frame(self, camera: str) -> np.ndarray:
        frame = self.render(camera, CAMERAS[camera][1])
        if self.change != "noisy":
            return frame
        noisy = np.clip(frame + self._change_random.normal(0, 5, frame.shape), 0, 255)
        Image.fromarray(noisy.astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=75)
        return np.asarray(Image.open(file))

    def _change_scene(self, random: np.random.Generator) -> None:
        """Light changes in the renderer's lamps. Clutter is seen, and touches nothing."""
        model, gain, turn = self._env.model, np.ones(3), np.eye(3)
        if self.change == "dim":
            gain *= random.choice([0.75, 1.25])
        if self.change == "tinted":
            gain *= random.choice([0.85, 1.15], 3)
        if self.change == "moved_light":
            angle = random.uniform(np.pi / 3, 5 * np.pi / 3)
            turn[:2, :2] = [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
        model.light_diffuse, model.light_dir = self._lamps[0] * gain, self._lamps[1] @ turn
        headlight = model.vis.headlight
        headlight.diffuse, headlight.ambient = (color * gain for color in self._headlight)
        self._clutter = [
            (
                random.uniform([-0.25, 0.5, 0.02], [0.25, 0.9, 0.02]),
                np.r_[random.random(3), 1].astype(np.float32),
            )
            for _ in range(2 if self.change == "clutter" else 0)
        ]
