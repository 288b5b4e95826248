"""Generated objects: flat shapes of boxes and cylinders, in one or two colours."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tensor2robot.errors import ConfigError, check_choice

Color = tuple[float, ...]
Parts = tuple[tuple[float, ...], ...]

COLORS: dict[str, Color] = {
    "red": (0.9, 0.1, 0.1),
    "green": (0.1, 0.75, 0.15),
    "blue": (0.1, 0.25, 0.95),
    "yellow": (0.95, 0.9, 0.1),
    "white": (0.95, 0.95, 0.95),
    "purple": (0.6, 0.1, 0.8),
}

# A part is a cylinder (x, y, radius) or a box (x, y, half length, half width, degrees), in units of
# the thing's size. The first part has the first colour, and the others have the second.
SHAPES: dict[str, list[tuple[float, ...]]] = {
    "bar": [(-0.5, 0, 0.5, 0.35, 0), (0.5, 0, 0.5, 0.35, 0)],
    "disc": [(0, 0, 0.7), (0, 0, 0.4)],
    "block": [(0, -0.3, 0.6, 0.3, 0), (0, 0.3, 0.6, 0.3, 0)],
    "cross": [(0, 0, 1, 0.27, 0), (0, 0, 0.75, 0.27, 90)],
    "ell": [(0, -0.25, 0.9, 0.27, 0), (-0.63, 0.4, 0.4, 0.27, 90)],
    "tee": [(0.65, 0, 0.7, 0.27, 90), (-0.3, 0, 0.7, 0.27, 0)],
    "zed": [(-0.35, 0.27, 0.6, 0.27, 0), (0.35, -0.27, 0.6, 0.27, 0)],
    "dumbbell": [(0, 0, 0.5, 0.22, 0), (-0.62, 0, 0.4), (0.62, 0, 0.4)],
    "lollipop": [(-0.45, 0, 0.55, 0.2, 0), (0.45, 0, 0.55)],
    "vee": [(-0.42, 0, 0.65, 0.24, -40), (0.42, 0, 0.65, 0.24, 40)],
    "fork": [(0, -0.3, 0.85, 0.22, 0), (-0.63, 0.25, 0.35, 0.22, 90), (0.63, 0.25, 0.35, 0.22, 90)],
    "snowman": [(-0.35, 0, 0.6), (0.58, 0, 0.4)],
    "aitch": [(0, 0, 0.5, 0.24, 0), (-0.68, 0, 0.6, 0.2, 90), (0.68, 0, 0.6, 0.2, 90)],
    "clover": [(0, 0.4, 0.42), (-0.4, -0.25, 0.42), (0.4, -0.25, 0.42)],
    "arrow": [(-0.4, 0, 0.6, 0.22, 0), (0.42, 0, 0.42, 0.42, 45)],
    "capsule": [(0, 0, 0.55, 0.42, 0), (-0.55, 0, 0.42), (0.55, 0, 0.42)],
}
_SUBSETS = {"train": slice(0, 10), "validation": slice(10, 13), "test": slice(13, None)}
HEIGHT = 0.03


def list_shapes(subset: str) -> list[str]:
    """The shapes of "train", "validation" or "test". No two of those share one."""
    return list(SHAPES)[_SUBSETS[check_choice("subset", subset, _SUBSETS)]]


def draw_shape(subset: str, random: np.random.Generator, taken: Sequence[Any] = ()) -> str | Parts:
    """A new shape for "train", and else one of the subset's eight `SHAPES`, not `taken`."""
    if check_choice("subset", subset, _SUBSETS) == "train":
        return _generate_shape(random)
    named = list(SHAPES)[subset == "test" :: 2]
    return str(random.choice([shape for shape in named if shape not in taken]))


