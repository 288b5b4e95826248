"""Making environments from gin, and the methods that ours may add to Gymnasium's."""

import copy
import importlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

import gin
import gymnasium
from gymnasium.utils.env_checker import data_equivalence

from tensor2robot.errors import ConfigError
from tensor2robot.policies import Policy

_log = logging.getLogger("tensor2robot")

for _wrapper in list(vars(gymnasium.wrappers).values()):
    if isinstance(_wrapper, type) and issubclass(_wrapper, gymnasium.Wrapper):
        gin.external_configurable(_wrapper, module="gymnasium.wrappers")


@gin.configurable
def make_env(
    env: str | gymnasium.Env | Callable[..., gymnasium.Env],
    wrappers: Sequence[Callable[[gymnasium.Env], gymnasium.Env]] = (),
    **kwargs: Any,
) -> gymnasium.Env:
    """Returns an environment inside its wrappers. Gin knows all of Gymnasium's by name.

    Args:
      env: A Gymnasium id, "module:Class", a class or an instance. An id renders to arrays if it
        can, unless `render_mode` is given.
      wrappers: Innermost first, such as `[@TimeLimit, @AddRenderObservation]`.
      **kwargs: For `gymnasium.make`, or for the class.

    Raises:
      ConfigError: If `env` names nothing, or does not give one environment.
    """
    if isinstance(env, str):
        made = _from_name(env, kwargs)
    elif callable(env):
        made = env(**kwargs)
    elif kwargs:
        raise ConfigError(f"make_env: {env} is made already, so it cannot take {sorted(kwargs)}")
    else:
        made = env
    check_env(made)
    for wrapper in wrappers:
        made = wrapper(made)
    return made


def _from_name(name: str, kwargs: dict[str, Any]) -> Any:
    module, _, attribute = name.rpartition(":")
    try:
        if module and (create := getattr(importlib.import_module(module), attribute, None)):
            return create(**kwargs)
        try:
            return gymnasium.make(name, **{"render_mode": "rgb_array", **kwargs})
        except (TypeError, gymnasium.error.Error) as error:
            if "render_mode" not in str(error) or "render_mode" in kwargs:
                raise
        return gymnasium.make(name, **kwargs)
    except (ImportError, gymnasium.error.Error) as error:
        raise ConfigError(f"Cannot make the environment {name!r}: {error}") from error


def check_env(env: Any) -> None:
    """Raises unless `env` is one environment, made already."""
    is_one = not isinstance(env, type | gymnasium.vector.VectorEnv)
    if not (is_one and hasattr(env, "reset") and hasattr(env, "step")):
        raise ConfigError(
            f"Expected one Gymnasium environment, found {env!r}. In gin, call it: @make_env()"
        )


def method_of(env: Any, name: str) -> Any:
    """An environment's attribute, however deep inside wrappers it is, or None."""
    while not hasattr(env, name) and isinstance(env, gymnasium.Wrapper):
        env = env.env
    return getattr(env, name, None)


def seed_env(env: Any, seed: int) -> None:
    """Makes the next `reset(seed=seed)` repeatable, or warns that it is not."""

    def reseed() -> None:
        if callable(own_way := method_of(env, "seed")):  # As in the older Gym, and in Meta-World.
            own_way(seed)

    starts = []
    for _ in range(2):
        reseed()
        start = env.reset(seed=seed)
        starts.append(copy.deepcopy(start[0] if isinstance(start, tuple) else start))
    reseed()
    if not data_equivalence(*starts):
        _log.warning(
            "%s ignores its seed: two resets with one seed gave different observations, so this "
            "run cannot be repeated. Its reset should call super().reset(seed=seed), and draw from "
            "self.np_random.",
            env,
        )


@gin.configurable
class DemonstrationPolicy(Policy):
    """Acts as `env.get_demonstration()` says. An action of None ends the episode.

    Args:
      env: It, or an environment that it wraps, has that method.

    Raises:
      ConfigError: If none has.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__()
        self._demonstrate = method_of(env, "get_demonstration")
        if self._demonstrate is None:
            raise ConfigError(
                f"{env} has no expert: expected a method get_demonstration() that returns the "
                "action for the present state"
            )

    def SelectAction(self, state: Any, context: Any = None, timestep: int | None = None) -> Any:
        return self._demonstrate()
