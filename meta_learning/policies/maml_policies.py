"""The regression and CEM policies of models that adapt."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensor2robot._internal.optional import configurable
from tensor2robot.errors import SpecError
from tensor2robot.meta_learning.policies.meta_policy import Episode, MetaLearningPolicy
from tensor2robot.policies.cem import CEMPolicy
from tensor2robot.policies.exploration import ScheduledExplorationRegressionPolicy
from tensor2robot.policies.policy import predictor_of
from tensor2robot.policies.regression import RegressionPolicy
from tensor2robot.predictors.abstract_predictor import AbstractPredictor
from tensor2robot.predictors.checks import flatten
from tensor2robot.specs.keys import CONDITION_FEATURES, CONDITION_LABELS, INFERENCE_FEATURES


@configurable
class MAMLRegressionPolicy(MetaLearningPolicy, RegressionPolicy):
    """A `RegressionPolicy` with `adapt` and `reset_task`, for any model that adapts.

    Args:
      predictor: Of the model before adapting.
      t2r_model: Needed only for its `pack_features(state, prev_episode_data, timestep)`, if it has
        one. That returns a batch of one task, whose condition side is what the policy adapts on.
      **kwargs: For `RegressionPolicy`. A `pack_fn` also packs the demonstrations' observations.
    """

    def __init__(
        self, predictor: AbstractPredictor | None = None, t2r_model: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(predictor, t2r_model=getattr(t2r_model, "base_model", None), **kwargs)
        self._pack_task = (
            None if kwargs.get("pack_fn") else getattr(t2r_model, "pack_features", None)
        )
        self._episodes: list[Episode] | None = None

    def reset_task(self) -> None:
        super().reset_task()
        self._episodes = None

    def _adapt(self, episodes: list[Episode]) -> AbstractPredictor:
        first = episodes[0]
        if self._pack_task is None or isinstance(first, Mapping):
            return super()._adapt(episodes)
        task = flatten(self._pack_task(first[0][0], episodes, 0), "pack_features's result")
        adapted = predictor_of(self).adapt(
            _side(task, CONDITION_FEATURES), _side(task, CONDITION_LABELS)
        )
        self._episodes = episodes
        return adapted

    def pack(self, state: Any, context: Any = None, timestep: int = 0) -> Any:
        if self._pack_task is None:
            return super().pack(state, context, timestep)
        task = flatten(self._pack_task(state, self._episodes, timestep), "pack_features's result")
        return _side(task, INFERENCE_FEATURES)


@configurable
class ScheduledExplorationMAMLRegressionPolicy(
    MAMLRegressionPolicy, ScheduledExplorationRegressionPolicy
):
    """`MAMLRegressionPolicy` with the noise of `ScheduledExplorationRegressionPolicy`.

    Args:
      predictor: Of the model before adapting.
      **kwargs: For those two.
    """

    def __init__(self, predictor: AbstractPredictor | None = None, **kwargs: Any) -> None:
        super().__init__(predictor, **kwargs)


@configurable
class MAMLCEMPolicy(MetaLearningPolicy, CEMPolicy):
    """A `CEMPolicy` whose critic adapts on the actions and rewards of past episodes.

    Args:
      predictor: Of the critic before adapting.
      **kwargs: For `CEMPolicy`.
    """

    def __init__(self, predictor: AbstractPredictor | None = None, **kwargs: Any) -> None:
        super().__init__(predictor, **kwargs)


def _side(task: Mapping[str, Any], group: str) -> dict[str, np.ndarray]:
    """The samples under `group`, without the task axis."""
    prefix = f"{group}/"
    side = {
        k.removeprefix(prefix): np.asarray(v)[0] for k, v in task.items() if k.startswith(prefix)
    }
    if not side and group != CONDITION_LABELS:
        raise SpecError(f"pack_features: expected keys under {prefix!r}, found {sorted(task)}")
    return side
