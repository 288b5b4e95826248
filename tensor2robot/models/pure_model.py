"""A model as a function of its weights."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import tensorflow as tf

from tensor2robot import randomness
from tensor2robot._internal import compat
from tensor2robot._internal.text import shorten_list
from tensor2robot.errors import ConfigError
from tensor2robot.models import compilation
from tensor2robot.models.forward import (
    Forward,
    LayerHook,
    check_outputs,
    checked_loss,
    copy_containers,
    pure_layers,
    widen_outputs,
)
from tensor2robot.models.normalization import BatchStatistics, layer_of, moving_average_updates
from tensor2robot.models.results import Batch, Outputs, Params, Weights, add_losses
from tensor2robot.models.weights import ModelWeights
from tensor2robot.specs import (
    add_sequence_length_specs,
    flatten_spec_structure,
    make_constant_numpy,
)
from tensor2robot.specs.structure import flat_specs
from tensor2robot.specs.validation import pack_batch


class PureModel:
    """Runs a model as (weights, batch, mode) → outputs, loss. Every model has one: `model.pure`.

    No method assigns a variable or keeps a random state, so each can be traced, differentiated
    and vectorised. Batches are those that the model's preprocessor returns.

    >>> from tensor2robot.testing import MockT2RModel
    >>> pure = MockT2RModel().pure
    >>> zeros = {path: 0 * value for path, value in pure.read().items()}
    >>> float(pure.apply(*pure.example("eval"), "eval", weights=zeros).loss)
    1.0

    Args:
      model: Whose specs, forward function and loss to use.
      network: What the model's `create_network` returned.

    Attributes:
      live_batch_norm: The paths of the batch-norm layers that train on a batch's own statistics.
    """

    def __init__(self, model: Any, network: Any) -> None:
        self.model = model
        self.live_batch_norm: set[str] = set()
        self._weights = ModelWeights(model, network)

    # What it holds.

    @property
    def network(self) -> Any:
        """What the model's `create_network` returned."""
        return self._weights.network

    @property
    def layers(self) -> dict[str, Any]:
        """Every layer, by its stable path."""
        return dict(self._weights.layers)

    @property
    def variables(self) -> dict[str, Any]:
        """Every variable, by its stable path, such as `dense_1/kernel`."""
        return dict(self._weights.variables)

    @property
    def trainable_variables(self) -> dict[str, Any]:
        """Those of `variables` that the optimizer trains."""
        return {p: v for p, v in self._weights.variables.items() if self._weights.is_trainable(p)}

    def read(self, paths: Iterable[str] | None = None) -> Weights:
        """The values of some variables, or of the trainable ones. Gradients flow back to them."""
        variables = self.variables
        chosen = self.trainable_variables if paths is None else paths
        return {path: tf.convert_to_tensor(compat.tf_variable(variables[path])) for path in chosen}

    def create_variables(self, params: Params = None) -> None:
        """Runs the model on made-up data, so that its layers build. `model.build` calls it.

        Give the `params` of later passes, if the model builds other layers for them.
        """
        for mode in ("eval", "train", "train"):
            known = len(self._weights.variables)
            with randomness.seed_scope(0):
                forward = self.apply(*self.example(mode), mode, params)
            self._weights.refresh()
            if mode == "train" and len(self._weights.variables) == known:
                break  # Otherwise this pass built layers, and so did not see what they do.
        self.live_batch_norm |= {layer_of(key) for key in forward.statistics}

    # Batches.

    def check(self, features: Batch, labels: Batch, mode: str) -> tuple[Batch, Batch]:
        """Returns a batch in the containers that the model's methods take, or raises `SpecError`.

        It may be flat or nested. Values that travelled to a device as bfloat16 are widened again.
        """

        def check(specs: Any, batch: Batch, what: str) -> Batch:
            where = f"{type(self.model).__name__}'s {what}"
            return None if batch is None else self._pack(specs, _widen_batch(specs, batch), where)

        return (
            check(self.model.get_feature_specification(mode), features, "features"),
            check(self.model.get_label_specification(mode), labels, "labels"),
        )

    def _pack(self, specs: Any, batch: Batch, what: str) -> Batch:
        return pack_batch(specs, batch, what)

    def example(self, mode: str, size: int = 2, length: int = 16) -> tuple[Batch, Batch]:
        """A checked batch of zeros. The default `length` is enough for temporal convolutions."""

        def batch(specs: Any) -> Batch:
            values = make_constant_numpy(add_sequence_length_specs(specs), 0, size, length)
            for key in set(values) & {f"{key}_length" for key in values}:
                values[key] += length
            return values

        features = batch(self.model.get_feature_specification(mode))
        return self.check(features, batch(self.model.get_label_specification(mode)), mode)

    # Passes.

    def apply(
        self,
        features: Batch,
        labels: Batch,
        mode: str,
        params: Params = None,
        *,
        weights: Mapping[str, tf.Tensor] | None = None,
        with_loss: bool | None = None,
        batch_norm_layers: Collection[str] | None = None,
        statistics: Mapping[str, tf.Tensor] | None = None,
        hooks: Mapping[str, LayerHook] | None = None,
    ) -> Forward:
        """Runs the forward function, and the loss.

        Args:
          features: From `check`.
          labels: From `check`, or None when predicting.
          mode: "train", "eval" or "infer".
          params: For the model's methods.
          weights: Tensors that stand in for variables, by path. The rest keep their values.
          with_loss: Whether to compute the loss. None: in every mode but "infer".
          batch_norm_layers: The layers that leave their moving averages aside. None: as in Keras.
          statistics: What those layers use, from another pass. None: the batch's own statistics.
          hooks: By a layer's path, a function that runs in its place and gets its `call` first.

        Returns:
          The outputs, the loss without regularisers, and the statistics that batch norm used.

        Raises:
          ConfigError: If one of the model's methods returns the wrong kind of thing.
        """
        with_loss = mode != "infer" if with_loss is None else with_loss
        batch_norm = batch_norm_layers, statistics
        return self._run(
            features, labels, None, mode, params, weights, with_loss, batch_norm, hooks
        )

    def loss(
        self, features: Batch, labels: Batch, outputs: Outputs, mode: str, params: Params = None
    ) -> Forward:
        """Runs the loss alone, without regularisers, on a pass's or a learner's `outputs`."""
        return self._run(features, labels, outputs, mode, params, None, True, (None, None), None)

    def _run(
        self,
        features: Batch,
        labels: Batch,
        outputs: Outputs | None,
        mode: str,
        params: Params,
        weights: Mapping[str, tf.Tensor] | None,
        with_loss: bool,
        batch_norm: tuple[Any, Any],
        hooks: Mapping[str, LayerHook] | None,
    ) -> Forward:
        model, name = self.model, type(self.model).__name__
        has_accelerator = compilation.has_accelerator()
        trains_on_cpu = mode == "train" and not has_accelerator
        layers, adapts = self._weights.layers.values(), weights is not None

        def run(convert: Callable[[Any], Any]) -> Forward:
            infer, train = convert(model.inference_network_fn), convert(model.model_train_fn)
            statistics = BatchStatistics(*batch_norm)
            pure = pure_layers(self._weights, weights or {}, statistics, hooks or {}, trains_on_cpu)
            swaps = compat.portable_swaps(layers, mode == "infer", adapts, has_accelerator)
            with compat.swapped(swaps), pure as layer_losses:
                done = Forward(outputs or {}, statistics.recorded, layer_losses)
                if outputs is None:
                    result = infer(
                        *copy_containers(features, labels), mode, None, dict(params or {})
                    )
                    result = check_outputs(result, f"{name}.inference_network_fn")
                    done.outputs = widen_outputs(result, self._weights)
                if with_loss:
                    self._weights.tf1.start_loss(after_inference=outputs is None)
                    arguments = copy_containers(features, labels, done.outputs)
                    result = train(*arguments, mode, None, dict(params or {}))
                    done.loss, done.train_outputs = checked_loss(result, f"{name}.model_train_fn")
            return done

        with _hold_layers(self):
            try:
                return run(lambda method: method)
            except tf.errors.OperatorNotAllowedInGraphError:
                return run(compat.with_autograph)  # Slow to trace, so only for code that needs it.

    # What follows from a pass.

    def export_outputs(self, features: Batch, outputs: Outputs) -> Outputs:
        """What an export returns of a pass's outputs, before the preprocessor's `postprocess`."""
        exported = self.model.create_export_outputs_fn(features, outputs, "infer", None, {})
        return check_outputs(exported, f"{type(self.model).__name__}.create_export_outputs_fn")

    def penalties(self) -> list[tf.Tensor]:
        """Returns the losses that the weights' regularisers give."""
        return self._weights.penalties()

    def total_loss(self, forward: Forward) -> tf.Tensor:
        """What training minimises: a pass's loss, with the regularisers'."""
        return add_losses(forward.loss, forward.layer_losses + self.penalties())

    def moving_average_updates(self, statistics: Mapping[str, tf.Tensor]) -> Weights:
        """The next value of each moving average, by path, after a pass with these statistics."""
        weights = self._weights

        def momentum(path: str) -> float:
            is_keras = path in weights.layers
            return float(weights.layers[path].momentum if is_keras else weights.tf1.momenta[path])

        return moving_average_updates(statistics, weights.variables, momentum)

    def refuse_unknown_variables(self, tape: tf.GradientTape) -> None:
        """Raises if the pass on `tape` read trainable variables that are not among `variables`."""
        variables = [*self._weights.variables.values(), *self.variables.values()]
        known = set().union(*map(compat.references, variables))
        if unknown := [
            v.name for v in tape.watched_variables() if not compat.references(v) & known
        ]:
            raise ConfigError(
                f"{type(self.model).__name__} reads {shorten_list(unknown)}, which would be "
                "neither trained nor checkpointed. Return their layers from create_network, in "
                "lists and dicts if need be, with trainable=False for any that must not change."
            )

    def op_that_avoids_xla(self) -> str | None:
        """Returns an op of a training pass that is better off without XLA on a CPU, if any."""
        for layer in self.layers.values():
            if getattr(layer, "avoids_xla", False):
                return type(layer).__name__
        return compilation.op_that_avoids_xla(
            lambda: self.apply(*self.example("train"), "train").loss
        )


_locks: "weakref.WeakKeyDictionary[PureModel, Any]" = weakref.WeakKeyDictionary()


def _hold_layers(pure: PureModel) -> contextlib.AbstractContextManager[Any]:
    """A pass swaps its layers' attributes, so one model's passes in two threads take turns."""
    if (
        tf.distribute.has_strategy()
    ):  # Its replicas take turns already, and may wait for each other.
        return contextlib.nullcontext()
    return _locks.setdefault(pure, threading.RLock())


def _widen_batch(specs: Any, batch: Batch) -> Batch:
    flat = flatten_spec_structure(batch)
    narrow = [k for k, v in flat.items() if tf.is_tensor(v) and v.dtype == tf.bfloat16]
    if not narrow:
        return batch
    wide = {key for key, spec in flat_specs(specs).items() if spec.dtype == tf.float32}
    return flat | {key: tf.cast(flat[key], tf.float32) for key in narrow if key in wide}
