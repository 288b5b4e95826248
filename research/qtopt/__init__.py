"""QT-Opt: Q-learning of grasps from a camera."""

from tensor2robot.research.qtopt.environment import ClutterGraspEnv, GraspEnv
from tensor2robot.research.qtopt.experiment import run_qtopt
from tensor2robot.research.qtopt.model import GraspingCritic, MirroringPreprocessor, QTOptModel
from tensor2robot.research.qtopt.networks import GlimpseNetwork, GraspingNetwork
from tensor2robot.research.qtopt.pcgrad import PCGrad

__all__ = [
    "ClutterGraspEnv",
    "GlimpseNetwork",
    "GraspEnv",
    "GraspingCritic",
    "GraspingNetwork",
    "MirroringPreprocessor",
    "PCGrad",
    "QTOptModel",
    "run_qtopt",
]
