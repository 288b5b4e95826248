"""Policies that search for the action that a critic scores highest."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensor2robot._internal.optional import configurable
from tensor2robot.errors import ConfigError, SpecError
from tensor2robot.policies.guard import MARGIN
from tensor2robot.policies.mapping import (
    ActionLayout,
    ObservationReader,
    is_action,
    pick_output,
    step_specs,
)
from tensor2robot.policies.policy import Policy, check_has_task, describe
from tensor2robot.predictors.abstract_predictor import AbstractPredictor
from tensor2robot.predictors.checks import Arrays, check_finite

HIDDEN_STATE = "lstm_hidden_state"
_DEFAULT_SAMPLES = 64


@configurable
class CEMPolicy(Policy):
    """Maximises a critic by the cross-entropy method, in one batched call for each iteration.

    Each iteration scores draws from a Gaussian, and fits the next Gaussian to the best of them.
    The first spans the action space, or else the data's actions, or is N(0, 1).
    The action is the best that was scored.

    A critic with `action_batch_size` gets the state once for that many actions, so its image is
    encoded once. Any other gets a copy of the state with each action.

    Args:
      predictor: Its features under `action` make up the action, flattened, in their order.
      t2r_model: Needed only for its `pack_features(state, context, timestep, samples)`, if it has
        one. That returns the whole batch for the [cem_samples, action_size] `samples`.
      action_size: None: from the action space or the specs.
      cem_iters: The number of iterations.
      cem_samples: The draws in each. None: the critic's `action_batch_size`, or else 64.
      num_elites: How many of the best draws the next Gaussian is fitted to.
      pack_fn: In place of `pack_features`. It takes `t2r_model` first.
      output_key: The prediction to maximise.
      **kwargs: `action_space` and `seed`, as in `Policy`.

    Raises:
      ConfigError: If `cem_iters` is below 1 or `num_elites` below 2.
    """

    def __init__(
        self,
        predictor: AbstractPredictor | None = None,
        t2r_model: Any = None,
        action_size: int | None = None,
        cem_iters: int = 3,
        cem_samples: int | None = None,
        num_elites: int = 10,
        pack_fn: Callable[..., Any] | None = None,
        output_key: str = "q_predicted",
        **kwargs: Any,
    ) -> None:
        super().__init__(predictor, **kwargs)
        for name, value, least in [("cem_iters", cem_iters, 1), ("num_elites", num_elites, 2)]:
            if not isinstance(value, int) or value < least:
                raise ConfigError(f"{name}: expected {least} or more, found {value!r}")
        self._action_size, self._output_key = action_size, output_key
        self._iterations, self._num_samples, self._num_elites = cem_iters, cem_samples, num_elites
        self._pack_batch = getattr(t2r_model, "pack_features", None)
        if pack_fn is not None:
            self._pack_batch = lambda *arguments: pack_fn(t2r_model, *arguments)
        self._timestep = 0

    def reset(self) -> None:
        super().reset()
        self._timestep = 0

    def SelectAction(self, state: Any, context: Any = None, timestep: int | None = None) -> Any:
        return self._search(state, context, timestep, {})[0]

    def _search(
        self, state: Any, context: Any, timestep: int | None, carried: Arrays
    ) -> tuple[np.ndarray, Arrays]:
        """Returns the best action, and the critic's values of `carried` after it."""
        predictor = self.acting_predictor
        layout = self._layout(predictor)
        count = self._num_samples or layout.batch_size or _DEFAULT_SAMPLES
        if count < self._num_elites:
            raise ConfigError(
                f"num_elites: expected at most the {count} cem_samples, found {self._num_elites}"
            )
        timestep = self._timestep if timestep is None else timestep
        if (pack_batch := self._pack_batch) is None:
            pack = _packer(predictor, layout, state, carried, count)
        else:
            pack = lambda samples: pack_batch(state, context, timestep, samples)  # noqa: E731

        limits = self._limits
        low, high = (np.broadcast_to(x.ravel(), layout.size) for x in (limits.low, limits.high))
        known = _find_data_limits(predictor, layout)
        low, high = (
            np.where(np.isfinite(low), low, known[0]),
            np.where(np.isfinite(high), high, known[1]),
        )
        mean, deviation = _first_gaussian(low, high)
        best_value, best = -np.inf, (mean, carried)
        for _ in range(self._iterations):
            samples = np.clip(self._random.normal(mean, deviation, (count, len(mean))), low, high)
            samples = (samples if limits.dtype.kind == "f" else np.rint(samples)).astype(np.float32)
            outputs = predictor.predict(pack(samples))
            values = self._values(outputs, count, layout.batch_size or 1)
            elites = np.argsort(-values)[: self._num_elites]
            if values[elites[0]] > best_value:
                best_value = values[elites[0]]
                best = samples[elites[0]], _after(outputs, carried, elites[0], count)
            mean, deviation = samples[elites].mean(0), samples[elites].std(0, ddof=1)
        self._timestep += 1
        return limits(best[0].reshape(limits.shape or -1)), best[1]

    def _layout(self, predictor: AbstractPredictor) -> ActionLayout:
        if not self._may_act_unadapted:
            check_has_task(predictor)
        if predictor.episode_window and predictor.episode_window.history:
            raise ConfigError("CEM takes a critic of one step. For memory, use LSTMCEMPolicy.")
        shape, size = self._limits.shape, self._action_size
        if shape is not None:
            if size not in (None, math.prod(shape)):
                raise ConfigError(f"action_size is {size}, but the action space's shape is {shape}")
            size = math.prod(shape)
        specs = step_specs(predictor.feature_specs, None)
        actions = {key: spec for key, spec in specs.items() if is_action(key)}
        if not actions:
            raise SpecError(f"CEM: expected a critic with `action` features, found {list(specs)}")
        return ActionLayout(actions, size)

    def _values(self, outputs: Arrays, count: int, per_state: int) -> np.ndarray:
        values = pick_output(outputs, self._output_key)
        if values.size not in (count, math.ceil(count / per_state) * per_state):
            raise SpecError(
                f"{self._output_key}: expected one value for each of {count} actions, found the "
                f"shape {list(values.shape)}. Check the policy's action_size."
            )
        check_finite({self._output_key: values}, "The critic's", " No action was returned.")
        return values.ravel()[:count].astype(np.float64)


