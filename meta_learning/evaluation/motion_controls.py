"""Staying still and going on as before: controls that see only an episode's past actions.

For absolute actions, such as a target pose, staying still repeats the last action, and constant
velocity continues the line through the last two. For relative ones, such as a change in pose or a
velocity, staying still is zero and constant velocity repeats the last action. An episode starts at
rest, which for absolute actions is at its first action.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from tensor2robot.errors import ConfigError, check_choice

STILL, CONSTANT_VELOCITY = "still", "constant_velocity"
ABSOLUTE, RELATIVE = KINDS = "absolute", "relative"

# A kind for all labels or for each, or one for each number along a label's last axis.
Kind = str | Sequence[str]
ActionKinds = Kind | Mapping[str, Kind] | None


def readings(
    kinds: ActionKinds, labels: Mapping[str, np.ndarray]
) -> dict[str, dict[str, np.ndarray]]:
    """By the ending of a control's name, which numbers of each label are absolute.

    Data does not say which kind its actions are, so with no `kinds` both readings are given.
    """
    if kinds is None:
        return {f"_if_{kind}": readings(kind, labels)[""] for kind in KINDS}
    by_label = kinds if isinstance(kinds, Mapping) else dict.fromkeys(labels, kinds)
    if by_label.keys() != labels.keys():
        raise ConfigError(f"actions: expected the labels {list(labels)}, found {list(by_label)}")
    found = {}
    for key, kind in by_label.items():
        each = [kind] if isinstance(kind, str) else kind
        if len(each) not in (1, *labels[key].shape[1:][-1:]):
            raise ConfigError(
                f"actions: expected one kind for {key!r}, or one for each number on the last axis "
                f"of {list(labels[key].shape[1:])}; found {len(each)}"
            )
        found[key] = np.array(
            [check_choice("actions", k, KINDS) == ABSOLUTE for k in each]
        ).squeeze()
    return {"": found}


def extrapolate(
    control: str, label: np.ndarray, is_absolute: np.ndarray, has_chunk: bool
) -> np.ndarray:
    """A control's prediction of one episode's [steps, ...] label, from the steps before each."""
    chunks = (label if has_chunk else label[:, None]).astype(np.float64)
    taken = chunks[:, :1]
    rest = np.where(is_absolute, taken[:1], 0)
    past = np.concatenate([rest, rest, taken])
    last, before = past[1:-1], past[:-2]
    if control == STILL:
        predicted = np.where(is_absolute, last, 0)
    else:
        ahead = np.arange(1, chunks.shape[1] + 1).reshape(-1, *[1] * (chunks.ndim - 2))
        predicted = last + np.where(is_absolute, last - before, 0) * ahead
    return np.broadcast_to(predicted, chunks.shape).reshape(label.shape)
