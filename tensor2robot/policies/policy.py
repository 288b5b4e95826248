"""The policy contract."""

import abc
from typing import Any

import numpy as np

from tensor2robot._gin import configurable
from tensor2robot.errors import ConfigError
from tensor2robot.policies.limits import ActionLimits
from tensor2robot.predictors.abstract_predictor import AbstractPredictor


@configurable
class Policy(abc.ABC):
    """Call `reset` before each episode and `SelectAction` at each step.

    Args:
      predictor: Such as `load_predictor` returns. A scripted policy needs none.
      action_space: Limits the actions: a Gymnasium space, or a pair (low, high).
        Rollouts give a policy that has none the environment's.
      seed: For whatever the policy draws at random.

    Attributes:
      explore: Whether an exploring policy explores. Evaluation turns it off.
    """

    def __init__(
        self,
        predictor: AbstractPredictor | None = None,
        action_space: Any = None,
        seed: int | None = None,
    ) -> None:
        if predictor is not None and not hasattr(predictor, "predict"):
            raise ConfigError(
                f"predictor: expected a predictor, such as load_predictor(path), found "
                f"{predictor!r}. In gin, call it: @load_predictor()"
            )
        self._predictor = predictor
        self._action_space, self._limits = action_space, ActionLimits(action_space)
        self._random = np.random.default_rng(seed)
        self.explore = True

    @abc.abstractmethod
    def SelectAction(self, state: Any, context: Any = None, timestep: int | None = None) -> Any:
        """Returns the action for the observation `state`.

        `context` and `timestep`, which is counted from `reset` if not given, go to `pack_features`.
        """

    def sample_action(self, obs: Any, explore_prob: float | None = None) -> tuple[Any, Any]:
        """Returns (action, debug). With probability `explore_prob` the action is a random one."""
        action = self.SelectAction(obs, None, None)  # Even if unused: the history needs this step.
        if self.explore and explore_prob and self._random.random() < explore_prob:
            action = self._limits.sample(self._random)
        return action, None

    def reset(self) -> None:
        """Starts an episode. A version that `swap_between_episodes` held back takes over here."""
        if self._predictor is not None:
            self._predictor.start_episode()

    def restore(self) -> bool:
        """Moves to the predictor's newest version, and returns whether that is being served."""
        return self._predictor is None or self._predictor.restore()

    def init_randomly(self) -> None:
        """Acts with untrained weights, until `restore` finds trained ones."""
        if self._predictor is None:
            return
        if not hasattr(self._predictor, "init_randomly"):
            raise ConfigError(
                "Untrained weights need the model: expected a CheckpointPredictor, found "
                f"{type(self._predictor).__name__}. Or collect the first data with RandomPolicy."
            )
        self._predictor.init_randomly()

    def seed(self, seed: int | None) -> None:
        """Starts the policy's random draws again from `seed`."""
        self._random = np.random.default_rng(seed)

    @property
    def predictor(self) -> AbstractPredictor | None:
        return self._predictor

    @property
    def action_space(self) -> Any:
        return self._action_space

    @action_space.setter
    def action_space(self, space: Any) -> None:
        self._action_space, self._limits = space, ActionLimits(space)

    @property
    def global_step(self) -> int:
        """The training step of the weights: -1 before any are loaded, and 0 with no predictor."""
        return 0 if self._predictor is None else self._predictor.global_step

    @property
    def model_path(self) -> str | None:
        return None if self._predictor is None else self._predictor.model_path

    def _pack(self, state: Any, context: Any, timestep: int) -> Any:
        """An observation as one step's features, or as it is if it matches them already."""
        return state

    def _acting_predictor(self) -> AbstractPredictor:
        return self._required_predictor()

    def _required_predictor(self) -> AbstractPredictor:
        if self._predictor is None:
            raise ConfigError(
                f"{type(self).__name__} needs a predictor, such as load_predictor(path)"
            )
        return self._predictor


@configurable
class RandomPolicy(Policy):
    """Draws each action uniformly from the action space."""

    def SelectAction(self, state: Any, context: Any = None, timestep: int | None = None) -> Any:
        return self._limits.sample(self._random)
