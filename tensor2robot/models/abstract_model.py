"""The model contract."""

import abc
from collections.abc import Callable, Mapping
from typing import Any

import gin
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot._internal import compat
from tensor2robot._internal.settings import Recorded
from tensor2robot.models import compilation, optimizers
from tensor2robot.models.losses import recorded_means
from tensor2robot.models.pure_model import PureModel
from tensor2robot.models.results import (
    Batch,
    Gradients,
    GradientsFn,
    Outputs,
    Params,
    choose_gradients,
    scalars_of,
    split_by_terms,
)
from tensor2robot.preprocessors import AbstractPreprocessor, NoOpPreprocessor
from tensor2robot.specs import Description, EpisodeWindow


@gin.configurable
class AbstractT2RModel(Recorded, abc.ABC):
    """A model: its specs, a network, a forward function and a loss.

    A subclass writes the methods of the first group below. `pure` runs them with given weights, and
    trainers call the last group. In all of them, `features` and `labels` are a preprocessed batch,
    `mode` is "train", "eval" or "infer", `params` holds flags of the pass such as `is_inner_loop`,
    and `config`, which TF1 models take, is None.

    >>> import keras
    >>> from tensor2robot import ExtendedTensorSpec, TensorSpecStruct
    >>> class Reach(AbstractT2RModel):
    ...     def get_feature_specification(self, mode):
    ...         return TensorSpecStruct(state=ExtendedTensorSpec((7,), tf.float32))
    ...     def get_label_specification(self, mode):
    ...         return TensorSpecStruct(action=ExtendedTensorSpec((2,), tf.float32))
    ...     def create_network(self):
    ...         return keras.layers.Dense(2)
    ...     def inference_network_fn(self, features, labels, mode, config, params):
    ...         return {"action": self.network(features.state)}
    ...     def model_train_fn(self, features, labels, outputs, mode, config, params):
    ...         return tf.reduce_mean(tf.square(outputs["action"] - labels.action))
    >>> Reach().predict_fn({"state": tf.zeros([1, 7])})["action"].numpy().tolist()
    [[0.0, 0.0]]

    Args:
      preprocessor_cls: Called with the two spec methods. None: `default_preprocessor_cls`.
      create_optimizer_fn: Returns a Keras optimizer. None: `default_create_optimizer_fn`.
      use_avg_model_params: Whether evaluation and export use a moving average of the weights.
      init_from_checkpoint_fn: Warm-starts a run that has no checkpoint yet.
      episode_window: How episodes become samples, in training and on the robot.
      gradients_fn: Chooses each step's gradients, as PCGrad does. See `GradientsFn`.

    Attributes:
      description: What the data's streams mean and their ranges, by record key. Training sets it,
        and checkpoints keep it.
    """

    adjustable_settings: tuple[str, ...] = (
        "use_avg_model_params",
        "init_from_checkpoint_fn",
        "gradients_fn",
    )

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
        self.preprocessor_cls = preprocessor_cls
        self.description = Description()
        self._preprocessor: AbstractPreprocessor | None = None
        self._pure_by_graph: dict[tf.Graph | None, PureModel] = {}

    # What a subclass writes.

    @abc.abstractmethod
    def get_feature_specification(self, mode: str) -> Any:
        """Returns the features' specs in `mode`, after preprocessing and with no batch axis."""

    @abc.abstractmethod
    def get_label_specification(self, mode: str) -> Any:
        """Returns the labels' specs in `mode`, after preprocessing and with no batch axis."""

    def create_network(self) -> Any:
        """Returns `self.network`: a Keras layer, or a dict of layers. Called once per graph."""
        return None

    @abc.abstractmethod
    def inference_network_fn(
        self, features: Batch, labels: Batch, mode: str, config: Any = None, params: Params = None
    ) -> Outputs:
        """Runs the network, and returns tensors by name. `labels` is None when predicting."""

    @abc.abstractmethod
    def model_train_fn(
        self,
        features: Batch,
        labels: Batch,
        inference_outputs: Outputs,
        mode: str,
        config: Any = None,
        params: Params = None,
    ) -> Any:
        """Returns the batch's mean loss, or (loss, train_outputs). Scalar outputs are logged."""

    def model_eval_fn(
        self,
        features: Batch,
        labels: Batch,
        inference_outputs: Outputs,
        train_loss: tf.Tensor,
        train_outputs: Any,
        mode: str,
        config: Any = None,
        params: Params = None,
    ) -> Mapping[str, Any] | None:
        """Returns metrics beside the loss, by name: each a mean over the batch, or a `Mean`."""
        return None

    def add_summaries(
        self,
        features: Batch,
        labels: Batch,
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
        features: Batch,
        inference_outputs: Outputs,
        mode: str,
        config: Any = None,
        params: Params = None,
    ) -> Outputs:
        """Chooses what an export returns: by default, every output."""
        return inference_outputs

    @property
    def default_preprocessor_cls(self) -> Callable[..., AbstractPreprocessor]:
        """What makes the preprocessor if the constructor was given none."""
        return NoOpPreprocessor

    # What a model has.

    @property
    def preprocessor(self) -> AbstractPreprocessor:
        """Turns what records hold into the batches that the model's methods take."""
        if self._preprocessor is None:
            create = self.preprocessor_cls or self.default_preprocessor_cls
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
        """Returns the specs of the features that a predictor takes in `mode`."""
        return self.serving_preprocessor.get_in_feature_specification(mode)

    def get_label_specification_for_packing(self, mode: str) -> Any:
        """Returns the specs of the labels in `mode`, before preprocessing."""
        return self.serving_preprocessor.get_in_label_specification(mode)

    @property
    def pure(self) -> PureModel:
        """The model as a function of its weights."""
        self.build()
        return self._pure_by_graph[_outer_graph()]

    @property
    def network(self) -> Any:
        """What `create_network` returned."""
        return self.pure.network

    @property
    def named_layers(self) -> dict[str, Any]:
        """Every layer, by its stable path."""
        return self.pure.layers

    @property
    def named_variables(self) -> dict[str, Any]:
        """Every variable, by its stable path, such as `dense_1/kernel`."""
        return self.pure.variables

    @property
    def named_trainable_variables(self) -> dict[str, Any]:
        """Those of `named_variables` that the optimizer trains."""
        return self.pure.trainable_variables

    @property
    def trainable_variables(self) -> list[Any]:
        """The values of `named_trainable_variables`."""
        return list(self.named_trainable_variables.values())

    def use_summaries(self, params: Params = None) -> bool:
        """Returns whether a method that got these `params` may write summaries."""
        return bool((params or {}).get("use_summaries", False))

    def build(self) -> None:
        """Creates every variable from the specs. First use calls it; later calls do nothing."""
        with tf.init_scope():
            graph = _outer_graph()
            if graph in self._pure_by_graph:
                return
            # An Estimator makes a graph for each call. Only the newest is kept alive.
            kept = {g: pure for g, pure in self._pure_by_graph.items() if g is None}
            pure = self.create_pure_model()
            self._pure_by_graph = {**kept, graph: pure}
            try:
                pure.create_variables()
            except BaseException:
                self._pure_by_graph = kept
                raise

    def create_pure_model(self) -> PureModel:
        """Returns what `pure` will be. Only a model that wraps another overrides it."""
        return PureModel(self, self.create_network())

    # What trainers and exports call. `features` and `labels` are a preprocessed batch.

    def compute_gradients(self, features: Batch, labels: Batch) -> Gradients:
        """Returns the training loss of `features` and `labels`, and its gradients."""
        pure = self.pure
        variables = {
            p: compat.tf_variable(v) for p, v in pure.model.named_trainable_variables.items()
        }
        batch, choose = pure.check(features, labels, "train"), pure.model.gradients_fn
        tape = tf.GradientTape(persistent=choose is not None)
        with tape, randomness.fold_scope(randomness.replica_index()):
            forward = pure.apply(*batch, "train")
            loss = pure.total_loss(forward)
        pure.refuse_unknown_variables(tape)
        found = choose_gradients(choose, tape, loss, forward.train_outputs, variables)
        return Gradients(loss, found, pure.moving_average_updates(forward.statistics))

    def compute_metrics(self, features: Batch, labels: Batch) -> dict[str, Any]:
        """Returns `loss` and the results of `model_eval_fn` on `features` and `labels`."""
        pure = self.pure
        features, labels = pure.check(features, labels, "eval")
        tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
        with tape, recorded_means(tape) as means:
            forward = pure.apply(features, labels, "eval")
            own = pure.model.model_eval_fn(
                features,
                labels,
                forward.outputs,
                forward.loss,
                forward.train_outputs,
                "eval",
                None,
                {},
            )
            values = {"loss": pure.total_loss(forward), **(own or {})}
        size = tf.shape(next(x for x in tf.nest.flatten(features) if x is not None))[0]
        return {name: split_by_terms(value, size, tape, means) for name, value in values.items()}

    def compute_summaries(self, features: Batch, labels: Batch) -> dict[str, tf.Tensor]:
        """Runs `add_summaries` on `features` and `labels`, and returns more tensors to log."""
        pure = self.pure
        batch, params = pure.check(features, labels, "train"), {"use_summaries": True}
        forward = pure.apply(*batch, "train", params)
        pure.model.add_summaries(
            *batch, forward.outputs, forward.loss, forward.train_outputs, "train", None, params
        )
        return scalars_of(forward.train_outputs)

    def predict_fn(self, features: Batch) -> Outputs:
        """Returns an export's answer to `features`, before the preprocessor's `postprocess`."""
        pure = self.pure
        features, _ = pure.check(features, None, "infer")
        return pure.export_outputs(features, pure.apply(features, None, "infer").outputs)

    def prefers_xla(self, features: Batch) -> tuple[bool, str]:
        """Returns whether to train on such `features` (tensors or specs) with XLA, and why."""
        if not compilation.has_static_numeric_shapes(features):
            return False, "the inputs have strings or changing shapes"
        if compilation.has_accelerator():
            return True, "there is an accelerator"
        op = self.pure.op_that_avoids_xla()
        return op is None, f"the network has {op} ops" if op else "the network is dense"


def list_models(model: AbstractT2RModel) -> list[AbstractT2RModel]:
    """A model, and those that it wraps."""
    wrapped = [value for value in vars(model).values() if isinstance(value, AbstractT2RModel)]
    return [model, *(found for inner in wrapped for found in list_models(inner))]


def _outer_graph() -> tf.Graph | None:
    """The graph that owns new variables: an Estimator's, or None when running eagerly."""
    with tf.init_scope():
        return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
