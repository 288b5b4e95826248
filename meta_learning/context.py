"""The base model as a learner sees it during one task."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot._internal import compat
from tensor2robot.errors import ConfigError
from tensor2robot.export.manifest import SYSTEM
from tensor2robot.meta_learning import chunks
from tensor2robot.meta_learning.samples import choose
from tensor2robot.meta_learning.survey import ADAPTED, Survey
from tensor2robot.meta_learning.targets import Targets
from tensor2robot.models import Batch, Outputs, PureModel, TaskState, Weights
from tensor2robot.models.adaptive_model import thinned
from tensor2robot.models.batch_norm import moving_average_of
from tensor2robot.models.forward import Forward
from tensor2robot.specs import flatten_spec_structure, is_encoded_image_spec
from tensor2robot.specs.keys import NOISE, ORIGIN, is_text
from tensor2robot.specs.structure import flat_specs

STATISTICS = "statistics"  # In a task's state: what batch norm found on the demonstrations.
EMBEDDING = "embedding"

_HEAD_INPUT = "/head_input"
_LARGEST_INPUT = 1000


class TaskContext:
    """Runs the base model for a learner, and turns its labels into vectors and back.

    `TaskModel` makes one for each task. The base model runs once for each batch of features,
    however many of these methods ask for it, and batch norm uses the demonstrations' statistics.

    Args:
      model: The base model.
      survey: Its parts.
      targets: Which of its outputs predict which labels.
      head: The path of the layer whose input is its embedding, if it has one.
      variables: The values of the learner's variables.
      mode: "train", "eval" or "infer".

    Attributes:
      model: As given. `model.apply` runs it with any other weights.
      variables: As given.
      mode: As given.
    """

    def __init__(
        self,
        model: PureModel,
        survey: Survey,
        targets: Targets,
        head: str | None,
        variables: Weights,
        mode: str,
    ) -> None:
        self.model, self.survey, self.head = model, survey, head
        self.variables, self.mode = variables, mode
        self.statistics: Mapping[str, tf.Tensor] | None = {}  # None: each batch's own.
        self.is_shown: Any = True  # Otherwise the one sample is a stand-in for no demonstrations.
        self.chunk_size: int | None = None  # Set where there may be too many pictures for memory.
        self._targets = targets
        self._passes: dict[int, Forward] = {}
        self._per_sample: dict[int, Outputs] = {}
        self._seen: list[Batch] = []  # Keeps alive the batches whose ids are keys.

    def create_variable(self, start: Any, shape: Sequence[int] = ()) -> Any:
        """Makes a trainable variable of the base model's float type, on either engine.

        Args:
          start: Its first value: a number, or a Keras initializer.
          shape: Its shape.

        Returns:
          The variable.
        """
        initializer = start if callable(start) else keras.initializers.Constant(start)
        return compat.create_variable(initializer, shape, self.survey.dtype)

    def embed(self, features: Batch) -> tf.Tensor:
        """Returns the base model's output `embedding`, or else its last Dense layer's input.

        Args:
          features: A batch of samples.

        Returns:
          A [samples, size] tensor.

        Raises:
          ConfigError: If the base model has neither, with one row of a fixed size for each sample.
        """
        found = self._encode(features)
        if (key := EMBEDDING if EMBEDDING in found else _HEAD_INPUT) not in found:
            raise ConfigError(
                f"{type(self.model.model).__name__} has no embedding. Return one from its forward "
                f"function as {EMBEDDING!r}, with a row of a fixed size for each sample, or end "
                "its network with a Dense layer."
            )
        return self._rows(found[key])

    def inputs(self, features: Batch) -> tf.Tensor:
        """Joins the features that are a few real numbers, such as a robot's state.

        Args:
          features: A batch of samples. Pictures, text, integers, sequences and features that have
            a `<key>_mask` are left out.

        Returns:
          A [samples, size] tensor, whose size may be 0.
        """
        flat = flatten_spec_structure(features)
        specs = flat_specs(self.model.model.get_feature_specification(self.mode))
        keys = [k for k in sorted(specs) if f"{k}_mask" not in specs and not k.startswith(ORIGIN)]
        parts = [self._rows(flat[key]) for key in keys if _is_vector(specs[key])]
        return tf.concat(parts, -1) if parts else self.embed(features)[:, :0]

    def targets(self, labels: Batch) -> tf.Tensor:
        """Joins the labels that the base model predicts.

        Args:
          labels: A batch's. A class becomes a row of logits. The steps that `chunk_mask` leaves out
            repeat the last real one, so what they hold affects nothing.

        Returns:
          A [samples, size] tensor.
        """
        return self._targets.of_labels(flatten_spec_structure(labels))

    def predict(self, features: Batch) -> tf.Tensor:
        """Returns the base model's own answer for `features`, in the form that `targets` has."""
        return self._targets.of_outputs(self._encode(features))

    def outputs(self, targets: tf.Tensor) -> Outputs:
        """Returns the base model's outputs that stand for `targets`, a [samples, size] tensor."""
        return self._targets.to_outputs(targets)

    def solve(self, name: str, matrix: tf.Tensor, rhs: tf.Tensor) -> TaskState:
        """Solves a linear system in a way that reaches LiteRT, whose predictor does it in NumPy.

        Args:
          name: Of the solution in the task's state. `adapt` may compute nothing from it.
          matrix: [n, n], symmetric and positive definite.
          rhs: [n, m].

        Returns:
          Entries for the state that `adapt` returns.
        """
        if self.mode == "train":  # It keeps to a dtype that accelerators have.
            return {name: tf.linalg.solve(matrix, rhs)}
        solution = tf.linalg.solve(tf.cast(matrix, tf.float64), tf.cast(rhs, tf.float64))
        system = {f"{SYSTEM}{name}/matrix": matrix, f"{SYSTEM}{name}/rhs": rhs}
        return {name: tf.cast(solution, rhs.dtype), **system}

    def apply(self, features: Batch, weights: Weights | None = None) -> Forward:
        """Runs the base model.

        Args:
          features: A batch of samples.
          weights: Tensors that stand in for its variables, by path.

        Returns:
          The pass, with all the model's `outputs`.
        """
        if weights is not None or id(features) not in self._passes:
            with randomness.fold_scope(-1 - len(self._seen)):
                forward, self._per_sample[id(features)] = self._run(features, weights)
            self._seen.append(features)
            if weights is not None:
                return forward
            self._passes[id(features)] = forward
        return self._passes[id(features)]

    def normalize_like(self, features: Batch) -> None:
        """Has batch norm use the statistics of `features`, the demonstrations, from here on."""
        if not self.model.live_batch_norm:
            return
        some = thinned(flatten_spec_structure(features), self.chunk_size)
        batch = self.model.check(some, None, self.mode)
        found = self.model.apply(
            *batch,
            self.mode,
            ADAPTED,
            weights={},
            with_loss=False,
            batch_norm_layers=self.model.live_batch_norm,
        ).statistics
        self.statistics = choose(self.is_shown, found, self.moving_averages(found))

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
                self._per_sample[id(features)] = chunks.joined(
                    lambda part: self._run(part, None)[1], features, self.chunk_size
                )
        return self._per_sample[id(features)]

    def _run(self, features: Batch, weights: Weights | None) -> tuple[Forward, Outputs]:
        """A pass, and those of its tensors that have a row of a fixed size for each sample."""
        rows: Outputs = {}

        def note(call: Any, *args: Any, **kwargs: Any) -> Any:
            rows.setdefault(_HEAD_INPUT, args[0] if args else kwargs["inputs"])
            return call(*args, **kwargs)

        if weights is None and NOISE in (flat := flatten_spec_structure(features)):
            # A learner corrects the model's own answer, which must be the one that `adapt` saw.
            quiet = {key: value for key, value in flat.items() if key != NOISE}
            features, _ = self.model.check(quiet, None, self.mode)
        shapes = self.survey.row_shapes
        has_head = self.head in self.survey.input_shapes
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
            shapes = shapes | {_HEAD_INPUT: self.survey.input_shapes[str(self.head)]}
        rows |= {k: v for k, v in self.survey.flat(forward.outputs).items() if k in shapes}
        return forward, {key: tf.reshape(v, [-1, *shapes[key]]) for key, v in rows.items()}

    def _rows(self, value: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.reshape(value, [-1, math.prod(value.shape[1:])]), self.survey.dtype)


def _is_vector(spec: Any) -> bool:
    is_fixed = spec.shape.is_fully_defined() and not (spec.is_sequence or spec.is_optional)
    is_small = is_fixed and spec.shape.num_elements() < _LARGEST_INPUT
    is_measured = not (is_encoded_image_spec(spec) or is_text(spec.data_format))
    return bool(is_small and spec.dtype.is_floating and is_measured)
