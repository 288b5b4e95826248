"""Push the object that the demonstration showed."""

import dataclasses
import itertools
from typing import Any

import gin
import numpy as np

from tensor2robot.errors import ConfigError
from tensor2robot.research.simulation import PADDLE, RayCamera, Scene, Thing
from tensor2robot.research.simulation.environment import Look, TabletopEnv, box, observation_space
from tensor2robot.research.simulation.scene import TABLE_COLOR, hand
from tensor2robot.research.simulation.things import Color, draw_shape, list_shapes, select_share

REACH = 0.25  # An action of 1 is this many metres.
START, LINE, _LANE = -0.2, 0.15, 0.15
_CONTRAST = 0.4  # The least distance between two colours of a scene.
_GRID = list(itertools.product(np.linspace(0, 1, 5).tolist(), repeat=3))
_FLAT = 'type="box" contype="0" conaffinity="0"'
_STRIP = f'<geom {_FLAT} size="0.45 0.15 0.0005" pos="0 0.3 0" rgba="0.7 0.6 0.52 1"/>'
_PANE = '<geom type="box" size="0.16 0.1 0.1" pos="{x} 0.22 0.05" rgba="0 0 0 0"/>'


def steer_paddle(paddle: np.ndarray, target: np.ndarray) -> np.ndarray:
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
    """

    view = RayCamera(pitch=70, distance=0.95, field_of_view=36, size=128)
    horizon = 12

    def __init__(self, subset: str = "train", num_objects: int = 3, image_size: int = 48) -> None:
        if num_objects not in (2, 3, 4):
            raise ConfigError(f"PushEnv.num_objects: expected 2, 3 or 4, found {num_objects}")
        self.observation_space = observation_space(image_size, gripper_pose=2)
        self.action_space = box(2)
        self._camera = self.resized_view(image_size)
        self._shapes, self._count = list_shapes(subset), num_objects
        self._cells = np.array(_GRID)[select_share(_GRID, subset)]
        self._object: Thing | None = None

    def reset_task(self, seed: int | None = None) -> None:
        """Draws the object to push, from `seed`."""
        self._object = self._draw_thing(np.random.default_rng(seed), [])

    def get_demonstration(self) -> np.ndarray:
        """Returns the scripted expert's action: get behind the object, then push."""
        return steer_paddle(self.scene.joints, self.scene.positions[self._choose_target(), :2])

    def _choose_target(self) -> int:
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
        return self._lay_out([things[index] for index in order])

    def _lay_out(self, things: list[Thing], fixtures: str = "") -> Scene:
        """From left to right, each in a lane of its own."""
        random, count = self.np_random, len(things)
        slack = np.sort(random.uniform(0, 0.48 - _LANE * (count - 1), count))
        xs = slack + _LANE * np.arange(count) - 0.24
        poses = np.c_[xs, random.uniform(-0.06, 0.05, count), random.uniform(-np.pi, np.pi, count)]
        return self._build_scene(things, poses, fixtures)

    def _build_scene(self, things: list[Thing], poses: np.ndarray, fixtures: str) -> Scene:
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
        return self._lay_out(things, _PANE.format(x=-0.16 if self._open_half else 0.16))

    def _choose_target(self) -> int:
        half = self._open_half if self._is_informed else 0
        return self._targets[half % len(self._targets)]


_TINTED_STRIP = f'<geom {_FLAT} size="0.7 0.15 0.0005" pos="0 0.3 0" rgba="{{}} {{}} {{}} 1"/>'


