"""Policies that adapt: their base, and those of regression models and critics."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot._internal.fs import PathLike
from tensor2robot._internal.optional import configurable
from tensor2robot.errors import DataError, SpecError
from tensor2robot.export.arrays import input_specs
from tensor2robot.policies.cem import CEMPolicy
from tensor2robot.policies.exploration import ScheduledExplorationRegressionPolicy
from tensor2robot.policies.mapping import step_specs
from tensor2robot.policies.policy import Policy, needs_task, predictor_of, seed_noise
from tensor2robot.policies.regression import RegressionPolicy
from tensor2robot.policies.transitions import StepFiller, Transition
from tensor2robot.predictors.abstract_predictor import AbstractPredictor
from tensor2robot.predictors.checks import flatten
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.keys import CONDITION_FEATURES, CONDITION_LABELS, INFERENCE_FEATURES
from tensor2robot.specs.window import EpisodeWindow

Episode = Sequence[Sequence[Any]] | Mapping[str, Any]
Specs = dict[str, ArraySpec]


class MetaLearningPolicy(Policy):
    """Adapts once for each call of `adapt`, so that each action is one forward pass.

    If the predictor follows a folder, each new version adapts on the same episodes before it takes
    over. With `swap_between_episodes`, it takes over at `reset`.

    Args:
      predictor: Of the model before adapting, or of a task that kept its demonstrations.
      action_space: As in `Policy`.
      seed: As in `Policy`.
    """

    _adapted: AbstractPredictor | None = None
    _unadapted: AbstractPredictor | None = None

    def reset_task(self) -> None:
        """Forgets the task: the policy is as it was before `adapt`."""
        self._may_act_unadapted = False
        self._replace(None)

    def adapt(self, episode_data: Iterable[Episode] | PathLike) -> None:
        """Adapts the trained weights to these episodes alone. If it raises, nothing has changed.

        Args:
          episode_data: A list of episodes, or the path of recorded ones. An episode is a list of
            (obs, action, reward, next_obs, done, debug), of which the first two are enough, or a
            dict of [steps, ...] arrays by the specs' paths or record keys. With an empty list, the
            policy acts as the model does before adapting, as a first attempt in meta-RL must.

        Raises:
          DataError: If an episode has neither form.
          SpecError: If its values do not suit the model.
        """
        if isinstance(episode_data, str | os.PathLike):
            return self._replace(predictor_of(self).adapt_to_episodes(episode_data))
        episodes = [episode_data] if isinstance(episode_data, Mapping) else list(episode_data)
        self._replace(self._adapt([_checked(e) for e in episodes]) if episodes else None)
        self._may_act_unadapted = not episodes
        return None

    @property
    def report(self) -> dict[str, Any]:
        """How adapting went, such as `best_step`. Empty before adapting."""
        return {} if self._adapted is None else self._adapted.report

    def reset(self) -> None:
        super().reset()
        if predictor_of(self).global_step >= 0:  # So that the first action does not wait.
            self.acting_predictor.start_episode()

    def restore(self) -> bool:
        derived = [p for p in (self._adapted, self._unadapted) if p is not None]
        return all([super().restore(), *(predictor.restore() for predictor in derived)])

    def seed(self, seed: int | None) -> None:
        super().seed(seed)
        for derived in (self._adapted, self._unadapted):
            seed_noise(derived, seed)

    def init_randomly(self) -> None:
        super().init_randomly()
        self._adapted = self._unadapted = None

    @property
    def global_step(self) -> int:
        return super().global_step if self._adapted is None else self._adapted.global_step

    @property
    def model_path(self) -> str | None:
        return super().model_path if self._adapted is None else self._adapted.model_path

    @property
    def acting_predictor(self) -> AbstractPredictor:
        if self._adapted is not None:
            return self._adapted
        predictor = predictor_of(self)
        if self._unadapted is None and needs_task(predictor):
            self._unadapted = predictor.adapt()
        return self._unadapted or predictor

    def _replace(self, adapted: AbstractPredictor | None) -> None:
        old, self._adapted = self._adapted, adapted
        self.drop_plan()
        if old is not None:
            old.close()  # Or it would go on adapting to every new version.

    def _adapt(self, episodes: list[Episode]) -> AbstractPredictor:
        predictor = predictor_of(self)
        window = predictor.episode_window or EpisodeWindow()
        features, labels = self._sample_specs()
        fill = self._filler(step_specs(features, window.history), step_specs(labels, window.chunk))
        specs = features | labels
        is_sequence = any(spec.is_sequence for spec in specs.values())

        def arrays(episode: Episode) -> Mapping[str, Any]:
            if isinstance(episode, Mapping):
                return episode
            return {
                key: steps[0] if is_sequence and not specs[key].is_sequence else steps
                for key, steps in self._stacked(episode, fill).items()
            }

        return predictor.adapt_to_episodes([arrays(episode) for episode in episodes])

    def _filler(self, features: Specs, labels: Specs) -> StepFiller:
        return StepFiller(features, labels, False, self.action_keys)

    def _sample_specs(self) -> tuple[Specs, Specs]:
        """The features and labels that adapting takes."""
        manifest = predictor_of(self).adaptable_manifest
        labels = manifest.sample_label_spec if manifest.adapts_with_labels else None
        return input_specs(manifest.sample_feature_spec or {}), input_specs(labels or {})

    def _stacked(self, episode: Sequence[Any], fill: StepFiller) -> dict[str, list[np.ndarray]]:
        """Each feature's and label's value at every step."""
        steps = [
            fill(step._replace(obs=self.pack(step.obs, None, timestep)))
            for timestep, step in enumerate(episode)
        ]
        return {
            key: [step[side][key] for step in steps] for side in (0, 1) for key in steps[0][side]
        }


def _checked(episode: Any) -> Episode:
    if isinstance(episode, Mapping):
        return episode
    steps = episode if isinstance(episode, list | tuple) else []
    if not steps or not all(isinstance(s, list | tuple) and 2 <= len(s) <= 6 for s in steps):
        raise DataError(
            "adapt: expected a list of episodes, each a list of (obs, action, reward, next_obs, "
            f"done, debug) or a dict of arrays; found the episode {episode!r:.80}"
        )
    return [Transition(*step) for step in steps]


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
