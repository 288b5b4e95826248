"""A policy that a person can take over from, and that learns from what they did."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensor2robot.errors import ConfigError, NoActionError
from tensor2robot.policies.mapping import action_labels
from tensor2robot.policies.regression import RegressionPolicy
from tensor2robot.predictors.abstract_predictor import AbstractPredictor


class CorrectablePolicy(RegressionPolicy):
    """Plays a person's actions while they give any, and then adds those steps to its task.

    Adding happens in the step at which they let go, or in `reset`, and that call waits for it. A
    correction during which a camera froze is not added.
    `predictor` is the task with its corrections: save that to keep them.

    Args:
      predictor: A task that has its demonstrations, here or on a server.
      person: Gets each observation, and whether the policy was unsure at the step before. It
        returns the person's action, which is a dict if there are several labels, or None.
      **kwargs: For `RegressionPolicy`.
    """

    def __init__(
        self, predictor: AbstractPredictor, person: Callable[[Any, bool], Any], **kwargs: Any
    ) -> None:
        super().__init__(predictor, **kwargs)
        if not predictor.can_adapt:
            raise ConfigError(
                f"{predictor.model_path} cannot take corrections. Use a task from `t2r teach`, or "
                "one that was saved with keep_demonstrations=True."
            )
        self._person, self._num_corrections = person, 0
        self._driven: list[dict[str, np.ndarray]] = []

    def reset(self) -> None:
        self.learn()
        super().reset()

    def SelectAction(self, state: Any, context: Any = None, timestep: int | None = None) -> Any:
        action = self._person(state, self.status == "unsure")
        if action is None:
            self.learn()
            return super().SelectAction(state, context, timestep)
        with contextlib.suppress(NoActionError):  # It keeps watching, and its history.
            super().SelectAction(state, context, timestep)
        assert self._history is not None
        label = action_labels(self.acting_predictor.label_specs)[0]
        labels = action if isinstance(action, Mapping) else {label: action}
        if self._caution.episode and self._caution.episode.frozen:
            self._driven = []  # Its frames do not show what the person saw.
        else:
            step = {path: self._shrink(path, value) for path, value in self._history.latest.items()}
            self._driven.append(step | {key: np.array(value) for key, value in labels.items()})
        self.drop_plan()
        self._last, self._last_joined = action, self._outputs.joined_like(action, self._zero)
        return action

    def undo(self) -> None:
        """Forgets the correction that is under way, or else the last one."""
        if self._driven:
            self._driven = []
        elif self._num_corrections:
            self._predictor = self.acting_predictor.drop(-1)
            self._num_corrections -= 1
            self._player.restart()
        else:
            raise ConfigError("There is no correction to undo")

    def _shrink(self, path: str, value: np.ndarray) -> np.ndarray:
        """A camera's own frames would fill the memory, and keep the robot waiting at the end."""
        spec = self.acting_predictor.feature_specs[path]
        camera, size = self._description.cameras.get(spec.name or path), spec.shape[-3:-1]
        is_large = camera is not None and value.shape[-3:-1] == camera.size != size
        return camera.prepare(value, [side or 0 for side in size]) if camera and is_large else value

    def learn(self) -> None:
        """Adds the steps that were driven. If that fails, they stay for another try or `undo`."""
        if self._driven:
            episode = {key: np.stack([own[key] for own in self._driven]) for key in self._driven[0]}
            self._predictor = self.acting_predictor.add_episodes(episode)
            self._driven, self._num_corrections = [], self._num_corrections + 1
