"""Learners and baselines alike act through the library's `RegressionPolicy`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensor2robot.policies import RegressionPolicy
from tensor2robot.specs import EpisodeWindow
from tensor2robot.specs.array_spec import ArraySpec

Arrays = dict[str, np.ndarray]
Predict = Callable[[Arrays], Mapping[str, np.ndarray]]
Fit = Callable[[Arrays, Arrays], Predict]


def create_policy(predictor: Any, replan_every: int | None = None) -> RegressionPolicy:
    """The policy with its defaults, told how Meta-World's hand holds still."""
    return RegressionPolicy(predictor, replan_every=replan_every, hold=hold_still)


def hold_still(observation: Any, last_action: Any) -> np.ndarray:
    """An action is a move of the hand, and then the grip, which must not let go."""
    return np.array([0, 0, 0, 0 if last_action is None else last_action[3]], np.float32)


class BaselinePredictor:
    """A baseline that is fitted to some samples, with what a policy needs of a predictor."""

    can_adapt = False

    def __init__(
        self, fit: Fit, features: Arrays, labels: Arrays, window: EpisodeWindow | None = None
    ) -> None:
        self._predict, self.episode_window = fit(features, labels), window
        self.feature_specs, self.label_specs = (
            {key: ArraySpec(value.shape[1:], value.dtype) for key, value in side.items()}
            for side in (features, labels)
        )

    def predict(self, features: Arrays) -> Arrays:
        action = self._predict({key: value[None] for key, value in features.items()})["action"][0]
        return {"inference_output": action, "action": action}

    def start_episode(self) -> None:
        pass
