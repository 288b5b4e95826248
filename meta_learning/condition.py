"""A task's demonstrations, as inner loops see them: a function from weights to a loss."""

import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.meta_learning import chunks
from tensor2robot.meta_learning.context import TaskContext
from tensor2robot.meta_learning.survey import INNER
from tensor2robot.meta_learning.task_pass import prefixed
from tensor2robot.meta_learning.tasks.meta_specs import under
from tensor2robot.models import Batch, Weights
from tensor2robot.models.forward import Forward, LayerHook


class Condition:
    """Runs the base model on a task's condition samples. An `InnerLoop` gets one.

    Args:
      context: The task's. If only its head adapts, all that comes before it is computed once.
      features: Of the samples.
      labels: Of the samples, or None.

    Attributes:
      survey: Of the base model.
      labels: As given.
      mode: "train", "eval" or "infer".
      passes: Every pass so far.
    """

    def __init__(self, context: TaskContext, features: Batch, labels: Batch) -> None:
        self._context, self._features, self.labels = context, features, labels
        self.survey, self.mode = context.survey, context.mode
        self.passes: list[Forward] = []
        self._chunk_size, self._body, self._statistics = context.chunk_size, None, None
        if context.head is not None:
            head_input, self._chunk_size = None, None
            if context.chunk_size and context.head in self.survey.input_shapes:
                context.normalize_like(features)
                head_input, self._statistics = context.head_input(features), context.statistics
            self._body = _Body(context.head, list(context.model.layers), head_input)

    def run(self, weights: Weights, with_loss: bool = True) -> Forward:
        """Makes one pass.

        Args:
          weights: They stand in for the base model's own.
          with_loss: Whether to compute the base model's loss.

        Returns:
          The pass, with its `outputs` and `loss`.
        """
        model = self._context.model
        with self._draws():
            forward = model.apply(
                self._features,
                self.labels,
                self.mode,
                INNER,
                with_loss=with_loss,
                weights=weights,
                batch_norm_layers=model.live_batch_norm,
                statistics=self._statistics,
                hooks=self._body.hooks(is_first=not self.passes) if self._body else None,
            )
        if self._body and self.passes:
            forward.statistics = {**self.passes[0].statistics, **forward.statistics}
        self.passes.append(forward)
        return forward

    def gradients(self, loss: Callable[["Condition"], tf.Tensor], weights: Weights) -> Weights:
        """Differentiates a mean over the samples, in chunks if they are too many for memory.

        Args:
          loss: Calls `run` once, on the `Condition` that it gets, and returns the mean.
          weights: What to differentiate by.

        Returns:
          The gradients, by path, of those weights that the loss depends on.
        """

        def differentiate(condition: Condition) -> Weights:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(weights)
                value = loss(condition)
            found = tape.gradient(value, weights).items()
            return {
                path: tf.ensure_shape(tf.convert_to_tensor(gradient), weights[path].shape)
                for path, gradient in found
                if gradient is not None
            }

        return self.mean(differentiate)

    def mean(self, function: Callable[["Condition"], Weights]) -> Weights:
        """Returns the means over the samples that `function` computes with one call of `run`."""
        if self._chunk_size is None:
            return function(self)

        def of_chunk(batch: Batch) -> Weights:
            part = Condition(self._context, *batch)
            part._chunk_size = None
            results = prefixed(function(part), "results")
            (forward,) = part.passes
            floats = [x for x in self.survey.flat(forward.outputs).values() if x.dtype.is_floating]
            largest = [tf.reduce_max(tf.abs(tf.cast(x, tf.float32))) for x in floats]
            results |= {"outputs/size": sum(largest, tf.zeros([]))}  # It shows what is not finite.
            results |= {} if forward.loss is None else {"loss": forward.loss}
            return results | prefixed(forward.statistics, "statistics")

        means = chunks.averaged(of_chunk, (self._features, self.labels), self._chunk_size)
        outputs, statistics = dict(under(means, "outputs")), dict(under(means, "statistics"))
        self.passes.append(Forward(outputs, statistics, [], means.get("loss")))
        return dict(under(means, "results"))

    def fork(self) -> "Condition":
        """Returns a copy whose next pass is this one's next, random draws included."""
        other = copy.copy(self)
        other.passes = list(self.passes)
        return other

    @property
    def head_input(self) -> tf.Tensor:
        """What the head got in the first pass."""
        assert self._body is not None
        return self._body.head_input

    def _draws(self) -> contextlib.AbstractContextManager[None]:
        """Outside training every pass makes the same draws, so that their losses compare."""
        if self.mode == "train":
            return randomness.fold_scope(len(self.passes))
        return randomness.seed_scope(0)


class _Body:
    """Records the layer calls that end before the head starts, and replays them in later passes.

    If the head's input is given, the head gets that, and the graph drops the calls before it.
    """

    def __init__(self, head: str, paths: list[str], given: tf.Tensor | None) -> None:
        self._head, self._paths, self._given = head, paths, given
        self._calls: list[tuple[str, Any]] = []
        self._graph = tf.compat.v1.get_default_graph()
        self._is_recording = True
        self.head_input: Any = None

    def hooks(self, is_first: bool) -> Mapping[str, LayerHook]:
        hook = (
            self._record if is_first else functools.partial(_replay, collections.deque(self._calls))
        )
        hooks = {path: functools.partial(hook, path) for path in self._paths}
        if self._given is not None:
            pending = [self._given]  # Only the head's first call gets it.

            def head(call: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
                return hook(self._head, call, pending.pop() if pending else inputs, *args, **kwargs)

            return hooks | {self._head: head}
        return hooks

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
