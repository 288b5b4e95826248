"""What an action means, where its demonstrations leave no doubt. It needs NumPy alone."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence

import numpy as np

from tensor2robot.specs.description import Description, Part

_MIN_STEPS = 20  # Fewer leave doubt.
# An observation of the last command follows it perfectly, and is no pose.
_NO_POSE = re.compile("action|command|cmd|prev|last|goal|target|vel|speed|effort|torque", re.I)


def infer_parts(
    actions: Sequence[np.ndarray],
    observations: Sequence[Mapping[str, np.ndarray]],
    description: Description,
    key: str = "action",
) -> list[Part]:
    """Says which of an action's columns are targets, changes, angles or grippers.

    A target lies close to an observed column, which moves towards it. A change is in proportion to
    how an observed column moves next. An angle jumps by a whole turn.

    Args:
      actions: Each episode's [steps, columns].
      observations: Each episode's vectors by record key, as [steps, columns].
      description: Names the columns, if it can.
      key: The action's record key.
    """
    action = np.concatenate([episode[:-1] for episode in actions])
    if len(action) < _MIN_STEPS:
        return [Part(action.shape[1])]
    names, now, moves = [], [], []
    for name, first in observations[0].items():
        columns = description.columns.get(name, [""] * first.shape[1])
        for column in range(first.shape[1]):
            if not _NO_POSE.search(f"{name} {columns[column]}"):
                episodes = [episode[name][:, column] for episode in observations]
                period = angle.turn if (angle := _find_angle(episodes)) else np.inf
                names.append((name, column))
                now.append(np.concatenate([own[:-1] for own in episodes]))
                moves.append(_wrap(np.concatenate([np.diff(own) for own in episodes]), period))
    poses, changes = np.array(now), np.array(moves)
    found, labels = [], description.columns.get(key, [""] * action.shape[1])
    for column, values in enumerate(action.T):
        part = _find_angle([episode[:, column] for episode in actions]) or Part(1)
        if names and values.std():
            part = _find_control(part, values, poses, changes, names)
        found.append(_mark_gripper(part, action, column, labels[column]))
    return _join_parts(_extend_over_idle_columns(found, action, poses, names))


def _find_angle(episodes: Sequence[np.ndarray]) -> Part | None:
    """A column that is smooth but for jumps of a whole turn."""
    steps = np.abs(np.concatenate([np.diff(episode) for episode in episodes]))
    for part in (Part(1, "angle"), Part(1, "angle", "deg")):
        is_smooth = np.abs(_wrap(steps, part.turn)).max() < 0.1 * part.turn
        if is_smooth and 0.9 * part.turn < steps.max() <= part.turn and len(np.unique(steps)) > 2:
            return part
    return None


def _wrap(values: np.ndarray, turn: float) -> np.ndarray:
    return values if turn == np.inf else values - turn * np.round(values / turn)


def _find_control(
    part: Part,
    values: np.ndarray,
    now: np.ndarray,
    moves: np.ndarray,
    names: Sequence[tuple[str, int]],
) -> Part:
    gaps = _wrap(values - now, part.turn if part.kind == "angle" else np.inf)
    closeness = np.sqrt(np.mean(gaps**2, 1)) / values.std()
    best = closeness.argmin()
    if closeness[best] < 0.5:  # So it is no change, even if another column moves as it does.
        gap, move = gaps[best], moves[best]
        follows = _cosines(move[None], gap)[0] > 0.3 and move @ gap <= 1.5 * (gap @ gap)
        is_proportional = abs(_cosines(gap[None], now[best])[0]) > 0.9
        control = "target" if follows and not is_proportional else None
    else:
        # Without their means too, since both may just be far from zero.
        centered = _cosines(moves - moves.mean(1)[:, None], values - values.mean())
        agreement = np.minimum(np.abs(_cosines(moves, values)), np.abs(centered))
        best = agreement.argmax()
        # A target on its way to 0 is in proportion both to a column and to its moves.
        is_proportional = abs(_cosines(now, values)[best]) > 0.95
        control = "change" if agreement[best] > 0.85 and not is_proportional else None
    if control is None:
        return part
    key, column = names[best]
    return dataclasses.replace(part, control=control, observation=key, start=column)


def _mark_gripper(part: Part, action: np.ndarray, column: int, name: str) -> Part:
    """A gripper holds still by staying as it was. A move of two values must stop."""
    values, size = action[:, column], action.shape[1]
    if part.control == "change" or not values.std():
        return part
    is_named = "grip" in name.lower()
    is_last = column == size - 1 > 0 or (size >= 8 and column + 1 == size / 2)  # Of an arm.
    largest = np.abs(action).max(0)
    usual = np.median(np.delete(largest, column)) if size > 1 else np.inf
    if len(np.unique(values)) == 2 and np.mean(np.diff(values) != 0) < 0.2:
        stands_out = largest[column] >= 1 or largest[column] > usual
        is_gripper = is_named or part.control == "target" or (is_last and stands_out)
        return dataclasses.replace(part, kind="binary") if is_gripper else part
    is_opening = values.min() >= 0 and (
        is_named or (is_last and size > 3 and largest[column] > 5 * usual)
    )
    return dataclasses.replace(part, control="target") if is_opening else part


def _cosines(rows: np.ndarray, vector: np.ndarray) -> np.ndarray:
    return rows @ vector / np.maximum(np.linalg.norm(rows, axis=1) * np.linalg.norm(vector), 1e-30)


def _extend_over_idle_columns(
    found: list[Part], action: np.ndarray, now: np.ndarray, names: Sequence[tuple[str, int]]
) -> list[Part]:
    """A column that never moves shows nothing itself, but the rest of its action may."""
    controls = {
        (p.control, p.observation, p.start - n) for n, p in enumerate(found) if p.observation
    }
    spreads = action.std(0)
    if len(controls) != 1:
        return found
    control, key, offset = controls.pop()
    tolerance = 0.05 * spreads.max()
    for column in np.flatnonzero(spreads < 0.01 * spreads.max()):
        values, name = action[:, column], (str(key), offset + int(column))
        if control == "change" and np.abs(values).max() <= tolerance:
            found[column] = Part(1, control="change")
        if control == "target" and name in names:
            is_there = np.abs(values - now[names.index(name)]).max() <= tolerance
            if is_there:
                found[column] = Part(1, control="target", observation=key, start=name[1])
    return found


def _join_parts(columns: Sequence[Part]) -> list[Part]:
    def meaning(numbered: tuple[int, Part]) -> tuple[object, ...]:
        number, part = numbered
        offset = part.observation and part.start - number
        return part.kind, part.unit, part.control, part.observation, offset

    runs = [list(run) for _, run in itertools.groupby(enumerate(columns), meaning)]
    return [dataclasses.replace(run[0][1], size=len(run)) for run in runs]
