from .fine_tuner import FineTuner
from .fine_tuning import FineTuningControl
from .recorded_tasks import evaluate_recorded_tasks

__all__ = ["FineTuner", "FineTuningControl", "evaluate_recorded_tasks"]
