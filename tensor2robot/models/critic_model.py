"""The base of Q-functions."""

import abc
from collections.abc import Callable
from typing import Any

import gin
import tensorflow as tf

from tensor2robot.models.abstract_model import AbstractT2RModel, Outputs, Params
from tensor2robot.models.forward import call_network_fn
from tensor2robot.models.losses import mean_squared_error
from tensor2robot.specs import ExtendedTensorSpec, TensorSpecStruct, copy_tensorspec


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
