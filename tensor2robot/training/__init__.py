"""Training and evaluation, on the default engine or on Estimator, and their hooks."""

from tensor2robot.training.exporters import (
    AsyncExportHookBuilder,
    BestExporter,
    LatestExporter,
    TD3Hooks,
    create_default_exporters,
    create_valid_result_larger,
    create_valid_result_smaller,
)
from tensor2robot.training.hooks import (
    GoldenValuesHookBuilder,
    Hook,
    HookBuilder,
    OperativeGinConfigLoggerHookBuilder,
    VariableLoggerHook,
    add_golden_tensor,
)
from tensor2robot.training.job import TrainingResult
from tensor2robot.training.run import Run
from tensor2robot.training.train_eval import predict_from_model, train_eval_model

__all__ = [
    "AsyncExportHookBuilder",
    "BestExporter",
    "GoldenValuesHookBuilder",
    "Hook",
    "HookBuilder",
    "LatestExporter",
    "OperativeGinConfigLoggerHookBuilder",
    "Run",
    "TD3Hooks",
    "TrainingResult",
    "VariableLoggerHook",
    "add_golden_tensor",
    "create_default_exporters",
    "create_valid_result_larger",
    "create_valid_result_smaller",
    "predict_from_model",
    "train_eval_model",
]
