"""What an action may be: within its space, and within what the data did."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot.errors import ConfigError, NoActionError, SpecError
from tensor2robot.policies.mapping import find, leaves
from tensor2robot.predictors.checks import check_finite
from tensor2robot.specs import motion
from tensor2robot.specs.description import QUATERNIONS, Description, Part, slice_parts

# An array, a choice, or a dict or tuple of those.
Action = np.ndarray | np.generic | Mapping[str, Any] | tuple[Any, ...]


def _parts(space: Any) -> Mapping[Any, Any] | None:
    """The spaces inside a Dict, a Tuple or a plain dict."""
    if isinstance(space, Mapping):
        return space
    is_tuple = hasattr(space, "spaces") and hasattr(space, "index")  # A OneOf is no sequence.
    return dict(enumerate(space.spaces)) if is_tuple else None


def _bounds(space: Any) -> tuple[Any, Any] | None:
    """(low, high), or None for a space whose actions are not one array."""
    if space is None:
        return -np.inf, np.inf
    if hasattr(space, "low") and hasattr(space, "high"):
        return space.low, space.high
    if hasattr(space, "start"):  # Discrete and MultiDiscrete.
        return space.start, space.start + (space.nvec if hasattr(space, "nvec") else space.n) - 1
    if hasattr(space, "n"):  # MultiBinary.
        return np.zeros(space.shape), 1
    if isinstance(space, tuple | list) and len(space) == 2:
        return space[0], space[1]
    if hasattr(space, "sample") or isinstance(space, Mapping):
        return None
    raise ConfigError(
        f"action_space: expected a Gymnasium space or a pair (low, high), found {space!r}"
    )


class ActionLimits:
    """The limits of a Gymnasium space, a pair (low, high) or a dict of those. None sets none."""

    def __init__(self, space: Any) -> None:
        self._space, bounds = space, _bounds(space)
        self._is_array = bounds is not None
        low, high = bounds or (-np.inf, np.inf)
        try:
            self.low, self.high = np.broadcast_arrays(np.float64(low), np.float64(high))
        except (TypeError, ValueError) as error:
            raise ConfigError(f"action_space: expected limits of one shape ({error})") from error
        if not np.all(self.low <= self.high):
            raise ConfigError(f"action_space: expected low <= high, found {low} and {high}")
        self.dtype = np.dtype(getattr(space, "dtype", None) or np.float32)
        self.shape: tuple[int, ...] | None = getattr(space, "shape", self.low.shape or None)
        self._is_choice = self.shape == () and self.dtype.kind != "f"
        parts = _parts(space)
        self.has_parts = parts is not None
        self._parts = {key: ActionLimits(part) for key, part in (parts or {}).items()}
        self.is_continuous: bool = self.dtype.kind == "f" and all(
            part.is_continuous for part in self._parts.values()
        )

    def __call__(self, action: Any) -> Any:
        """Returns the nearest allowed action. A `Discrete` also takes one score for each choice."""
        if isinstance(action, Mapping) or (self.has_parts and isinstance(action, tuple)):
            return self._by_part(
                leaves(dict(enumerate(action)) if type(action) is tuple else action)
            )
        if not self._is_array:
            raise ConfigError(
                f"The model's action is one array, but the action space is {self._space}. Give the "
                "model a label for each part, or wrap the environment in gymnasium's "
                "TransformAction."
            )
        array = np.asarray(action)
        if array.dtype.kind not in "biuf":
            raise SpecError(f"Action: expected numbers, found {action!r}")
        check_finite({"action": array}, "The policy's", " No action was returned.")
        if self._is_choice and array.size > 1 and array.shape == (self.high - self.low + 1,):
            array = self.low + np.argmax(array)
        if self.shape is not None and array.shape != self.shape:
            if array.squeeze().shape != self.low.squeeze().shape:
                raise SpecError(
                    f"Action: expected the action space's shape {list(self.shape)}, found "
                    f"{list(array.shape)}"
                )
            array = array.reshape(self.shape)
        clipped = np.clip(array, self.low, self.high)
        with np.errstate(over="ignore"):
            result = np.asarray(clipped if self.dtype.kind == "f" else np.rint(clipped), self.dtype)
        check_finite({"action": result}, f"As {self.dtype}, the", " No action was returned.")
        return result[()] if self._is_choice else result  # Environments use a choice as a key.

    def sample(self, generator: np.random.Generator) -> Any:
        """Draws an action uniformly, or as the space does if it has no finite limits."""
        if isinstance(self._space, dict):
            return {key: part.sample(generator) for key, part in self._parts.items()}
        widest = 1e300 if self.dtype.kind == "f" else 2**53  # What a float64 draw can span.
        if self.shape is not None and np.all(np.abs([self.low, self.high]) < widest):
            margin = 0 if self.dtype.kind == "f" else 0.5
            return self(generator.uniform(self.low - margin, self.high + margin))
        if not hasattr(self._space, "sample"):
            raise ConfigError(
                "A random action needs an action_space with a shape and finite limits, such as "
                f"([-1, -1], [1, 1]); found {self._space}"
            )
        space = copy.deepcopy(self._space)
        space.seed(int(generator.integers(2**31)))
        return space.sample()

    def _by_part(self, values: Any) -> Any:
        """Limits an action that has a value for each label."""
        if not self.has_parts:
            if self.shape is not None:
                raise ConfigError(
                    f"The model's action has the parts {list(values)}, but the action space is one "
                    "array. List them in its order as the policy's output_key, or --output_key."
                )
            return {key: self(value) for key, value in values.items()}
        paths = dict.fromkeys(self._paths(""))
        by_path = {find(paths, key, None): value for key, value in values.items()}
        if len(by_path) < len(values) or by_path.keys() != paths.keys():
            raise SpecError(
                f"Action: expected the action space's parts {list(paths)}, found {list(values)}"
            )
        return self._filled(by_path, "")

    def _paths(self, prefix: str) -> list[str]:
        if not self.has_parts:
            return [prefix[:-1]]
        return [p for key, part in self._parts.items() for p in part._paths(f"{prefix}{key}/")]

    def _filled(self, by_path: Mapping[Any, Any], prefix: str) -> Any:
        if not self.has_parts:
            return self(by_path[prefix[:-1]])
        parts = {key: part._filled(by_path, f"{prefix}{key}/") for key, part in self._parts.items()}
        return parts if isinstance(self._space, Mapping) else tuple(parts.values())


Arrays = Mapping[str, np.ndarray]
MARGIN = 0.1
FAR = 3  # How many times its own size an observation lies outside its range at a novelty of 1.


class ActionBounds:
    """What the description says of each number of a flat action, and so where it may lie.

    Args:
      description: The predictor's.
      layout: The record key and the size of each piece of the action. None: it is no label.
      margin: The share of each range, and of each largest step, that an action may exceed it by.
    """

    def __init__(
        self, description: Description, layout: Sequence[tuple[str | None, int]], margin: float
    ) -> None:
        self.parts: list[Part] = []
        pieces = []
        for key, size in layout:
            parts, known = description.parts.get(str(key), ()), description.ranges.get(str(key))
            is_described = sum(part.size for part in parts) == size
            self.parts += parts if is_described else [Part(size)]
            piece = np.array([-np.inf, np.inf, np.nan, np.inf]).repeat(size).reshape(4, size)
            if known is not None and size % len(known.low) == 0:
                repeats = size // len(known.low)
                piece[:3] = np.tile([known.low, known.high, known.middle], repeats)
                piece[3] = np.inf if known.step is None else np.tile(known.step, repeats)
            pieces.append(piece)
        self._low, self._high, self._middle, step = np.concatenate(pieces, 1)
        width = self._high - self._low
        self._reach = width[np.isfinite(width)].max(initial=0) or np.inf
        is_free = margin == math.inf
        self._slack = np.full_like(width, np.inf) if is_free else margin * np.nan_to_num(width)
        self._step = np.full_like(width, np.inf) if is_free else (1 + margin) * step
        self._is_free = is_free
        self._has_targets = any(part.control == "target" for part in self.parts)
        self._is_binary = np.concatenate([[p.kind == "binary"] * p.size for p in self.parts])
        self._is_change = np.concatenate([[p.control == "change"] * p.size for p in self.parts])
        self._is_binary &= np.isfinite(width)
        self._has_rotations = motion.has_rotations(self.parts)

    def limit(
        self, action: np.ndarray, observed: Arrays, last: np.ndarray | None, steps: int = 1
    ) -> np.ndarray:
        """The nearest valid action that is in range, and within `steps` of the present pose."""
        flat = action.ravel().astype(np.float64)
        if self._has_rotations:
            flat = motion.align(flat, _fill(self._middle, flat), self.parts)
        flat = np.clip(flat, self._low - self._slack, self._high + self._slack)
        pose = self._find_pose(observed) if self._has_targets else np.full_like(flat, np.nan)
        if self._has_rotations:
            near = _fill(pose, action.ravel() if last is None else last.ravel())
            flat = motion.align(flat, np.where(self._is_change, flat, near), self.parts)
        if self._has_targets:
            stride = steps * self._step
            stepped = _fill(np.clip(flat, pose - stride, pose + stride), flat)
            flat = np.where(self._is_binary, flat, stepped)
        if self._is_binary.any():
            is_high = flat - self._low > self._high - flat
            flat = np.where(self._is_binary, np.where(is_high, self._high, self._low), flat)
        return motion.normalize_quaternions(flat, self.parts).reshape(action.shape)

    def limit_chunk(self, chunk: np.ndarray, observed: Arrays) -> Iterator[np.ndarray]:
        """Limits each action of a chunk that is played with no further observation."""
        last = None
        for steps, action in enumerate(chunk, 1):
            last = self.limit(action, observed, last, steps)
            yield last

    def hold(self, observed: Arrays, last: np.ndarray | None) -> np.ndarray | None:
        """The flat action that keeps the robot still. None: the description does not say.

        A target stays where it was last sent, since following the measured pose would let an arm
        sag and a gripper let go.
        """
        held = self._find_pose(observed) if last is None else last.ravel().astype(np.float64)
        if last is None:  # Between its two values, a gripper may be squeezing something.
            low, high, now = (v[self._is_binary] for v in (self._low, self._high, held))
            ends = np.where(now - low > high - now, high, low)
            held[self._is_binary] = np.where(abs(now - ends) <= 0.1 * (high - low), ends, np.nan)
        for part, columns in slice_parts(self.parts):
            if part.control == "change":
                held[columns] = 0
                if part.kind in QUATERNIONS:
                    held[columns.start + part.kind[-4:].index("w")] = 1
            elif part.control is None and part.kind != "binary":
                return None
        return None if np.isnan(held).any() else held

    def _find_pose(self, observed: Arrays) -> np.ndarray:
        """Raises for a pose that no sound sensor gives, since a step from it could be anywhere."""
        pose = motion.find_pose(self.parts, observed)
        usual = motion.align(pose, _fill(self._middle, pose), self.parts)
        outside = np.maximum(self._low - usual, usual - self._high)
        is_wild = (outside > FAR * self._reach) & ~self._is_binary
        if is_wild.any() and not self._is_free:
            column = int(is_wild.argmax())
            raise NoActionError(
                f"The present pose is {pose[column]:.4g} in the action's column {column}, where "
                f"the data stayed within {self._low[column]:.4g} and {self._high[column]:.4g}. "
                "Check the sensor and its units."
            )
        return pose


def _fill(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), others, values)
