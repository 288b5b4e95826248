"""Which of a model's labels are the action, and how their predictions become one."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot.errors import ConfigError, SpecError, did_you_mean
from tensor2robot.policies.actions import is_action
from tensor2robot.policies.observations import find, step_specs
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.keys import DEFAULT_OUTPUT

OUTCOMES = ("reward", "done", "terminated", "truncated", "success")

OutputKey = str | Sequence[str] | None


def named_actions(labels: Mapping[str, ArraySpec]) -> list[str]:
    """The labels that say by their path or record key that they are the action, or a part of it."""
    return [key for key, spec in labels.items() if is_action(key) or is_action(spec.name or "")]


def action_labels(labels: Mapping[str, ArraySpec]) -> list[str]:
    """The labels that are named as the action, or else all but masks and a step's outcome."""
    labels, outcomes = step_specs(labels, None), dict.fromkeys(OUTCOMES)
    return named_actions(labels) or [k for k, s in labels.items() if not find(outcomes, k, s.name)]


def pick_output(outputs: Mapping[str, np.ndarray], key: str) -> np.ndarray:
    """Returns `outputs[key]`, or says which there are."""
    if key not in outputs:
        raise SpecError(
            f"The policy expected the prediction {key!r}, found {sorted(outputs)}."
            + (did_you_mean(key, outputs) or " Set its output_key, or use another policy.")
        )
    return outputs[key]


def output_keys(output_key: OutputKey) -> tuple[str, ...]:
    """The keys that an `output_key` argument names, in its order. Empty: the whole action."""
    if isinstance(output_key, str) and output_key == DEFAULT_OUTPUT:
        return ()  # Stored gin configs spell out this default, and it may be one label of several.
    keys = () if output_key is None else [output_key] if isinstance(output_key, str) else output_key
    is_list = isinstance(keys, list | tuple) and all(isinstance(key, str) for key in keys)
    if not is_list or len(set(keys)) < len(keys):
        raise ConfigError(f"output_key: expected a key or a list of keys, found {output_key!r}")
    return tuple(keys)


class ActionOutputs:
    """Joins the predictions that make up the action, so that chunks and noise meet one array.

    Args:
      keys: The predictions to join, in order. Empty: those of the action's labels, which `split`
        takes apart again, since nothing says in which order a robot wants them.
      labels: The predictor's label specs.
      by_label: Whether even a single label's action is wanted as a dict.
    """

    def __init__(
        self, keys: Sequence[str], labels: Mapping[str, ArraySpec], by_label: bool = False
    ) -> None:
        self._keys, self._by_label = list(keys), by_label
        self._labels = action_labels(labels)
        self._has_others = len(step_specs(labels, None)) > 1
        self._names = {path: spec.name or path for path, spec in labels.items()}
        self._shapes: dict[str, tuple[int, ...]] = {}

    def join(self, outputs: Mapping[str, np.ndarray], has_steps: bool) -> np.ndarray:
        """Returns the action, or with `has_steps` the [steps, ...] actions."""
        keys = self._keys or self._default_keys(outputs)
        parts = [pick_output(outputs, key) for key in keys]
        if not self._keys and keys == self._labels and (len(keys) > 1 or self._by_label):
            self._shapes = {key: outputs[key].shape[has_steps:] for key in keys}
        elif len(parts) == 1:
            return parts[0]
        if len({part.shape[:has_steps] for part in parts}) > 1:
            shapes = {key: list(outputs[key].shape) for key in keys}
            raise SpecError(f"The action's parts: expected one number of steps, found {shapes}")
        return np.concatenate([part.reshape(*part.shape[:has_steps], -1) for part in parts], -1)

    def find_layout(
        self, outputs: Mapping[str, np.ndarray], size: int
    ) -> list[tuple[str | None, int]]:
        """The record key of the label behind each piece of one action of `size`, and its size."""
        keys = self._keys or self._default_keys(outputs)
        total = sum(outputs[key].size for key in keys)
        if keys == [DEFAULT_OUTPUT]:
            same = [k for k in self._names if np.array_equal(outputs.get(k, ()), outputs[keys[0]])]
            labels = same or self._labels
            return [(self._names[labels[0]] if same or len(labels) == 1 else None, size)]
        return [(self._names.get(key), outputs[key].size * size // total) for key in keys]

    @property
    def parts(self) -> list[str]:
        """The keys of what `split` returns, once `join` has run. Empty: it returns an array."""
        return list(self._shapes)

    def split(self, action: np.ndarray) -> np.ndarray | dict[str, np.ndarray]:
        """Turns one joined action into the form that the caller gets."""
        if not self._shapes:
            return action
        pieces = np.split(action, np.cumsum([math.prod(s) for s in self._shapes.values()])[:-1])
        return {k: x.reshape(s) for (k, s), x in zip(self._shapes.items(), pieces, strict=True)}

    def joined_like(self, action: Any, template: np.ndarray) -> np.ndarray | None:
        """The inverse of `split`. None for an action of another form, such as a choice."""
        if isinstance(action, Mapping) and self._shapes and action.keys() == self._shapes.keys():
            action = np.concatenate([np.ravel(action[key]) for key in self._shapes])
        fits = isinstance(action, np.ndarray | list) and np.size(action) == template.size
        return np.array(action).reshape(template.shape) if fits else None

    def _default_keys(self, outputs: Mapping[str, np.ndarray]) -> list[str]:
        predicted = [key for key in self._labels if key in outputs]
        if not predicted:
            return [DEFAULT_OUTPUT]
        if DEFAULT_OUTPUT in outputs and not self._by_label:
            size = sum(outputs[key].size for key in predicted)
            covers_all = len(predicted) > 1 and outputs[DEFAULT_OUTPUT].size == size
            if covers_all or not self._has_others:
                return [DEFAULT_OUTPUT]
        if predicted != self._labels:
            raise SpecError(
                f"Expected a prediction for each of the labels {self._labels}, found "
                f"{sorted(outputs)}. Set output_key to those that make up the action."
            )
        return predicted
