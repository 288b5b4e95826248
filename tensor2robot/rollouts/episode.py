"""Running one episode."""

import copy
import logging
import math
from collections.abc import Callable
from typing import Any

from tensor2robot.errors import ConfigError, DataError, NoActionError, NonFiniteError
from tensor2robot.policies import Transition
from tensor2robot.policies.transitions import success_of

_SUSPICIOUSLY_LONG = 20_000

_log = logging.getLogger(__name__)


def run_episode(
    env: Any,
    policy: Any,
    seed: int | None = None,
    explore_prob: float | None = None,
    watch: Callable[[Any], None] | None = None,
    options: dict[str, Any] | None = None,
) -> list[Transition]:
    """Runs until the environment ends the episode, or the policy does with an action of None.

    Args:
      policy: Has `sample_action`, and may have `reset`.
      seed: For the environment's `reset`.
      explore_prob: The chance of a random action at each step.
      watch: Is shown every observation, the last one too.
      options: For the environment's `reset`.

    Returns:
      Each step. The last is `terminated` or `truncated`; a policy that stops truncates. One
      that raises `NoActionError` also sets `stopped` in that step's `debug`, and may leave no step.

    Raises:
      ConfigError: If the environment does not follow Gymnasium's interface.
      DataError: If the policy gives no first action.
      NonFiniteError: If a reward is NaN or infinite.
    """
    given = {k: v for k, v in {"seed": seed, "options": options}.items() if v is not None}
    observation, _ = _unpacked(env.reset(**given), "reset", 2)
    observation = copy.deepcopy(observation)  # An environment may reuse its buffers.
    if hasattr(policy, "reset"):
        policy.reset()
    transitions: list[Transition] = []
    while True:
        if watch:
            watch(observation)
        if transitions and transitions[-1].done:
            return transitions
        try:
            action, debug = policy.sample_action(observation, explore_prob)
        except NoActionError as error:
            _log.info("Step %d ends the episode. %s", len(transitions), error)
            return _truncate(transitions, stopped=True)
        if action is None:
            if not transitions:
                raise DataError(f"{type(policy).__name__} gave no action for the first step")
            return _truncate(transitions)
        taken = copy.deepcopy(action)
        following, reward, terminated, truncated, info = _unpacked(env.step(action), "step", 5)
        if not math.isfinite(reward):
            raise NonFiniteError(f"{env} gave the reward {reward} at step {len(transitions)}")
        following, done = copy.deepcopy(following), bool(terminated or truncated)
        debug = {**(debug or {}), **{key: _copied(value) for key, value in info.items()}}
        debug |= {"terminated": bool(terminated), "truncated": bool(truncated)}
        transitions.append(Transition(observation, taken, float(reward), following, done, debug))
        observation = following
        if len(transitions) == _SUSPICIOUSLY_LONG:
            _log.warning(
                "This episode has run %d steps. Does it need a TimeLimit?", len(transitions)
            )


def score(transitions: list[Transition]) -> dict[str, Any]:
    """An episode's total `reward`, its `length`, and whether any step was a `success`."""
    verdicts = {success_of(step.debug or {}) for step in transitions} - {None}
    is_stopped = not transitions or (transitions[-1].debug or {}).get("stopped")
    return {
        "reward": sum(step.reward for step in transitions),
        "length": len(transitions),
        **({"success": True in verdicts} if verdicts else {}),
        **({"stopped": True} if is_stopped else {}),
    }


def _truncate(transitions: list[Transition], **notes: bool) -> list[Transition]:
    if transitions:
        debug = {**(transitions[-1].debug or {}), "truncated": True, **notes}
        transitions[-1] = transitions[-1]._replace(done=True, debug=debug)
    return transitions


def _copied(value: Any) -> Any:
    return value.copy() if hasattr(value, "__array__") and hasattr(value, "copy") else value


def _unpacked(result: Any, method: str, size: int) -> tuple[Any, ...]:
    if not isinstance(result, tuple) or len(result) != size or not isinstance(result[-1], dict):
        expected = "obs, info" if size == 2 else "obs, reward, terminated, truncated, info"
        found = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise ConfigError(
            f"The environment's {method}: expected Gymnasium's ({expected}), found {found}. "
            "Shimmy can wrap an environment that was written for the older Gym."
        )
    return result
