"""The base of policies that adapt."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot._internal.fs import PathLike
from tensor2robot.errors import DataError
from tensor2robot.export.array_spec import ArraySpec, input_specs
from tensor2robot.policies.observations import step_specs
from tensor2robot.policies.policy import Policy, needs_task, predictor_of, seed_noise
from tensor2robot.policies.transitions import StepFiller, Transition
from tensor2robot.predictors.abstract_predictor import AbstractPredictor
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