@gin.configurable
class LookalikePushEnv(PushEnv):
    """Of three objects, two share a colour and two a shape. Each episode has its own `Look`.

    Args:
      subset: Whose objects to use. "train" generates its shapes, and "validation" and "test" each
        have eight of the named ones. No two share a cell of a 5 × 5 × 5 grid of colours.
      same_color: Whether both distractors have the object's colour.
    """

    view = RayCamera(pitch=80, distance=0.95, field_of_view=39, size=160)

    def __init__(
        self, subset: str = "train", same_color: bool = False, image_size: int = 80
    ) -> None:
        super().__init__(subset, 3, image_size)
        self._subset, self._has_one_color = subset, same_color

    def _draw_shape(self, random: np.random.Generator, others: list[Thing]) -> Any:
        return draw_shape(self._subset, random, [thing.shape for thing in others])

    def _draw_things(self, count: int) -> list[Thing]:
        target, first, second = super()._draw_things(count)
        tinted = dataclasses.replace(first, colors=target.colors)
        if self._has_one_color:
            return [target, tinted, dataclasses.replace(second, colors=target.colors)]
        # Three corners of a table of two shapes and two colours. The task's may be any of them.
        corners = [tinted, dataclasses.replace(first, shape=target.shape), first]
        return [target, *(corners[n] for n in self.np_random.permutation(3)[:2])]

    def _build_scene(self, things: list[Thing], poses: np.ndarray, fixtures: str) -> Scene:
        self._look = Look(self.np_random, self.view, things)
        strip = _TINTED_STRIP.format(*(1.06 * self._look.table_color))
        return Scene(*self._draw_tool(), things, poses, (0.9, 0.9), strip + fixtures)

    def _draw_tool(self) -> tuple[Any, list[float]]:
        return PADDLE, [self.np_random.uniform(-0.2, 0.2), START]

    def _picture(self) -> np.ndarray:
        return self._look.render(self.scene, self._camera.size)

    def render(self) -> Any:
        return self._look.render(self.scene, self.view.size)


@gin.configurable
class HandPushEnv(LookalikePushEnv):
    """The same tasks, done by a person: a hand and forearm, of any skin tone, with no sensor.

    The expert comes in from a corner, sways, pushes on a slant and keeps no steady pace. Its
    `gripper_pose` is always zero.
    """

    horizon = 24

    def _draw_tool(self) -> tuple[Any, list[float]]:
        random = self.np_random
        skin = np.array([0.95, 0.75, 0.62]) * random.uniform(0.3, 1) ** np.array([0.9, 1.1, 1.2])
        self._slant, self._phase = random.uniform(-0.3, 0.3), random.uniform(0, 2 * np.pi)
        return hand(skin, random.uniform(-25, 25)), [random.choice([-0.24, 0.24]), -0.24]

    def get_demonstration(self) -> np.ndarray:
        """Returns the person's next move."""
        place, beat = self.scene.joints, self._phase + 1.3 * self.num_steps
        way = REACH * super().get_demonstration() - place
        way *= min(1, (0.055 + 0.025 * np.sin(beat)) / (np.abs(way).max() + 1e-9))
        is_pushing = place[1] > self.scene.positions[self._choose_target(), 1] - 0.07
        way += [self._slant * way[1], 0] if is_pushing else [0, 0.02 * np.cos(beat)]
        return ((place + way) / REACH).astype(np.float32)

    def observe(self) -> dict[str, np.ndarray]:
        return super().observe() | {"gripper_pose": np.zeros(2, np.float32)}


BIN = 0.065  # Half of its width.
_BELT_LANE, _END, _BEYOND = 0.135, 0.43, 0.28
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
        right, offset = divmod(
            2 * _BELT_LANE - self._carry + random.uniform(-0.015, 0.015), _BELT_LANE
        )
        xs = offset + _BELT_LANE * np.arange(-2, 2)
        spare = random.choice([lane for lane in range(4) if lane != right])
        self._targets = [lane for lane in range(4) if lane != spare]
        central = min(self._targets, key=lambda lane: abs(xs[lane]))
        self._chosen = int(right) if options.get("informed", True) else central
        poses = np.c_[xs, random.uniform(-0.06, 0.05, 4), random.uniform(-np.pi, np.pi, 4)]
        return self._build_scene([other if n == spare else target for n in range(4)], poses, "")

    def _build_scene(self, things: list[Thing], poses: np.ndarray, fixtures: str) -> Scene:
        start = [self.np_random.uniform(-0.2, 0.2), START]
        return Scene(PADDLE, start, things, poses, (0.9, 0.9), _BELT)

    def _choose_target(self) -> int:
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
