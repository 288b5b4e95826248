"""The contract of an inner loop, and a task's demonstrations as one sees them."""

import abc
import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tensor2robot import randomness
from tensor2robot._internal.settings import Recorded
from tensor2robot.meta_learning.learner import TaskContext
from tensor2robot.meta_learning.samples import add_prefix, flatten, mean_over_chunks
from tensor2robot.meta_learning.structure import INNER, ModelStructure
from tensor2robot.meta_learning.tasks.meta_specs import under
from tensor2robot.models import Batch, Weights
from tensor2robot.models.forward import Forward, LayerHook, copy_containers


class Condition:
    """Runs the base model on a task's condition samples. Each step of an `InnerLoop` gets one.

    The `constant_layers`, which adapting cannot change, run only in the first step.

    Attributes:
      structure: Of the base model.
      labels: Of the samples, or None.
      mode: "train", "eval" or "infer".
      passes: Those of this step.
    """

    def __init__(
        self, context: TaskContext, features: Batch, labels: Batch, constant_layers: Collection[str]
    ) -> None:
        self._context, self._features, self.labels = context, features, labels
        self.structure, self.mode = context.structure, context.mode
        self.passes: list[Forward] = []
        self._index: Any = 0
        self._chunk_size = context.chunk_size if context.head is None else None
        self._statistics, head_input = None, None
        if context.chunk_size and context.head in self.structure.input_shapes:
            context.normalize_like(features)
            head_input, self._statistics = context.head_input(features), context.statistics
        self._cache = _LayerCache(constant_layers, context.head, head_input)

    def for_step(self, index: Any) -> "Condition":
        """Returns a copy with no passes yet, and with the random draws of step `index`."""
        other = copy.copy(self)
        other.passes, other._index = [], index
        return other

    def run(self, weights: Weights, with_loss: bool = True) -> Forward:
        """Makes one pass with `weights`, and returns it with its `outputs` and `loss`."""
        model = self._context.model
        with self._seed_draws():
            forward = model.apply(
                self._features,
                self.labels,
                self.mode,
                INNER,
                with_loss=with_loss,
                weights=weights,
                batch_norm_layers=model.live_batch_norm,
                statistics=self._statistics,
                hooks=self._cache.create_hooks(),
            )
        self._cache.finish_pass(forward)
        self.passes.append(forward)
        return forward

    def gradients(self, loss: Callable[["Condition"], tf.Tensor], weights: Weights) -> Weights:
        """Differentiates a mean over the samples, in chunks if they are too many for memory.

        `loss` calls `run` once, on the `Condition` that it gets. Weights that it does not depend on
        are left out of the result.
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

        def run_chunk(batch: Batch) -> Weights:
            part = Condition(self._context, batch[0], batch[1], constant_layers=())
            part._chunk_size = None
            results = add_prefix(function(part), "results")
            (forward,) = part.passes
            floats = [x for x in flatten(forward.outputs).values() if x.dtype.is_floating]
            largest = [tf.reduce_max(tf.abs(tf.cast(x, tf.float32))) for x in floats]
            results["outputs/size"] = sum(largest, tf.zeros([]))  # It shows what is not finite.
            if forward.loss is not None:
                results["loss"] = forward.loss
            return results | add_prefix(forward.statistics, "statistics")

        means = mean_over_chunks(run_chunk, (self._features, self.labels), self._chunk_size)
        outputs, statistics = dict(under(means, "outputs")), dict(under(means, "statistics"))
        self.passes.append(Forward(outputs, statistics, [], means.get("loss")))
        return dict(under(means, "results"))

    @property
    def head_input(self) -> tf.Tensor:
        """What the head got in the first pass."""
        return self._cache.head_input

    def _seed_draws(self) -> contextlib.AbstractContextManager[None]:
        """Outside training every pass makes the same draws, so that their losses compare."""
        if self.mode == "train":
            return randomness.fold_scope(self._index)
        return randomness.seed_scope(0)


class _LayerCache:
    """Records what some layers output in the first pass, and replays that in later ones.

    If the head's input is given, the head gets that, and the graph drops the calls before it.
    """

    def __init__(self, paths: Collection[str], head: str | None, given: tf.Tensor | None) -> None:
        self._paths, self._head, self._given = paths, head, given
        self._outputs: dict[str, list[Any]] = {path: [] for path in paths}
        self._first_pass: Forward | None = None
        self._is_inside = False
        self.head_input: Any = None

    def create_hooks(self) -> Mapping[str, LayerHook]:
        hooks: dict[str, LayerHook] = {}
        for path, outputs in self._outputs.items():
            if self._first_pass is None:
                hooks[path] = functools.partial(self._record, outputs)
            else:
                hooks[path] = functools.partial(_replay, collections.deque(outputs))
        if self._head is not None:
            pending = [] if self._given is None else [self._given]  # For its first call only.
            hooks[self._head] = functools.partial(self._call_head, pending)
        return hooks

    def finish_pass(self, forward: Forward) -> None:
        if self._first_pass is None:
            self._first_pass = forward
        elif self._paths:  # The replayed layers recorded no statistics.
            forward.statistics = self._first_pass.statistics | forward.statistics

    def _record(self, recorded: list[Any], call: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:  # A container's outputs cover its parts'.
            return call(*args, **kwargs)
        self._is_inside = True
        recorded.append(call(*args, **kwargs))
        self._is_inside = False
        return copy_containers(recorded[-1])[0]

    def _call_head(
        self, pending: list[tf.Tensor], call: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if pending:
            inputs = pending.pop()
        if self.head_input is None:
            self.head_input = inputs
        return call(inputs, *args, **kwargs)


def _replay(recorded: collections.deque[Any], call: Any, *args: Any, **kwargs: Any) -> Any:
    return copy_containers(recorded.popleft())[0] if recorded else call(*args, **kwargs)


class InnerLoop(Recorded, abc.ABC):
    """Maps weights to weights that suit one task. It holds settings only, so models can share it.

    Attributes:
      uses_labels: Whether it reads the demonstrations' labels.
      descends_base_loss: Whether a step follows the gradient of the base model's loss.
      takes_tensor_index: Whether `step` works with an `index` that is a tensor. Many steps are then
        one loop in the graph, which builds in seconds.
    """

    uses_labels = True
    descends_base_loss = True
    takes_tensor_index = False

    @abc.abstractmethod
    def select(self, structure: ModelStructure) -> list[str]:
        """Returns the paths of the variables to adapt, among `structure.weights`."""

    @abc.abstractmethod
    def step(self, condition: Condition, weights: Weights, learned: Weights, index: int) -> Weights:
        """Makes one pass, by `condition.gradients` or `condition.run`; returns the next weights.

        `learned` has the values of the loop's own variables, and `index` steps came before.
        """

    def create_variables(self, structure: ModelStructure, num_steps: int) -> dict[str, Any]:
        """Returns the loop's own variables by path, which only the outer step trains."""
        return {}

    def head(self, structure: ModelStructure) -> str | None:
        """Returns the path of the one layer that adapts, if there is just one."""
        return None

    def linear_system(
        self, condition: Condition, weights: Weights, learned: Weights
    ) -> tuple[tf.Tensor, tf.Tensor] | None:
        """For a step in closed form, returns its matrix and right-hand side, for LiteRT's sake.

        The solution's rows are the head's kernel and then its bias. It is called after `step`.
        """
        return None

    def step_loss_weights(self, num_steps: int) -> Sequence[float]:
        """Returns how much the inference loss after each of `num_steps` counts in training."""
        return [0.0] * (num_steps - 1) + [1.0]

    def redirect(self, initial: Weights, adapted: Weights) -> tuple[Weights, tf.Tensor | None]:
        """Returns the weights that training judges, and a term for the outer loss or None."""
        return adapted, None


def split_head(solution: tf.Tensor, like: Weights) -> Weights:
    """Cuts a matrix into a Dense layer's kernel and, if it has one, its bias: the last row."""
    return {
        p: solution[: w.shape[0]] if w.shape.rank == 2 else solution[-1] for p, w in like.items()
    }
