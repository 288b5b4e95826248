"""A task's demonstrations, as inner loops see them: a function from weights to a loss."""

import collections
import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.meta_learning.survey import INNER, Survey
from tensor2robot.models import AbstractT2RModel
from tensor2robot.models.forward import Forward, LayerHook

Weights = dict[str, tf.Tensor]


class Condition:
    """Runs the base model on a task's condition samples.

    Args:
      head: If only this layer adapts, all that comes before it is computed once and reused.

    Attributes:
      survey: Of the base model.
      labels: The samples' labels, or None.
      passes: Every pass so far.
    """

    def __init__(
        self,
        model: AbstractT2RModel,
        survey: Survey,
        features: Any,
        labels: Any,
        mode: str,
        head: str | None,
    ) -> None:
        self._model, self._features, self.labels, self.mode = model, features, labels, mode
        self.survey = survey
        self._body = None if head is None else _Body(head, list(model.named_layers))
        self.passes: list[Forward] = []

    def run(self, weights: Weights, with_loss: bool = True) -> Forward:
        """One pass with `weights` in place of the model's own."""
        with randomness.fold_scope(len(self.passes)):
            forward = self._model._forward(
                self._features,
                self.labels,
                self.mode,
                INNER,
                with_loss=with_loss,
                values=weights,
                batch_norm_layers=self._model._live_batch_norm,
                hooks=self._body.hooks(is_first=not self.passes) if self._body else None,
            )
        if self._body and self.passes:
            forward.statistics = {**self.passes[0].statistics, **forward.statistics}
        self.passes.append(forward)
        return forward

    @property
    def head_input(self) -> tf.Tensor:
        """What the head got in the first pass."""
        assert self._body is not None
        return self._body.head_input


class _Body:
    """Records the layer calls that end before the head starts, and replays them in later passes."""

    def __init__(self, head: str, paths: list[str]) -> None:
        self._head, self._paths = head, paths
        self._calls: list[tuple[str, Any]] = []
        self._graph = tf.compat.v1.get_default_graph()
        self._is_recording = True
        self.head_input: Any = None

    def hooks(self, is_first: bool) -> Mapping[str, LayerHook]:
        hook = (
            self._record if is_first else functools.partial(_replay, collections.deque(self._calls))
        )
        return {path: functools.partial(hook, path) for path in self._paths}

    def _record(self, path: str, call: Any, *args: Any, **kwargs: Any) -> Any:
        if path == self._head and self.head_input is None:
            self.head_input = args[0] if args else kwargs.get("inputs")
        # A tensor made inside a loop's body cannot be used outside it.
        if path == self._head or tf.compat.v1.get_default_graph() is not self._graph:
            self._is_recording = False
        start = len(self._calls)
        outputs = call(*args, **kwargs)
        if self._is_recording:
            self._calls[start:] = [(path, outputs)]  # A container's call covers its parts' calls.
        return outputs


def _replay(calls: Any, path: str, call: Any, *args: Any, **kwargs: Any) -> Any:
    return calls.popleft()[1] if calls and calls[0][0] == path else call(*args, **kwargs)
