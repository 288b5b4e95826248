"""Scripted grasps from a cluttered table, with the pictures that Grasp2Vec learns from."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensor2robot.research.simulation import GRIPPER, RayCamera, Scene, Thing
from tensor2robot.research.simulation.scene import FLOOR, OPEN, close_and_lift
from tensor2robot.research.simulation.things import COLORS, draw_shape, scatter

_PALETTE = [*COLORS.values(), (0.1, 0.85, 0.85)]
_PARKED = (1.0, 0.0, 0.1, 0.0, OPEN, OPEN)


class Grasp(NamedTuple):
    """The model's three images and, for scoring, the objects, which it held, and its pixels."""

    images: dict[str, np.ndarray]
    things: Sequence[Thing]
    held: int
    mask: np.ndarray

    @property
    def kind(self) -> str:
        """The held object's shape and colour."""
        return f"{self.things[self.held].shape} {self.things[self.held].colors}"


def draw_things(subset: str, count: int, random: np.random.Generator) -> list[Thing]:
    """The objects of a scene. Each shares its colour with another, of another shape."""
    shades = random.permutation(len(_PALETTE))[: count // 2]
    things: list[Thing] = []
    for shade in np.resize(shades, count):
        colors = (_PALETTE[shade],)
        shape = draw_shape(subset, random, [t.shape for t in things if t.colors == colors])
        things.append(Thing(shape, colors, random.uniform(0.037, 0.043)))
    return things


def scatter_things(things: Sequence[Thing], random: np.random.Generator) -> Scene:
    """Those objects in a new layout, with the gripper out of sight."""
    poses = scatter(random, len(things), (0.12, 0.12), 0.085)
    return Scene(GRIPPER, _PARKED, things, poses, (0.5, 0.5))


def create_camera(size: int) -> RayCamera:
    """The camera that sees scenes."""
    return RayCamera(pitch=90, distance=1.0, field_of_view=18.5, size=size)


def grasp_at(scene: Scene, x: float, y: float, yaw: float) -> int | None:
    """Lowers the gripper there, closes and lifts it, and returns what it holds."""
    scene.place([x, y, 0.04, yaw, OPEN, OPEN])
    scene.move([x, y, FLOOR, yaw, OPEN, OPEN], 0.16)
    close_and_lift(scene)
    return scene.lifted


def grasp_in_turn(
    things: Sequence[Thing],
    random: np.random.Generator,
    count: int,
    scene_size: int,
    goal_size: int,
) -> Iterator[Grasp]:
    """Scatters those objects, tries to grasp `count` of them, and yields each success."""
    scene, camera = scatter_things(things, random), create_camera(scene_size)
    before = scene.render(camera)
    for aim in random.permutation(len(things))[:count]:
        owners = scene.segment(camera)
        x, y = scene.positions[aim, :2] + random.normal(0, 0.003, 2)
        yaw = scene.yaws[aim] + np.pi * random.integers(2) + random.normal(0, 0.1)
        if abs(x) > 1:  # An earlier grasp took it by accident.
            continue
        held = grasp_at(scene, x, y, yaw)
        x, y, z, *_ = scene.joints
        turn = random.uniform(0, 360)
        goal = scene.render(RayCamera(turn, -90, z - 0.005, 56, goal_size, (x, y, z)))
        if held is not None:
            scene.put_away(held)
        scene.place(_PARKED)
        after = scene.render(camera)
        if held is not None:
            images = {"pregrasp_image": before, "postgrasp_image": after, "goal_image": goal}
            yield Grasp(images, things, held, owners == held)
        before = after
