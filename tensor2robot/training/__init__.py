"""Training and evaluation, on the default engine or on Estimator, and their hooks."""

from tensor2robot.training.golden_values import GoldenValuesHookBuilder, add_golden_tensor
from tensor2robot.training.hooks import (
    Hook,
    HookBuilder,
    OperativeGinConfigLoggerHookBuilder,
    VariableLoggerHook,
)
from tensor2robot.training.job import TrainingResult
from tensor2robot.training.run import Run
from tensor2robot.training.train_eval import train_eval_model

__all__ = [
    "GoldenValuesHookBuilder",
    "Hook",
    "HookBuilder",
    "OperativeGinConfigLoggerHookBuilder",
    "Run",
    "TrainingResult",
    "VariableLoggerHook",
    "add_golden_tensor",
    "train_eval_model",
]
