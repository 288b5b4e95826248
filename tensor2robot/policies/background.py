"""Playing one chunk while a thread predicts the next."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from tensor2robot.policies.chunks import ChunkPlayer, Predict
from tensor2robot.predictors.checks import Arrays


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
        """The gap to the old plan fades out, so a chunk that agrees with it is played as it is."""
        new, has_started, self._has_started = chunk[self._late :], self._has_started, True
        old = self._plans[0][0] if self._plans else previous
        if has_started and self._join_steps and old is not None:
            same_step = new[0] if self._plans else chunk[max(self._late - 1, 0)]
            share = np.maximum(1 - np.arange(1, len(new) + 1) / (self._join_steps + 1), 0)
            new = new + np.multiply.outer(share, np.subtract(old, same_step, dtype=np.float64))
        self._plans = [new]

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
