"""Meta-World through two cameras and the hand's own state, and what may change at test time."""

import atexit
import functools
import importlib
import io
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np
from PIL import Image

from tensor2robot.errors import MissingExtraError, check_choice
from tensor2robot.research.metaworld.few_shot.scene import FewShotEnv

CHANGES = ("dim", "tinted", "moved_light", "clutter", "noisy")
# Each stream's camera and the side of its frames.
CAMERAS = {"wrist": ("gripperPOV", 64), "corner": ("corner2", 96)}
# "corner2" is turned upright, and moved to where PRISE and QueST have it.
_CORNER_PLACE, _CORNER_EULER = (0.75, 0.075, 0.7), (3.9, 2.3, 0.6 + np.pi)
_ARM = ("right_l", "right_arm", "head", "pedestal")
_ARM_GROUP = 5  # The arm is behind the wrist camera, and its meshes are slow to draw.


@functools.cache
def _create_context() -> Any:
    """One GL context for all scenes. It renders in software, so it needs no display or GPU."""
    try:
        osmesa = importlib.import_module("mujoco.osmesa")
    except (ImportError, AttributeError) as error:  # PyOpenGL fails either way without it.
        raise MissingExtraError(
            f"Rendering Meta-World needs the system's OSMesa library, which does not load ({error})"
            ". On Debian or Ubuntu, run: sudo apt-get install libosmesa6"
        ) from error
    atexit.register(_create_context.cache_clear)  # Any later, and its library is gone.
    return osmesa.GLContext(128, 128)


class CameraEnv(FewShotEnv):
    """One task type. It observes `hand`, which is its position and opening, and the cameras.

    Pictures have no shadows, reflections or antialiasing, which would be far slower.

    Attributes:
      cameras: Which of `CAMERAS` are observed.
      change: One of `CHANGES`, drawn anew for each episode, or None.
      frame_skip: Cameras give a new frame once in this many steps, for a policy that looks no more
        often than that.
    """

    def __init__(
        self, task_type: str, horizon: int, cameras: Sequence[str] = tuple(CAMERAS)
    ) -> None:
        super().__init__(task_type, horizon)
        self.cameras, self.frame_skip = [check_choice("cameras", c, CAMERAS) for c in cameras], 1
        self.change: str | None = None
        model = self._env.model
        corner = model.cam("corner2")
        corner.pos = _CORNER_PLACE
        mujoco.mju_euler2Quat(corner.quat, np.array(_CORNER_EULER), "xyz")
        model.vis.quality.offsamples = model.vis.quality.shadowsize = 0
        model.vis.global_.offwidth = model.vis.global_.offheight = 128
        for geom in np.flatnonzero(model.geom_group < 3):
            if model.body(model.geom_bodyid[geom]).name.startswith(_ARM):
                model.geom_group[geom] = _ARM_GROUP
        self._lamps = model.light_diffuse.copy(), model.light_dir.copy()
        self._headlight = model.vis.headlight.diffuse.copy(), model.vis.headlight.ambient.copy()
        self._scene = mujoco.MjvScene(model, 1000)
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self._scene.flags[flag] = False
        _create_context().make_current()
        self._buffers = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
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

    def render(self, camera: str = "corner", side: int = 128) -> np.ndarray:
        model, view, options = self._env.model, mujoco.MjvCamera(), mujoco.MjvOption()
        view.type, view.fixedcamid = (
            mujoco.mjtCamera.mjCAMERA_FIXED,
            model.cam(CAMERAS[camera][0]).id,
        )
        options.geomgroup[_ARM_GROUP] = camera != "wrist"
        everything, whole = mujoco.mjtCatBit.mjCAT_ALL, mujoco.MjrRect(0, 0, side, side)
        mujoco.mjv_updateScene(model, self._env.data, options, None, view, everything, self._scene)
        for place, color in self._clutter:
            geom, box = self._scene.geoms[self._scene.ngeom], mujoco.mjtGeom.mjGEOM_BOX
            mujoco.mjv_initGeom(geom, box, np.full(3, 0.02), place, np.eye(3).ravel(), color)
            self._scene.ngeom += 1
        # Or it would draw into the buffer of whichever scene rendered last.
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._buffers)
        mujoco.mjr_render(whole, self._scene, self._buffers)
        pixels = np.empty((side, side, 3), np.uint8)
        mujoco.mjr_readPixels(pixels, None, whole, self._buffers)
        return pixels[::-1].copy()

    def close(self) -> None:
        self._buffers.free()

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
