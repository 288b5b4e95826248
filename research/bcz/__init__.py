"""BC-Z: a policy that follows instructions."""

from tensor2robot.research.bcz.experiment import run_bcz
from tensor2robot.research.bcz.model import BCZModel, ConditionMode

__all__ = ["BCZModel", "ConditionMode", "run_bcz"]
