"""The contract of a model that adapts to a task."""

import abc
from typing import Any

import tensorflow as tf

from tensor2robot.models.abstract_model import AbstractT2RModel, Outputs
from tensor2robot.preprocessors import AbstractPreprocessor

# State entries under this prefix describe how adapting went. `act_fn` does not read them.
REPORT_PREFIX = "report/"


class AdaptiveT2RModel(AbstractT2RModel):
    """A model that turns one task's demonstrations into a state, and then acts from that state.

    Its export has `adapt` and `act` beside `serving_default`. Both methods take samples along
    axis 0, with no task axis, as `sample_preprocessor` returns them in mode "infer".
    """

    @property
    @abc.abstractmethod
    def sample_preprocessor(self) -> AbstractPreprocessor:
        """The preprocessor of a plain batch of one task's samples."""

    @abc.abstractmethod
    def adapt_fn(self, features: Any, labels: Any = None) -> dict[str, tf.Tensor]:
        """Returns the task state for any number of samples, none included. Its shapes are fixed."""

    @abc.abstractmethod
    def act_fn(self, state: dict[str, tf.Tensor], features: Any) -> Outputs:
        """Returns predictions for a batch, in one forward pass."""

    @property
    def adapts_with_labels(self) -> bool:
        """Whether `adapt_fn` needs labels. One that learns from video alone does not."""
        return True