@configurable
class LSTMCEMPolicy(CEMPolicy):
    """CEM over a recurrent critic, which takes and predicts `lstm_hidden_state`.

    An episode starts from zeros. Each step carries on from the state that its action led to.
    `pack_features` gets that state as its `context`.

    Args:
      predictor: The critic.
      hidden_state_size: None: from the feature whose path ends in `lstm_hidden_state`.
      **kwargs: For `CEMPolicy`.
    """

    def __init__(
        self,
        predictor: AbstractPredictor | None = None,
        hidden_state_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(predictor, **kwargs)
        self._hidden_state_size = hidden_state_size
        self._hidden: np.ndarray | None = None
        self._hidden_before: np.ndarray | None = None

    def reset(self) -> None:
        super().reset()
        self._hidden = None

    def SelectAction(self, state: Any, context: Any = None, timestep: int | None = None) -> Any:
        before = self._zeros() if self._hidden is None else self._hidden
        action, after = self._search(state, before, timestep, {HIDDEN_STATE: before})
        self._hidden_before, self._hidden = before, after[HIDDEN_STATE]
        return action

    def sample_action(self, obs: Any, explore_prob: float | None = None) -> tuple[Any, Any]:
        """Acts as `Policy.sample_action` does.

        Args:
          explore_prob: The chance of a random action.

        Returns:
          The action, and for the records the hidden state that it was chosen in.
        """
        action, _ = super().sample_action(obs, explore_prob)
        return action, {HIDDEN_STATE: self._hidden_before}

    def _zeros(self) -> np.ndarray:
        if self._hidden_state_size is not None:
            return np.zeros(self._hidden_state_size, np.float32)
        specs = self.acting_predictor.feature_specs
        for key, spec in specs.items():
            if _last_part(key) == HIDDEN_STATE:
                return np.zeros([size or 0 for size in spec.shape], spec.dtype)
        raise SpecError(f"LSTMCEMPolicy: expected a feature {HIDDEN_STATE!r}, found {list(specs)}")


def _last_part(path: str) -> str:
    return path.rpartition("/")[2]


def _find_data_limits(predictor: AbstractPredictor, layout: ActionLayout) -> np.ndarray:
    """The least and the greatest actions that the critic has seen, with the usual margin."""
    pieces = []
    for path, spec in layout.specs.items():
        size = math.prod(n or 0 for n in spec.shape)
        known = describe(predictor).ranges.get(spec.name or path)
        low, high = (-np.inf, np.inf) if known is None else np.array([known.low, known.high])
        slack = MARGIN * (high - low)
        pieces.append([np.resize(low - slack, size), np.resize(high + slack, size)])
    return np.concatenate(pieces, 1)


def _first_gaussian(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_bounded = np.isfinite(low) & np.isfinite(high)
    start, end = np.where(is_bounded, low, -1), np.where(is_bounded, high, 1)
    return np.clip((start + end) / 2, low, high), (end - start) / 2


def _packer(
    predictor: AbstractPredictor, layout: ActionLayout, state: Any, carried: Arrays, count: int
) -> Callable[[np.ndarray], Arrays]:
    """Returns the function from [count, size] actions to the critic's batch."""
    specs = step_specs(predictor.feature_specs, None)
    given = {key: carried[_last_part(key)] for key in specs if _last_part(key) in carried}
    observed = {k: s for k, s in specs.items() if k not in layout.specs and k not in given}
    features = (
        ObservationReader(observed, describe(predictor).cameras)(state) if observed else {}
    ) | given
    rows = math.ceil(count / (layout.batch_size or 1))
    states = {key: np.repeat(value[None], rows, 0) for key, value in features.items()}
    shape = (rows, layout.batch_size, layout.size) if layout.batch_size else (rows, layout.size)
    return lambda samples: states | layout.split(np.resize(samples, shape))


def _after(outputs: Arrays, carried: Arrays, index: int, count: int) -> Arrays:
    """The predictions of `carried` for one of `count` actions."""
    after = {}
    for key, before in carried.items():
        rows = pick_output(outputs, key).reshape(-1, *before.shape)
        after[key] = rows[index if len(rows) >= count else 0]  # It may depend on the state alone.
    return after
