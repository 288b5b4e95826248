"""What an action may be. Spaces are read by their attributes, since a robot has no Gymnasium."""

from typing import Any

import numpy as np

from tensor2robot.errors import ConfigError, SpecError
from tensor2robot.predictors.checks import check_finite


class ActionLimits:
    """The limits of a `Box`, of a `Discrete`, or of a pair (low, high). None sets no limits."""

    def __init__(self, space: Any) -> None:
        self.is_discrete = hasattr(space, "n") and hasattr(space, "start")
        self.shape: tuple[int, ...] | None = None
        self.dtype = np.dtype(getattr(space, "dtype", None) or np.float32)
        if space is None:
            low, high = -np.inf, np.inf
        elif self.is_discrete:
            low, high, self.shape = space.start, space.start + space.n - 1, ()
        elif hasattr(space, "low") and hasattr(space, "high"):
            low, high, self.shape = space.low, space.high, np.shape(space.low)
        elif isinstance(space, tuple | list) and len(space) == 2:
            low, high = space
        else:
            raise ConfigError(
                f"action_space: expected a Box, a Discrete or a pair (low, high), found {space!r}. "
                "For another space, wrap the environment in gymnasium's TransformAction."
            )
        try:
            self.low, self.high = np.broadcast_arrays(np.float64(low), np.float64(high))
        except (TypeError, ValueError) as error:
            raise ConfigError(f"action_space: expected limits of one shape ({error})") from error
        if not np.all(self.low <= self.high):
            raise ConfigError(f"action_space: expected low <= high, found {low} and {high}")
        if self.shape is None and self.low.ndim:
            self.shape = self.low.shape

    def __call__(self, action: Any) -> np.ndarray:
        """Returns the nearest allowed action. A `Discrete` also takes one score for each choice."""
        array = np.asarray(action)
        if array.dtype.kind not in "biuf":
            raise SpecError(f"Action: expected numbers, found {action!r}")
        check_finite({"action": array}, "The policy's", " No action was returned.")
        if self.is_discrete and array.size > 1 and array.shape == (self.high - self.low + 1,):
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
        return result[()] if self.is_discrete else result  # Environments use a choice as a key.

    @property
    def is_bounded(self) -> bool:
        return bool(np.isfinite([self.low, self.high]).all())

    def sample(self, generator: np.random.Generator) -> np.ndarray:
        """Draws an action uniformly."""
        if self.shape is None or not self.is_bounded:
            raise ConfigError(
                "A random action needs an action_space with a shape and finite limits, such as "
                f"([-1, -1], [1, 1]); found the limits {self.low} and {self.high}"
            )
        margin = 0 if self.dtype.kind == "f" else 0.5
        return self(generator.uniform(self.low - margin, self.high + margin))
