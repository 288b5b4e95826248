"""Scoring a model on recorded tasks that it has not trained on, beside baselines."""

from tensor2robot.meta_learning.evaluation.fine_tuning import FineTuner, FineTuningControl
from tensor2robot.meta_learning.evaluation.recorded_tasks import evaluate_recorded_tasks

__all__ = ["FineTuner", "FineTuningControl", "evaluate_recorded_tasks"]
