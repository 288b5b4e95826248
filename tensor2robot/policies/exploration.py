"""Policies that explore. Each acts greedily while its `explore` is False."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensor2robot._internal.optional import configurable
from tensor2robot.errors import ConfigError, SpecError
from tensor2robot.policies.policy import Policy
from tensor2robot.policies.regression import RegressionPolicy
from tensor2robot.predictors.abstract_predictor import AbstractPredictor


@configurable
class OUExploreRegressionPolicy(RegressionPolicy):
    """Adds Ornstein-Uhlenbeck noise, x ← x - θx + σε, which is 0 as an episode starts.

    Args:
      predictor: As in `RegressionPolicy`.
      action_size: If given, it is checked against the predictions.
      theta: How strongly the noise returns to 0, from 0 to 1.
      sigma: The deviation of each step's change, in the action's units.
      use_noise: Whether to add it at all.
      **kwargs: For `RegressionPolicy`.

    Raises:
      ConfigError: If `theta` is out of range.
    """

    def __init__(
        self,
        predictor: AbstractPredictor | None = None,
        action_size: int | None = None,
        theta: float = 0.2,
        sigma: float = 0.15,
        use_noise: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(predictor, **kwargs)
        _check_share("theta", theta)
        self._action_size, self._theta, self._sigma = action_size, theta, sigma
        self._use_noise = use_noise
        self._noise = np.zeros(())

    def reset(self) -> None:
        super().reset()
        self._noise = np.zeros(())

    def _perturbed(self, action: np.ndarray) -> np.ndarray:
        if not self._use_noise:
            return action
        change = self._sigma * _draw(self._random, action, self._action_size)
        self._noise = (1 - self._theta) * self._noise + change
        return action + self._noise


@configurable
class ScheduledExplorationRegressionPolicy(RegressionPolicy):
    """Adds Gaussian noise of deviation max(`stddev_0` + `slope` × the training step, 0).

    Args:
      predictor: As in `RegressionPolicy`.
      action_size: If given, it is checked against the predictions.
      stddev_0: The deviation at training step 0, in the action's units.
      slope: Its change with each training step.
      **kwargs: For `RegressionPolicy`.
    """

    def __init__(
        self,
        predictor: AbstractPredictor | None = None,
        action_size: int | None = None,
        stddev_0: float = 0.2,
        slope: float = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(predictor, **kwargs)
        self._action_size, self._stddev_0, self._slope = action_size, stddev_0, slope

    def _perturbed(self, action: np.ndarray) -> np.ndarray:
        deviation = max(self._stddev_0 + self._slope * self.global_step, 0)
        return action + deviation * _draw(self._random, action, self._action_size)


@configurable
class PerEpisodeSwitchPolicy(Policy):
    """Gives each episode to one of two policies.

    Args:
      explore_policy_class: Returns the policy that gets a share `explore_prob` of the episodes.
      greedy_policy_class: Returns the one that gets the rest. Its step is this policy's.
      explore_prob: From 0 to 1.
      predictor: If given, it is passed to both.
      **kwargs: `action_space` and `seed`, which reach both too.

    Raises:
      ConfigError: If `explore_prob` is out of range.
    """

    def __init__(
        self,
        explore_policy_class: Callable[..., Policy],
        greedy_policy_class: Callable[..., Policy],
        explore_prob: float,
        predictor: AbstractPredictor | None = None,
        **kwargs: Any,
    ) -> None:
        _check_share("explore_prob", explore_prob)
        given = {} if predictor is None else {"predictor": predictor}
        self._explorer, self._greedy = explore_policy_class(**given), greedy_policy_class(**given)
        super().__init__(self._greedy.predictor, **kwargs)
        self._explore_prob, self._active = explore_prob, self._greedy
        if kwargs.get("seed") is not None:
            self.seed(kwargs["seed"])

    def reset(self) -> None:
        explores = self.explore and self._random.random() < self._explore_prob
        self._active = self._explorer if explores else self._greedy
        self._ready().reset()

    def SelectAction(self, state: Any, context: Any = None, timestep: int | None = None) -> Any:
        return self._ready().SelectAction(state, context, timestep)

    def sample_action(self, obs: Any, explore_prob: float | None = None) -> tuple[Any, Any]:
        return self._ready().sample_action(obs, explore_prob)

    def restore(self) -> bool:
        return self._explorer.restore() & self._greedy.restore()

    def init_randomly(self) -> None:
        self._explorer.init_randomly()
        self._greedy.init_randomly()

    def seed(self, seed: int | None) -> None:
        super().seed(seed)
        for policy in (self._explorer, self._greedy):
            policy.seed(int(self._random.integers(2**32)))

    def pack(self, state: Any, context: Any = None, timestep: int = 0) -> Any:
        return self._greedy.pack(state, context, timestep)

    @property
    def action_keys(self) -> tuple[str, ...]:
        return self._greedy.action_keys

    def _ready(self) -> Policy:
        """The episode's policy, with the settings that were made on this one."""
        self._active.explore = self.explore
        if self._active.action_space is None and self.action_space is not None:
            self._active.action_space = self.action_space
        return self._active


def _draw(generator: np.random.Generator, action: np.ndarray, size: int | None) -> np.ndarray:
    if size not in (None, action.size):
        raise SpecError(f"action_size is {size}, but the model predicts {action.size} numbers")
    return generator.standard_normal(action.shape)


def _check_share(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ConfigError(f"{name}: expected a number from 0 to 1, found {value}")
