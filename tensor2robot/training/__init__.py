"""Training and evaluation, on the default engine or on Estimator, and their hooks."""

from tensor2robot.training.export_hooks import AsyncExportHookBuilder, TD3Hooks
from tensor2robot.training.exporters import (
    BestExporter,
    LatestExporter,
    create_default_exporters,
    create_valid_result_larger,
    create_valid_result_smaller,
)
from tensor2robot.training.golden_values import GoldenValuesHookBuilder, add_golden_tensor
from tensor2robot.training.hooks import (
    Hook,
    HookBuilder,
    OperativeGinConfigLoggerHookBuilder,
    VariableLoggerHook,
)
from tensor2robot.training.job import TrainingResult
from tensor2robot.training.predict import predict_from_model
from tensor2robot.training.run import Run
from tensor2robot.training.train_eval import train_eval_model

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
