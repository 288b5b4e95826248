"""What teaching finds in the demonstrations, and the model that holds it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensor2robot.errors import ConfigError
from tensor2robot.export.demonstrations import Demonstration
from tensor2robot.export.manifest import FEATURES, LABELS, Manifest, under
from tensor2robot.layers import ColorParts
from tensor2robot.meta_learning import KernelLearner, TaskModel
from tensor2robot.models import GeneralRegressionModel
from tensor2robot.predictors.samples import prepare_samples
from tensor2robot.specs import motion
from tensor2robot.specs.description import Description, Part, slice_parts
from tensor2robot.specs.window import EpisodeWindow
from tensor2robot.teaching import fitting
from tensor2robot.teaching.streams import Streams, create_specs

NUM_KERNELS = 2
_MAX_SAMPLES = 2000
_FRAMES_AT_ONCE = 32


class Lesson:
    """Fits colour parts and a kernel's scales to some demonstrations.

    Args:
      demonstrations: With small pictures, as `read_demonstrations` returns them.
      streams: Their record keys.
      control: "target" or "change", for the action's columns that the data says nothing of.
      seed: For the palettes.

    Attributes:
      chunk: How many actions the task predicts at once: about a 25th of an episode.
      description: The demonstrations', with what they show of the action's meaning.
      parts: What each column of the joined action means.
      episodes: Each sample's demonstration.
      actions: Each sample's next [2 × chunk, columns] actions.
      previous: Its last two actions before those.
      pose: Its present pose where the action is a target, and else NaN.
      inputs: For each kernel, each stream's [samples, size] numbers.
      scales: For each kernel, what multiplies each of those.
      origin: What the kernel predicts the action's change from: zeros, or the pose.
    """

    def __init__(
        self,
        demonstrations: Sequence[Demonstration],
        streams: Streams,
        control: str | None,
        seed: int,
    ) -> None:
        self.demonstrations = list({d.digest: d for d in demonstrations}.values())
        self.streams = streams
        length = np.median([demonstration.num_steps for demonstration in self.demonstrations])
        self.chunk = int(np.clip(round(length / 25), 2, 16))
        self._read_samples(control)
        self.encoders = {key: ColorParts(num_palettes=NUM_KERNELS) for key in streams.cameras}
        self.inputs = [
            {k: _to_vectors(self.features[k]) for k in streams.state} for _ in range(NUM_KERNELS)
        ]
        for key, encoder in self.encoders.items():
            for inputs, own in zip(
                self.inputs, _encode(encoder, self.features[key], seed), strict=True
            ):
                inputs[key] = own
        self.scales = [self.find_first_scales(inputs) for inputs in self.inputs]
        self.origin = self._choose_origin()
        self.scales = [self.fit_scales(inputs) for inputs in self.inputs]

    @property
    def can_leave_out(self) -> bool:
        return len(np.unique(self.episodes)) > 1

    def find_first_scales(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The state has as much weight as the cameras have together."""
        scales = {}
        for key, values in inputs.items():
            if key in self.encoders:
                scales[key] = fitting.scale_parts(values, self.episodes) / math.sqrt(
                    len(self.encoders)
                )
            else:
                scales[key] = fitting.scale_state(values) / math.sqrt(len(self.streams.state))
        return scales

    def fit_scales(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        first, sizes = self.find_first_scales(inputs), [v.shape[1] for v in inputs.values()]
        targets = _to_vectors((self.actions - self.origin) / self.find_spread(self.origin))
        streams = np.repeat(np.arange(len(sizes)), sizes)
        factors = fitting.fit_scales(embed(inputs, first), targets, self.episodes, streams)
        pieces = np.split(factors, np.cumsum(sizes)[:-1])
        return {key: first[key] * piece for key, piece in zip(inputs, pieces, strict=True)}

    def find_spread(self, origin: np.ndarray) -> np.ndarray:
        """How much each column varies, so that errors in any units can be added."""
        return 1 / fitting.scale_state((self.actions - origin)[:, 0]) / math.sqrt(len(self.pose[0]))

    def predict_left_out(
        self, left_out: fitting.LeftOut, origin: np.ndarray, queries: Any = None
    ) -> np.ndarray:
        """Each sample's chunk, from the other demonstrations."""
        chunks = (self.actions - origin)[:, : self.chunk]
        return left_out.predict(_to_vectors(chunks), queries).reshape(chunks.shape) + origin

    def create_model(self) -> TaskModel:
        """An ordinary kernel learner, whose variables are set here in place of meta-training."""
        features, labels = create_specs(self.demonstrations[0], self.chunk)
        base = GeneralRegressionModel(
            features,
            labels,
            hidden_sizes=[],
            image_encoder=ColorParts(num_palettes=NUM_KERNELS) if self.encoders else None,
            action_parts=self._find_relative_parts() if self.origin.any() else None,
            episode_window=EpisodeWindow(chunk=self.chunk),
        )
        if base.preprocessor.needs_fit:
            chunks = {key: value[:, : self.chunk] for key, value in self.labels.items()}
            base.preprocessor.fit([(self.features, chunks)])
        size = sum(len(scales) for scales in self.scales[0].values())
        learner = KernelLearner(size, NUM_KERNELS, fitting.RIDGE, False, _MAX_SAMPLES)
        model = TaskModel(base, learner)
        model.description = dataclasses.replace(self.description, ranges={})
        model.build()
        for key, encoder in self.encoders.items():
            base.network["towers"][key].set_weights(encoder.get_weights())
        for path, variable in model.named_variables.items():
            if path.endswith("kernel/projection"):
                variable.assign(self._create_projection())
            elif path.endswith("kernel/skip"):  # The projection has the state too.
                variable.assign(np.zeros(variable.shape, np.float32))
        return model

    def _read_samples(self, control: str | None) -> None:
        """Takes the samples that the task itself will adapt on, with the actions before each."""
        features, labels = create_specs(self.demonstrations[0], 2 * self.chunk)
        window = EpisodeWindow(chunk=2 * self.chunk)
        manifest = Manifest(features, labels, episode_window=window, max_samples=_MAX_SAMPLES)
        samples, self.description, self.episodes, steps = prepare_samples(
            self.demonstrations, manifest
        )
        self.features, self.labels = under(FEATURES, samples), under(LABELS, samples)
        recorded = [self._join_actions(demonstration) for demonstration in self.demonstrations]
        before = zip(self.episodes, np.maximum(steps[:, None] - [2, 1], 0), strict=True)
        self.previous = np.array([recorded[number][rows] for number, rows in before])
        chunks = [
            self.labels[key].reshape(len(self.episodes), 2 * self.chunk, -1)
            for key in self.streams.action
        ]
        self.actions = np.concatenate(chunks, -1, dtype=np.float64)
        self.parts_by_key = {
            key: list(self.description.parts.get(key, [Part(chunk.shape[-1])]))
            for key, chunk in zip(self.streams.action, chunks, strict=True)
        }
        for key, parts in self.parts_by_key.items():
            if control:
                parts[:] = [_assume_control(part, control, key) for part in parts]
                self.description = Description(parts={key: parts}).fill(self.description)
        self.parts = [part for parts in self.parts_by_key.values() for part in parts]
        state = {key: _to_vectors(self.features[key]) for key in self.streams.state}
        self.pose = np.broadcast_to(motion.find_pose(self.parts, state), self.actions[:, 0].shape)

    def _join_actions(self, demonstration: Demonstration) -> np.ndarray:
        orders = demonstration.description.column_orders(self.description, demonstration.name)
        pieces = {k: _to_vectors(demonstration.arrays[LABELS + k]) for k in self.streams.action}
        return np.hstack([own[:, orders.get(key, slice(None))] for key, own in pieces.items()])

    def _choose_origin(self) -> np.ndarray:
        """Targets are predicted as they are, or as changes, whichever does better."""
        absolute, relative = np.zeros((2, *self.actions[:, :1].shape))
        for key, (part, columns) in self._list_parts():
            if self._can_be_relative(key, part):
                relative[:, 0, columns] = self.pose[:, columns]
        if not relative.any() or not self.can_leave_out:
            return relative
        left_out = fitting.LeftOut(list(map(embed, self.inputs, self.scales)), self.episodes)

        def measure_error(origin: np.ndarray) -> float:
            errors = self.predict_left_out(left_out, origin) - self.actions[:, : self.chunk]
            return float(np.abs(errors / self.find_spread(absolute)).mean())

        return min((absolute, relative), key=measure_error)

    def _list_parts(self) -> list[tuple[str, tuple[Part, slice]]]:
        keys = [key for key, parts in self.parts_by_key.items() for _ in parts]
        return list(zip(keys, slice_parts(self.parts), strict=True))

    def _can_be_relative(self, key: str, part: Part) -> bool:
        has_pose = part.control == "target" and part.observation in self.streams.state
        is_vector = has_pose and self.features[str(part.observation)].ndim == 2
        return is_vector and self.labels[key].ndim == 3 and part.kind in ("vector", "angle")

    def _find_relative_parts(self) -> dict[str, list[dict[str, Any]]]:
        found: dict[str, list[dict[str, Any]]] = {}
        for key, (part, _) in self._list_parts():
            settings: dict[str, Any] = {"size": part.size, "normalization": None}
            if self._can_be_relative(key, part):
                settings |= {"relative_to": part.observation, "relative_start": part.start}
            if self.labels[key].ndim == 3:
                found.setdefault(key, []).append(settings)
        return found

    def _create_projection(self) -> np.ndarray:
        """From the base model's joined features, in the order of their keys, to each kernel's."""
        blocks = []
        for number, scales in enumerate(self.scales):
            factors, is_own = [], []
            for key in sorted(scales):
                for palette in range(NUM_KERNELS) if key in self.encoders else [number]:
                    factors.append(scales[key])
                    is_own += [palette == number] * len(scales[key])
            blocks.append(np.diag(np.concatenate(factors))[:, is_own])
        return np.hstack(blocks).astype(np.float32)


def embed(inputs: dict[str, np.ndarray], scales: dict[str, np.ndarray]) -> np.ndarray:
    """The points between which one kernel measures."""
    return np.hstack([values * scales[key] for key, values in inputs.items()])


def _assume_control(part: Part, control: str, key: str) -> Part:
    """The user's word for the whole action. A gripper keeps its own sense."""
    if part.kind == "binary" or (part.control == "target" and not part.observation):
        return part
    if part.control not in (None, control):
        raise ConfigError(
            f"--actions says that each column of {key!r} is a {control}, but the data shows a "
            f"{part.control}. Leave the flag out, or describe the action's parts."
        )
    return dataclasses.replace(part, control=control)


def _to_vectors(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1).astype(np.float64)


def _encode(encoder: ColorParts, frames: np.ndarray, seed: int) -> list[np.ndarray]:
    """Fits the encoder, and returns each palette's parts of each frame."""
    encoder.fit(frames[:: max(1, len(frames) // 300)] / np.float32(255), seed)
    batches = np.array_split(frames, -(-len(frames) // _FRAMES_AT_ONCE))
    parts = np.concatenate(
        [encoder(batch / np.float32(255)) for batch in batches], dtype=np.float64
    )
    return np.split(parts, NUM_KERNELS, 1)
