"""Name where the target is, as a badly calibrated robot would have to."""

import colorsys
from typing import Any

import gin
import gymnasium
import mujoco
import numpy as np

from tensor2robot.research.simulation import RayCamera
from tensor2robot.research.simulation.scene import create_tabletop

REACH = np.array([0.7, 0.4])
MAX_OFFSET = 0.3
RADIUS = 0.06
_BODIES = f"""
<body mocap="true"><geom name="target" size="{RADIUS}" rgba="1 0.85 0.1 1"/></body>
<body mocap="true"><geom name="distractor" type="box" size="0.05 0.05 {RADIUS}"/></body>
"""


@gin.configurable
class PoseToyEnv(gymnasium.Env):
    """A camera sees a yellow ball, the target, and a box of some other colour on a table.

    An episode has one step: the action names the target's position in the robot's frame, and the
    reward is minus the distance. A task fixes the camera (yaw ±20°, pitch 35° to 55°) and the
    frame's offset from the table's (±0.3 m on each axis), which no image reveals.

    Args:
      hidden_drift: If False, the offset is zero, and a policy needs no demonstrations.
      render_mode: "rgb_array" or None.
      max_turn: A task also turns the robot's frame, by up to this many degrees either way.
      max_scale: It also multiplies or divides the robot's lengths by up to this.
      light: Multiplies every colour.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 2}  # noqa: RUF012

    def __init__(
        self,
        hidden_drift: bool = True,
        render_mode: str | None = "rgb_array",
        max_turn: float = 0.0,
        max_scale: float = 1.0,
        light: float = 1.0,
    ) -> None:
        self.observation_space = gymnasium.spaces.Box(0, 255, (64, 64, 3), np.uint8)
        self._max_twist = np.array([np.log(max_scale), np.radians(max_turn)])
        turned = REACH + REACH[::-1] * np.sin(min(abs(self._max_twist[1]), np.pi / 2))
        limit = (turned * np.exp(abs(self._max_twist[0])) + MAX_OFFSET).astype(np.float32)
        self.action_space = gymnasium.spaces.Box(-limit, limit)
        self.render_mode = render_mode
        self._max_offset = MAX_OFFSET if hidden_drift else 0.0
        self._model = create_tabletop(_BODIES, half_size=(0.8, 0.5))
        self._data = mujoco.MjData(self._model)
        self._camera: RayCamera | None = None
        self._offset, self._frame, self._light = np.zeros(2), np.eye(2), light
        self._image = np.zeros((64, 64, 3), np.uint8)

    def reset_task(self, seed: int | None = None) -> None:
        """Draws a new camera and frame. A `seed` also fixes the episodes that follow."""
        super().reset(seed=seed)
        random = self.np_random
        self._camera = RayCamera(yaw=random.uniform(-20, 20), pitch=random.uniform(35, 55))
        self._offset = random.uniform(-self._max_offset, self._max_offset, 2)
        if self._max_twist.any():  # Otherwise it draws nothing, and a seed's scenes stay the same.
            twist = np.exp(self._max_twist * random.uniform(-1, 1, 2) @ [1, 1j])
            self._frame = np.array([[twist.real, -twist.imag], [twist.imag, twist.real]])

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Moves the objects. The task stays, unless there is none yet or a seed is given."""
        if self._camera is None or seed is not None:
            self.reset_task(seed)
        assert self._camera is not None
        random = self.np_random
        places = np.zeros((2, 2))
        while np.linalg.norm(places[0] - places[1]) < 2.5 * RADIUS:
            places = random.uniform(-REACH, REACH, (2, 2))
        angle, hue = random.uniform(0, np.pi), random.uniform(0.25, 1.0)  # Yellow is at 0.14.
        self._data.mocap_pos[:] = np.c_[places, [RADIUS, RADIUS]]
        self._data.mocap_quat[1] = np.cos(angle / 2), 0, 0, np.sin(angle / 2)
        self._model.geom("distractor").rgba[:3] = colorsys.hsv_to_rgb(hue, 0.9, 1.0)
        mujoco.mj_forward(self._model, self._data)
        lit = self._light * self._camera.render(self._model, self._data).astype(float)
        self._image = np.clip(lit.round(), 0, 255).astype(np.uint8)
        return self._image.copy(), {}

    def get_demonstration(self) -> np.ndarray:
        """Returns the right action for the present scene."""
        return (self._frame @ self._data.mocap_pos[0, :2] + self._offset).astype(np.float32)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        target = self.get_demonstration()
        reward = -float(np.linalg.norm(np.asarray(action) - target))
        return self._image.copy(), reward, True, False, {"target_pose": target}

    def render(self) -> Any:
        return self._image.copy()
