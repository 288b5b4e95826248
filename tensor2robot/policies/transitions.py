"""What happened in one step, and how that fills a model's features and labels."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tensor2robot.errors import SpecError
from tensor2robot.export.array_spec import ArraySpec
from tensor2robot.policies.actions import ActionLayout, is_action
from tensor2robot.policies.observations import find, leaves, match
from tensor2robot.predictors.checks import flatten

_OUTCOMES = ("reward", "done", "success")


class Transition(NamedTuple):
    """One step of an episode. `debug` is the environment's `info`, with the policy's own."""

    obs: Any
    action: Any
    reward: float = 0.0
    next_obs: Any = None
    done: bool = False
    debug: Mapping[str, Any] | None = None


def success_of(info: Mapping[str, Any]) -> bool | None:
    """What an environment's `info` says of success, or None if it says nothing."""
    return next((bool(info[key]) for key in ("success", "is_success") if key in info), None)


class StepFiller:
    """Finds the value of each of a model's per-step specs in a transition.

    Specs under `action` are the action, and `reward`, `done` and `success` are the outcome. Other
    features come from the observation, and other labels from `debug` or the observation, by name.
    If no spec is named `action`, the first of those labels is the action.

    Args:
      features: As `step_specs` returns them.
      labels: Likewise.
      is_privileged: Whether `debug` may supply even that label. A record for training may hold
        the right answer; a policy that adapts on its own trials must not see it.
    """

    def __init__(
        self,
        features: Mapping[str, ArraySpec],
        labels: Mapping[str, ArraySpec],
        is_privileged: bool,
    ) -> None:
        self._features, self._labels, self._is_privileged = features, labels, is_privileged

    def __call__(self, step: Transition) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns (features, labels), by path."""
        info, observed = flatten(step.debug or {}, "The info"), leaves(step.obs) or {}
        outcome = {"reward": step.reward, "done": step.done, "success": success_of(info)}
        known = observed | info | {k: v for k, v in outcome.items() if v is not None}

        acted = {k: s for k, s in self._features.items() if is_action(k) and k not in observed}
        seen = {key: spec for key, spec in self._features.items() if key not in acted}
        told = _found(info, seen) if len(seen) > 1 else {}
        features = told | match(step.obs, seen if observed else _without(seen, told))
        features |= _action_parts(step.action, acted)

        labels = _found(known, self._labels)
        labels |= _action_parts(step.action, self._action_labels(_found(info, self._labels), acted))
        return _shaped(features, self._features, known), _shaped(labels, self._labels, known)

    def _action_labels(
        self, told: Mapping[str, Any], acted: Mapping[str, ArraySpec]
    ) -> dict[str, ArraySpec]:
        named = {k: s for k, s in self._labels.items() if is_action(k) or s.name == "action"}
        if named or acted:
            return named
        outcomes = dict.fromkeys(_OUTCOMES)
        others = [(k, s) for k, s in self._labels.items() if not find(outcomes, k, s.name)]
        return {k: s for k, s in others[:1] if not (self._is_privileged and k in told)}


def _without(specs: Mapping[str, ArraySpec], keys: Mapping[str, Any]) -> dict[str, ArraySpec]:
    return {key: spec for key, spec in specs.items() if key not in keys}


def _found(values: Mapping[str, Any], specs: Mapping[str, ArraySpec]) -> dict[str, Any]:
    keys = {path: find(values, path, spec.name) for path, spec in specs.items()}
    return {path: values[key] for path, key in keys.items() if key}


def _action_parts(action: Any, specs: Mapping[str, ArraySpec]) -> dict[str, Any]:
    if not specs:
        return {}
    if isinstance(action, Mapping):
        return _found(flatten(action, "The action"), specs)
    return ActionLayout(specs, int(np.size(action))).split(np.ravel(action))


def _shaped(
    values: Mapping[str, Any], specs: Mapping[str, ArraySpec], known: Mapping[str, Any]
) -> dict[str, Any]:
    """The specs' values, with axes of size one added or dropped to suit them."""
    shaped = {}
    for key, spec in specs.items():
        if key not in values:
            raise SpecError(
                f"A step has no value for the model's {key!r} ({spec}); it has the action and "
                f"{sorted(known)}. Put it in the observation or the environment's info."
            )
        array, shape = np.asarray(values[key]), [size or -1 for size in spec.shape]
        fits = array.squeeze().shape == tuple(size for size in shape if size != 1)
        shaped[key] = array.reshape(shape) if fits else array
    return shaped
