"""A hand that must reach a red disc, which only its wrist camera sees."""

import numpy as np

GOALS = np.array([[-60, -50], [60, -40], [50, 60], [-50, 55], [0, 5.0]])


def look(to_goal, light=1.0):
    """A wrist camera over a red disc, with a blue strip of the hand in view."""
    y, x = np.mgrid[-120:120:90j, -160:160:120j]
    frame = np.full((90, 120, 3), (120.0, 110, 90))
    frame[np.hypot(x - to_goal[0], y - to_goal[1]) < 20] = 200, 20, 20
    frame[:, :8] = 30, 30, 180
    return (frame * light).astype(np.uint8)


def demonstrate(goal, steps=25):
    """In millimetres. Each action is the target that the hand then moves half of the way to."""
    hand, rows = np.zeros(2), []
    for _ in range(steps):
        target = hand + 0.3 * (goal - hand)
        rows.append(
            {"wrist": look(goal - hand), "hand": hand, "action": target, "timestamp": len(rows)}
        )
        hand = (hand + target) / 2
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}
