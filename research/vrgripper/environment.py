"""Push the object that the demonstration showed."""

import itertools
from typing import Any

import gin
import numpy as np

from tensor2robot.errors import ConfigError
from tensor2robot.research.simulation import PADDLE, RayCamera, Scene, Thing
from tensor2robot.research.simulation.environment import TabletopEnv, box, observation_space
from tensor2robot.research.simulation.tabletop import TABLE_COLOR
from tensor2robot.research.simulation.things import Color, shapes_of, share_of

REACH = 0.25  # An action of 1 is this many metres.
START, LINE, _LANE = -0.2, 0.15, 0.15
_CONTRAST = 0.4  # The least distance between two colours of a scene.
_GRID = list(itertools.product(np.linspace(0, 1, 5).tolist(), repeat=3))
_FLAT = 'type="box" contype="0" conaffinity="0"'
_STRIP = f'<geom {_FLAT} size="0.45 0.15 0.0005" pos="0 0.3 0" rgba="0.7 0.6 0.52 1"/>'
_PANE = '<geom type="box" size="0.16 0.1 0.1" pos="{x} 0.22 0.05" rgba="0 0 0 0"/>'


def pushing_action(paddle: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The action that takes a paddle at (x, y) behind a target, and then pushes."""
    (x, y), (target_x, target_y) = paddle, target
    alignment = np.clip(1.5 - abs(target_x - x) / 0.03, 0, 1)
    is_touching = y > target_y - 0.07
    ahead = 0.2 if is_touching and abs(target_x - x) < 0.06 else START + 0.4 * alignment
    return np.clip(np.array([target_x, ahead], np.float32) / REACH, -1, 1)


@gin.configurable
class PushEnv(TabletopEnv):
    """A paddle must push one of several objects, and no other, onto the strip at the table's back.

    A task is the object: a shape and a colour. Every episode has new distractors, a new layout and
    a new start. An action is where the paddle should go, (x, y) from −1 to 1; it gets 8 cm nearer
    on each axis in a step, and has 12 steps.

    Args:
      subset: Whose objects to use. "train", "validation" and "test" share no shape, and no cell of
        a 5 × 5 × 5 grid of colours.
      num_objects: 2 to 4.
      image_size: The camera's height and width.

    Raises:
      ConfigError: If `num_objects` is outside that range.
    """

    view = RayCamera(pitch=70, distance=0.95, field_of_view=36, size=128)
    horizon = 12

    def __init__(self, subset: str = "train", num_objects: int = 3, image_size: int = 48) -> None:
        if num_objects not in (2, 3, 4):
            raise ConfigError(f"PushEnv.num_objects: expected 2, 3 or 4, found {num_objects}")
        self.observation_space = observation_space(image_size, gripper_pose=2)
        self.action_space = box(2)
        self._camera = self.resized_view(image_size)
        self._shapes, self._count = shapes_of(subset), num_objects
        self._cells = np.array(_GRID)[share_of(_GRID, subset)]
        self._object: Thing | None = None

    def reset_task(self, seed: int | None = None) -> None:
        """Draws the object to push, from `seed`."""
        self._object = self._draw_thing(np.random.default_rng(seed), [])

    def get_demonstration(self) -> np.ndarray:
        """Returns the scripted expert's action: get behind the object, then push."""
        return pushing_action(self.scene.joints, self.scene.positions[self._choice(), :2])

    def _choice(self) -> int:
        return self._targets[0]

    def _draw_thing(self, random: np.random.Generator, others: list[Thing]) -> Thing:
        taken: list[Color] = [TABLE_COLOR, *(thing.colors[0] for thing in others)]
        distances = np.linalg.norm(self._cells[:, None] - np.array(taken), axis=-1)
        cell = random.choice(self._cells[distances.min(1) >= _CONTRAST])
        color = np.clip(cell + random.uniform(-0.05, 0.05, 3), 0, 1)
        return Thing(self._draw_shape(random, others), (tuple(color),), random.uniform(0.04, 0.048))

    def _draw_shape(self, random: np.random.Generator, others: list[Thing]) -> Any:
        return str(random.choice(self._shapes))

    def _draw_things(self, count: int) -> list[Thing]:
        """The task's object, then distractors."""
        if self._object is None:
            self.reset_task(int(self.np_random.integers(2**63)))
        assert self._object is not None
        things = [self._object]
        while len(things) < count:
            things.append(self._draw_thing(self.np_random, things))
        return things

    def create_scene(self, options: dict[str, Any]) -> Scene:
        order = self.np_random.permutation(self._count)
        things = self._draw_things(self._count)
        self._targets = [int(np.argmin(order))]
        return self._laid_out([things[index] for index in order])

    def _laid_out(self, things: list[Thing], fixtures: str = "") -> Scene:
        """From left to right, each in a lane of its own."""
        random, count = self.np_random, len(things)
        slack = np.sort(random.uniform(0, 0.48 - _LANE * (count - 1), count))
        xs = slack + _LANE * np.arange(count) - 0.24
        poses = np.c_[xs, random.uniform(-0.06, 0.05, count), random.uniform(-np.pi, np.pi, count)]
        return self._scene_of(things, poses, fixtures)

    def _scene_of(self, things: list[Thing], poses: np.ndarray, fixtures: str) -> Scene:
        start = [self.np_random.uniform(-0.2, 0.2), START]
        return Scene(PADDLE, start, things, poses, (0.45, 0.45), _STRIP + fixtures)

    def observe(self) -> dict[str, np.ndarray]:
        pose = (self.scene.joints / REACH).astype(np.float32)
        return {"image": self._picture(), "gripper_pose": pose}

    def _picture(self) -> np.ndarray:
        return self.scene.render(self._camera)

    def act(self, action: np.ndarray) -> bool | None:
        self.scene.move(REACH * action, 0.2)
        [across] = np.nonzero(self.scene.positions[:, 1] > LINE)
        return set(across) <= set(self._targets) if len(across) else None


@gin.configurable
class BlockedPushEnv(PushEnv):
    """Has the object twice, once on each half, and an unseen pane that stops objects on one half.

    The task also fixes which half that is. `reset(options={"demonstration": True})` gives a scene
    of `PushEnv`, with one such object and no pane, so a demonstration cannot tell; an attempt does.
    The expert knows the open half, unless `options={"informed": False}` has it take the left one.
    """

    def reset_task(self, seed: int | None = None) -> None:
        """Draws the object to push, and the half that is blocked, from `seed`."""
        random = np.random.default_rng(seed)
        self._object, self._open_half = self._draw_thing(random, []), int(random.integers(2))

    def create_scene(self, options: dict[str, Any]) -> Scene:
        self._is_informed = options.get("informed", True)
        if options.get("demonstration"):
            return super().create_scene(options)
        target, *others = self._draw_things(3)
        self._targets = [int(self.np_random.integers(2)) + half for half in (0, 2)]
        things = [target if lane in self._targets else others.pop() for lane in range(4)]
        return self._laid_out(things, _PANE.format(x=-0.16 if self._open_half else 0.16))

    def _choice(self) -> int:
        half = self._open_half if self._is_informed else 0
        return self._targets[half % len(self._targets)]
