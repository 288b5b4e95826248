"""The contract of a model that adapts to a task."""

import abc
from collections.abc import Mapping

import tensorflow as tf

from tensor2robot.models.abstract_model import AbstractT2RModel
from tensor2robot.models.results import Batch, Outputs, TaskState
from tensor2robot.preprocessors import AbstractPreprocessor

# State entries under this prefix describe how adapting went. `act_fn` does not read them.
REPORT_PREFIX = "report/"


class AdaptiveT2RModel(AbstractT2RModel):
    """A model that turns one task's demonstrations into a state, and then acts from that state.

    Its export has `adapt` and `act` beside `serving_default`. Both methods take samples along
    axis 0, with no task axis, as `sample_preprocessor` returns them in mode "infer". To adapt any
    model in a new way, write a `meta_learning.Learner` rather than a subclass of this.
    """

    @property
    @abc.abstractmethod
    def sample_preprocessor(self) -> AbstractPreprocessor:
        """The preprocessor of a plain batch of one task's samples."""

    @abc.abstractmethod
    def adapt_fn(self, features: Batch, labels: Batch = None) -> TaskState:
        """Adapts to one task.

        Args:
          features: Of any number of demonstrated samples, none included.
          labels: Of the same samples, if `adapts_with_labels`.

        Returns:
          The task's state. Only the first axis of a tensor may depend on the number of samples.
        """

    @abc.abstractmethod
    def act_fn(self, state: TaskState, features: Batch) -> Outputs:
        """Predicts for one task, in one forward pass.

        Args:
          state: From `adapt_fn`.
          features: A batch of samples.

        Returns:
          The predictions, before the preprocessor's `postprocess`.
        """

    @property
    def adapts_with_labels(self) -> bool:
        """Whether `adapt_fn` needs labels. One that learns from video alone does not."""
        return True

    max_doubt: float | None = None  # For the policies of its tasks: see `RegressionPolicy`.

    @property
    def max_samples(self) -> int | None:
        """The most samples that `adapt_fn` uses, if it has a limit. More are thinned evenly."""
        return None


def thinned(samples: Mapping[str, tf.Tensor], limit: int | None) -> dict[str, tf.Tensor]:
    """At most `limit` of the rows, evenly spaced and in their order."""
    first = next(iter(samples.values()), None)
    if limit is None or first is None or (first.shape[0] is not None and first.shape[0] <= limit):
        return dict(samples)
    count = tf.shape(first)[0]
    size = limit if first.shape[0] else tf.minimum(count, limit)
    # Position × count / size, in two parts so that it stays within int32.
    positions, divisor = tf.range(size), tf.maximum(size, 1)
    rows = positions * (count // divisor) + positions * (count % divisor) // divisor
    return {key: tf.gather(value, rows) for key, value in samples.items()}
