"""Bases for regression, for classification and for Q-functions."""

import abc
from collections.abc import Callable
from typing import Any

import gin
import tensorflow as tf

from tensor2robot.errors import ConfigError
from tensor2robot.models.abstract_model import AbstractT2RModel, Outputs, Params
from tensor2robot.models.forward import call_network_fn
from tensor2robot.models.losses import log_loss, mean_squared_error
from tensor2robot.models.results import Mean
from tensor2robot.specs import ExtendedTensorSpec, TensorSpecStruct, copy_tensorspec


@gin.configurable
class RegressionModel(AbstractT2RModel):
    """Predicts `inference_output`, and by default fits it to the label `target` by squared error.

    A subclass writes the two spec methods and `create_network`, and `a_func` unless the network
    takes the feature `state`. To predict several labels, also write `loss_fn`, and export an output
    under each label's key from `create_export_outputs_fn`.

    Args:
      action_size: The action's length, for the subclass's own use.
      **kwargs: For `AbstractT2RModel`.
    """

    def __init__(self, action_size: int = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._action_size = action_size

    @property
    def action_size(self) -> int:
        return self._action_size

    def pack_state_to_feature_spec(self, state_params: Any) -> TensorSpecStruct:
        """Returns the features that hold the state `state_params`."""
        return TensorSpecStruct(state=state_params)

    def a_func(self, features: Any, mode: str, params: Params = None) -> Outputs:
        """Runs the network, and returns a dict with `inference_output`.

        An override may also declare `config`, and TF1's `scope` and `reuse`.
        """
        return {"inference_output": self.network(features.state, training=mode == "train")}

    def loss_fn(
        self, labels: Any, inference_outputs: Outputs, mode: str, params: Params = None
    ) -> Any:
        """Returns the mean loss of `a_func`'s outputs, or (loss, train_outputs)."""
        return mean_squared_error(labels.target, inference_outputs["inference_output"])

    def inference_network_fn(
        self, features: Any, labels: Any, mode: str, config: Any = None, params: Params = None
    ) -> Outputs:
        return call_network_fn(self.a_func, "inference_output", features, mode, config, params)

    def model_train_fn(
        self,
        features: Any,
        labels: Any,
        inference_outputs: Outputs,
        mode: str,
        config: Any = None,
        params: Params = None,
    ) -> tf.Tensor:
        return self.loss_fn(labels, inference_outputs, mode, params)

    def create_export_outputs_fn(
        self, features: Any, inference_outputs: Outputs, *args: Any, **kwargs: Any
    ) -> Outputs:
        return {"inference_output": inference_outputs["inference_output"]}


@gin.configurable
class ClassificationModel(AbstractT2RModel):
    """Predicts probabilities `a_predicted` for the label `classes`, exported as `prediction`.

    A subclass writes `create_network`, and sets `state_specification` and `label_specification` or
    writes the two spec methods.

    Args:
      loss_function: Called with `labels=` and `predictions=`.
      **kwargs: For `AbstractT2RModel`.
    """

    state_specification: Any = None
    label_specification: Any = None

    def __init__(self, loss_function: Callable[..., tf.Tensor] = log_loss, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._loss_function = loss_function

    def get_feature_specification(self, mode: str) -> TensorSpecStruct:
        return self.pack_state_to_feature_spec(self._required("state_specification"))

    def get_label_specification(self, mode: str) -> Any:
        specs = self._required("label_specification")
        return TensorSpecStruct(classes=specs) if isinstance(specs, tf.TensorSpec) else specs

    def _required(self, attribute: str) -> Any:
        if getattr(self, attribute) is None:
            raise ConfigError(f"{type(self).__name__} has no {attribute}; set it in __init__")
        return getattr(self, attribute)

    def pack_state_to_feature_spec(self, state_params: Any) -> TensorSpecStruct:
        """Returns the features that hold `state_params`, a state's specs or tensors."""
        return TensorSpecStruct(state=state_params)

    def a_func(self, features: Any, mode: str, params: Params = None) -> Outputs:
        """Runs the network, and returns a dict with the probabilities `a_predicted`."""
        return {"a_predicted": self.network(features.state, training=mode == "train")}

    def loss_fn(self, labels: Any, inference_outputs: Outputs) -> tf.Tensor:
        """Returns the loss of `inference_outputs` against `labels`."""
        return self._loss_function(
            labels=labels.classes, predictions=inference_outputs["a_predicted"]
        )

    def inference_network_fn(
        self, features: Any, labels: Any, mode: str, config: Any = None, params: Params = None
    ) -> Outputs:
        return call_network_fn(self.a_func, "a_predicted", features, mode, config, params)

    def model_train_fn(
        self, features: Any, labels: Any, inference_outputs: Outputs, *args: Any, **kwargs: Any
    ) -> tf.Tensor:
        return self.loss_fn(labels, inference_outputs)

    def model_eval_fn(
        self, features: Any, labels: Any, inference_outputs: Outputs, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        def count(mask: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(tf.cast(mask, tf.float32))

        probabilities = inference_outputs["a_predicted"]
        predicted, actual = probabilities > 0.5, tf.cast(labels.classes, tf.float32) > 0.5
        return {
            "eval_mse": mean_squared_error(labels.classes, probabilities),
            "eval_accuracy": tf.reduce_mean(tf.cast(tf.equal(predicted, actual), tf.float32)),
            "eval_precision": Mean(count(predicted & actual), count(predicted)),
            "eval_recall": Mean(count(predicted & actual), count(actual)),
        }

    def create_export_outputs_fn(
        self, features: Any, inference_outputs: Outputs, *args: Any, **kwargs: Any
    ) -> Outputs:
        return {"prediction": inference_outputs["a_predicted"]}


@gin.configurable
class CriticModel(AbstractT2RModel):
    """Predicts `q_predicted` from a state and an action, and fits it to the label `reward`.

    Args:
      loss_function: Called with `labels=` and `predictions=`.
      action_batch_size: If set, a prediction scores this many actions for each state: actions are
        [B, action_batch_size, ...] in mode "infer", and `q_func` encodes the state once.
      **kwargs: For `AbstractT2RModel`.
    """

    adjustable_settings = ("action_batch_size",)

    def __init__(
        self,
        loss_function: Callable[..., tf.Tensor] = mean_squared_error,
        action_batch_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._loss_function = loss_function
        self.action_batch_size = action_batch_size

    @abc.abstractmethod
    def get_state_specification(self) -> Any:
        """Returns the specs that become `features.state`."""

    @abc.abstractmethod
    def get_action_specification(self) -> Any:
        """Returns the specs that become `features.action`."""

    @abc.abstractmethod
    def q_func(self, features: Any, mode: str, params: Params = None) -> Outputs:
        """Scores `features.action` in `features.state`, and returns a dict with `q_predicted`."""

    def get_feature_specification(self, mode: str) -> TensorSpecStruct:
        action = self.get_action_specification()
        if mode == "infer":
            action = copy_tensorspec(action, batch_size=self.action_batch_size)
        return self.pack_state_action_to_feature_spec(self.get_state_specification(), action)

    def get_label_specification(self, mode: str) -> TensorSpecStruct:
        return TensorSpecStruct(reward=ExtendedTensorSpec((1,), tf.float32, name="reward"))

    def pack_state_action_to_feature_spec(
        self, state_params: Any, action_params: Any
    ) -> TensorSpecStruct:
        """Returns the features that hold `state_params` and `action_params`, specs or tensors."""
        return TensorSpecStruct(state=state_params, action=action_params)

    def loss_fn(self, features: Any, labels: Any, inference_outputs: Outputs) -> tf.Tensor:
        """Returns the loss of `inference_outputs` for a batch of `features` and `labels`."""
        return self._loss_function(
            labels=labels.reward, predictions=inference_outputs["q_predicted"]
        )

    def inference_network_fn(
        self, features: Any, labels: Any, mode: str, config: Any = None, params: Params = None
    ) -> Outputs:
        return call_network_fn(self.q_func, "q_predicted", features, mode, config, params)

    def model_train_fn(
        self, features: Any, labels: Any, inference_outputs: Outputs, *args: Any, **kwargs: Any
    ) -> tf.Tensor:
        return self.loss_fn(features, labels, inference_outputs)
