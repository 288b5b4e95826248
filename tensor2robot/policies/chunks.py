"""Playing action chunks one step at a time."""

import numpy as np

from tensor2robot.errors import ConfigError, SpecError


class ChunkPlayer:
    """Holds the chunks that still cover the present step. `RegressionPolicy` has the arguments."""

    def __init__(self, size: int, replan_every: int | None, blend: float | None) -> None:
        self._size, self._blend = size, blend
        self._replan_every = replan_every or (size if blend is None else 1)
        if self._replan_every > size:
            raise ConfigError(
                f"replan_every: expected at most the model's chunk of {size}, found {replan_every}"
            )
        self._plans: list[np.ndarray] = []  # What is left of each chunk, oldest first.

    @property
    def needs_chunk(self) -> bool:
        return not self._plans or self._size - len(self._plans[-1]) >= self._replan_every

    def add(self, chunk: np.ndarray) -> None:
        """Takes the actions for this step and the next ones: [size, ...], or flattened."""
        if chunk.ndim == 1 and chunk.size != self._size and chunk.size % self._size == 0:
            chunk = chunk.reshape(self._size, -1)
        if chunk.shape[:1] != (self._size,):
            raise SpecError(
                f"The model's output: expected a chunk of {self._size} actions, found the shape "
                f"{list(chunk.shape)}"
            )
        self._plans = [chunk] if self._blend is None else [*self._plans, chunk]

    def pop(self) -> np.ndarray:
        """Returns this step's action and moves on."""
        actions = np.stack([plan[0] for plan in self._plans])
        self._plans = [plan[1:] for plan in self._plans if len(plan) > 1]
        if self._blend is None:
            return actions[0, ...]
        scores = -self._blend * np.arange(len(actions))
        return np.average(actions, 0, np.exp(scores - scores.max()))
