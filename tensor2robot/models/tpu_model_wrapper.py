"""The wrapper that readies any model for a TPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

import gin
import keras
import tensorflow as tf

from tensor2robot.errors import ConfigError
from tensor2robot.models.abstract_model import AbstractT2RModel
from tensor2robot.models.pure_model import PureModel
from tensor2robot.models.results import Batch, Gradients, Outputs
from tensor2robot.preprocessors import AbstractPreprocessor, TPUPreprocessorWrapper
from tensor2robot.specs import TensorSpecStruct


@contextlib.contextmanager
def precision(policy: str | None) -> Iterator[None]:
    """Layers made inside follow a Keras dtype policy. None leaves the present one."""
    previous = keras.mixed_precision.global_policy()
    if policy:
        keras.mixed_precision.set_global_policy(policy)
    try:
        yield
    finally:
        if policy:
            keras.mixed_precision.set_global_policy(previous)


def check_bfloat16(model: AbstractT2RModel, option: str) -> None:
    """Raises unless `option` has made some layer compute in bfloat16."""
    layers = model.named_layers.values()
    if "bfloat16" not in {getattr(layer, "compute_dtype", None) for layer in layers}:
        raise ConfigError(
            f"{option} reached no layer of the model. Pass a model that has not been used yet, "
            "and make its Keras layers in create_network."
        )


@gin.configurable
class TPUT2RModelWrapper(AbstractT2RModel):
    """Has a model's batches reach the device as bfloat16, with no optional tensors.

    The model's own methods still get float32. Its variables keep their paths, so checkpoints move
    freely between the wrapper and the bare model. Exports take and return float32.

    Args:
      t2r_model: Any model, a `TaskModel` included. It also supplies the optimizer and the rest of
        the constructor's settings.
      train_in_bfloat16: Whether its Keras layers compute in bfloat16, on float32 weights.
    """

    def __init__(self, t2r_model: AbstractT2RModel, train_in_bfloat16: bool = False) -> None:
        if not isinstance(t2r_model, AbstractT2RModel) or isinstance(t2r_model, TPUT2RModelWrapper):
            raise ConfigError(
                f"TPUT2RModelWrapper.t2r_model: expected a model not yet wrapped, found "
                f"{t2r_model!r}. In gin, end the reference with (): @Name()"
            )
        super().__init__(
            create_optimizer_fn=t2r_model.create_optimizer_fn,
            use_avg_model_params=t2r_model.use_avg_model_params,
            init_from_checkpoint_fn=t2r_model.init_from_checkpoint_fn,
            episode_window=t2r_model.episode_window,
        )
        del self.description  # The wrapped model holds it.
        self.t2r_model = t2r_model
        self._policy = "mixed_bfloat16" if train_in_bfloat16 else None

    def __getattr__(self, name: str) -> Any:
        """Whatever else the model has, such as `adapt_fn` or `pack_features`."""
        if name == "t2r_model" or name.startswith("_"):
            raise AttributeError(name)
        if name in ("adapt_fn", "act_fn"):
            self.build()  # The bare model would build itself in float32.
        return getattr(self.t2r_model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "description" and "t2r_model" in vars(self):
            setattr(self.t2r_model, name, value)
        else:
            super().__setattr__(name, value)

    # Specs and variables.

    def get_feature_specification(self, mode: str) -> TensorSpecStruct:
        return self.preprocessor.get_out_feature_specification(mode)

    def get_label_specification(self, mode: str) -> TensorSpecStruct:
        return self.preprocessor.get_out_label_specification(mode)

    @property
    def preprocessor(self) -> AbstractPreprocessor:
        return TPUPreprocessorWrapper(self.t2r_model.preprocessor)

    @property
    def serving_preprocessor(self) -> AbstractPreprocessor:
        return self.t2r_model.serving_preprocessor

    def build(self) -> None:
        with precision(self._policy):
            self.t2r_model.build()
        if self._policy:
            check_bfloat16(self.t2r_model, "train_in_bfloat16")

    @property
    def pure(self) -> PureModel:
        self.build()
        return self.t2r_model.pure

    # The model's methods, on batches that `PureModel.check` widens.

    def inference_network_fn(
        self, features: Batch, labels: Batch, mode: str, *args: Any, **kwargs: Any
    ) -> Outputs:
        batch = self.pure.check(features, labels, mode)
        return self._call("inference_network_fn", *batch, mode, *args, **kwargs)

    def model_train_fn(
        self,
        features: Batch,
        labels: Batch,
        inference_outputs: Outputs,
        mode: str,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        batch = self.pure.check(features, labels, mode)
        return self._call("model_train_fn", *batch, inference_outputs, mode, *args, **kwargs)

    def compute_gradients(self, features: Batch, labels: Batch) -> Gradients:
        return self._call("compute_gradients", features, labels)

    def compute_metrics(self, features: Batch, labels: Batch) -> dict[str, Any]:
        return self._call("compute_metrics", features, labels)

    def compute_summaries(self, features: Batch, labels: Batch) -> dict[str, tf.Tensor]:
        return self._call("compute_summaries", features, labels)

    def predict_fn(self, features: Batch) -> Outputs:
        return self.pure.model.predict_fn(features)

    def prefers_xla(self, features: Batch) -> tuple[bool, str]:
        return self._call("prefers_xla", features)

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        with precision(self._policy):
            return getattr(self.pure.model, method)(*args, **kwargs)
