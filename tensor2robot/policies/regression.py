"""The policy of a model that predicts its actions."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensor2robot._gin import configurable
from tensor2robot.errors import ConfigError, SpecError, did_you_mean
from tensor2robot.policies.chunks import ChunkPlayer
from tensor2robot.policies.observations import History
from tensor2robot.policies.policy import Policy
from tensor2robot.predictors.abstract_predictor import AbstractPredictor
from tensor2robot.specs.window import EpisodeWindow


@configurable
class RegressionPolicy(Policy):
    """Acts as the model predicts, with the history and action chunks that it was trained with.

    An observation is an array if the model has one feature. Otherwise it is a dict, keyed by the
    specs' paths or record keys.

    Args:
      predictor: Of a model that does not adapt, or one that `adapt` returned.
      t2r_model: Needed only for its `pack_features`, if it has one.
      pack_fn: In place of that: turns (state, context, timestep) into one step's features.
      output_key: The prediction that is the action.
      replan_every: How many actions of a chunk to take before predicting again. None: all of them,
        or one when blending.
      blend: If set, each action is a mean over the chunks that cover its step, and the i-th oldest
        has the weight exp(-blend * i). 0 is a plain mean; below 0 favours the newest.
      **kwargs: `action_space` and `seed`, as in `Policy`.
    """

    def __init__(
        self,
        predictor: AbstractPredictor | None = None,
        t2r_model: Any = None,
        pack_fn: Callable[[Any, Any, int], Any] | None = None,
        output_key: str = "inference_output",
        replan_every: int | None = None,
        blend: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(predictor, **kwargs)
        if replan_every is not None and (not isinstance(replan_every, int) or replan_every < 1):
            raise ConfigError(f"replan_every: expected None or 1 or more, found {replan_every!r}")
        if blend is not None and (isinstance(blend, bool) or not math.isfinite(blend)):
            raise ConfigError(f"blend: expected None or a number such as 0.01, found {blend!r}")
        self._pack_fn = pack_fn or getattr(t2r_model, "pack_features", None)
        self._output_key, self._replan_every, self._blend = output_key, replan_every, blend
        self._history: History | None = None
        self._chunks: ChunkPlayer | None = None
        self._timestep = 0

    def reset(self) -> None:
        super().reset()
        self._history, self._timestep = None, 0

    def SelectAction(self, state: Any, context: Any = None, timestep: int | None = None) -> Any:
        predictor = self._acting_predictor()
        if self._history is None:
            self._history, self._chunks = self._start(predictor)
        timestep = self._timestep if timestep is None else timestep
        self._history.add(self._pack(state, context, timestep))
        self._timestep += 1
        if self._chunks is None:
            action = self._predict(predictor, self._history)
        else:
            if self._chunks.needs_chunk:
                self._chunks.add(self._predict(predictor, self._history))
            action = self._chunks.pop()
        return self._limits(self._perturbed(action) if self.explore else action)

    def _pack(self, state: Any, context: Any, timestep: int) -> Any:
        return state if self._pack_fn is None else self._pack_fn(state, context, timestep)

    def _perturbed(self, action: np.ndarray) -> np.ndarray:
        return action

    def _start(self, predictor: AbstractPredictor) -> tuple[History, ChunkPlayer | None]:
        check_takes_samples(predictor, "MAMLRegressionPolicy")
        window = predictor.episode_window or EpisodeWindow()
        history = History(predictor.feature_specs, window.history)
        if window.chunk is not None:
            return history, ChunkPlayer(window.chunk, self._replan_every, self._blend)
        if self._blend is not None or (self._replan_every or 1) > 1:
            raise ConfigError(
                "blend and replan_every need action chunks, but the model predicts one step. Train "
                "it with episode_window=EpisodeWindow(chunk=...)."
            )
        return history, None

    def _predict(self, predictor: AbstractPredictor, history: History) -> np.ndarray:
        output = pick_output(predictor.predict(history.features()), self._output_key)
        if history.is_sequence and any(spec.is_sequence for spec in predictor.label_specs.values()):
            return output[-1, ...]  # The model gave an action for every step so far.
        return output


def pick_output(outputs: Mapping[str, np.ndarray], key: str) -> np.ndarray:
    """Returns `outputs[key]`, or says which there are."""
    if key not in outputs:
        raise SpecError(
            f"The policy expected the prediction {key!r}, found {sorted(outputs)}."
            + (did_you_mean(key, outputs) or " Set its output_key, or use another policy.")
        )
    return outputs[key]


def check_takes_samples(predictor: AbstractPredictor, meta_policy: str) -> None:
    """Raises if `predict` still wants a task's demonstrations with every call."""
    if predictor.can_adapt and any(k.startswith("condition/") for k in predictor.feature_specs):
        raise ConfigError(
            f"{predictor.model_path} holds a model that adapts. Give the policy what "
            f"predictor.adapt(...) returns, or use {meta_policy}."
        )
