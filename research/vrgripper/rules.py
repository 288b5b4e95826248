"""The controls: policies that learn nothing, and get the same pictures and poses."""

from collections.abc import Callable, Sequence
from typing import Any

import gin
import numpy as np

from tensor2robot.research.regions.finding import COLOR, OUTLINE, PLACE, SIZE, region_finder
from tensor2robot.research.simulation.things import HEIGHT
from tensor2robot.research.vrgripper.environment import REACH, pushing_action

_NEAREST = -0.125  # No object starts nearer than this, and no tool further.
_DARK = 0.08  # The paddle is darker.
_TRACKING = 10.0  # A metre's move counts as much as this change of colour.


@gin.configurable
class MatchingRule:
    """Finds the region that the demonstration moved, and pushes the one that is most like it.

    It steers as the expert does, by where it sees the object and the paddle.

    Args:
      env_cls: The environment's class, whose average camera it knows.
      outline_weight: Of a difference in outline and size, beside one in colour. 0: colour alone.
      centring: The weight of how far from the centre a belt would leave the object.
    """

    def __init__(
        self, env_cls: Callable[[], Any], outline_weight: float = 0.0, centring: float = 0.0
    ) -> None:
        self._camera, self._weight = env_cls().view, outline_weight
        self._wanted: np.ndarray | None = None
        self._carry, self._aim = 0.0, centring
        self.reset()

    def adapt(self, episodes: Sequence[Sequence[Any]]) -> None:
        """Takes `episodes`: a demonstration's steps and, on a belt, an attempt's."""
        first, last = (self._see(episodes[0][n].obs) for n in (0, -1))
        things = _behind(first, _NEAREST)
        moves = [_gaps(last, thing).min() for thing in things]
        self._wanted, self._carry = things[np.argmax(moves)], 0.0
        for *_, step in episodes[1:]:
            x, y = self._see(step.obs)[:, PLACE].T
            self._carry = x[y.argmax()] - REACH * step.obs["gripper_pose"][0]

    def reset(self) -> None:
        """Starts an episode."""
        self._target: Any = None
        self._offset = np.zeros(2)  # Of where the paddle is seen, from where it is.

    def sample_action(self, observation: Any, explore_prob: Any = None) -> tuple[Any, Any]:
        """Returns the action for `observation`, and None. `explore_prob` plays no part."""
        seen, pose = self._see(observation), REACH * observation["gripper_pose"]
        if self._target is None:
            self._target = self._choose(_behind(seen, _NEAREST))
        self._target = seen[_gaps(seen, self._target).argmin()]
        offsets = seen[seen[:, COLOR].max(1) < _DARK, PLACE] - pose
        near = offsets[np.abs(offsets - self._offset).max(1) < 0.07]
        self._offset = near[0] if len(near) else self._offset
        return pushing_action(pose, self._target[PLACE] - self._offset), None

    def _choose(self, things: np.ndarray) -> np.ndarray:
        assert self._wanted is not None
        gaps = np.square(things - self._wanted)
        shapes = gaps[:, OUTLINE].sum(1) + 0.1 * gaps[:, SIZE].sum(1)
        costs = gaps[:, COLOR].sum(1) + self._weight * shapes
        costs += self._aim * np.abs(things[:, PLACE][:, 0] + self._carry)
        return things[costs.argmin()]

    def _see(self, observation: Any) -> np.ndarray:
        """The regions, with their places in metres on the table."""
        regions = region_finder(6)(observation["image"])
        regions[:, PLACE] = self._camera.locate(regions[:, PLACE], HEIGHT)
        return regions


def _behind(regions: np.ndarray, line: float) -> np.ndarray:
    """Those beyond that line, or all if there are none."""
    beyond = regions[regions[:, PLACE][:, 1] > line]
    return beyond if len(beyond) else regions


def _gaps(regions: np.ndarray, other: np.ndarray) -> np.ndarray:
    gaps = np.abs(regions - other)
    return _TRACKING * gaps[:, PLACE].sum(1) + gaps[:, COLOR].sum(1)
