"""From observations to a predictor's features, and from its outputs to one action."""

import collections
import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot.errors import ConfigError, SpecError, did_you_mean
from tensor2robot.export.arrays import length_keys
from tensor2robot.predictors.checks import Arrays, InputChecker, flatten
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.keys import DEFAULT_OUTPUT
from tensor2robot.specs.window import CHUNK_MASK, HISTORY_MASK


def is_action(path: str) -> bool:
    return path.partition("/")[0] == "action"


class ActionLayout:
    """The specs of an action's parts, in the order that the flat action holds them.

    Args:
      specs: As a predictor has them. A critic's may start with an axis of `action_batch_size`.
      size: How many numbers one action has. None: specs that share a first axis, and have another
        after it, are taken to be such a critic's.

    Attributes:
      specs: Those of one action.
      batch_size: The critic's `action_batch_size`, or None.
    """

    def __init__(self, specs: Mapping[str, ArraySpec], size: int | None) -> None:
        shapes = [tuple(n or 0 for n in spec.shape) for spec in specs.values()]
        total, firsts = sum(map(math.prod, shapes)), {shape[:1] for shape in shapes}
        first = shapes[0][0] if len(firsts) == 1 and shapes[0] else None
        is_batched = max(map(len, shapes), default=0) > 1 if size is None else total != size
        self.batch_size = first if is_batched else None
        self.size = total // (self.batch_size or 1)
        if not all(map(all, shapes)) or size not in (None, self.size):
            found = {key: str(spec) for key, spec in specs.items()}
            raise SpecError(
                f"The model's action: expected {size or 'a fixed count of'} numbers, found {found}"
            )
        self.specs = {
            key: dataclasses.replace(spec, shape=spec.shape[bool(self.batch_size) :])
            for key, spec in specs.items()
        }

    def split(self, actions: np.ndarray) -> dict[str, np.ndarray]:
        """Turns [..., size] into an array of [..., *shape] for each spec."""
        parts, start = {}, 0
        for key, spec in self.specs.items():
            shape = [size or 0 for size in spec.shape]
            end = start + math.prod(shape)
            parts[key] = actions[..., start:end].reshape((*actions.shape[:-1], *shape))
            start = end
        return parts


_FIX = "If the observation has another form, give the policy a pack_fn."


def step_specs(specs: Mapping[str, ArraySpec], window_size: int | None) -> dict[str, ArraySpec]:
    """What each step must supply: the required specs, without their time axes and masks."""
    derived = {HISTORY_MASK, CHUNK_MASK, *length_keys(specs)}
    return {
        key: dataclasses.replace(spec, shape=spec.shape[bool(window_size) :], is_sequence=False)
        for key, spec in specs.items()
        if key not in derived and not spec.is_optional
    }


def leaves(value: Any) -> dict[str, Any] | None:
    """A structured value's parts by path, or None for a plain array."""
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, tuple) and not all(map(_is_number, value)):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return None
    nested = {
        key: part if (inner := leaves(part)) is None else inner for key, part in value.items()
    }
    return flatten(nested, "The observation")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (
        getattr(value, "ndim", None) == 0 and not isinstance(value, str | bytes)
    )


def find(values: Mapping[str, Any], path: str, name: str | None) -> str | None:
    """The key that holds a spec's value: its path, its record key, or the end of either."""
    whole = [key for key in (path, name) if key]
    ends = [key.split("/", n)[-1] for key in whole for n in range(1, key.count("/") + 1)]
    return next((key for key in [*whole, *ends] if key in values), None)


def match(observation: Any, specs: Mapping[str, ArraySpec]) -> dict[str, Any]:
    """An observation's values, with those that the specs describe under the specs' paths."""
    values = leaves(observation)
    if values is None:
        if len(specs) > 1:
            raise SpecError(
                f"The observation: expected a dict with {list(specs)}, found "
                f"{type(observation).__name__}"
            )
        return dict.fromkeys(specs, observation)
    keys = {path: find(values, path, spec.name) for path, spec in specs.items()}
    # Two cameras' specs may both end in `image`; then that end names neither.
    uses = collections.Counter(keys.values())
    return values | {
        path: values[key]
        for path, key in keys.items()
        if key and (uses[key] == 1 or key == specs[path].name)
    }


class ObservationReader:
    """Picks one step's features out of an observation, checks them and copies them."""

    def __init__(self, specs: Mapping[str, ArraySpec], cameras: Collection[str] = ()) -> None:
        self.specs = dict(specs)
        for path, spec in specs.items():
            if (spec.name or path) in cameras and len(spec.shape) >= 3:
                self.specs[path] = spec.replace(
                    shape=(*spec.shape[:-3], None, None, spec.shape[-1])
                )
        self._check = InputChecker(self.specs, "The observation's values")

    def __call__(self, observation: Any) -> Arrays:
        try:
            batch, _ = self._check(match(observation, self.specs))
        except SpecError as error:
            raise SpecError(f"{error}\n{_FIX}") from None
        for key, array in batch.items():
            if len(array) != 1:
                raise SpecError(
                    f"{key}: expected one observation of {self.specs[key]}, found {len(array)}"
                )
        # A copy, since cameras and simulators write the next frame into the same buffer.
        return {key: array[0, ...].copy() for key, array in batch.items()}


class History:
    """One episode's observations, as the features of its latest step.

    Args:
      specs: The predictor's features that come from observations.
      size: The `history` of its `EpisodeWindow`. A spec that is a sequence gets every step so far.
      cameras: The record keys of pictures that the predictor resizes.
    """

    def __init__(
        self, specs: Mapping[str, ArraySpec], size: int | None, cameras: Collection[str] = ()
    ) -> None:
        self._specs, self._size = specs, size
        self._read = ObservationReader(step_specs(specs, size), cameras)
        self.is_sequence = any(spec.is_sequence for spec in specs.values())
        self._steps: collections.deque[Arrays] = collections.deque(
            maxlen=None if self.is_sequence else size or 1
        )

    def __len__(self) -> int:
        """How many steps it holds."""
        return len(self._steps)

    def add(self, observation: Any) -> Arrays:
        """Adds a step, and returns its features. One that is refused changes nothing."""
        self._steps.append(self._read(observation))
        return self.latest

    @property
    def latest(self) -> Arrays:
        return self._steps[-1]

    def features(self) -> Arrays:
        """One sample, with no batch axis."""
        steps = list(self._steps)
        if self._size:
            mask = np.arange(self._size) >= self._size - len(steps)
            steps = steps[:1] * (self._size - len(steps)) + steps
        features = {
            key: np.stack([step[key] for step in steps])
            if self._size or self._specs[key].is_sequence
            else latest
            for key, latest in steps[-1].items()
        }
        if self._size and HISTORY_MASK in self._specs:
            features[HISTORY_MASK] = mask.astype(self._specs[HISTORY_MASK].dtype)
        return features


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
