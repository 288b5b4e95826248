"""The contract of a learner, and the base model as a learner sees it."""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot._internal import compat
from tensor2robot._internal.settings import Recorded
from tensor2robot.errors import ConfigError
from tensor2robot.export.manifest import SYSTEM
from tensor2robot.meta_learning.distances import solve_positive_definite
from tensor2robot.meta_learning.samples import Samples, choose, flatten, join_over_chunks
from tensor2robot.meta_learning.structure import ADAPTED, ModelStructure
from tensor2robot.models import Batch, Outputs, TaskState, Weights
from tensor2robot.models.adaptive_model import thinned
from tensor2robot.models.forward import Forward
from tensor2robot.models.normalization import moving_average_of
from tensor2robot.specs import is_encoded_image_spec
from tensor2robot.specs.keys import NOISE, ORIGIN, is_text
from tensor2robot.specs.structure import flat_specs
from tensor2robot.specs.transforms import scale_image

STATISTICS = "statistics"  # In a task's state: what batch norm found on the demonstrations.

_EMBEDDING, _HEAD_INPUT = "embedding", "/head_input"
_LARGEST_INPUT, _THUMBNAIL_SIDE = 1000, 6


class TaskContext:
    """Runs the base model for a learner, and turns its labels into vectors and back.

    `TaskModel` makes one for each task. The base model runs once for each batch of features,
    however many of these methods ask for it. Vectors are [samples, size] tensors.

    Attributes:
      model: The base model. `model.apply` runs it with any other weights.
      structure: Its layers, weights and outputs.
      head: The path of the layer whose input is its embedding, if it has one.
      variables: The values of the learner's variables.
      mode: "train", "eval" or "infer".
      statistics: What batch norm uses: the demonstrations'. None: each batch's own.
      has_demonstrations: True, or a tensor that is false if the one sample only stands in.
      chunk_size: The most samples in one pass, where there may be too many pictures for memory.
    """

    def __init__(
        self, structure: ModelStructure, head: str | None, variables: Weights, mode: str
    ) -> None:
        self.model, self.structure, self.head = structure.model, structure, head
        self.variables, self.mode = variables, mode
        self.statistics: Mapping[str, tf.Tensor] | None = {}
        self.has_demonstrations: Any = True
        self.chunk_size: int | None = None
        self._passes: dict[int, Forward] = {}
        self._per_sample: dict[int, Outputs] = {}
        self._seen: list[Batch] = []  # Keeps alive the batches whose ids are keys.

    def create_variable(self, start: Any, shape: Sequence[int] = ()) -> Any:
        """Makes a trainable variable that starts from a number or a Keras initializer."""
        initializer = start if callable(start) else keras.initializers.Constant(start)
        return compat.create_variable(initializer, shape, self.structure.dtype)

    def embed(self, features: Batch) -> tf.Tensor:
        """Returns the base model's output `embedding`, or else its last Dense layer's input."""
        found = self._encode(features)
        key = _EMBEDDING if _EMBEDDING in found else _HEAD_INPUT
        if key not in found:
            raise ConfigError(
                f"{type(self.model.model).__name__} has no embedding. Return one from its forward "
                f"function as {_EMBEDDING!r}, with a row of a fixed size for each sample, or end "
                "its network with a Dense layer."
            )
        return self._to_vectors(found[key])

    def inputs(self, features: Batch) -> tf.Tensor:
        """Joins the features that are a few real numbers, such as a robot's state, if any are.

        Pictures, text, integers, sequences and features that have a `<key>_mask` are left out.
        """
        return self._join(features, self._select(features, _is_vector))

    def thumbnails(self, features: Batch) -> tf.Tensor:
        """Joins the pictures, if there are any, from 0 to 1 and shrunk to about 6×6."""
        return self._join(features, list(map(_shrink, self._select(features, _is_picture))))

    def targets(self, labels: Batch) -> tf.Tensor:
        """Joins the labels that the base model predicts.

        A class becomes a row of logits. A chunk's masked steps repeat its last real one.
        """
        return self.structure.join_labels(flatten(labels))

    def predict(self, features: Batch) -> tf.Tensor:
        """Returns the base model's own answer for `features`, in the form that `targets` has."""
        return self.structure.join_outputs(self._encode(features))

    def outputs(self, targets: tf.Tensor) -> Outputs:
        """Returns the base model's outputs that stand for `targets`."""
        return self.structure.split_targets(targets)

    def solve(self, name: str, matrix: tf.Tensor, rhs: tf.Tensor) -> TaskState:
        """Returns state entries in which `name` solves a symmetric, positive definite system.

        LiteRT has no solver, so its predictor solves with NumPy. `adapt` may therefore compute
        nothing from the solution. `matrix` is [n, n], and `rhs` is [n, m].
        """
        if self.mode == "train":
            return {name: solve_positive_definite(matrix, rhs)}
        # As NumPy does it, so that every format gives the same answer.
        solution = tf.linalg.solve(tf.cast(matrix, tf.float64), tf.cast(rhs, tf.float64))
        system = {f"{SYSTEM}{name}/matrix": matrix, f"{SYSTEM}{name}/rhs": rhs}
        return {name: tf.cast(solution, rhs.dtype), **system}

    def apply(self, features: Batch, weights: Weights | None = None) -> Forward:
        """Runs the base model, with `weights` standing in for its variables of the same paths."""
        if weights is None and id(features) in self._passes:
            return self._passes[id(features)]
        with randomness.fold_scope(-1 - len(self._seen)):
            forward, self._per_sample[id(features)] = self._run(features, weights)
        self._seen.append(features)
        if weights is None:
            self._passes[id(features)] = forward
        return forward

    def normalize_like(self, features: Batch) -> None:
        """Has batch norm use the statistics of `features`, the demonstrations, from here on."""
        if not self.model.live_batch_norm:
            return
        some = thinned(flatten(features), self.chunk_size)
        batch = self.model.check(some, None, self.mode)
        found = self.model.apply(
            *batch,
            self.mode,
            ADAPTED,
            weights={},
            with_loss=False,
            batch_norm_layers=self.model.live_batch_norm,
        ).statistics
        self.statistics = choose(self.has_demonstrations, found, self.moving_averages(found))

    def moving_averages(self, statistics: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Returns the moving average that stands for each of a pass's `statistics`."""
        averages = self.model.read(map(moving_average_of, statistics))
        return {key: averages[moving_average_of(key)] for key in statistics}

    def head_input(self, features: Batch) -> tf.Tensor | None:
        """Returns what the head gets for `features`, if that has a row for each sample."""
        return self._encode(features).get(_HEAD_INPUT)

    def _encode(self, features: Batch) -> Outputs:
        if id(features) not in self._per_sample:
            if self.chunk_size is None:
                self.apply(features)
            else:
                self._seen.append(features)
                self._per_sample[id(features)] = join_over_chunks(
                    lambda part: self._run(part, None)[1], features, self.chunk_size
                )
        return self._per_sample[id(features)]

    def _run(self, features: Batch, weights: Weights | None) -> tuple[Forward, Outputs]:
        """A pass, and those of its tensors that have a row of a fixed size for each sample."""
        rows: Outputs = {}

        def note(call: Any, *args: Any, **kwargs: Any) -> Any:
            rows.setdefault(_HEAD_INPUT, args[0] if args else kwargs["inputs"])
            return call(*args, **kwargs)

        flat = flatten(features)
        if weights is None and NOISE in flat:
            # A learner corrects the model's own answer, which must be the one that `adapt` saw.
            quiet = {key: value for key, value in flat.items() if key != NOISE}
            features, _ = self.model.check(quiet, None, self.mode)
        shapes = self.structure.row_shapes
        has_head = self.head in self.structure.input_shapes
        forward = self.model.apply(
            features,
            None,
            self.mode,
            ADAPTED,
            weights=weights or {},
            with_loss=False,
            batch_norm_layers=self.model.live_batch_norm,
            statistics=self.statistics,
            hooks={str(self.head): note} if has_head else None,
        )
        if rows:
            shapes = shapes | {_HEAD_INPUT: self.structure.input_shapes[str(self.head)]}
        rows |= {k: v for k, v in flatten(forward.outputs).items() if k in shapes}
        return forward, {key: tf.reshape(v, [-1, *shapes[key]]) for key, v in rows.items()}

    def _select(self, features: Batch, is_wanted: Callable[[Any], bool]) -> list[tf.Tensor]:
        flat = flatten(features)
        specs = flat_specs(self.model.model.get_feature_specification(self.mode))
        keys = [k for k in sorted(specs) if f"{k}_mask" not in specs and not k.startswith(ORIGIN)]
        return [flat[key] for key in keys if is_wanted(specs[key])]

    def _join(self, features: Batch, parts: list[tf.Tensor]) -> tf.Tensor:
        return (
            tf.concat([*map(self._to_vectors, parts)], -1) if parts else self.embed(features)[:, :0]
        )

    def _to_vectors(self, value: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.reshape(value, [-1, math.prod(value.shape[1:])]), self.structure.dtype)


def _is_fixed(spec: Any) -> bool:
    return bool(spec.shape.is_fully_defined() and not (spec.is_sequence or spec.is_optional))


def _is_vector(spec: Any) -> bool:
    is_small = _is_fixed(spec) and spec.shape.num_elements() < _LARGEST_INPUT
    is_measured = not (is_encoded_image_spec(spec) or is_text(spec.data_format))
    return bool(is_small and spec.dtype.is_floating and is_measured)


def _is_picture(spec: Any) -> bool:
    is_scaled = spec.dtype == tf.uint8 or spec.dtype.is_floating
    return _is_fixed(spec) and is_encoded_image_spec(spec) and is_scaled and spec.shape.rank >= 3


def _shrink(pictures: tf.Tensor) -> tf.Tensor:
    frames = tf.reshape(pictures, [-1, *pictures.shape[-3:]])
    frames = tf.cast(frames, tf.float32) if frames.dtype.is_floating else scale_image(frames)
    cell = [max(1, side // _THUMBNAIL_SIDE) for side in frames.shape[1:3]]
    small = tf.nn.avg_pool2d(frames, cell, cell, "VALID")
    return tf.reshape(small, [-1, *pictures.shape[1:-3], *small.shape[1:]])


@dataclasses.dataclass
class TaskResult:
    """What `Learner.run_task` found for one task.

    Attributes:
      adapted: The outputs for the queries, which the outer loss judges.
      unadapted: The base model's own outputs for them.
      extra_losses: Terms to add to the outer loss.
      statistics: Of batch norm on the demonstrations, which its moving averages follow.
      loss_weight: Of the base model's loss on `adapted`.
      predictions: Further flat predictions, with their padding.
      summaries: Scalars for TensorBoard.
      metrics: Scalars that evaluation averages.
    """

    adapted: Outputs
    unadapted: Outputs
    extra_losses: list[tf.Tensor]
    statistics: Mapping[str, tf.Tensor] | None
    loss_weight: float = 1.0
    predictions: Outputs = dataclasses.field(default_factory=dict)
    summaries: Outputs = dataclasses.field(default_factory=dict)
    metrics: Outputs = dataclasses.field(default_factory=dict)


class Learner(Recorded, abc.ABC):
    """Turns one task's demonstrations into a state, and acts from that state.

    `TaskModel` does the rest. A learner never sees a task axis or padding, and always gets at least
    one sample: with no demonstrations, the base model's own answer replaces the learner's. It holds
    settings only, so models can share it. Its methods are traced, so write them with TensorFlow
    ops.

    Attributes:
      uses_labels: Whether `adapt` reads the demonstrations' labels.
      max_samples: The most samples that `adapt` gets. More are thinned evenly. None: no limit.
      prefers_xla: False keeps training on a CPU off XLA, which is slow at some ops.
      learning_rate: The default optimizer's, unless gin sets it. None: that function's own.
      adapts_weights: True if it answers by running the base model with other weights. `TaskModel`
        then makes no pass of its own, so the learner stores batch norm's `statistics/<k>` in its
        state, and keeps the weights where `context.has_demonstrations` is false.
    """

    uses_labels: bool = True
    max_samples: int | None = None
    prefers_xla: bool = True
    learning_rate: float | None = None
    adapts_weights: bool = False

    def create_variables(self, context: TaskContext, features: Batch) -> dict[str, Any]:
        """Returns the learner's own variables by path. `features` is an example, to tell sizes."""
        return {}

    @abc.abstractmethod
    def adapt(self, context: TaskContext, features: Batch, labels: Batch) -> TaskState:
        """Returns a task's state, from its preprocessed demonstrations.

        Meta-training differentiates through this. The first axis of each tensor may grow with the
        number of samples. Scalars under `report/` go to the predictor's `report`.
        """

    @abc.abstractmethod
    def act(self, context: TaskContext, state: TaskState, features: Batch) -> Outputs:
        """Returns outputs that replace the base model's. None may depend on the batch's others."""

    def embed(self, context: TaskContext, features: Batch) -> tf.Tensor | None:
        """Places samples in the space where `novelty` measures distances. None: no novelty."""
        return None

    def embedding_layer(self, structure: ModelStructure) -> str | None:
        """Returns the path of the layer whose input `context.embed` gives."""
        return structure.last_dense

    def run_task(
        self, context: TaskContext, demonstrations: Samples, queries: Samples
    ) -> TaskResult:
        """Adapts and then acts, on each task of a batch. Override it to train on more than that."""
        state = self.adapt(context, demonstrations.features, demonstrations.labels)
        own = context.apply(queries.features)
        adapted = self.act(context, state, queries.features)
        return TaskResult(adapted, own.outputs, own.layer_losses, context.statistics)
