"""What an action may be. Spaces are read by their attributes, since a robot has no Gymnasium."""

import copy
from typing import Any

import numpy as np

from tensor2robot.errors import ConfigError, SpecError
from tensor2robot.predictors.checks import check_finite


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
    if hasattr(space, "sample"):
        return None
    raise ConfigError(
        f"action_space: expected a Gymnasium space or a pair (low, high), found {space!r}"
    )


class ActionLimits:
    """The limits of a Gymnasium space or of a pair (low, high). None sets no limits."""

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

    def __call__(self, action: Any) -> Any:
        """Returns the nearest allowed action. A `Discrete` also takes one score for each choice."""
        if not self._is_array:
            raise ConfigError(
                f"A model's action is one array, but the action space is {self._space}. Wrap the "
                "environment in gymnasium's TransformAction."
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
        if self.shape is not None and np.isfinite([self.low, self.high]).all():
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
