"""ML1's control: read the goal off the demonstration's end, and go there by hand."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_HAND, _OBJECT = slice(0, 3), slice(4, 7)
_SHORT = 0.45  # A demonstration ends about this many decimetres short of its goal.


class GoalRule:
    """Takes the hand, or the object if that moved, a little past where it ended before."""

    def adapt(self, episodes: Sequence[Sequence[Any]]) -> None:
        """Takes one demonstration's steps."""
        states = np.array([step.next_obs["gripper_pose"] for step in episodes[0]])
        self._carries = np.linalg.norm(states[-1, _OBJECT] - states[0, _OBJECT]) > 0.4
        path = states[-4:, _OBJECT if self._carries else _HAND]
        heading = path[-1] - path[0]
        self._goal = path[-1] + _SHORT * heading / (np.linalg.norm(heading) + 1e-9)

    def reset(self) -> None:
        self._steps_closed = 0

    def sample_action(self, observation: Any, explore_prob: Any = None) -> tuple[Any, Any]:
        hand, thing = (observation["gripper_pose"][part] for part in (_HAND, _OBJECT))
        way = thing + np.array([-0.05, 0, 0]) - hand
        if not self._carries:
            way = self._goal - hand
        elif self._steps_closed or np.linalg.norm(way) < 0.4:
            self._steps_closed += 1
            way = self._goal - thing if self._steps_closed > 10 else way
        elif np.linalg.norm(way[:2]) > 0.2:
            way[2] += 1
        return np.r_[np.clip(way, -1, 1), float(self._steps_closed > 0)], None
