"""The contract of an inner loop."""

import abc
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tensor2robot._internal.settings import Recorded
from tensor2robot.meta_learning.condition import Condition
from tensor2robot.meta_learning.survey import Survey
from tensor2robot.models import Weights


class InnerLoop(Recorded, abc.ABC):
    """Maps weights to weights that suit one task. It holds settings only, so models can share it.

    Attributes:
      uses_labels: Whether it reads the demonstrations' labels.
      descends_base_loss: Whether a step follows the gradient of the base model's loss.
    """

    uses_labels = True
    descends_base_loss = True

    @abc.abstractmethod
    def select(self, survey: Survey) -> list[str]:
        """Returns the paths of the variables to adapt, among those of the base model's `survey`."""

    @abc.abstractmethod
    def step(self, condition: Condition, weights: Weights, learned: Weights, index: int) -> Weights:
        """Makes one pass, by `condition.gradients` or `condition.run`; returns the next weights.

        Args:
          condition: The task's demonstrations.
          weights: The selected variables' values so far.
          learned: The values of the variables from `create_variables`.
          index: How many steps came before.
        """

    def create_variables(self, survey: Survey, num_steps: int) -> dict[str, Any]:
        """Makes the loop's own variables, which only the outer step trains.

        Args:
          survey: Of the base model.
          num_steps: In training.

        Returns:
          The variables, by path.
        """
        return {}

    def head(self, survey: Survey) -> str | None:
        """Returns the path of the one layer in `survey` that adapts, if there is just one."""
        return None

    def step_loss_weights(self, num_steps: int) -> Sequence[float]:
        """Returns how much the inference loss after each of `num_steps` counts in training."""
        return [0.0] * (num_steps - 1) + [1.0]

    def redirect(self, initial: Weights, adapted: Weights) -> tuple[Weights, tf.Tensor | None]:
        """Lets a loop change what the outer step differentiates.

        Args:
          initial: The weights before the first step.
          adapted: Those after the last.

        Returns:
          The weights for the inference samples, and a term to add to the outer loss, or None.
        """
        return adapted, None
