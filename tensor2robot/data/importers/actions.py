"""Actions for demonstrations that recorded only where the robot was."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensor2robot.data.importers.episode import Episode, Stream, own
from tensor2robot.data.importers.notes import note
from tensor2robot.errors import ConfigError, DataError, check_choice, did_you_mean

KINDS, ORDERS = ("next", "delta"), ("xyzw", "wxyz")


def with_actions(
    episode: Episode,
    key: str,
    kind: str = "delta",
    *,
    angles: Sequence[int] = (),
    quaternions: Sequence[int] = (),
    quaternion_order: str | None = None,
    absolute: Sequence[int] = (),
) -> Episode:
    """Returns the episode with the stream `action`, made from each step's pose and the next one's.

    The last step has no next pose, so it is left out of every stream.

    Args:
      episode: One that has no `action`.
      key: The stream of poses, [steps, numbers].
      kind: "next" for the next pose, or "delta" for the change to it.
      angles: The columns that are angles in radians. Their change is taken the short way round, and
        their next value is the present one plus that change, so neither jumps by 2π.
      quaternions: The first column of each unit quaternion. Its change is the rotation `d`, with
        w ≥ 0, for which `next = d * present`. Its next value has the sign nearer to the present
        one. Columns that `episode.columns` names x, y, z and w are found without this.
      quaternion_order: "xyzw" or "wxyz". It is needed with `quaternions`.
      absolute: The columns that take their next value even in a delta, such as a gripper's.

    Raises:
      ConfigError: If an argument does not fit the episode.
      DataError: If the columns of a quaternion are not of length 1.
    """
    check_choice("kind", kind, KINDS)
    key, where = key.strip("/"), f"Episode {episode.name}" if episode.name else "The episode"
    if key not in episode.steps:
        raise ConfigError(f"{where} has no poses under {key!r}.{did_you_mean(key, episode.steps)}")
    if "action" in episode.steps:
        raise ConfigError(f"{where} has an 'action' already, so none is made from {key!r}")
    given = np.array(list(episode.steps[key]))
    if given.ndim > 2 or given.dtype.kind not in "biuf":
        raise ConfigError(f"{where}, {key}: expected a vector at each step, found {given.shape}")
    poses = (given if given.ndim == 2 else given[:, None]).astype(float)
    names = list(episode.columns.get(key, ()))
    if quaternions:
        order = check_choice("quaternion_order", quaternion_order, ORDERS)
        orders = dict.fromkeys(quaternions, str(order))
    else:
        orders = _named_quaternions(names)
    width, in_quaternions = poses.shape[1], [start + i for start in orders for i in range(4)]
    special = [*angles, *absolute, *in_quaternions]
    if len(poses) and any(not -width <= column < width for column in special):
        raise ConfigError(f"{where}, {key}: expected columns below {width}, found {special}")

    present, following = poses[:-1], poses[1:]
    action = following - present
    if len(action):
        action[:, list(angles)] = (action[:, list(angles)] + np.pi) % (2 * np.pi) - np.pi
        jumps = (np.abs(np.abs(action) - 2 * np.pi) < 0.5) & (np.abs(np.abs(present) - np.pi) < 0.5)
        if wrapped := np.flatnonzero(jumps.any(0)).tolist():
            note(
                f"{key} jumps by 2π in the columns {wrapped}; name them as angles",
                episode.name or None,
            )
        if kind == "next":
            action += present
        action[:, list(absolute)] = following[:, list(absolute)]
        for start, order in orders.items():
            columns = [start + order.index(axis) for axis in "xyzw"]
            action[:, columns] = _turn(poses[:, columns], kind, f"{where}, {key}")
    action = action.astype(np.float32 if given.dtype == np.float32 else float)
    steps = {name: _but_last(stream) for name, stream in {**episode.steps, key: given}.items()}
    columns_by_key = {**episode.columns, **({"action": names} if names else {})}
    return episode.replace(steps={**steps, "action": action}, columns=columns_by_key)


def _named_quaternions(names: Sequence[str]) -> dict[int, str]:
    axes = "".join(name[-1] if re.search(r"(^|[._/q])[xyzw]$", name) else "-" for name in names)
    # In x, y, z, w, x, y, z the w may belong to either side; only its name's stem can tell.
    return {
        start: axes[start : start + 4]
        for start in range(len(names))
        if axes[start : start + 4] in ORDERS
        and len({n[:-1] for n in names[start : start + 4]}) == 1
    }


def _turn(quaternions: np.ndarray, kind: str, where: str) -> np.ndarray:
    """The next rotation, or the change to it, from and to x, y, z, w."""
    lengths = np.linalg.norm(quaternions, axis=1, keepdims=True)
    if np.any(wrong := np.abs(lengths - 1) > 0.05):
        raise DataError(f"{where}: expected quaternions of length 1, found {lengths[wrong][0]:.3g}")
    units = quaternions / lengths
    present, following = units[:-1], units[1:]
    cosine = np.sum(present * following, axis=1, keepdims=True)
    following = np.where(cosine < 0, -following, following)  # q and -q are one rotation.
    if kind == "next":
        return following
    (u, a), (v, b) = np.split(following, [3], axis=1), np.split(present, [3], axis=1)
    return np.concatenate([b * u - a * v - np.cross(u, v), np.abs(cosine)], axis=1)


def _but_last(stream: Stream) -> Any:
    if isinstance(stream, dict):
        return {key: _but_last(inner) for key, inner in stream.items()}
    return stream[:-1] if isinstance(stream, np.ndarray | Sequence) else _lagging(stream)


def _lagging(stream: Stream) -> Iterator[Any]:
    for step, _ in itertools.pairwise(map(own, stream)):
        yield step
