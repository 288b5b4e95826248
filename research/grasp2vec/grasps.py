"""Scripted grasps from a cluttered table, with the pictures that Grasp2Vec learns from."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensor2robot.research.simulation import GRIPPER, SHAPES, RayCamera, Scene, Thing
from tensor2robot.research.simulation.things import COLORS, scatter, share_of
from tensor2robot.research.simulation.tools import FLOOR, OPEN, close_and_lift

_PALETTE = list(COLORS.values())[:5]
_KINDS = list(itertools.product(SHAPES, itertools.permutations(_PALETTE, 2)))
_PARKED = (1.0, 0.0, 0.1, 0.0, OPEN, OPEN)


class Grasp(NamedTuple):
    """The model's three images and, for scoring alone, what was grasped and its pixels."""

    images: dict[str, np.ndarray]
    kind: int
    mask: np.ndarray


def kinds_of(subset: str) -> list[int]:
    """A subset's share of the 320 objects: 16 shapes in each ordered pair of 5 colours."""
    return share_of(_KINDS, subset)


def grasp_in_turn(
    kinds: Sequence[int], random: np.random.Generator, count: int, scene_size: int, goal_size: int
) -> Iterator[Grasp]:
    """Scatters those objects, tries to grasp `count` of them, and yields each success."""
    things = [Thing(*_KINDS[kind], random.uniform(0.037, 0.043)) for kind in kinds]
    poses = scatter(random, len(things), (0.12, 0.12), 0.085)
    scene = Scene(GRIPPER, _PARKED, things, poses, (0.5, 0.5))
    overhead = RayCamera(pitch=90, distance=1.0, field_of_view=18.5, size=scene_size)
    before = scene.render(overhead)
    for aim in random.permutation(len(things))[:count]:
        owners = scene.segment(overhead)
        x, y = scene.positions[aim, :2] + random.normal(0, 0.003, 2)
        yaw = scene.yaws[aim] + np.pi * random.integers(2) + random.normal(0, 0.1)
        if abs(x) > 1:  # An earlier grasp took it by accident.
            continue
        scene.place([x, y, 0.04, yaw, OPEN, OPEN])
        scene.move([x, y, FLOOR, yaw, OPEN, OPEN], 0.16)
        close_and_lift(scene)
        x, y, z, *_ = scene.joints
        turn = random.uniform(0, 360)
        shown = scene.render(RayCamera(turn, -90, z - 0.005, 56, goal_size, (x, y, z)))
        if (held := scene.lifted) is not None:
            scene.put_away(held)
        scene.place(_PARKED)
        after = scene.render(overhead)
        if held is not None:
            images = {"pregrasp_image": before, "postgrasp_image": after, "goal_image": shown}
            yield Grasp(images, kinds[held], owners == held)
        before = after
