"""Goals in hindsight: poses that a demonstration went on to reach.

The demonstrations stop at about 85% coverage, so none shows the small last pushes that success
needs. Every push, though, shows how to reach the pose at which it ended.
"""

import numpy as np

NUM_GOALS = 8

_SOON = (3.0, 6.0, 12.0)  # Pixels of the block's further travel.
_RADIUS = 50.0  # Turns an angle into pixels.
_AT_REST = 0.1


def later_poses(poses: np.ndarray) -> np.ndarray:
    """For each of the block's [steps, 3] poses, `NUM_GOALS` that come after it.

    They are a few pixels on, at the ends of the next two pushes, and, several times, the last.
    """
    steps, last = np.arange(len(poses)), len(poses) - 1
    smooth = np.c_[poses[:, :2], _RADIUS * np.unwrap(poses[:, 2])]
    moves = np.linalg.norm(np.diff(smooth, axis=0, prepend=smooth[:1]), axis=1)
    travel, is_moving = np.cumsum(moves), moves > _AT_REST
    ends = np.r_[np.flatnonzero(is_moving[:-1] & ~is_moving[1:]), last, last, last]
    push = np.searchsorted(ends[:-3], steps, "right")
    later = [*(np.searchsorted(travel, travel + d) for d in _SOON), ends[push], ends[push + 1]]
    later += [np.full_like(steps, last)] * (NUM_GOALS - len(later))
    return poses[np.minimum(np.stack(later, 1), last)]
