"""The TF1 path of `tensor2robot.training`."""

from tensor2robot.training import (
    create_default_exporters,
    create_valid_result_larger,
    create_valid_result_smaller,
    predict_from_model,
    train_eval_model,
)

__all__ = [
    "create_default_exporters",
    "create_valid_result_larger",
    "create_valid_result_smaller",
    "predict_from_model",
    "train_eval_model",
]
