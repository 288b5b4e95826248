"""Scripted grasps from a cluttered table, with the pictures that Grasp2Vec learns from."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensor2robot.errors import check_choice
from tensor2robot.research.simulation import GRIPPER, SHAPES, RayCamera, Scene, Thing
from tensor2robot.research.simulation.things import COLORS, scatter
from tensor2robot.research.simulation.tools import FLOOR, OPEN, close_and_lift

_PALETTE = [*COLORS.values(), (0.1, 0.85, 0.85)]
_KINDS = list(itertools.product(_PALETTE, SHAPES))
_HELD_OUT = {0: "test", 5: "test", 10: "test", 3: "validation", 8: "validation", 13: "validation"}
_PARKED = (1.0, 0.0, 0.1, 0.0, OPEN, OPEN)


class Grasp(NamedTuple):
    """The model's three images and, for scoring alone, what was grasped and its pixels."""

    images: dict[str, np.ndarray]
    kind: int
    mask: np.ndarray


def kinds_of(subset: str) -> list[int]:
    """Of 16 shapes in 7 colours, "validation" and "test" each have their own 3 in each colour."""
    check_choice("subset", subset, ("train", "validation", "test"))
    places = (sum(divmod(kind, len(SHAPES))) % len(SHAPES) for kind in range(len(_KINDS)))
    return [kind for kind, place in enumerate(places) if _HELD_OUT.get(place, "train") == subset]


def draw_kinds(subset: str, count: int, random: np.random.Generator) -> list[int]:
    """The objects of a scene. Each shares its colour with at least one other."""
    by_color = np.reshape(kinds_of(subset), (len(_PALETTE), -1))
    rows = random.permuted(random.permutation(by_color), axis=1)
    return [*rows[: count // 2, :2].ravel().tolist(), *rows[0, 2 : 2 + count % 2].tolist()]


def grasp_in_turn(
    kinds: Sequence[int], random: np.random.Generator, count: int, scene_size: int, goal_size: int
) -> Iterator[Grasp]:
    """Scatters those objects, tries to grasp `count` of them, and yields each success."""
    looks = (_KINDS[kind] for kind in kinds)
    things = [Thing(shape, (color,), random.uniform(0.037, 0.043)) for color, shape in looks]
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
