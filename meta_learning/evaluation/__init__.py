"""Scoring a model on recorded tasks that it has not trained on, beside controls."""

from typing import TYPE_CHECKING

from tensor2robot._lazy import lazy_exports

if TYPE_CHECKING:
    from tensor2robot.meta_learning.evaluation.fine_tuner import FineTuner
    from tensor2robot.meta_learning.evaluation.fine_tuning import FineTuningControl
    from tensor2robot.meta_learning.evaluation.recorded_tasks import evaluate_recorded_tasks

__all__ = ["FineTuner", "FineTuningControl", "evaluate_recorded_tasks"]

__getattr__, __dir__ = lazy_exports(__name__)
