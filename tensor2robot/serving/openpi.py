"""A predictor as openpi's clients expect it: one observation in, `actions` out."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensor2robot.errors import ConfigError, NoActionError, NonFiniteError, SpecError
from tensor2robot.export.manifest import SERVING
from tensor2robot.policies.caution import Caution, ObservationWatch
from tensor2robot.policies.guard import MARGIN, ActionBounds
from tensor2robot.policies.mapping import (
    DEFAULT_OUTPUT,
    ActionOutputs,
    OutputKey,
    match,
    output_keys,
)
from tensor2robot.policies.policy import check_has_task
from tensor2robot.predictors.abstract_predictor import AbstractPredictor
from tensor2robot.predictors.checks import Arrays, flatten
from tensor2robot.serving.protocol import Message
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.description import Camera
from tensor2robot.specs.keys import NOVELTY
from tensor2robot.specs.window import HISTORY_MASK, EpisodeWindow

_MAX_VALUES = 1000  # Suggesting a name for a missing key takes time for each key that there is.

_ALOHA_STEPS = 25  # Its client plays as many, whatever the server says.
_log = logging.getLogger(__name__)


class OpenpiPolicy:
    """It keeps nothing between calls. `PolicyServer` describes the arguments.

    A predictor that follows new exports keeps its inputs and its window, so they are read once.
    """

    def __init__(
        self,
        predictor: AbstractPredictor,
        output_key: OutputKey,
        rename: Mapping[str, str],
        max_novelty: float | None,
    ) -> None:
        self._predictor, self._rename = predictor, dict(rename)
        self._specs = predictor.manifest.inputs(SERVING)
        self._window = predictor.episode_window or EpisodeWindow()
        self._is_sequence = any(spec.is_sequence for spec in predictor.label_specs.values())
        self._takes_tasks = predictor.manifest.takes_tasks
        self._keys, self._max_novelty = output_keys(output_key), max_novelty
        Caution(max_novelty)  # It checks the number.
        names = [name for key, spec in self._specs.items() for name in (key, spec.name) if name]
        if unknown := [name for name in rename.values() if name not in names]:
            raise ConfigError(f"rename: expected the model's features {names}, found {unknown}")
        self._actions = self._try_actions(self._keys)

    def infer(self, predictor: AbstractPredictor, observation: Message) -> Message:
        """Returns the reply. Its arrays all start with the chunk's axis, as openpi's must."""
        features = self._features(observation)
        if self._takes_tasks and self._specs.keys() & features.keys():
            return dict(predictor.predict(features))
        check_has_task(predictor)
        for key, camera in predictor.manifest.find_cameras(SERVING, predictor.description).items():
            if key in features:
                features[key] = _check_picture(key, features[key], camera, self._specs[key])
        outputs = predictor.predict(features)
        reply: Message = {}
        for key, value in outputs.items():
            if value.ndim == 0 or key == NOVELTY:
                reply[key] = value.item() if value.size == 1 else value.max().item()
            elif value.dtype != object and len(steps := self._steps(value)) == self.horizon:
                reply[key] = steps
        if self._actions is None:
            return reply
        length = self.horizon
        if "images/cam_high" in features:
            length = max(length, _ALOHA_STEPS)
        chunk = self._guard(self._actions, predictor, features, outputs, length)
        for key, value in reply.items():
            if isinstance(value, np.ndarray):
                reply[key] = value[np.minimum(np.arange(length), len(value) - 1)]
        if self._actions.parts:
            reply.pop(DEFAULT_OUTPUT, None)  # It is only one of the parts.
            rows = [self._actions.split(row) for row in chunk]
            return reply | {
                key: np.stack([row[key] for row in rows]) for key in self._actions.parts
            }
        return reply | {"actions": chunk}

    def _guard(
        self,
        actions: ActionOutputs,
        predictor: AbstractPredictor,
        features: Mapping[str, Any],
        outputs: Arrays,
        length: int,
    ) -> np.ndarray:
        """`length` actions as a default policy would play them. Those past the chunk hold still."""
        chunk = self._steps(self._joined(actions, outputs)).reshape(self.horizon, -1)
        description = predictor.description
        bounds = ActionBounds(description, actions.find_layout(outputs, chunk.shape[1]), MARGIN)
        watch = ObservationWatch(description, predictor.manifest.vectors[0])
        vectors = {path: np.asarray(features[path]) for path in predictor.manifest.vectors[0]}
        has_steps = self._window.history or self._is_sequence
        observed = watch.read({k: v[-1] if has_steps and v.ndim else v for k, v in vectors.items()})
        caution = Caution(self._max_novelty)
        caution.read(outputs, predictor)
        if reason := caution.find_reason(*watch.score(observed)):
            held = bounds.hold(observed, None)
            if held is None:
                raise NoActionError(
                    f"{reason}, and its data does not say how to hold still. To act regardless, "
                    "serve with --max_novelty inf."
                )
            return np.tile(held, (length, 1)).astype(chunk.dtype)
        rows = list(bounds.limit_chunk(chunk, observed))
        held = bounds.hold(observed, rows[-1])
        rows += [rows[-1] if held is None else held] * (length - len(rows))  # ALOHA's are targets.
        return np.array(rows, chunk.dtype)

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
        if self._predictor.manifest.adapts:
            return None
        batch = self._predictor.manifest.make_up(SERVING, 1)
        sample = {key: value[0] for key, value in batch.items()}
        try:
            self._joined(actions, self._predictor.predict(sample))
        except NonFiniteError:  # Made-up inputs are not what the model was trained on.
            return actions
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
        if len(shape) >= 3 and len(found) >= 3 and found[-3] == shape[-1] != found[-1]:
            value = np.moveaxis(value, -3, -1)  # Channels come first.
        if history == 1 and len(found) == len(shape) - 1:
            return np.asarray(value)[None]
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


def _check_picture(key: str, value: Any, camera: Camera, spec: ArraySpec) -> Any:
    """openpi's clients turn and pad their pictures themselves, and must do it as the import did."""
    frames, size = np.asarray(value), [side or 0 for side in spec.shape[-3:-1]]
    if list(frames.shape[-3:-1]) != size or frames.dtype != np.uint8:
        return value
    padded = Camera(camera.size, camera.turn, "pad")
    top, left, height, width = padded.content_box(size)
    is_bar = np.ones(size, bool)
    is_bar[top : top + height, left : left + width] = False
    has_bars = frames[..., is_bar, :].max(initial=0) == 0
    if is_bar.mean() > 0.05 and frames.any() and has_bars != (camera.resize == "pad"):
        found, trained, flag = "stretched", "padded", "without --pad"
        if has_bars:
            found, trained, flag = "padded", "stretched", "with --pad"
        raise SpecError(
            f"{key}: expected pictures that are {trained}, as the training data's were; found "
            f"{found} ones. Send the camera's own frames, or import the data {flag}."
        )
    # The predictor takes a picture of the camera's own size for a frame that is yet to be turned.
    is_own_size = list(camera.size) == size
    return np.rot90(frames, -camera.turn // 90, (-3, -2)) if is_own_size else frames
