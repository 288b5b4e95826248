"""The camera: where it stands, what it shows, and how its pixels lie on the table."""

import atexit
import functools
import importlib
from typing import Any

import mujoco
import numpy as np

from tensor2robot.errors import MissingExtraError

# The benchmark's "corner2", turned upright and moved to where PRISE and QueST have it.
_PLACE = np.array([0.75, 0.075, 0.7])
_EULER = np.array([3.9, 2.3, 0.6 + np.pi])
_SIDE, _FIELD = 224, 60
# The part of its picture that is kept. The rest shows the floor and the arm's base.
SHAPE = 112, 160, 3
_TOP, _LEFT = 62, 52
_TABLE = 0.02  # The height of an object that rests on it.

mujoco.mju_euler2Quat(_QUATERNION := np.zeros(4), _EULER, "xyz")
mujoco.mju_quat2Mat((_AXES := np.zeros((3, 3))).ravel(), _QUATERNION)
_FOCAL = _SIDE / 2 / np.tan(np.radians(_FIELD / 2)) * np.array([1, -1])
_MIDDLE = (_SIDE - 1) / 2 - np.array([_LEFT, _TOP])


def project(places: np.ndarray) -> np.ndarray:
    """The [..., 2] column and row at which [..., 3] places of the scene appear."""
    seen = (places - _PLACE) @ _AXES
    return _MIDDLE - _FOCAL * seen[..., :2] / seen[..., 2:]


def on_table(pixels: np.ndarray) -> np.ndarray:
    """The [..., 3] places at which something that rests on the table would have those pixels."""
    rays = (pixels - _MIDDLE) / _FOCAL @ _AXES[:, :2].T - _AXES[:, 2]
    return _PLACE + rays * (_TABLE - _PLACE[2]) / np.minimum(rays[..., 2:], -0.25)


@functools.cache
def _context() -> Any:
    """One GL context for all scenes. It renders in software, so it needs no display or GPU."""
    try:
        osmesa = importlib.import_module("mujoco.osmesa")
    except (ImportError, AttributeError) as error:  # PyOpenGL fails either way without it.
        raise MissingExtraError(
            f"Rendering Meta-World needs the system's OSMesa library, which does not load ({error})"
            ". On Debian or Ubuntu, run: sudo apt-get install libosmesa6"
        ) from error
    atexit.register(_context.cache_clear)  # Any later, and the library that frees it is gone.
    return osmesa.GLContext(_SIDE, _SIDE)


class Camera:
    """Renders one model with no shadows, reflections or antialiasing, which would be far slower."""

    def __init__(self, model: Any) -> None:
        lens = model.cam("corner2")
        lens.pos, lens.quat, lens.fovy = _PLACE, _QUATERNION, _FIELD
        model.vis.quality.offsamples = model.vis.quality.shadowsize = 0
        model.vis.global_.offwidth = model.vis.global_.offheight = _SIDE
        self._model, self._view = model, mujoco.MjvCamera()
        self._view.type, self._view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, lens.id
        self._scene, self._options = mujoco.MjvScene(model, 1000), mujoco.MjvOption()
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self._scene.flags[flag] = False
        _context().make_current()
        self._buffers = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)

    def render(self, data: Any) -> np.ndarray:
        """A uint8 picture of `SHAPE`."""
        everything, whole = mujoco.mjtCatBit.mjCAT_ALL, mujoco.MjrRect(0, 0, _SIDE, _SIDE)
        mujoco.mjv_updateScene(
            self._model, data, self._options, None, self._view, everything, self._scene
        )
        # Or it would draw into the buffer of whichever camera rendered last.
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._buffers)
        mujoco.mjr_render(whole, self._scene, self._buffers)
        mujoco.mjr_readPixels(
            pixels := np.empty((_SIDE, _SIDE, 3), np.uint8), None, whole, self._buffers
        )
        return pixels[::-1][_TOP:, _LEFT:][: SHAPE[0], : SHAPE[1]].copy()
