"""When a policy is unsure, why, and how it then holds still."""

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from tensor2robot.errors import ConfigError, NoActionError, SpecError
from tensor2robot.export.manifest import under
from tensor2robot.policies.guard import FAR, Action, Arrays
from tensor2robot.specs import motion
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.description import Description
from tensor2robot.specs.keys import NOVELTY

Hold = Literal["zero", "last"] | Callable[[Any, Action | None], Action] | None
OnUnsure = Callable[[Any, float], Action | None] | None
Status = Literal["acting", "unsure", "waiting"]
_MEMORY = 0.2  # Of the longest demonstration: how far back doubt and motion are averaged.
_BRISK, _SLIGHT = 0.25, 0.05  # Moves, as shares of a column's range.
_USUAL_FPS = 30
_HOLDS = (
    '"zero" for relative actions, "last" for absolute ones, or a function of the observation and '
    "the last action"
)
_log = logging.getLogger(__name__)


class EpisodeWatch:
    """Notices what no single step shows: a frozen camera, and lingering where little is known.

    Attributes:
      doubt: The recent mean of the novelty, which counts less while the robot moves briskly.
      frozen: The cameras whose frame has stayed the same while the robot moved.
    """

    def __init__(self, facts: Mapping[str, Any], description: Description) -> None:
        self._rate = min(1, 1 / (_MEMORY * facts.get("longest", math.inf)))
        self._ranges = {k: np.subtract(own.high, own.low) for k, own in description.ranges.items()}
        self._patience = {
            path: max((description.fps or _USUAL_FPS) / 2, 2 * view["repeats"])
            for path, view in facts.get("views", {}).items()
            if view["repeats"]
        }
        self._recent: Arrays = {}
        self._since: dict[str, tuple[np.ndarray, int, Arrays]] = {}
        self._steps, self.doubt = 0, 0.0
        self.frozen: list[str] = []

    def add(self, step: Arrays, observed: Arrays, novelty: float) -> None:
        """Takes one step's features, its vectors by record key, and the latest novelty."""
        self._steps += 1
        self._recent = {
            key: (1 - self._rate) * self._recent.get(key, now) + self._rate * now
            for key, now in observed.items()
        }
        move = self._measure_move(self._recent, observed)
        self.doubt += self._rate * (novelty / (1 + move / _BRISK) - self.doubt)
        for path, patience in self._patience.items():
            if path not in self._since or not np.array_equal(step[path], self._since[path][0]):
                self._since[path] = step[path], self._steps, observed
                self.frozen = [other for other in self.frozen if other != path]
            _, start, then = self._since[path]
            is_overdue = self._steps - start > patience and path not in self.frozen
            if is_overdue and self._measure_move(then, observed, 0) > _SLIGHT:
                self.frozen.append(path)

    def forget_doubt(self) -> None:
        self._recent, self.doubt = {}, 0.0

    def _measure_move(self, first: Arrays, second: Arrays, unknown: float = _BRISK) -> float:
        moves = [
            np.max(abs(second[key] - first[key]) / np.maximum(width, 0.01 * width.max()))
            for key, width in self._ranges.items()
            if key in first and first[key].shape[-1] == len(width) and width.any()
        ]
        return float(max(moves, default=unknown))


class ObservationWatch:
    """Notices a vector that is far outside its range, which a model with no `novelty` would not."""

    def __init__(self, description: Description, vectors: Mapping[str, ArraySpec]) -> None:
        self._vectors = {path: str(spec.name) for path, spec in vectors.items()}
        self._known = {}
        for name in set(self._vectors.values()) & description.ranges.keys():
            low, high, middle, _ = map(np.array, dataclasses.astuple(description.ranges[name]))
            size = max(np.max(high - low), np.abs([low, high]).max())
            if size:
                self._known[name] = low, high, middle, description.parts.get(name, ()), size

    def read(self, step: Arrays) -> dict[str, np.ndarray]:
        """One step's vectors, by record key."""
        return {
            name: np.atleast_1d(step[path]) for path, name in self._vectors.items() if path in step
        }

    def score(self, observed: Arrays) -> tuple[float, str]:
        """The largest novelty of any vector, and its key."""
        scores = [(0.0, "")]
        for name, (low, high, middle, parts, size) in self._known.items():
            if name in observed and observed[name].shape[-1] == len(low):
                values = motion.align(observed[name], middle, parts)
                scores.append(
                    (float(np.maximum(low - values, values - high).max() / size / FAR), name)
                )
        return max(scores)


