"""From observations to a predictor's features, windowed as training windowed them."""

import collections
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from tensor2robot.errors import SpecError
from tensor2robot.export.array_spec import ArraySpec, length_keys
from tensor2robot.predictors.checks import Arrays, InputChecker, flatten
from tensor2robot.specs.window import CHUNK_MASK, HISTORY_MASK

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
