"""The policy of a model that predicts its actions."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tensor2robot._internal.optional import configurable
from tensor2robot.errors import ConfigError
from tensor2robot.policies.caution import Caution, Hold, ObservationWatch, OnUnsure, Status
from tensor2robot.policies.chunks import BackgroundPlayer, ChunkPlayer
from tensor2robot.policies.guard import MARGIN, Action, ActionBounds
from tensor2robot.policies.mapping import (
    DEFAULT_OUTPUT,
    ActionOutputs,
    History,
    OutputKey,
    output_keys,
)
from tensor2robot.policies.policy import Policy, check_has_task, describe
from tensor2robot.predictors.abstract_predictor import AbstractPredictor
from tensor2robot.predictors.checks import Arrays
from tensor2robot.specs.description import Description
from tensor2robot.specs.motion import find_vectors
from tensor2robot.specs.window import EpisodeWindow

_JOIN_STEPS = 4


@configurable
class RegressionPolicy(Policy):
    """Acts as the model predicts, with the history and action chunks that it was trained with.

    An observation is an array if the model has one feature. Otherwise it is a dict, keyed by the
    specs' paths or record keys. An action that has several labels is a dict by label.

    Args:
      predictor: Of a model that does not adapt, or one that `adapt` returned.
      t2r_model: Needed only for its `pack_features`, if it has one.
      pack_fn: In place of that: turns (state, context, timestep) into one step's features.
      output_key: The prediction that is the action, or a list of those to join into one vector, in
        the robot's order. The default, like None, means the whole action: with several labels,
        all of theirs. `["inference_output"]` is that prediction alone.
      replan_every: How many actions of a chunk to take before predicting again. None: all of them,
        or one when blending or in the background.
      blend: If set, each action is a mean over the chunks that cover its step, and the i-th oldest
        has the weight exp(-blend * i). 0 is a plain mean; below 0 favours the newest.
      background: Whether a thread predicts the next chunk while this one plays. Only an episode's
        first step then waits. A chunk's actions for steps that were played meanwhile are skipped.
      join_steps: Over how many steps such a chunk fades in. None: 4, or 0 for discrete actions.
      max_novelty: The policy is unsure above this `novelty`. None: 1. With `math.inf` it acts
        regardless.
      max_doubt: It is also unsure above this `doubt`. None: the task's own limit, which only
        `t2r.teach` sets.
      on_unsure: Called with (observation, novelty) at each unsure step. What it returns is the
        action; after None, the policy holds still.
      hold: How to hold still while unsure, or when the background's actions run out: "zero" for
        relative actions, "last" for absolute ones, or a function of (observation, last action).
        None: as the data's description says. If it does not say, `NoActionError` is raised.
      margin: Actions stay within the range of the demonstrations and the training data, and a
        target within their largest step from the present pose, each widened by this share.
      **kwargs: `action_space` and `seed`, as in `Policy`.

    Raises:
      ConfigError: If a setting is out of range, or would have no effect.
    """

    def __init__(
        self,
        predictor: AbstractPredictor | None = None,
        t2r_model: Any = None,
        pack_fn: Callable[[Any, Any, int], Any] | None = None,
        output_key: OutputKey = DEFAULT_OUTPUT,
        replan_every: int | None = None,
        blend: float | None = None,
        *,
        background: bool = False,
        join_steps: int | None = None,
        max_novelty: float | None = None,
        max_doubt: float | None = None,
        on_unsure: OnUnsure = None,
        hold: Hold = None,
        margin: float = MARGIN,
        **kwargs: Any,
    ) -> None:
        super().__init__(predictor, **kwargs)
        for name, value, least in ("replan_every", replan_every, 1), ("join_steps", join_steps, 0):
            if value is not None and (not isinstance(value, int) or value < least):
                raise ConfigError(f"{name}: expected None or {least} or more, found {value!r}")
        if blend is not None and (isinstance(blend, bool) or not math.isfinite(blend)):
            raise ConfigError(f"blend: expected None or a number such as 0.01, found {blend!r}")
        if (blend if background else join_steps) is not None:
            raise ConfigError("With background=True, join_steps joins chunks; without it, blend")
        if not isinstance(margin, int | float) or not margin >= 0:
            raise ConfigError(f"margin: expected a share such as 0.1, found {margin!r}")
        self._margin = margin
        self._pack_fn = pack_fn or getattr(t2r_model, "pack_features", None)
        self._output_keys = output_keys(output_key)
        self._replan_every, self._blend = replan_every, blend
        self._background, self._join_steps = background, join_steps
        self._caution = Caution(max_novelty, on_unsure, hold, max_doubt)
        self._history: History | None = None
        self._player, self._outputs = ChunkPlayer(), ActionOutputs((), {})
        self._description = Description()
        self._watch = ObservationWatch(self._description, {})
        self._bounds: ActionBounds | None = None
        self._is_bounds_stale = True
        self._zero = np.zeros(())
        self._last: Action | None = None
        self._last_joined: np.ndarray | None = None
        self._timestep = 0

    def reset(self) -> None:
        super().reset()
        self._history, self._timestep = None, 0
        self._last = self._last_joined = None
        self._caution.reset()

    def SelectAction(self, state: Any, context: Any = None, timestep: int | None = None) -> Any:
        predictor = self.acting_predictor
        if not self._may_act_unadapted and self._caution.max_novelty < math.inf:
            check_has_task(predictor)
        if self._history is None or describe(predictor) is not self._description:
            self._prepare(predictor)
        assert self._history is not None
        timestep = self._timestep if timestep is None else timestep
        step = self._history.add(self.pack(state, context, timestep))
        observed = self._watch.read(step)
        self._timestep += 1
        features = functools.partial(self._features, self._history)
        outputs = self._player.fetch(predictor.predict, features)
        if outputs is not None:
            self._plan(predictor, outputs)
        self._caution.watch(predictor, step, observed)
        action = self._limits(self._choose(state, observed))
        self._last = copy.deepcopy(action)  # The caller may change the one that it gets.
        return action

    def pack(self, state: Any, context: Any = None, timestep: int = 0) -> Any:
        return state if self._pack_fn is None else self._pack_fn(state, context, timestep)

    @property
    def action_keys(self) -> tuple[str, ...]:
        return self._output_keys

    @property
    def novelty(self) -> float | None:
        """That of the latest prediction. None before the first, or if the model gives none."""
        return self._caution.novelty

    @property
    def doubt(self) -> float:
        """The recent mean of the novelty, which counts most while the robot hardly moves."""
        return self._caution.episode.doubt if self._caution.episode else 0.0

    def calibrate(self, runs: Iterable[Iterable[Any]]) -> float:
        """Sets and returns the least `max_doubt` that stops none of some successful runs.

        Each run is its observations, in order. After n runs, about one in n + 1 more is stopped.
        """
        settings = self._pack_fn, self._output_keys, self._replan_every, self._blend
        replay = RegressionPolicy(self.acting_predictor, None, *settings, max_novelty=math.inf)
        doubts = []
        for observations in runs:
            replay.reset()
            for observation in observations:
                replay.SelectAction(observation)
                doubts.append(replay.doubt)
        if not any(doubts):
            raise ConfigError("calibrate: expected runs, and a task that was taught from episodes")
        self._caution.max_doubt = max(doubts)
        return max(doubts)

    @property
    def status(self) -> Status:
        """The latest step's: "acting", "unsure", or "waiting" for the background's next chunk."""
        return self._caution.status

    def _prepare(self, predictor: AbstractPredictor) -> None:
        """Readies the policy for an episode, or for the new weights that it has met in one."""
        if self._history is None:
            self._outputs = ActionOutputs(
                self._output_keys, predictor.label_specs, self._limits.has_parts
            )
            self._history, self._player = self._start(predictor)
        window = predictor.episode_window or EpisodeWindow()
        self._description, self._is_bounds_stale = describe(predictor), True
        vectors = find_vectors(predictor.feature_specs, window.history)
        self._watch = ObservationWatch(self._description, vectors)

    def _plan(self, predictor: AbstractPredictor, outputs: Arrays) -> None:
        self._caution.read(outputs, predictor)
        chunk = self._player.to_steps(self._actions(predictor, outputs))
        self._zero = np.zeros(chunk.shape[1:])
        if self._is_bounds_stale:
            layout = self._outputs.find_layout(outputs, self._zero.size)
            # Scores for a choice are not in their label's units.
            known = self._description if self._limits.is_continuous else Description()
            self._bounds, self._is_bounds_stale = ActionBounds(known, layout, self._margin), False
            self._player.parts = self._bounds.parts
        self._player.add(chunk, self._last_joined)

    def _choose(self, state: Any, observed: Arrays) -> Action:
        """This step's action before the action space's limits."""
        assert self._bounds is not None
        caution = self._caution
        reason = caution.find_reason(*self._watch.score(observed))
        if reason and not self._may_act_unadapted:  # With no demonstrations, everything is new.
            self._player.clear()
            action = caution.on_unsure(state, caution.novelty or 0) if caution.on_unsure else None
            if action is None:
                action = self._hold_still("unsure", reason, state, observed)
            caution.status = "unsure"
        elif (planned := self._player.pop()) is None:
            reason = "The actions ran out before the next chunk came"
            action = self._hold_still("waiting", reason, state, observed)
        else:
            caution.status = "acting"
            planned = self._last_joined = self._bounds.limit(planned, observed, self._last_joined)
            return self._outputs.split(self._perturbed(planned) if self.explore else planned)
        if action is not self._last:
            self._last_joined = self._outputs.joined_like(action, self._zero)
        return action

    def _hold_still(self, status: Status, reason: str, state: Any, observed: Arrays) -> Action:
        def by_description() -> Action | None:
            held = self._bounds.hold(observed, self._last_joined) if self._bounds else None
            return None if held is None else self._outputs.split(held.reshape(self._zero.shape))

        zero = self._outputs.split(self._zero)
        return self._caution.hold_still(status, reason, state, self._last, zero, by_description)

    def drop_plan(self) -> None:
        self._player.restart()
        self._last_joined = None  # Someone may have moved the robot since.
        if self._caution.episode is not None:
            self._caution.episode.forget_doubt()

    def _perturbed(self, action: np.ndarray) -> np.ndarray:
        return action

    def _start(self, predictor: AbstractPredictor) -> tuple[History, ChunkPlayer]:
        window = predictor.episode_window or EpisodeWindow()
        history = History(predictor.feature_specs, window.history, describe(predictor).cameras)
        return history, self._new_player(window.chunk)

    def _new_player(self, chunk: int | None) -> ChunkPlayer:
        if chunk is None:
            if self._background or self._blend is not None or (self._replan_every or 1) > 1:
                raise ConfigError(
                    "background, blend and replan_every need action chunks, but the model predicts "
                    "one step. Train it with episode_window=EpisodeWindow(chunk=...)."
                )
        elif self._background:
            usual = _JOIN_STEPS if self._limits.is_continuous else 0
            steps = usual if self._join_steps is None else self._join_steps
            return BackgroundPlayer(chunk, self._replan_every, steps)
        return ChunkPlayer(chunk, self._replan_every, self._blend)

    def _features(self, history: History) -> Arrays:
        return history.features()

    def _actions(
        self, predictor: AbstractPredictor, outputs: Mapping[str, np.ndarray]
    ) -> np.ndarray:
        """The chunk, or the one action, that the predictions hold."""
        is_sequence = self._history is not None and self._history.is_sequence
        if is_sequence and any(spec.is_sequence for spec in predictor.label_specs.values()):
            return self._outputs.join(outputs, True)[-1, ...]  # It has one for every step so far.
        return self._outputs.join(outputs, self._player.has_steps)
