"""Playing action chunks one step at a time, while a thread may predict the next."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from tensor2robot.errors import ConfigError, SpecError
from tensor2robot.predictors.checks import Arrays
from tensor2robot.specs.description import Part, slice_parts
from tensor2robot.specs.motion import align, mix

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
        self.parts: Sequence[Part] = ()  # What a flat action's numbers mean, for mixing them.

    def fetch(self, predict: Predict, features: Callable[[], Arrays]) -> Arrays | None:
        """Returns new predictions, if this step has any."""
        is_due = not self._plans or self._size - len(self._plans[-1]) >= self._replan_every
        return predict(features()) if is_due else None

    def add(self, chunk: np.ndarray, previous: np.ndarray | None = None) -> None:
        """Takes the actions of what `fetch` returned, and the last step's action."""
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
        flat = [action.ravel() for action in actions]
        return mix(flat, np.exp(scores - scores.max()), self.parts).reshape(actions[0].shape)

    def clear(self) -> None:
        """Drops the actions, since the robot does something else at this step."""
        self._plans = []

    def restart(self) -> None:
        """Drops all that has been planned, so that the next step predicts anew."""
        self.clear()

    def to_steps(self, chunk: np.ndarray) -> np.ndarray:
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


@dataclasses.dataclass
class _Request:
    """A prediction under way, and how many steps have passed and been played since it began."""

    future: Future[Arrays]
    age: int = 0
    played: int = 0


class BackgroundPlayer(ChunkPlayer):
    """Waits only for its first chunk. It counts steps, so it needs no clock and no control rate."""

    def __init__(self, size: int, replan_every: int | None, join_steps: int) -> None:
        super().__init__(size, replan_every or 1)
        self._join_steps = join_steps
        self._thread = ThreadPoolExecutor(1, "t2r-policy")
        self._request: _Request | None = None
        self._has_started = False
        self._late = 0  # How many of the newest chunk's actions were for steps already played.
        self._since_asking = 0

    def fetch(self, predict: Predict, features: Callable[[], Arrays]) -> Arrays | None:
        if not self._has_started:
            self._late = self._since_asking = 0
            return predict(features())
        self._since_asking += 1
        outputs = self._arrived()
        is_out = outputs is None and not self._plans
        if self._request is None and (is_out or self._since_asking >= self._replan_every):
            self._request, self._since_asking = (
                _Request(self._thread.submit(predict, features())),
                0,
            )
        return outputs

    def add(self, chunk: np.ndarray, previous: np.ndarray | None = None) -> None:
        new, has_started, self._has_started = chunk[self._late :], self._has_started, True
        if has_started and self._join_steps and self._plans:
            new = self._join(self._plans[0], new, new[0])
        elif has_started and self._join_steps and previous is not None:
            new = self._join(previous[None], new, chunk[max(self._late - 1, 0)])
        self._plans = [new]

    def _join(self, old: np.ndarray, new: np.ndarray, same_step: np.ndarray) -> np.ndarray:
        """The gap from `same_step` to the old plan fades out, and stays between the two plans.

        So a chunk that agrees with the old plan is played as it is.
        """
        planned = new.reshape(len(new), -1).astype(np.float64)
        old = old.reshape(len(old), -1)[np.minimum(np.arange(len(new)), len(old) - 1)]
        gap = align(old[0], same_step.ravel(), self.parts) - same_step.ravel()
        old = align(old, planned, self.parts)
        share = np.maximum(1 - np.arange(1, len(new) + 1) / (self._join_steps + 1), 0)
        joined = planned + np.multiply.outer(share, gap)
        joined = np.clip(joined, np.minimum(old, planned), np.maximum(old, planned))
        for part, columns in slice_parts(self.parts):
            if part.kind == "binary":
                joined[:, columns] = planned[:, columns]
        return joined.reshape(new.shape)

    def pop(self) -> np.ndarray | None:
        action = super().pop()
        if action is not None and self._request is not None:
            self._request.played += 1
        return action

    def restart(self) -> None:
        super().restart()
        self._request, self._has_started = None, False

    def _arrived(self) -> Arrays | None:
        if (request := self._request) is None:
            return None
        request.age += 1
        if not request.future.done():
            return None
        self._request = None
        if (error := request.future.exception()) is not None:
            self.restart()
            raise error
        # A robot that has held still since it was seen can start the chunk, however old that is.
        if request.played and request.age >= self._size:
            return None
        self._late = request.played
        return request.future.result()
