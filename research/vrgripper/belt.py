"""A pushing task with a hidden number, which an attempt shows and a demonstration cannot."""

from typing import Any

import gin
import numpy as np

from tensor2robot.research.simulation import PADDLE, RayCamera, Scene, Thing
from tensor2robot.research.vrgripper.environment import LINE, START, PushEnv

BIN = 0.065  # Half of its width.
_LANE, _END, _BEYOND = 0.135, 0.43, 0.28
_FLAT = 'type="box" contype="0" conaffinity="0"'
_BELT = f"""
<geom {_FLAT} size="0.5 0.1 0.0005" pos="0 0.25 0" rgba="0.7 0.6 0.52 1"/>
<geom {_FLAT} size="{BIN} 0.04 0.001" pos="0 0.39 0" rgba="0.54 0.42 0.33 1"/>
"""


@gin.configurable
class BeltPushEnv(PushEnv):
    """The strip is a belt, which carries an object sideways. It must end before the central bin.

    A task is the object and how far the belt carries, which is anything up to 25 cm either way. A
    scene has three of the object and a distractor, and just one of the three starts in the right
    place. `reset(options={"demonstration": True})` gives a scene of `PushEnv`, the belt off. The
    expert knows the distance, unless `options={"informed": False}` has it take the most central.

    Args:
      subset: As in `PushEnv`.
      image_size: The camera's height and width.
    """

    view = RayCamera(pitch=80, distance=1.5, field_of_view=35, size=192, target=(0, 0.05, 0))
    horizon = 14
    _verdict: bool | None

    def __init__(self, subset: str = "train", image_size: int = 88) -> None:
        super().__init__(subset, 3, image_size)

    def reset_task(self, seed: int | None = None) -> None:
        """Draws the object to push, and how far the belt carries, from `seed`."""
        random = np.random.default_rng(seed)
        self._object, self._carry = self._draw_thing(random, []), random.uniform(-0.25, 0.25)

    def create_scene(self, options: dict[str, Any]) -> Scene:
        self._is_on, self._verdict = not options.get("demonstration"), None
        if not self._is_on:
            scene = super().create_scene(options)
            self._chosen = self._targets[0]
            return scene
        random, (target, other) = self.np_random, self._draw_things(2)
        right, offset = divmod(2 * _LANE - self._carry + random.uniform(-0.015, 0.015), _LANE)
        xs = offset + _LANE * np.arange(-2, 2)
        spare = random.choice([lane for lane in range(4) if lane != right])
        self._targets = [lane for lane in range(4) if lane != spare]
        central = min(self._targets, key=lambda lane: abs(xs[lane]))
        self._chosen = int(right) if options.get("informed", True) else central
        poses = np.c_[xs, random.uniform(-0.06, 0.05, 4), random.uniform(-np.pi, np.pi, 4)]
        return self._scene_of([other if n == spare else target for n in range(4)], poses, "")

    def _scene_of(self, things: list[Thing], poses: np.ndarray, fixtures: str) -> Scene:
        start = [self.np_random.uniform(-0.2, 0.2), START]
        return Scene(PADDLE, start, things, poses, (0.9, 0.9), _BELT)

    def _choice(self) -> int:
        return self._chosen

    def act(self, action: np.ndarray) -> bool | None:
        if self._verdict is not None:  # A step late, so that the policy sees where the belt went.
            return self._verdict
        verdict = super().act(action)
        if verdict is None or not self._is_on:
            return verdict
        [across] = np.nonzero(self.scene.positions[:, 1] > LINE)
        ends = np.clip(self.scene.positions[across, 0] + self._carry, -_END, _END)
        for thing, end in zip(across.tolist(), ends, strict=True):
            self.scene.carry(thing, end, _BEYOND)
        self._verdict = verdict and bool(np.abs(ends).max() < BIN)
        return None
