"""The controls that see: each plans a grasp, goes above it, looks again, and closes."""

import abc
import functools
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot.research.qtopt.environment import STRIDE, TURN, half_view
from tensor2robot.research.qtopt.glimpse import glimpses, occupancy
from tensor2robot.research.simulation.tools import OPEN

_CLEAR = 0.045  # The least height at which the fingers pass over objects.
_occupancy = tf.function(lambda image: occupancy(tf.cast(image[None], tf.float32) / 255))


class _Rule(abc.ABC):
    def __init__(self, seed: int | None = None) -> None:
        self._left, self._looks = np.zeros(3), 2

    @abc.abstractmethod
    def _plan(self, occupied: tf.Tensor, height: float) -> np.ndarray:
        """The turn, and the way to the right and ahead, for a [1, H, W] occupancy."""

    def sample_action(self, observation: Any, explore_prob: Any = None) -> tuple[Any, Any]:
        height = STRIDE * float(observation["height_to_bottom"][0])
        if self._looks and np.abs(self._left).max() < 1e-3:
            self._left = self._plan(_occupancy(observation["image"]), height)
            self._looks -= 1
        is_there = not self._looks and np.abs(self._left).max() < 1e-3
        is_there |= observation["time"][0] > 0.8
        units = np.array([TURN, STRIDE, STRIDE])
        move = np.clip(self._left, -units, units)
        (turn, x, y), cos, sin = self._left - move, np.cos(move[0]), np.sin(move[0])
        self._left = np.array([turn, cos * x + sin * y, cos * y - sin * x])
        rise = -1 if is_there else max(-1, (_CLEAR - height) / STRIDE)
        return np.array([1 if is_there and height < 0.053 else -1, *move / units, rise]), None


class NearestBlobRule(_Rule):
    """Closes across the middle of the nearest blob."""

    def _plan(self, occupied: tf.Tensor, height: float) -> np.ndarray:
        size = occupied.shape[1]
        pixels = np.argwhere(occupied[0].numpy() > 0.5)
        if not len(pixels):
            return np.zeros(3)
        places = (pixels + 0.5 - size / 2) @ [-1j, 1] * 2 * half_view(height) / size
        middle = 0j
        for reach in (np.abs(places).min() + 0.01, *[0.045] * 6):
            blob = places[np.abs(places - middle) < reach]
            middle = blob.mean()
        return np.array([np.angle(np.square(blob - middle).sum()) / 2, middle.real, middle.imag])


class ClearanceRule(_Rule):
    """Tries every place and turn for an object between the fingers, and free table under them."""

    def _plan(self, occupied: tf.Tensor, height: float) -> np.ndarray:
        moves, points, weights = _candidates()
        seen = glimpses(occupied, np.full((1, 1), height, np.float32), moves[None], points)[
            0
        ].numpy()
        return moves[np.argmax(seen @ weights - 0.5 * np.hypot(*moves[:, 1:].T))]


@functools.cache
def _candidates() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The moves to try, the points around the gripper, and what an object at each is worth."""
    ways = np.linspace(-0.12, 0.12, 25)
    moves = np.stack(np.meshgrid(np.radians(np.arange(-90, 90, 22.5)), ways, ways), -1)
    between = [(x, y) for x in np.linspace(-0.024, 0.024, 5) for y in np.linspace(-0.015, 0.015, 5)]
    reaches = OPEN + np.array([-0.004, 0.004, 0.012])
    under = [(x, y) for x in (-0.012, 0, 0.012) for y in (*reaches, *-reaches)]
    weights = np.r_[np.full(len(between), 1 / len(between)), np.full(len(under), -4 / len(under))]
    return moves.reshape(-1, 3).astype(np.float32), np.array(between + under, np.float32), weights
