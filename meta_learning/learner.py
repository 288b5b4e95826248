"""The contract of a learner."""

import abc
from typing import Any

import tensorflow as tf

from tensor2robot._internal.settings import Recorded
from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning.context import STATISTICS, TaskContext
from tensor2robot.meta_learning.samples import Samples, choose
from tensor2robot.meta_learning.survey import OUTER_LOSS, Survey
from tensor2robot.meta_learning.task_pass import TRAINING_STATISTICS, InferenceSide, prefixed
from tensor2robot.models import Batch, Outputs, TaskState
from tensor2robot.specs.keys import ADAPTED_OUTPUT, UNADAPTED_OUTPUT

_IS_SHOWN = "is_shown"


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
    """

    uses_labels: bool = True
    max_samples: int | None = None
    prefers_xla: bool = True

    def create_variables(self, context: TaskContext, features: Batch) -> dict[str, Any]:
        """Makes the learner's own variables, which meta-training trains beside the base model's.

        Args:
          context: Its `create_variable` makes one. Its `variables` are still empty.
          features: An example batch, from which `context` can tell sizes.

        Returns:
          The variables, by the paths under which checkpoints and `context.variables` hold them.
        """
        return {}

    @abc.abstractmethod
    def adapt(self, context: TaskContext, features: Batch, labels: Batch) -> TaskState:
        """Learns one task. Meta-training differentiates through this.

        Args:
          context: Runs the base model, and holds the values of the learner's variables.
          features: The demonstrations' features, preprocessed, with one row for each sample.
          labels: Their labels, or None unless `uses_labels`.

        Returns:
          Tensors by name. The first axis of each may grow with the number of samples. Scalars under
          `report/` go to the predictor's `report`.
        """

    @abc.abstractmethod
    def act(self, context: TaskContext, state: TaskState, features: Batch) -> Outputs:
        """Predicts for one task.

        Args:
          context: As in `adapt`.
          state: From `adapt`.
          features: A batch of samples. No prediction may depend on the others in the batch.

        Returns:
          Outputs that replace the base model's of the same names, as `context.outputs` makes them.
        """

    def embed(self, context: TaskContext, features: Batch) -> tf.Tensor | None:
        """Places samples in the space where `novelty` measures distances.

        Args:
          context: As in `adapt`.
          features: A batch of samples.

        Returns:
          A [samples, size] tensor, or None for a learner that gives no novelty.
        """
        return None

    # What `TaskModel` calls. A learner whose state is the base model's weights replaces these.

    def _head(self, survey: Survey) -> str | None:
        """The layer whose input is the base model's embedding."""
        return survey.last_dense

    def _check(self, context: TaskContext, features: Batch, labels: Batch) -> None:
        """Refuses a base model whose loss would teach the learner nothing."""

        def check() -> None:
            state = self._adapt_task(context, features, labels if self.uses_labels else None)
            own = context.survey.flat(context.apply(features).outputs)
            answers = context.survey.flat(self.act(context, state, features))
            outputs = context.survey.nested(own | answers)
            loss = context.model.loss(features, labels, outputs, "eval", OUTER_LOSS).loss
            if all(gradient is None for gradient in tf.gradients(loss, list(answers.values()))):
                raise ConfigError(
                    f"{type(self).__name__} answers with {list(answers)}, but the loss of "
                    f"{type(context.model.model).__name__} reads none of them, so meta-training "
                    "would not improve them. Give the base model a loss on its predicted actions, "
                    "such as the squared error, or adapt it with MAMLModel."
                )

        tf.function(check, autograph=False).get_concrete_function()

    def _adapt_task(self, context: TaskContext, features: Batch, labels: Batch) -> TaskState:
        context.normalize_like(features)
        return {
            **self.adapt(context, features, labels),
            **prefixed(context.statistics, STATISTICS),
            _IS_SHOWN: tf.cast(context.is_shown, tf.float32),
        }

    def _act_task(self, context: TaskContext, state: TaskState, features: Batch) -> Outputs:
        own = context.survey.flat(context.apply(features).outputs)
        outputs = context.survey.flat(self.act(context, state, features))
        is_shown = state[_IS_SHOWN] > 0
        for key in outputs.keys() & own.keys():
            outputs[key] = choose(is_shown, outputs[key], own[key])
        return context.survey.nested(own | outputs)

    def _run_task(
        self, context: TaskContext, batch: tuple[Batch, Batch], _: Samples, side: InferenceSide
    ) -> Outputs:
        """A task's flat predictions, and outside mode "infer" what the outer step needs."""
        state = self._adapt_task(context, *batch)
        adapted = self._act_task(context, state, side.batch[0])
        unadapted = context.apply(side.batch[0])
        results = prefixed(side.padded(adapted), ADAPTED_OUTPUT)
        results |= prefixed(side.padded(unadapted.outputs), UNADAPTED_OUTPUT)
        if context.mode != "infer":
            results |= prefixed(context.statistics, TRAINING_STATISTICS)
            results |= side.extra_loss(unadapted.layer_losses)
        return results
