"""The Estimator engine, and the parts for your own Estimator code. They need TensorFlow 2.15.

Importing this package gives gin the names `tf.estimator.RunConfig`, `tf.estimator.tpu.RunConfig`
and `tf.estimator.tpu.TPUConfig`.
"""

from tensor2robot.training.estimator.estimators import (
    create_estimator,
    create_input_fn,
    create_tpu_estimator,
)
from tensor2robot.training.estimator.exporting import (
    create_serving_input_receiver_numpy_fn,
    create_serving_input_receiver_tf_example_fn,
    export_saved_model,
)
from tensor2robot.training.estimator.model_fn import create_model_fn

__all__ = [
    "create_estimator",
    "create_input_fn",
    "create_model_fn",
    "create_serving_input_receiver_numpy_fn",
    "create_serving_input_receiver_tf_example_fn",
    "create_tpu_estimator",
    "export_saved_model",
]
