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
from tensor2robot.predictors.novelty import measure_unit
from tensor2robot.predictors.samples import prepare_samples
from tensor2robot.specs import motion
from tensor2robot.specs.description import Description, Part, slice_parts
from tensor2robot.specs.window import EpisodeWindow
from tensor2robot.teaching import fitting, relighting
from tensor2robot.teaching.streams import Streams, create_specs

_MAX_SAMPLES = 2000
_AT_ONCE, _RELIT_FRAMES = 8, 200
_NUMBERS_PER_CAMERA = 24  # Its parts move together, so these few directions hold all that counts.


class Lesson:
    """Fits colour parts and a kernel's scales to some demonstrations.

    Args:
      demonstrations: With small pictures, as `read_demonstrations` returns them.
      streams: Their record keys.
      control: "target" or "change", for the action's columns that the data says nothing of.
      seed: For the palettes and the relit copies.

    Attributes:
      chunk: How many actions the task predicts at once: about a 25th of an episode.
      description: The demonstrations', with what they show of the action's meaning.
      parts: What each column of the joined action means.
      episodes: Each sample's demonstration.
      actions: Each sample's next [2 × chunk, columns] actions.
      previous: Its last two actions before those.
      pose: Its present pose where the action is a target, and else NaN.
      filters: For each stream, the matrix that turns its numbers or parts into `inputs`.
      inputs: Each stream's [samples, size] numbers, at the scale that fitting starts from.
      kernel: Compares those, joined in the order of their keys.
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
        self.encoders = {key: ColorParts() for key in streams.cameras}
        self.filters, self.inputs = {}, {}
        for key in sorted([*streams.cameras, *streams.state]):
            if key in self.encoders:
                values, matrix = self._fit_camera(key, seed)
            else:
                values = _to_vectors(self.features[key])
                matrix = np.diag(fitting.scale_state(values))
            # The state has as much weight as the cameras have together.
            alike = streams.cameras if key in self.encoders else streams.state
            self.filters[key] = matrix / math.sqrt(len(alike))
            self.inputs[key] = values @ self.filters[key]
        self.origin = self._choose_origin()
        self.kernel = self.fit_kernel(self.inputs)

    @property
    def can_leave_out(self) -> bool:
        return len(np.unique(self.episodes)) > 1

    def fit_kernel(self, inputs: dict[str, np.ndarray]) -> fitting.Kernel:
        targets = ((self.actions - self.origin) / self.find_spread(self.origin))[:, : self.chunk]
        streams = np.repeat(np.arange(len(inputs)), [own.shape[1] for own in inputs.values()])
        return fitting.fit_kernel(join(inputs), _to_vectors(targets), self.episodes, streams)

    def split(self, columns: np.ndarray) -> dict[str, np.ndarray]:
        """Each stream's share of the last axis."""
        ends = np.cumsum([own.shape[1] for own in self.inputs.values()])
        return dict(zip(self.inputs, np.split(columns, ends[:-1], -1), strict=True))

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
            image_encoder=ColorParts() if self.encoders else None,
            action_parts=self._find_relative_parts() if self.origin.any() else None,
            episode_window=EpisodeWindow(chunk=self.chunk),
        )
        if base.preprocessor.needs_fit:
            chunks = {key: value[:, : self.chunk] for key, value in self.labels.items()}
            base.preprocessor.fit([(self.features, chunks)])
        values = self._create_variables()
        size = values["kernel/projection"].shape[1] // fitting.NUM_PHASES
        learner = KernelLearner(
            size,
            fitting.NUM_PHASES,
            fitting.RIDGE,
            use_prior=False,
            max_samples=_MAX_SAMPLES,
            gated=True,
        )
        model = TaskModel(base, learner)
        model.description = dataclasses.replace(self.description, ranges={})
        model.max_doubt = self._find_max_doubt()
        model.build()
        for key, encoder in self.encoders.items():
            base.network["towers"][key].set_weights(encoder.get_weights())
        for path, variable in model.pure.learned.items():
            if path in values:
                variable.assign(np.broadcast_to(values[path], variable.shape).astype(np.float32))
        return model

    def _find_max_doubt(self) -> float | None:
        """On Meta-World's validation types, this stops 2 in 100 trials that would succeed."""
        points = np.hstack([join(self.inputs) * scales for scales in self.kernel.scales])
        unit, gap = measure_unit(points, self.episodes)
        return None if gap is None else max(gap / 2, unit / 10)

    def _create_variables(self) -> dict[str, Any]:
        """The learner's, for a base model that joins its features in the order of their keys."""
        projections = []
        for scales in self.kernel.scales:
            blocks = []
            for key, own in self.split(scales).items():
                block = self.filters[key] * own
                if key in self.encoders:
                    directions = np.linalg.eigh(np.cov((self.inputs[key] * own).T, ddof=0))[1]
                    block = block @ directions[:, -_NUMBERS_PER_CAMERA:]
                blocks.append(block)
            projections.append(_join_diagonally(blocks))
        return {
            "kernel/projection": np.hstack(projections),
            "kernel/skip": 0,  # The projection has the state too.
            "kernel/thumbnails": 0,
            "kernel/gate": _join_diagonally(list(self.filters.values())) @ self.kernel.gate[:-1],
            "kernel/gate_bias": self.kernel.gate[-1],
        }

    def _fit_camera(self, key: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Fits its encoder. Returns the samples' parts, and the filter that steadies them."""
        encoder, frames = self.encoders[key], self.features[key]
        random = np.random.default_rng(seed)
        encoder.fit(frames[:: max(1, len(frames) // 300)] / np.float32(255), seed)
        parts = _encode(encoder, frames)
        rows = np.arange(_RELIT_FRAMES) * len(frames) // _RELIT_FRAMES
        shares = encoder.share_pixels(frames[rows] / np.float32(255))[..., 0, :]
        pairs = zip(frames[rows], shares, strict=True)
        copies = np.array([relighting.relight(*pair, random) for pair in pairs])
        parts, changes = parts.astype(np.float64), _encode(encoder, copies) - parts[rows]
        matrix = relighting.find_filter(parts, changes)
        return parts, matrix * fitting.scale_parts(parts @ matrix, self.episodes)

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
        inputs = join(self.inputs)
        plain = fitting.Kernel(np.ones((1, inputs.shape[1])), np.zeros((inputs.shape[1] + 1, 1)))
        left_out = fitting.LeftOut(plain, inputs, self.episodes)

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


def join(inputs: dict[str, np.ndarray]) -> np.ndarray:
    return np.hstack(list(inputs.values()))


def _join_diagonally(blocks: Sequence[np.ndarray]) -> np.ndarray:
    return np.block(
        [[a if a is b else np.zeros((len(a), b.shape[1])) for b in blocks] for a in blocks]
    )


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


def _encode(encoder: ColorParts, frames: np.ndarray) -> np.ndarray:
    """A few frames at a time, so that their pixels' shares stay in the cache."""
    batches = np.resize(frames, (-(-len(frames) // _AT_ONCE), _AT_ONCE, *frames.shape[1:]))
    parts = [encoder.call(batch / np.float32(255)) for batch in batches]
    return np.concatenate(parts)[: len(frames)]
