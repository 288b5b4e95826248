"""The policy contract."""

import abc
from typing import Any

import numpy as np

from tensor2robot._internal.optional import configurable
from tensor2robot.errors import ConfigError
from tensor2robot.policies.guard import ActionLimits
from tensor2robot.predictors.abstract_predictor import AbstractPredictor
from tensor2robot.specs.description import Description

_UNKNOWN = Description()


@configurable
class Policy(abc.ABC):
    """Call `reset` before each episode and `SelectAction` at each step.

    Args:
      predictor: Such as `load_predictor` returns. A scripted policy needs none.
      action_space: Limits the actions: a Gymnasium space, a pair (low, high), or a dict of those
        by label. Rollouts give a policy that has none the environment's.
      seed: For whatever the policy, or its predictor, draws at random.

    Attributes:
      explore: Whether an exploring policy explores. Evaluation turns it off.

    Raises:
      ConfigError: If `predictor` or `action_space` is something else.
    """

    _may_act_unadapted = False  # A policy that adapts sets it, when it is given no episodes.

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
        if seed is not None:
            seed_noise(predictor, seed)
        self.explore = True

    @abc.abstractmethod
    def SelectAction(self, state: Any, context: Any = None, timestep: int | None = None) -> Any:
        """Returns the action for an observation.

        Args:
          context: For `pack_features`.
          timestep: Likewise. None: it is counted from `reset`.

        Raises:
          SpecError: If the observation does not suit the model.
          NonFiniteError: If it or the prediction holds NaN or infinity.
          NoActionError: If the policy has no action, and was not told how to hold still.
        """

    def sample_action(self, obs: Any, explore_prob: float | None = None) -> tuple[Any, Any]:
        """Acts as `SelectAction` does, or at random.

        Args:
          explore_prob: The chance of a random action, while `explore` is on.

        Returns:
          The action, and None or a dict of what the policy adds to the step's `debug`.
        """
        action = self.SelectAction(obs, None, None)  # Even if unused: the history needs this step.
        if self.explore and explore_prob and self._random.random() < explore_prob:
            action = self._limits.sample(self._random)
        return action, None

    def reset(self) -> None:
        """Starts an episode. A version that was held back until now takes over here."""
        if self._predictor is not None:
            self._predictor.start_episode()

    def drop_plan(self) -> None:  # noqa: B027
        """Forgets the actions that were planned ahead, and keeps the episode's history."""

    def restore(self) -> bool:
        """Moves to the predictor's newest version, and returns whether that is being served."""
        return self._predictor is None or self._predictor.restore()

    def init_randomly(self) -> None:
        """Acts with untrained weights, until `restore` finds trained ones.

        Raises:
          ConfigError: If the predictor does not have the model, as an export's does not.
        """
        if self._predictor is None:
            return
        if not hasattr(self._predictor, "init_randomly"):
            raise ConfigError(
                "Untrained weights need the model: expected a CheckpointPredictor, found "
                f"{type(self._predictor).__name__}. Or collect the first data with RandomPolicy."
            )
        self._predictor.init_randomly()

    def seed(self, seed: int | None) -> None:
        """Starts the random draws of the policy and its predictor again.

        Args:
          seed: Decides them. None: they differ from run to run.
        """
        self._random = np.random.default_rng(seed)
        seed_noise(self._predictor, seed)

    def pack(self, state: Any, context: Any = None, timestep: int = 0) -> Any:
        """Returns an observation as one step's features, as the model and the records get it.

        Args:
          state: The observation. One that matches the features already is returned as it is.
          context: For `pack_features`.
          timestep: Likewise.
        """
        return state

    @property
    def predictor(self) -> AbstractPredictor | None:
        """The one that the policy was given."""
        return self._predictor

    @property
    def acting_predictor(self) -> AbstractPredictor:
        """The one that gives the actions: for a policy that adapts, the adapted one."""
        return predictor_of(self)

    @property
    def action_keys(self) -> tuple[str, ...]:
        """The predictions that make up a flat action, in order. Empty if none were given."""
        return ()

    @property
    def action_space(self) -> Any:
        """What limits the actions, or None. It can be set."""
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
        """Where the weights came from, or None with no predictor."""
        return None if self._predictor is None else self._predictor.model_path


def needs_task(predictor: AbstractPredictor) -> bool:
    """Whether it adapts and has no task yet. A task that can be taught further adapts too."""
    return predictor.can_adapt and not getattr(predictor, "demonstrations", ())


def check_has_task(predictor: AbstractPredictor) -> None:
    """Raises for a learner with no demonstrations, or one that failed on them."""
    manifest = getattr(predictor, "manifest", None)
    if manifest is not None and manifest.lacks_task:
        raise ConfigError(
            f"{predictor.model_path} holds a model that adapts, and has no task yet. Use what "
            "predictor.adapt(...) returns or `t2r adapt` saves, or call a MAMLRegressionPolicy's "
            "or a MAMLCEMPolicy's adapt."
        )
    if manifest is not None and manifest.has_diverged:
        raise ConfigError(
            f"{predictor.model_path} holds a task whose adapting diverged ({manifest.report}). "
            "Check its demonstrations' units, and adapt again."
        )


def describe(predictor: AbstractPredictor) -> Description:
    """What a predictor's streams mean. One of the user's own may not say."""
    return getattr(predictor, "description", _UNKNOWN)


def seed_noise(predictor: AbstractPredictor | None, seed: int | None) -> None:
    """Seeds a model that samples its actions, apart from the caller's own draws from `seed`."""
    if predictor is not None and hasattr(predictor, "seed"):
        predictor.seed(None if seed is None else int(np.random.default_rng(seed).integers(2**62)))


def predictor_of(policy: Policy) -> AbstractPredictor:
    """The predictor of a policy that cannot do without one."""
    if policy.predictor is None:
        raise ConfigError(
            f"{type(policy).__name__} needs a predictor, such as load_predictor(path)"
        )
    return policy.predictor


@configurable
class RandomPolicy(Policy):
    """Draws each action uniformly from the action space.

    Args:
      predictor: Not used for acting. Rollouts record by its specs.
      action_space: As in `Policy`. A space with no finite limits draws as it does itself.
      seed: For the draws.
    """

    def SelectAction(self, state: Any, context: Any = None, timestep: int | None = None) -> Any:
        return self._limits.sample(self._random)
