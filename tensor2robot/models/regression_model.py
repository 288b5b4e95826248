"""The base of policies that regress an action from a state."""

from typing import Any

import gin
import tensorflow as tf

from tensor2robot.models.abstract_model import AbstractT2RModel, Outputs, Params
from tensor2robot.models.forward import call_network_fn
from tensor2robot.models.losses import mean_squared_error
from tensor2robot.specs import TensorSpecStruct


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
