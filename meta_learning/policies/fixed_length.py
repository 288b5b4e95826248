"""The policy of a model whose every sample is a whole episode of one length."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensor2robot._internal.optional import configurable
from tensor2robot.errors import ConfigError, SpecError
from tensor2robot.meta_learning.policies.meta_policy import Episode, MAMLRegressionPolicy, Specs
from tensor2robot.policies.chunks import ChunkPlayer
from tensor2robot.policies.mapping import History, step_specs
from tensor2robot.policies.policy import predictor_of
from tensor2robot.predictors.abstract_predictor import AbstractPredictor
from tensor2robot.predictors.checks import Arrays


@configurable
class FixedLengthSequentialRegressionPolicy(MAMLRegressionPolicy):
    """For specs of [T, ...]: at step t it passes the episode so far and takes prediction t.

    The latest observation stands in for those to come, and past T steps the last T are passed.
    Demonstrations of other lengths are resampled evenly to T steps, keeping both ends.

    Args:
      predictor: Of the model before adapting.
      **kwargs: As in `RegressionPolicy`, but for those that need action chunks.

    Raises:
      ConfigError: If `background` is set.
    """

    def __init__(self, predictor: AbstractPredictor | None = None, **kwargs: Any) -> None:
        if kwargs.pop("background", False):
            raise ConfigError("background needs action chunks, which this policy does not play")
        super().__init__(predictor, **kwargs)
        self._present = 0
        self._pack_fn, self._pack_task = kwargs.get("pack_fn"), None

    def _start(self, predictor: AbstractPredictor) -> tuple[History, ChunkPlayer]:
        specs = predictor.feature_specs
        return History(specs, _length(specs)), ChunkPlayer()

    def _features(self, history: History) -> Arrays:
        features = history.features()  # These end with the present step.
        length = len(next(iter(features.values())))
        self._present = len(history) - 1
        steps = np.minimum(np.arange(length) + length - len(history), length - 1)
        return {key: value[steps] for key, value in features.items()}

    def _actions(
        self, predictor: AbstractPredictor, outputs: Mapping[str, np.ndarray]
    ) -> np.ndarray:
        steps = (_length(predictor.feature_specs),)
        present = {
            k: v[self._present, ...] if v.shape[:1] == steps else v for k, v in outputs.items()
        }
        return super()._actions(predictor, present)

    def _adapt(self, episodes: list[Episode]) -> AbstractPredictor:
        features, labels = self._sample_specs()
        length = _length(features | labels)
        fill = self._filler(step_specs(features, length), step_specs(labels, length))
        stacked = [e if isinstance(e, Mapping) else self._stacked(e, fill) for e in episodes]

        def samples(specs: Specs) -> dict[str, Any]:
            return {
                key: np.stack([_resampled(e, key, spec.name, length) for e in stacked])
                for key, spec in specs.items()
            }

        return predictor_of(self).adapt(samples(features), samples(labels))


def _length(specs: Specs) -> int:
    lengths = {spec.shape[0] if spec.shape else None for spec in step_specs(specs, None).values()}
    if len(lengths) != 1 or (length := lengths.pop()) is None:
        found = {key: str(spec) for key, spec in specs.items()}
        raise SpecError(f"Expected every spec to start with the episode's length, found {found}")
    return length


def _resampled(episode: Mapping[str, Any], key: str, name: str | None, length: int) -> np.ndarray:
    steps = np.asarray(episode.get(key, episode.get(name or key, [])))
    if not steps.ndim or not len(steps):
        raise SpecError(f"An episode: expected the steps of {key!r}, found {sorted(episode)}")
    return steps[np.rint(np.linspace(0, len(steps) - 1, length)).astype(int)]