class Caution:
    """Keeps a policy's novelty and status. `RegressionPolicy` describes the arguments."""

    def __init__(
        self,
        max_novelty: float | None,
        on_unsure: OnUnsure = None,
        hold: Hold = None,
        max_doubt: float | None = None,
    ) -> None:
        if not (
            hold is None or callable(hold) or (isinstance(hold, str) and hold in ("zero", "last"))
        ):
            raise ConfigError(f"hold: expected {_HOLDS}; found {hold!r}")
        if on_unsure is not None and not callable(on_unsure):
            raise ConfigError(
                f"on_unsure: expected a function of the observation and the novelty, found "
                f"{on_unsure!r}. To hold still, set hold."
            )
        for name, limit in {"max_novelty": max_novelty, "max_doubt": max_doubt}.items():
            if limit is not None and not (
                isinstance(limit, int | float | np.floating) and limit >= 0
            ):
                raise ConfigError(f"{name}: expected a number of 0 or more, found {limit!r}")
        self.max_doubt = max_doubt
        self._asked_for, self.max_novelty = max_novelty, 1.0 if max_novelty is None else max_novelty
        is_asked_for = max_novelty is not None or on_unsure is not None
        self._needs_novelty = is_asked_for and self.max_novelty < math.inf
        self.on_unsure, self._hold = on_unsure, hold
        self.reset()

    def reset(self) -> None:
        self._predicted: float | None = None
        self._strange: list[str] = []
        self.novelty: float | None = None
        self.status: Status = "acting"
        self.episode: EpisodeWatch | None = None
        self._task_max_doubt = math.inf

    def watch(self, predictor: Any, step: Arrays, observed: Arrays) -> None:
        """Follows an episode, after `read` has had this step's predictions if there are any."""
        if manifest := getattr(predictor, "manifest", None):
            facts = manifest.adapted_on or {}
            self.episode = self.episode or EpisodeWatch(facts, manifest.task_description)
            # A correction changes novelty's unit in mid-episode.
            self._task_max_doubt = (manifest.max_doubt or math.inf) / facts.get("unit", 1)
        if self.episode is not None:
            # A strange camera stops the robot itself, and one bad frame must not count for long.
            self.episode.add(step, observed, 0 if self._strange else self._predicted or 0)

    def read(self, outputs: Arrays, predictor: Any) -> None:
        """Takes the novelty of a predictor's new predictions."""
        if self._asked_for is None and hasattr(predictor, "manifest"):
            self.max_novelty = predictor.manifest.max_novelty
        self._predicted = float(np.max(outputs[NOVELTY])) if NOVELTY in outputs else None
        cameras = under(f"{NOVELTY}/", outputs)
        self._strange = [key for key, score in cameras.items() if np.max(score) > 1]
        if self._predicted is None and self._needs_novelty:
            raise SpecError(
                f"max_novelty and on_unsure need the prediction {NOVELTY!r}, found "
                f"{sorted(outputs)}. Adapt a model whose learner has an embedding, such as "
                "KernelLearner."
            )

    def find_reason(self, score: float, key: str) -> str | None:
        """Why the policy is unsure, if it is, given what `ObservationWatch.score` returns."""
        is_far = score > max(1, self._predicted or 0)
        self.novelty = score if is_far else self._predicted
        if self.novelty is None or self.novelty <= self.max_novelty:
            return self._judge_episode()
        causes = [f"the camera {name!r} is unlike the demonstrations" for name in self._strange]
        if score > 1:
            causes.append(f"{key!r} is far outside its data")
        cause = f"{' and '.join(causes)}: " if causes else ""
        return (
            f"The policy is unsure ({cause}novelty {self.novelty:.3g}, above {self.max_novelty:g})"
        )

    def _judge_episode(self) -> str | None:
        if self.episode is None or self.max_novelty == math.inf:
            return None
        if frozen := self.episode.frozen:
            return (
                f"The policy is unsure (the camera {frozen[0]!r} has frozen, while the robot moved)"
            )
        limit = self._task_max_doubt if self.max_doubt is None else self.max_doubt
        if self.episode.doubt <= limit:
            return None
        return (
            "The policy is unsure (it lingers where no demonstration went: doubt "
            f"{self.episode.doubt:.3g}, above {limit:.3g})"
        )

    def hold_still(
        self,
        status: Status,
        reason: str,
        observation: Any,
        last: Action | None,
        zero: Action,
        by_description: Callable[[], Action | None],
    ) -> Action:
        """The action that keeps the robot still: as the user said, or else as the data does."""
        is_new, self.status = self.status != status, status
        if self._hold is None:
            action = by_description()
        elif callable(self._hold):
            action = self._hold(observation, last)
        else:
            action = zero if self._hold == "zero" else last
        if action is None and self._hold is not None:
            raise NoActionError(
                f"{reason}, and hold has no action to give, as at an episode's first step. Make it "
                "a function that returns the action for the present pose."
            )
        if action is None:
            other_fix = {
                "unsure": "To act regardless, set max_novelty=math.inf.",
                "waiting": "A chunk should last twice as long as a prediction takes.",
            }
            raise NoActionError(
                f"{reason}, and its data does not say how to hold still. Describe the action's "
                f"parts when you record, or set hold: {_HOLDS}. {other_fix[status]}"
            )
        if is_new:
            _log.warning("%s. Holding still.", reason)
        return action
