"""The model contract."""

import abc
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import gin
import tensorflow as tf

from tensor2robot import _keras, randomness
from tensor2robot.models import compilation, optimizers
from tensor2robot.models.batch_norm import BatchStatistics, layer_of, moving_average_updates
from tensor2robot.models.forward import (
    Forward,
    LayerHook,
    checked_loss,
    checked_outputs,
    own_copies,
    pure_layers,
    widened,
    with_autograph,
)
from tensor2robot.models.results import (
    Gradients,
    GradientsFn,
    add_losses,
    as_mean,
    chosen_gradients,
    scalars_of,
)
from tensor2robot.models.weights import ModelWeights
from tensor2robot.preprocessors import AbstractPreprocessor, NoOpPreprocessor
from tensor2robot.specs import EpisodeWindow, add_sequence_length_specs, make_constant_numpy
from tensor2robot.specs.validation import pack_batch

Params = Mapping[str, Any] | None
Outputs = dict[str, tf.Tensor]

_DROPPED_METHODS = (
    "create_optimizer",
    "create_train_op",
    "get_eval_hooks",
    "host_call_fn",
    "maybe_init_from_checkpoint",
    "scaffold_fn",
)


@gin.configurable
class AbstractT2RModel(abc.ABC):
    """A model: its specs, a network, a forward function and a loss.

    A subclass writes the methods of the first group below. `mode` is "train", "eval" or "infer".

    Args:
      preprocessor_cls: Called with the two spec methods. None: `default_preprocessor_cls`.
      create_optimizer_fn: Returns a Keras optimizer. None: `default_create_optimizer_fn`.
      use_avg_model_params: Whether evaluation and export use a moving average of the weights.
      init_from_checkpoint_fn: Warm-starts a run that has no checkpoint yet.
      episode_window: How episodes become samples, in training and on the robot.
      gradients_fn: Chooses each step's gradients, as PCGrad does. See `GradientsFn`.
    """

    def __init__(
        self,
        preprocessor_cls: Callable[..., AbstractPreprocessor] | None = None,
        create_optimizer_fn: Callable[..., Any] | None = None,
        use_avg_model_params: bool = False,
        init_from_checkpoint_fn: Callable[..., Any] | None = None,
        episode_window: EpisodeWindow | None = None,
        gradients_fn: GradientsFn | None = None,
    ) -> None:
        self.create_optimizer_fn = create_optimizer_fn or optimizers.default_create_optimizer_fn
        self.use_avg_model_params = use_avg_model_params
        self.init_from_checkpoint_fn = init_from_checkpoint_fn
        self.episode_window, self.gradients_fn = episode_window, gradients_fn
        self._preprocessor_cls = preprocessor_cls
        self._preprocessor: AbstractPreprocessor | None = None
        self._weights_by_graph: dict[tf.Graph | None, ModelWeights] = {}
        self._live_batch_norm: set[str] = set()
        if ignored := [name for name in _DROPPED_METHODS if hasattr(type(self), name)]:
            warnings.warn(
                f"{type(self).__name__} defines {ignored}, which only the TF1 library called. "
                "docs/migrating.md says what replaces each.",
                stacklevel=2,
            )

    # What a subclass writes.

    @abc.abstractmethod
    def get_feature_specification(self, mode: str) -> Any:
        """The features' specs, after preprocessing and without the batch axis."""

    @abc.abstractmethod
    def get_label_specification(self, mode: str) -> Any:
        """The labels' specs, likewise."""

    def create_network(self) -> Any:
        """Returns `self.network`: a Keras layer, or a dict of layers. Called once per graph."""
        return None

    @abc.abstractmethod
    def inference_network_fn(
        self, features: Any, labels: Any, mode: str, config: Any = None, params: Params = None
    ) -> Outputs:
        """Returns a dict of tensors. `labels` is None when predicting."""

    @abc.abstractmethod
    def model_train_fn(
        self,
        features: Any,
        labels: Any,
        inference_outputs: Outputs,
        mode: str,
        config: Any = None,
        params: Params = None,
    ) -> Any:
        """Returns the batch's mean loss, or (loss, train_outputs). Scalar outputs are logged."""

    def model_eval_fn(
        self,
        features: Any,
        labels: Any,
        inference_outputs: Outputs,
        train_loss: tf.Tensor,
        train_outputs: Any,
        mode: str,
        config: Any = None,
        params: Params = None,
    ) -> Mapping[str, Any] | None:
        """Returns metrics by name: each a mean over the batch, or a `Mean`."""
        return None

    def add_summaries(  # noqa: B027
        self,
        features: Any,
        labels: Any,
        inference_outputs: Outputs,
        train_loss: tf.Tensor,
        train_outputs: Any,
        mode: str,
        config: Any = None,
        params: Params = None,
    ) -> None:
        """Calls `tf.summary` functions. Runs only at the steps where summaries are written."""

    def create_export_outputs_fn(
        self,
        features: Any,
        inference_outputs: Outputs,
        mode: str,
        config: Any = None,
        params: Params = None,
    ) -> Outputs:
        """Chooses what an export returns: by default, every output."""
        return inference_outputs

    @property
    def default_preprocessor_cls(self) -> Callable[..., AbstractPreprocessor]:
        return NoOpPreprocessor

    # What a model has.

    @property
    def preprocessor(self) -> AbstractPreprocessor:
        if self._preprocessor is None:
            create = self._preprocessor_cls or self.default_preprocessor_cls
            self._preprocessor = create(
                model_feature_specification_fn=self.get_feature_specification,
                model_label_specification_fn=self.get_label_specification,
            )
        return self._preprocessor

    @property
    def serving_preprocessor(self) -> AbstractPreprocessor:
        """The preprocessor in front of an export's `serving_default`."""
        return self.preprocessor

    def get_feature_specification_for_packing(self, mode: str) -> Any:
        """The features that a predictor takes."""
        return self.serving_preprocessor.get_in_feature_specification(mode)

    def get_label_specification_for_packing(self, mode: str) -> Any:
        """The labels in the form that `get_feature_specification_for_packing` has."""
        return self.serving_preprocessor.get_in_label_specification(mode)

    @property
    def network(self) -> Any:
        return self._weights.network

    @property
    def named_layers(self) -> dict[str, Any]:
        """Every layer, by its stable path."""
        return dict(self._weights.layers)

    @property
    def named_variables(self) -> dict[str, Any]:
        """Every variable, by its stable path, such as `dense_1/kernel`."""
        return dict(self._weights.variables)

    @property
    def named_trainable_variables(self) -> dict[str, Any]:
        """Those of `named_variables` that the optimizer trains."""
        weights = self._weights
        return {path: v for path, v in weights.variables.items() if weights.is_trainable(path)}

    @property
    def trainable_variables(self) -> list[Any]:
        return list(self.named_trainable_variables.values())

    def use_summaries(self, params: Params = None) -> bool:
        """Whether a method that got these `params` may write summaries."""
        return bool((params or {}).get("use_summaries", False))

    def build(self) -> None:
        """Creates every variable from the specs. First use calls it; later calls do nothing."""
        with tf.init_scope():
            graph = _outer_graph()
            if graph in self._weights_by_graph:
                return
            # An Estimator makes a graph for each call. Only the newest is kept alive.
            kept = {g: weights for g, weights in self._weights_by_graph.items() if g is None}
            self._weights_by_graph = {**kept, graph: ModelWeights(self, self.create_network())}
            try:
                self._create_variables()
            except BaseException:
                self._weights_by_graph = kept
                raise

    # What trainers, exports and wrappers call. Batches are preprocessed, and are checked here.

    def compute_gradients(self, features: Any, labels: Any) -> Gradients:
        """Returns the training loss and its gradients. Changes no variable."""
        variables = {p: _keras.tf_variable(v) for p, v in self.named_trainable_variables.items()}
        features, labels = self._pack(features, labels, "train")
        tape = tf.GradientTape(persistent=self.gradients_fn is not None)
        with tape, randomness.fold_scope(randomness.replica_index()):
            forward = self._forward(features, labels, "train")
            loss = self._regularized(forward)
        self._weights.warn_of_strays(tape.watched_variables())
        gradients = chosen_gradients(
            self.gradients_fn, tape, loss, forward.train_outputs, variables
        )
        return Gradients(loss, gradients, self._moving_average_updates(forward.statistics))

    def compute_metrics(self, features: Any, labels: Any) -> dict[str, Any]:
        """Returns `loss` and the results of `model_eval_fn`, each as a `Mean`."""
        features, labels = self._pack(features, labels, "eval")
        forward = self._forward(features, labels, "eval")
        metrics = self.model_eval_fn(
            features, labels, forward.outputs, forward.loss, forward.train_outputs, "eval", None, {}
        )
        metrics = {"loss": self._regularized(forward), **(metrics or {})}
        size = tf.shape(next(x for x in tf.nest.flatten(features) if x is not None))[0]
        return {name: as_mean(value, size) for name, value in metrics.items()}

    def compute_summaries(self, features: Any, labels: Any) -> dict[str, tf.Tensor]:
        """Runs `add_summaries`, and returns more to log: scalars, and tensors for histograms."""
        features, labels = self._pack(features, labels, "train")
        params = {"use_summaries": True}
        forward = self._forward(features, labels, "train", params)
        outputs, loss, train_outputs = forward.outputs, forward.loss, forward.train_outputs
        self.add_summaries(features, labels, outputs, loss, train_outputs, "train", None, params)
        return scalars_of(train_outputs)

    def predict_fn(self, features: Any) -> Outputs:
        """Returns what an export returns, before the preprocessor's `postprocess`."""
        features, _ = self._pack(features, None, "infer")
        return self._export_outputs(features, self._forward(features, None, "infer").outputs)

    def prefers_xla(self, features: Any) -> tuple[bool, str]:
        """Whether to compile training on such features (tensors or specs) with XLA, and why."""
        if not compilation.has_static_numeric_shapes(features):
            return False, "the inputs have strings or changing shapes"
        if compilation.has_accelerator():
            return True, "there is an accelerator"
        op = self._op_that_avoids_xla()
        return op is None, f"the network has {op} ops" if op else "the network is dense"

    # What wrappers in this package build on.

    @property
    def _weights(self) -> ModelWeights:
        self.build()
        return self._weights_by_graph[_outer_graph()]

    def _create_variables(self, params: Params = None) -> None:
        """Runs the model on made-up data. A wrapper repeats this with the `params` it will pass."""
        for mode in ("eval", "train", "train"):
            known = len(self._weights.variables)
            with randomness.seed_scope(0):
                forward = self._forward(*self._dummy_batch(mode), mode, params)
            self._weights.refresh()
            if mode == "train" and len(self._weights.variables) == known:
                break  # Otherwise this pass built layers, and so did not see what they do.
        self._live_batch_norm |= {layer_of(key) for key in forward.statistics}

    def _op_that_avoids_xla(self) -> str | None:
        self.build()
        return compilation.op_that_avoids_xla(
            lambda: self._forward(*self._dummy_batch("train"), "train").loss
        )

    def _dummy_batch(self, mode: str, size: int = 2, length: int = 16) -> tuple[Any, Any]:
        """Zeros. Sequences are long enough for temporal convolutions."""

        def batch(specs: Any) -> Any:
            values = make_constant_numpy(add_sequence_length_specs(specs), 0, size, length)
            for key in set(values) & {f"{key}_length" for key in values}:
                values[key] += length
            return values

        features = batch(self.get_feature_specification(mode))
        return self._pack(features, batch(self.get_label_specification(mode)), mode)

    def _pack(self, features: Any, labels: Any, mode: str) -> tuple[Any, Any]:
        name = type(self).__name__
        return (
            pack_batch(self.get_feature_specification(mode), features, f"{name}'s features"),
            pack_batch(self.get_label_specification(mode), labels, f"{name}'s labels"),
        )

    def _forward(
        self,
        features: Any,
        labels: Any,
        mode: str,
        params: Params = None,
        *,
        outputs: Outputs | None = None,
        with_loss: bool | None = None,
        values: Mapping[str, tf.Tensor] | None = None,
        batch_norm_layers: Collection[str] | None = None,
        statistics: Mapping[str, tf.Tensor] | None = None,
        hooks: Mapping[str, LayerHook] | None = None,
    ) -> Forward:
        """One pure pass.

        Args:
          outputs: If given, only the loss is computed, from these.
          with_loss: None: in every mode but "infer".
          values: Tensors that stand in for variables, by path.
          batch_norm_layers: With `statistics`, the arguments of `BatchStatistics`.
          hooks: Functions that run in place of layers, by path.
        """
        name = type(self).__name__
        trains_on_cpu = mode == "train" and not compilation.has_accelerator()

        def run(convert: Callable[[Any], Any]) -> Forward:
            infer, train = convert(self.inference_network_fn), convert(self.model_train_fn)
            batch_norm = BatchStatistics(batch_norm_layers, statistics)
            pure = pure_layers(self._weights, values or {}, batch_norm, hooks or {}, trains_on_cpu)
            with pure as layer_losses:
                done = Forward(outputs or {}, batch_norm.recorded, layer_losses)
                if outputs is None:
                    result = infer(*own_copies(features, labels), mode, None, dict(params or {}))
                    result = checked_outputs(result, f"{name}.inference_network_fn")
                    done.outputs = widened(result, self._weights)
                if mode != "infer" if with_loss is None else with_loss:
                    self._weights.tf1.start_loss(after_inference=outputs is None)
                    arguments = own_copies(features, labels, done.outputs)
                    result = train(*arguments, mode, None, dict(params or {}))
                    done.loss, done.train_outputs = checked_loss(result, f"{name}.model_train_fn")
            return done

        try:
            return run(lambda method: method)
        except tf.errors.OperatorNotAllowedInGraphError:
            return run(with_autograph)  # Slow to trace, so only for the code that needs it.

    def _export_outputs(self, features: Any, outputs: Outputs) -> Outputs:
        exported = self.create_export_outputs_fn(features, outputs, "infer", None, {})
        return checked_outputs(exported, f"{type(self).__name__}.create_export_outputs_fn")

    def _regularized(self, forward: Forward) -> tf.Tensor:
        return add_losses(forward.loss, forward.layer_losses + self._weights.penalties())

    def _moving_average_updates(self, statistics: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        weights = self._weights

        def momentum(path: str) -> float:
            is_keras = path in weights.layers
            return float(weights.layers[path].momentum if is_keras else weights.tf1.momentum(path))

        return moving_average_updates(statistics, weights.variables, momentum)


def _outer_graph() -> tf.Graph | None:
    """The graph that owns new variables: an Estimator's, or None when running eagerly."""
    with tf.init_scope():
        return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
