"""BC-Z: a policy that follows instructions."""

from tensor2robot.research.bcz.environment import InstructionEnv
from tensor2robot.research.bcz.experiment import run_bcz
from tensor2robot.research.bcz.model import BCZModel, ConditionMode
from tensor2robot.research.bcz.network import FilmResNetTorso, MultiHeadMLP
from tensor2robot.research.bcz.preprocessor import BCZPreprocessor

__all__ = [
    "BCZModel",
    "BCZPreprocessor",
    "ConditionMode",
    "FilmResNetTorso",
    "InstructionEnv",
    "MultiHeadMLP",
    "run_bcz",
]
