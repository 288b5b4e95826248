"""A predictor as openpi's clients expect it: one observation in, `actions` out."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensor2robot.errors import ConfigError, NonFiniteError, SpecError
from tensor2robot.export.array_spec import ArraySpec, made_up_batch
from tensor2robot.export.manifest import SERVING
from tensor2robot.policies.observations import match
from tensor2robot.policies.outputs import (
    DEFAULT_OUTPUT,
    ActionOutputs,
    OutputKey,
    output_keys,
)
from tensor2robot.policies.regression import takes_tasks
from tensor2robot.predictors.abstract_predictor import AbstractPredictor
from tensor2robot.predictors.checks import Arrays, flatten
from tensor2robot.predictors.remote_protocol import Message
from tensor2robot.specs.keys import NOVELTY
from tensor2robot.specs.window import HISTORY_MASK, EpisodeWindow

_MAX_VALUES = 1000  # Suggesting a name for a missing key takes time for each key that there is.

_log = logging.getLogger("tensor2robot")


class OpenpiPolicy:
    """It keeps nothing between calls. `PolicyServer` describes the arguments.

    A predictor that follows new exports keeps its inputs and its window, so they are read once.
    """

    def __init__(
        self, predictor: AbstractPredictor, output_key: OutputKey, rename: Mapping[str, str]
    ) -> None:
        self._predictor, self._rename = predictor, dict(rename)
        self._specs = predictor.manifest.inputs(SERVING)
        self._window = predictor.episode_window or EpisodeWindow()
        self._is_sequence = any(spec.is_sequence for spec in predictor.label_specs.values())
        self._takes_tasks = takes_tasks(predictor)
        names = [name for key, spec in self._specs.items() for name in (key, spec.name) if name]
        if unknown := [name for name in rename.values() if name not in names]:
            raise ConfigError(f"rename: expected the model's features {names}, found {unknown}")
        self._actions = self._try_actions(output_keys(output_key))

    def infer(self, observation: Message) -> Message:
        """Returns the reply. Its arrays all start with the chunk's axis, as openpi's must."""
        features = self._features(observation)
        if self._takes_tasks and self._specs.keys() & features.keys():
            return dict(self._predictor.predict(features))
        if self._predictor.manifest.adapts:  # Its answers would look like actions, and be wrong.
            raise SpecError(
                "This model adapts, and has no task yet. Serve what `t2r adapt` saves, or connect "
                'with t2r.load_predictor("ws://...") and call adapt.'
            )
        outputs = self._predictor.predict(features)
        reply: Message = {}
        for key, value in outputs.items():
            if value.ndim == 0 or key == NOVELTY:
                reply[key] = value.item() if value.size == 1 else value.max().item()
            elif value.dtype != object and len(steps := self._steps(value)) == self.horizon:
                reply[key] = steps
        if self._actions and self._actions.parts:
            reply.pop(DEFAULT_OUTPUT, None)  # It is only one of the parts.
        elif self._actions:
            reply["actions"] = self._steps(self._joined(self._actions, outputs)).reshape(
                self.horizon, -1
            )
        return reply

    @property
    def horizon(self) -> int:
        """How many steps a reply's arrays have."""
        return self._window.chunk or 1

    def _steps(self, value: np.ndarray) -> np.ndarray:
        return value[-1:] if self._is_sequence else value if self._window.chunk else value[None]

    def _joined(self, actions: ActionOutputs, outputs: Arrays) -> np.ndarray:
        return actions.join(outputs, self._is_sequence or self._window.chunk is not None)

    def _try_actions(self, keys: tuple[str, ...]) -> ActionOutputs | None:
        """Finds out now, rather than at a robot's first call, whether there are `actions`."""
        actions = ActionOutputs(keys, self._predictor.label_specs)
        if self._takes_tasks:
            return None
        sample = {key: value[0] for key, value in made_up_batch(self._specs, 1).items()}
        try:
            self._joined(actions, self._predictor.predict(sample))
        except NonFiniteError:  # Made-up inputs are not what the model was trained on.
            return actions if keys else None
        except SpecError as error:
            if keys:
                raise ConfigError(f"output_key: {error}") from error
            _log.warning("openpi's clients get no `actions`. %s", error)
            return None
        if actions.parts:
            _log.warning(
                "openpi's clients get each of %s under its own key, and no `actions`. To join "
                "them, list them in the robot's order as --output_key.",
                actions.parts,
            )
        return actions

    def _features(self, observation: Message) -> dict[str, Any]:
        values = flatten(observation, "The observation")
        if len(values) > _MAX_VALUES:
            raise SpecError(f"Expected up to {_MAX_VALUES} values, found {len(values)}")
        values |= {new: values[old] for old, new in self._rename.items() if old in values}
        values = {key.removeprefix("observation/"): v for key, v in values.items()} | values
        values = match(values, self._specs)
        texts = [key for key, spec in self._specs.items() if spec.dtype == object]
        if len(texts) == 1 and "prompt" in values:
            values.setdefault(texts[0], values["prompt"])
        if HISTORY_MASK in self._specs:
            values.setdefault(HISTORY_MASK, np.ones(self._window.history or 1))
        own = {k: self._one(k, values[k], s) for k, s in self._specs.items() if k in values}
        return values | own

    def _one(self, key: str, value: Any, spec: ArraySpec) -> Any:
        """One sample of a spec, from the forms in which openpi's robots send it."""
        shape, history = spec.sample_shape, self._window.history
        found = _shape(key, value, spec)
        if not found and (shape == (1,) or (spec.dtype == object and shape == (history,))):
            return [value] * (shape[0] or 1)
        if history == 1 and len(found) == len(shape) - 1:
            return np.asarray(value)[None]
        if len(shape) == 3 and shape[2] in (1, 3) and shape != found == (shape[2], *shape[:2]):
            return np.moveaxis(value, 0, -1)
        problem = f"{key}: expected {spec}, found the shape {list(found)}."
        if len(found) > len(shape):
            raise SpecError(f"{problem} Send one observation, with no batch axis.")
        if history and len(found) < len(shape):
            raise SpecError(
                f"{problem} Send the last {history} observations, stacked, since the server does "
                "not see every step."
            )
        return value


def _shape(key: str, value: Any, spec: ArraySpec) -> tuple[int, ...]:
    items = [value] if isinstance(value, list) and spec.dtype != object else []
    for item in items:  # NumPy would widen every item of a list to its longest text.
        if isinstance(item, list):
            items.extend(item)
        elif not isinstance(item, int | float) and np.asarray(item).dtype.kind not in "biuf":
            raise SpecError(f"{key}: expected {spec}, found a list of other things than numbers")
    try:
        return np.asarray(value, object if spec.dtype == object else None).shape
    except ValueError:
        raise SpecError(f"{key}: expected {spec}, found lists that make no array") from None