def _generate_shape(random: np.random.Generator) -> Parts:
    """Two or three parts that touch, around their middle, and about as large as one of `SHAPES`."""

    def extent(degrees: float) -> list[float]:
        if random.random() < 0.3:
            return [random.uniform(0.35, 0.65)]
        return [random.uniform(0.45, 0.9), 0.2 + 0.3 * random.random() ** 3, degrees]

    def across() -> list[float]:
        return extent(random.choice([90, random.uniform(40, 140)]))

    def tip(part: Sequence[float]) -> np.ndarray:
        turn = np.radians(part[2]) if len(part) == 3 else random.uniform(0, 2 * np.pi)
        return 0.8 * part[0] * np.array([np.cos(turn), np.sin(turn)])

    parts = [[0, 0, *extent(0)]]
    joint, limb = tip(parts[0][2:]) * random.choice([0, 1, 1, 1]), across()
    parts.append([*joint + tip(limb) * random.integers(-1, 2), *limb])
    if random.random() < 0.5:
        limb = limb if random.random() < 0.6 else across()
        parts.append([*-joint + tip(limb) * random.integers(-1, 2), *limb])
    places, sizes = np.array([p[:2] for p in parts]), np.array([p[2] for p in parts])
    places = places - np.average(places, 0, sizes)
    scale = random.uniform(0.9, 1.3) / (np.hypot(*places.T) + sizes).max()
    return tuple(
        (*scale * place, *(max(0.2, scale * length) for length in part[2:4]), *part[4:])
        for place, part in zip(places, parts, strict=True)
    )


def select_share(items: Sequence[object], subset: str) -> list[int]:
    """The positions of a subset's fixed share of `items`: 70%, 15% and 15% of them."""
    order, held_out = np.random.default_rng(0).permutation(len(items)), round(0.15 * len(items))
    test, validation, train = np.split(order, [held_out, 2 * held_out])
    shares = {"train": train, "validation": validation, "test": test}
    return sorted(shares[check_choice("subset", subset, shares)].tolist())


@dataclasses.dataclass(frozen=True)
class Thing:
    """An object that slides, tips and can be lifted.

    Attributes:
      shape: A key of `SHAPES`, or parts like those in it.
      colors: One or two (red, green, blue), from 0 to 1.
      size: In metres. No part reaches much further than this from the centre.
    """

    shape: str | Parts
    colors: tuple[Color, ...]
    size: float = 0.04

    def mjcf(self, name: str, x: float, y: float, yaw: float) -> str:
        """Returns a free body called `name` that rests at `x`, `y`, turned by `yaw` radians."""
        shape = self.shape
        parts = (
            shape
            if isinstance(shape, tuple)
            else SHAPES[check_choice("Thing.shape", shape, SHAPES)]
        )
        geoms = "".join(self._geom(part, min(n, 1)) for n, part in enumerate(parts))
        place = f'pos="{x} {y} 0" euler="0 0 {np.degrees(yaw)}"'
        return f'<body name="{name}" {place}><freejoint/>{geoms}</body>'

    def _geom(self, part: tuple[float, ...], tone: int) -> str:
        x, y, *extent = (self.size * value for value in part[:4])
        # Where two parts overlap, the second is seen. The first's margin keeps the thing level.
        margin, middle = 0.0003 * (1 - tone), HEIGHT / 2
        kind, degrees = ("box", part[4]) if len(part) == 5 else ("cylinder", 0)
        size, rgb = (" ".join(map(str, v)) for v in (extent, self.colors[tone % len(self.colors)]))
        return (
            f'<geom type="{kind}" size="{size} {middle - margin}" pos="{x} {y} {middle}" '
            f'euler="0 0 {degrees}" rgba="{rgb} 1" density="2000" margin="{margin}"/>'
        )


def scatter(
    random: np.random.Generator, count: int, reach: Sequence[float], gap: ArrayLike
) -> np.ndarray:
    """Draws [count, 3] poses (x, y, yaw) within ±`reach`, `gap` apart, which may be by pair."""
    gaps = np.broadcast_to(gap, (count, count))
    for _ in range(100):
        places: list[np.ndarray] = []
        for place in random.uniform(-1, 1, (20 * count, 2)) * reach:
            if all(
                np.hypot(*(place - other)) >= gaps[len(places), n] for n, other in enumerate(places)
            ):
                places.append(place)
            if len(places) == count:
                return np.c_[places, random.uniform(-np.pi, np.pi, count)]
    raise ConfigError(f"Found no room for {count} objects {gaps.min()} m apart. Ask for fewer.")
