"""What a policy does when it is unsure, or has no action."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from tensor2robot.errors import ConfigError, NoActionError, SpecError
from tensor2robot.policies.limits import Action
from tensor2robot.specs.keys import NOVELTY

Hold = Literal["zero", "last"] | Callable[[Any, Action | None], Action] | None
OnUnsure = Callable[[Any, float], Action | None] | None
Status = Literal["acting", "unsure", "waiting"]

_WORDS = ("zero", "last")
_HOLDS = (
    '"zero" for relative actions, "last" for absolute ones, or a function of the observation and '
    "the last action"
)

_log = logging.getLogger("tensor2robot")


class Caution:
    """Keeps a policy's novelty and status. `RegressionPolicy` describes the arguments."""

    def __init__(
        self, max_novelty: float | None, on_unsure: OnUnsure, hold: Hold, may_run_out: bool
    ) -> None:
        if not (hold is None or callable(hold) or (isinstance(hold, str) and hold in _WORDS)):
            raise ConfigError(f"hold: expected {_HOLDS}; found {hold!r}")
        if on_unsure is not None and not callable(on_unsure):
            raise ConfigError(
                f"on_unsure: expected a function of the observation and the novelty, found "
                f"{on_unsure!r}. To hold still, set max_novelty and hold."
            )
        if max_novelty is None:
            max_novelty = None if on_unsure is None else 1.0
        elif not isinstance(max_novelty, int | float | np.floating) or not max_novelty >= 0:
            raise ConfigError(f"max_novelty: expected a number such as 1, found {max_novelty!r}")
        elif hold is None and on_unsure is None:
            raise ConfigError(
                f"max_novelty needs on_unsure, or a way to hold still. hold: {_HOLDS}"
            )
        if hold is not None and max_novelty is None and not may_run_out:
            raise ConfigError("hold has no effect without max_novelty or background=True")
        self._max_novelty, self._on_unsure, self._hold = max_novelty, on_unsure, hold
        self.novelty: float | None = None
        self.status: Status = "acting"

    def reset(self) -> None:
        self.novelty, self.status = None, "acting"

    def read(self, outputs: Mapping[str, np.ndarray]) -> None:
        """Takes the novelty of new predictions."""
        self.novelty = float(np.max(outputs[NOVELTY])) if NOVELTY in outputs else None
        if self.novelty is None and self._max_novelty is not None:
            raise SpecError(
                f"max_novelty and on_unsure need the prediction {NOVELTY!r}, found "
                f"{sorted(outputs)}. Adapt a model whose learner has an embedding, such as "
                "KernelLearner."
            )

    def instead(self, observation: Any, last: Action | None, zero: Action) -> Action | None:
        """What to do in place of the planned action, or None to take that."""
        limit, novelty = self._max_novelty, math.nan if self.novelty is None else self.novelty
        if limit is None or novelty <= limit:
            return None
        reason = f"The policy is unsure (novelty {novelty:.3g}, above {limit:g})"
        is_new, self.status = self.status != "unsure", "unsure"
        if self._on_unsure and (action := self._on_unsure(observation, novelty)) is not None:
            return action
        return None if self._hold is None else self._held(reason, is_new, observation, last, zero)

    def acting(self) -> None:
        """Notes that the planned action is taken."""
        if self._max_novelty is None or (self.novelty or 0) <= self._max_novelty:
            self.status = "acting"

    def waiting(self, observation: Any, last: Action | None, zero: Action) -> Action:
        """What to do when the actions have run out."""
        reason = "The actions ran out before the next chunk came"
        is_new, self.status = self.status != "waiting", "waiting"
        if self._hold is None:
            raise NoActionError(
                f"{reason}. A chunk should last twice as long as a prediction takes. To hold still "
                f"meanwhile, set hold: {_HOLDS}."
            )
        return self._held(reason, is_new, observation, last, zero)

    def _held(
        self, reason: str, is_new: bool, observation: Any, last: Action | None, zero: Action
    ) -> Action:
        hold = self._hold
        action = hold(observation, last) if callable(hold) else zero if hold == "zero" else last
        if action is None:
            raise NoActionError(
                f"{reason}, and hold has no action to give, as at an episode's first step. Make it "
                "a function that returns the action for the present pose."
            )
        if is_new:
            _log.warning("%s. Holding still.", reason)
        return action
