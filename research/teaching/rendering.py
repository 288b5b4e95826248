"""Drawing other people's MuJoCo scenes in software, which needs no display or GPU."""

import atexit
import functools
import importlib
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from tensor2robot.errors import MissingExtraError

MAX_SIDE = 128
HIDDEN_GROUP = 5


@functools.cache
def _create_context() -> Any:
    """One GL context for all scenes."""
    try:
        osmesa = importlib.import_module("mujoco.osmesa")
    except (ImportError, AttributeError) as error:  # PyOpenGL fails either way without it.
        raise MissingExtraError(
            f"Rendering this scene needs the system's OSMesa library, which does not load ({error})"
            ". On Debian or Ubuntu, run: sudo apt-get install libosmesa6"
        ) from error
    atexit.register(_create_context.cache_clear)  # Any later, and its library is gone.
    return osmesa.GLContext(MAX_SIDE, MAX_SIDE)


def simplify_mesh(model: Any, mesh: int, cell: float) -> None:
    """Draws it with one vertex for each `cell` metres, which is quicker. Contacts are as before."""
    first, start = model.mesh_vertadr[mesh], model.mesh_faceadr[mesh]
    cells = np.floor(model.mesh_vert[first : first + model.mesh_vertnum[mesh]] / cell)
    _, chosen, owners = np.unique(cells, axis=0, return_index=True, return_inverse=True)
    faces = chosen[owners.ravel()][model.mesh_face[start : start + model.mesh_facenum[mesh]]]
    kept = np.flatnonzero((faces != np.roll(faces, 1, 1)).all(1))
    model.mesh_face[start : start + len(kept)] = faces[kept]
    model.mesh_facenormal[start : start + len(kept)] = model.mesh_facenormal[start + kept]
    model.mesh_facenum[mesh] = len(kept)


class Renderer:
    """Draws with no shadows, reflections or antialiasing, which would be far slower."""

    def __init__(self, model: Any, data: Any) -> None:
        self._model, self._data = model, data
        model.vis.quality.offsamples = model.vis.quality.shadowsize = 0
        model.vis.global_.offwidth = model.vis.global_.offheight = MAX_SIDE
        self._scene = mujoco.MjvScene(model, 1000)
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self._scene.flags[flag] = False
        _create_context().make_current()
        self._buffers = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)

    def render(
        self, camera: str, side: int, with_hidden: bool = False, boxes: Sequence[Any] = ()
    ) -> np.ndarray:
        """`with_hidden` shows `HIDDEN_GROUP` too. `boxes` are (place, RGBA) of cubes to add."""
        view, options, scene = mujoco.MjvCamera(), mujoco.MjvOption(), self._scene
        view.type, view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, self._model.cam(camera).id
        options.geomgroup[HIDDEN_GROUP] = with_hidden
        everything, whole = mujoco.mjtCatBit.mjCAT_ALL, mujoco.MjrRect(0, 0, side, side)
        mujoco.mjv_updateScene(self._model, self._data, options, None, view, everything, scene)
        for place, color in boxes:
            geom, box = scene.geoms[scene.ngeom], mujoco.mjtGeom.mjGEOM_BOX
            mujoco.mjv_initGeom(geom, box, np.full(3, 0.02), place, np.eye(3).ravel(), color)
            scene.ngeom += 1
        # Or it would draw into the buffer of whichever scene rendered last.
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._buffers)
        mujoco.mjr_render(whole, scene, self._buffers)
        pixels = np.empty((side, side, 3), np.uint8)
        mujoco.mjr_readPixels(pixels, None, whole, self._buffers)
        return pixels[::-1].copy()

    def close(self) -> None:
        self._buffers.free()
