"""What an action may be. Spaces are read by their attributes, since a robot has no Gymnasium."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensor2robot.errors import ConfigError, SpecError
from tensor2robot.policies.observations import find, leaves
from tensor2robot.predictors.checks import check_finite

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
