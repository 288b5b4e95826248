"""What happened in one step, and how that fills a model's features and labels."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensor2robot.errors import SpecError
from tensor2robot.policies.mapping import (
    ActionLayout,
    action_labels,
    find,
    is_action,
    leaves,
    match,
    named_actions,
)
from tensor2robot.predictors.checks import flatten
from tensor2robot.specs.array_spec import ArraySpec

Specs = Mapping[str, ArraySpec]


class Transition(NamedTuple):
    """One step of an episode. It unpacks into these six values.

    Attributes:
      obs: The observation that the action was chosen for.
      action: The action that was taken.
      reward: What the environment gave for it.
      next_obs: The observation after it, also at an episode's last step.
      done: Whether the episode ended here, for any reason.
      debug: The environment's `info`, the policy's own, and `terminated` and `truncated`.
    """

    obs: Any
    action: Any
    reward: float = 0.0
    next_obs: Any = None
    done: bool = False
    debug: Mapping[str, Any] | None = None

    @property
    def terminated(self) -> bool:
        """Whether the task itself ended. Unless it did, a critic bootstraps from `next_obs`."""
        return bool((self.debug or {}).get("terminated", self.done and not self.truncated))

    @property
    def truncated(self) -> bool:
        """Whether the episode was cut short, by a time limit or by a policy that stopped."""
        return bool((self.debug or {}).get("truncated", False))

    @property
    def outcome(self) -> dict[str, float | bool]:
        """`reward`, `done`, `terminated` and `truncated`, by those names."""
        return {key: getattr(self, key) for key in ("reward", "done", "terminated", "truncated")}


def success_of(info: Mapping[str, Any]) -> bool | None:
    """What an environment's `info` says of success, or None if it says nothing."""
    return next((bool(info[key]) for key in ("success", "is_success") if key in info), None)


class StepFiller:
    """Finds the value of each of a model's per-step specs in a transition.

    Specs under `action` are the action, and those named as `outputs.OUTCOMES` are the outcome.
    Other features come from the observation, and `next_x` or `next/x` is the feature `x` after the
    step. Other labels are parts of the action, or come from `debug` or the observation, by name.

    Args:
      features: As `step_specs` returns them.
      labels: Likewise.
      is_privileged: Whether `debug` may supply a label that would otherwise be the action. A record
        for training may hold the right answer; a policy that adapts on its trials must not see it.
      action_keys: The labels that a flat action holds, in order, if the policy was told.
    """

    def __init__(
        self, features: Specs, labels: Specs, is_privileged: bool, action_keys: Sequence[str] = ()
    ) -> None:
        self._features, self._labels, self._is_privileged = features, labels, is_privileged
        self._action_keys = list(action_keys) if set(action_keys) <= labels.keys() else []

    def __call__(self, step: Transition) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns (features, labels), by path."""
        info, observed = flatten(step.debug or {}, "The info"), leaves(step.obs) or {}
        known = observed | info | step.outcome
        if (success := success_of(info)) is not None:
            known["success"] = success

        acted, later, seen = self._kinds(observed, info)
        features = _observed(step.obs, info, seen) | _action_parts(step.action, acted)
        if later and step.next_obs is not None:
            after = _observed(step.next_obs, info, seen)
            features |= {key: after[now] for key, now in later.items() if now in after}

        labels = _found(known, self._labels)
        keys = self._acted_labels(step.action, _found(info, self._labels), labels, bool(acted))
        labels = _without(labels, keys)
        labels |= _action_parts(step.action, {key: self._labels[key] for key in keys})
        return _shaped(features, self._features, known), _shaped(labels, self._labels, known)

    def following(self, step: Transition) -> dict[str, Any]:
        """The features that `next_obs` holds, by path, but for those that have a `next` spec."""
        info = flatten(step.debug or {}, "The info")
        _, later, seen = self._kinds(leaves(step.obs) or {}, info)
        values = _observed(step.next_obs, dict.fromkeys(info), seen)
        kept = {k: s for k, s in seen.items() if values.get(k) is not None}
        return _shaped(values, _without(kept, later.values()), values)

    def _kinds(
        self, observed: Mapping[str, Any], info: Mapping[str, Any]
    ) -> tuple[Specs, dict[str, str], Specs]:
        """The features that are the action, those of the next step with their twins, the rest."""
        acted = {k: s for k, s in self._features.items() if is_action(k) and k not in observed}
        later = {
            key: key[len("next_") :]
            for key in _without(self._features, [*observed, *info])
            if key.startswith(("next_", "next/")) and key[len("next_") :] in self._features
        }
        return acted, later, _without(self._features, [*acted, *later])

    def _acted_labels(
        self, action: Any, told: Mapping[str, Any], found: Mapping[str, Any], is_feature: bool
    ) -> list[str]:
        """The labels that the action fills, given those that the info, or anything, has."""
        named = self._action_keys or named_actions(self._labels)
        if named or is_feature:
            return named
        others = _without(
            {key: self._labels[key] for key in action_labels(self._labels)},
            told if self._is_privileged else (),
        )
        if (parts := leaves(action)) is not None:
            return list(_found(parts, others))
        if len(action_labels(self._labels)) <= 1:
            return list(others)
        missing = _without(others, found)
        fitting = [
            key
            for key, spec in (missing or others).items()
            if np.prod([size or 0 for size in spec.shape]) == np.size(action)
        ]
        if not others or (len(fitting) == 1 and len(missing) <= 1):
            return fitting
        raise SpecError(
            f"The action is {np.size(action)} numbers, and nothing says which of the labels "
            f"{list(others)} they are. Pass it as a dict by label, list the labels in order as the "
            "policy's output_key, or name them action/..."
        )


def _observed(observation: Any, info: Mapping[str, Any], specs: Specs) -> dict[str, Any]:
    told = _found(info, specs) if len(specs) > 1 else {}
    return told | match(observation, specs if leaves(observation) else _without(specs, told))


def _without(values: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _found(values: Mapping[str, Any], specs: Specs) -> dict[str, Any]:
    keys = {path: find(values, path, spec.name) for path, spec in specs.items()}
    return {path: values[key] for path, key in keys.items() if key}


def _action_parts(action: Any, specs: Specs) -> dict[str, Any]:
    if not specs:
        return {}
    if (parts := leaves(action)) is not None:
        return _found(parts, specs)
    return ActionLayout(specs, int(np.size(action))).split(np.ravel(action))


def _shaped(values: Mapping[str, Any], specs: Specs, known: Mapping[str, Any]) -> dict[str, Any]:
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
