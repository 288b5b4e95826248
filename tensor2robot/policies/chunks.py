"""Playing action chunks one step at a time."""

from collections.abc import Callable

import numpy as np

from tensor2robot.errors import ConfigError, SpecError
from tensor2robot.predictors.checks import Arrays

Predict = Callable[[Arrays], Arrays]


class ChunkPlayer:
    """Holds the chunks that still cover the present step. `RegressionPolicy` has the arguments.

    Each step calls `fetch`, then `add` with any actions that came of it, then `pop` or `clear`.
    A `size` of None is a model that predicts one action, with no axis of steps.
    """

    def __init__(
        self, size: int | None = None, replan_every: int | None = None, blend: float | None = None
    ) -> None:
        self.has_steps, self._size, self._blend = size is not None, size or 1, blend
        self._replan_every = replan_every or (self._size if blend is None else 1)
        if self._replan_every > self._size:
            raise ConfigError(
                f"replan_every: expected at most the model's chunk of {size}, found {replan_every}"
            )
        self._plans: list[np.ndarray] = []  # What is left of each chunk, oldest first.

    def fetch(self, predict: Predict, features: Callable[[], Arrays]) -> Arrays | None:
        """Returns new predictions, if this step has any."""
        is_due = not self._plans or self._size - len(self._plans[-1]) >= self._replan_every
        return predict(features()) if is_due else None

    def add(self, chunk: np.ndarray, previous: np.ndarray | None = None) -> None:
        """Takes the `checked` actions of what `fetch` returned, and the last step's action."""
        self._plans = [chunk] if self._blend is None else [*self._plans, chunk]

    def pop(self) -> np.ndarray | None:
        """Returns this step's action and moves on. None: the actions have run out."""
        if not self._plans:
            return None
        actions = [plan[0, ...] for plan in self._plans]
        self._plans = [plan[1:] for plan in self._plans if len(plan) > 1]
        if self._blend is None:
            return actions[0]
        scores = -self._blend * np.arange(len(actions))
        return np.average(actions, 0, np.exp(scores - scores.max()))

    def clear(self) -> None:
        """Drops the actions, since the robot does something else at this step."""
        self._plans = []

    def restart(self) -> None:
        """Drops all that has been planned, so that the next step predicts anew."""
        self.clear()

    def checked(self, chunk: np.ndarray) -> np.ndarray:
        """Returns [size, ...] actions, from those or from their flattened form."""
        if not self.has_steps:
            return chunk[None]
        if chunk.ndim == 1 and chunk.size != self._size and chunk.size % self._size == 0:
            chunk = chunk.reshape(self._size, -1)
        if chunk.shape[:1] != (self._size,):
            raise SpecError(
                f"The model's output: expected a chunk of {self._size} actions, found the shape "
                f"{list(chunk.shape)}"
            )
        return chunk
