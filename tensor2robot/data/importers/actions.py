"""What poses and actions mean, and actions for recordings that hold only where the robot was."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensor2robot.data.importers.episode import Episode, Stream, copy_step, is_action
from tensor2robot.errors import ConfigError, DataError, check_choice, did_you_mean
from tensor2robot.specs.description import QUATERNIONS, Part, slice_parts

_ORDERS = ("xyzw", "wxyz")
_NEAR = 0.08  # Of a turn. Values this close to the two ends of a range look like a wrap.


def with_actions(
    episode: Episode,
    key: str,
    kind: str = "delta",
    *,
    angles: Sequence[int] = (),
    quaternions: Sequence[int] = (),
    quaternion_order: str | None = None,
    absolute: Sequence[int] = (),
    rotation_vectors: Sequence[int] = (),
    angle_unit: str | None = None,
    linear: Sequence[int] = (),
) -> Episode:
    """Returns the episode with the stream `action`, made from each step's pose and the next one's.

    The last step has no next pose, so it is left out of every stream. A rotation's change is the
    `d` for which `next = d * present`, the short way round. Its next value is the spelling that is
    nearest to the present one.

    >>> episode = Episode({"yaw": np.array([170.0, -170.0])})
    >>> with_actions(episode, "yaw", angles=[0], angle_unit="deg").steps["action"]
    array([[20.]])

    Args:
      episode: One that has no `action`. Its `parts` and `columns` may say what the flags would.
      key: The stream of poses, [steps, numbers].
      kind: "next" for the next pose, or "delta" for the change to it.
      angles: The columns that are angles.
      quaternions: The first column of each unit quaternion.
      quaternion_order: "xyzw" or "wxyz". It is needed with `quaternions`.
      absolute: The columns that take their next value even in a delta, such as a gripper's.
      rotation_vectors: The first column of each axis that is scaled by its angle.
      angle_unit: "rad" or "deg". None: radians, and values past a whole turn are refused.
      linear: The columns that are plain numbers, although they jump as a rotation would.

    Raises:
      ConfigError: If an argument does not fit the episode.
      DataError: If columns look like a rotation and are not named as one, or the reverse.
    """
    check_choice("kind", kind, ("next", "delta"))
    check_choice("angle_unit", angle_unit, (None, "rad", "deg"))
    key, name = key.strip("/"), f"Episode {episode.name}" if episode.name else "The episode"
    if key not in episode.steps:
        raise ConfigError(f"{name} has no poses under {key!r}.{did_you_mean(key, episode.steps)}")
    if "action" in episode.steps:
        raise ConfigError(f"{name} has an 'action' already, so none is made from {key!r}")
    given, where = np.array(list(episode.steps[key])), f"{name}, {key}"
    if given.ndim > 2 or given.dtype.kind not in "biuf":
        raise ConfigError(f"{where}: expected a vector at each step, found {given.shape}")
    if not len(given):
        return episode.replace(steps={**episode.steps, key: given, "action": given})
    poses = given.reshape(len(given), -1).astype(float)
    width = poses.shape[1]

    named = [(column, Part(1, "angle", angle_unit)) for column in angles]
    named += [(start, Part(3, "rotation_vector", angle_unit)) for start in rotation_vectors]
    if quaternions:
        order = check_choice("quaternion_order", quaternion_order, _ORDERS)
        named += [(start, Part(4, f"quaternion_{order}")) for start in quaternions]
    else:
        named += _find_quaternions(episode.columns.get(key, ()))
    for start, part in [*named, *((column, Part(1)) for column in [*absolute, *linear])]:
        if start < -width or start >= width or start % width + part.size > width:
            found = f"{part.size} from {start} on"
            raise ConfigError(f"{where}: expected columns below {width}, found {found}")
    parts = _cover(width, episode.describe().parts.get(key, ()), named)
    absolute = [column % width for column in absolute]

    action, action_parts, unnamed = np.empty_like(poses[1:]), [], []
    for part, columns in slice_parts(parts):
        is_target = kind == "next" or columns.start in absolute
        action[:, columns] = _make_action(poses[:, columns], part, is_target, where)
        control = "target" if is_target else "change"
        meaning = {"control": control, "observation": key, "start": columns.start}
        action_parts.append(dataclasses.replace(part, **meaning))
        if part.kind == "vector":
            unnamed.append(columns.start)
    _check_no_wraps(poses, set(unnamed) - {n % width for n in [*absolute, *linear]}, where)

    steps = {name: _drop_last(stream) for name, stream in {**episode.steps, key: given}.items()}
    steps["action"] = action.astype(np.float32 if given.dtype == np.float32 else float)
    names = {"action": episode.columns[key]} if key in episode.columns else {}
    described = {**episode.parts, key: _join(parts), "action": _join(action_parts)}
    return episode.replace(steps=steps, columns={**episode.columns, **names}, parts=described)


def _cover(width: int, known: Sequence[Part], named: Sequence[tuple[int, Part]]) -> list[Part]:
    """A part for each rotation and for each other column: `named` by their starts, or `known`."""
    by_start = {}
    for part, columns in slice_parts(known):
        if part.kind in ("rotation_vector", *QUATERNIONS):
            by_start[columns.start] = part
        else:
            single = Part(1, part.kind, part.unit)
            by_start |= dict.fromkeys(range(columns.start, columns.stop), single)
    by_start |= {start % width: part for start, part in named}
    parts, start = [], 0
    while start < width:
        parts.append(by_start.get(start, Part(1)))
        start += parts[-1].size
    return parts


def _join(parts: Sequence[Part]) -> list[Part]:
    """Makes one part of each run of columns that mean the same."""
    joined = list(parts[:1])
    for part in parts[1:]:
        last = joined[-1]
        start = last.start + last.size if last.observation else 0
        is_rotation = last.kind in ("rotation_vector", *QUATERNIONS)
        if not is_rotation and part == dataclasses.replace(last, size=part.size, start=start):
            joined[-1] = dataclasses.replace(last, size=last.size + part.size)
        else:
            joined.append(part)
    return joined


def _make_action(poses: np.ndarray, part: Part, is_target: bool, where: str) -> np.ndarray:
    """For each step but the last, the next value of one part of a pose, or the change to it."""
    present, following = poses[:-1], poses[1:]
    if part.kind in QUATERNIONS:
        order = part.kind.removeprefix("quaternion_")
        if not _are_units(poses):
            length = np.linalg.norm(poses, axis=1)
            found = length[np.nanargmax(np.abs(length - 1))]
            raise DataError(f"{where}: expected quaternions of length 1, found {found:.3g}")
        turned = _step_quaternions(poses[:, [order.index(axis) for axis in "xyzw"]], is_target)
        return turned[:, ["xyzw".index(axis) for axis in order]]
    if part.kind not in ("angle", "rotation_vector"):
        return following if is_target else following - present
    if part.unit is None and np.any(np.abs(poses) > part.turn * (1 + _NEAR)):
        raise DataError(
            f"{where}: expected angles within one turn of radians, found "
            f"{np.nanmax(np.abs(poses)):.4g}. Give --angle_unit deg, or --angle_unit rad."
        )
    if part.kind == "rotation_vector":
        radians = 2 * np.pi / part.turn
        return _step_rotation_vectors(poses * radians, is_target) / radians
    change = (following - present + part.turn / 2) % part.turn - part.turn / 2
    return present + change if is_target else change


def _are_units(quaternions: np.ndarray) -> bool:
    return not np.any(np.abs(np.linalg.norm(quaternions, axis=1) - 1) > 0.05)


def _step_quaternions(quaternions: np.ndarray, is_target: bool) -> np.ndarray:
    """The next rotation, or the change to it, from and to x, y, z, w."""
    units = quaternions / np.linalg.norm(quaternions, axis=1, keepdims=True)
    present, following = units[:-1], units[1:]
    cosine = np.sum(present * following, axis=1, keepdims=True)
    following = np.where(cosine < 0, -following, following)  # q and -q are one rotation.
    if is_target:
        return following
    (u, a), (v, b) = np.split(following, [3], axis=1), np.split(present, [3], axis=1)
    return np.concatenate([b * u - a * v - np.cross(u, v), np.abs(cosine)], axis=1)


def _step_rotation_vectors(vectors: np.ndarray, is_target: bool) -> np.ndarray:
    """The next rotation, or the change to it, in radians."""
    angles = np.linalg.norm(vectors, axis=1, keepdims=True)
    if is_target:  # Whole turns about its axis leave a rotation as it is.
        axes = np.where(angles[1:] > 1e-9, vectors[1:], vectors[:-1])
        axes = axes / np.maximum(np.linalg.norm(axes, axis=1, keepdims=True), 1e-12)
        ahead = np.sum(vectors[:-1] * axes, axis=1, keepdims=True) - angles[1:]
        return vectors[1:] + 2 * np.pi * np.rint(ahead / (2 * np.pi)) * axes
    quaternions = np.hstack([vectors * np.sinc(angles / (2 * np.pi)) / 2, np.cos(angles / 2)])
    axes, cosines = np.split(_step_quaternions(quaternions, False), [3], axis=1)
    halves = np.arctan2(np.linalg.norm(axes, axis=1, keepdims=True), cosines)
    return 2 * axes / np.sinc(halves / np.pi)


def _check_no_wraps(poses: np.ndarray, unnamed: set[int], where: str) -> None:
    """Raises if columns that are taken for plain numbers jump as only a rotation does."""
    for size, looks_wrapped in ((4, _flips_sign), (1, _wraps), (3, _wraps_as_vector)):
        for start in sorted(unnamed):
            columns = list(range(start, start + size))
            if unnamed.issuperset(columns) and looks_wrapped(poses[:, columns]):
                raise DataError(
                    f"{where}: expected a smooth motion, found that the columns {columns} jump as "
                    "a rotation does when it wraps. Name them with --angles, --rotation_vectors "
                    "or --quaternions, and --angle_unit deg for degrees; or with --linear if they "
                    "do move so."
                )


def _flips_sign(values: np.ndarray) -> bool:
    return _are_units(values) and bool(np.any(np.sum(values[:-1] * values[1:], axis=1) < -0.5))


def _wraps(values: np.ndarray) -> bool:
    """Whether a step goes between the ends of -π to π or of 0 to 2π, or of the same in degrees."""
    for turn, first in itertools.product((2 * np.pi, 360), (-0.5, 0)):
        turns = values / turn - first
        low, high = np.minimum(turns[:-1], turns[1:]), np.maximum(turns[:-1], turns[1:])
        is_in_range = np.all((turns > -_NEAR) & (turns < 1 + _NEAR))
        if is_in_range and np.any((low < _NEAR) & (high > 1 - _NEAR)):
            return True
    return False


def _wraps_as_vector(values: np.ndarray) -> bool:
    """Whether a step is as long as a whole turn, and yet hardly turns at all."""
    for turn in (2 * np.pi, 360):
        is_long = np.linalg.norm(np.diff(values, axis=0), axis=1) > turn * (1 - 2 * _NEAR)
        if is_long.any() and np.linalg.norm(values, axis=1).max() < turn * (1 + _NEAR):
            changes = _step_rotation_vectors(values * (2 * np.pi / turn), is_target=False)
            if np.any(np.linalg.norm(changes[is_long], axis=1) < 2 * np.pi * _NEAR):
                return True
    return False


def _drop_last(stream: Stream) -> Any:
    if isinstance(stream, dict):
        return {key: _drop_last(inner) for key, inner in stream.items()}
    if isinstance(stream, np.ndarray | Sequence):
        return stream[:-1]
    return (step for step, _ in itertools.pairwise(map(copy_step, stream)))


def _find_quaternions(names: Sequence[str]) -> Iterator[tuple[int, Part]]:
    """Yields the start and the part of each four columns that are named x, y, z and w."""
    axes = "".join(name[-1] if re.search(r"(^|[._/q])[xyzw]$", name) else "-" for name in names)
    for start in range(len(names)):
        # In x, y, z, w, x, y, z the w may belong to either side; only its name's stem can tell.
        has_one_stem = len({name[:-1] for name in names[start : start + 4]}) == 1
        if axes[start : start + 4] in _ORDERS and has_one_stem:
            yield start, Part(4, f"quaternion_{axes[start : start + 4]}")


def infer_parts(episode: Episode) -> Episode:
    """Adds the parts that the columns' names and values leave no doubt about.

    Four columns named x, y, z and w of length 1 are a quaternion. An action whose columns are named
    like an observation's, and which that observation follows, is its target.
    """
    vectors = {
        key: stream
        for key, stream in episode.steps.items()
        if isinstance(stream, np.ndarray)
        and stream.shape[1:] == (len(episode.columns.get(key, ())),)
    }
    inferred = {}
    for key in vectors.keys() - episode.parts.keys():
        names, values = episode.columns[key], vectors[key]
        found = [(n, p) for n, p in _find_quaternions(names) if _are_units(values[:, n : n + 4])]
        parts = _cover(len(names), (), found)
        for other, observed in vectors.items():
            is_alike = list(episode.columns[other]) == list(names)
            if is_action(key) and not is_action(other) and is_alike and follows(observed, values):
                parts = [
                    dataclasses.replace(part, control="target", observation=other, start=at.start)
                    for part, at in slice_parts(parts)
                ]
                break
        if any(part != Part(1) for part in parts):
            inferred[key] = _join(parts)
    return episode.replace(parts={**episode.parts, **inferred}) if inferred else episode


def follows(observed: np.ndarray, action: np.ndarray) -> bool:
    """Whether an observation moves, and each of its columns stays near the action's."""
    if observed.shape != action.shape or len(observed) < 2 or action.dtype.kind != "f":
        return False
    errors, sizes = (np.sqrt(np.square(v).mean(0)) for v in (action - observed, observed))
    is_near = np.all(errors <= 0.5 * sizes + 0.05 * np.median(sizes))
    return bool(is_near and errors.sum() < 0.5 * observed.std(0).sum())


def name_targets(names: Sequence[str], observation: str, observed: Sequence[str]) -> list[Part]:
    """The parts of an action whose columns are targets for an observation's of the same names."""
    return _join(
        [
            Part(1, control="target", observation=observation, start=list(observed).index(name))
            if name in observed
            else Part(1)
            for name in names
        ]
    )
