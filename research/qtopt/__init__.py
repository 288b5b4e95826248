"""QT-Opt: Q-learning of grasps from a camera."""

from tensor2robot.research.qtopt.bellman import QTOptModel
from tensor2robot.research.qtopt.clutter import ClutterGraspEnv
from tensor2robot.research.qtopt.critic import (
    Grasping44E2EOpenCloseTerminateGripperStatusHeightToBottom,
    GraspingCritic,
)
from tensor2robot.research.qtopt.environment import GraspEnv
from tensor2robot.research.qtopt.experiment import run_qtopt
from tensor2robot.research.qtopt.glimpse import GlimpseNetwork
from tensor2robot.research.qtopt.mirror import MirroringPreprocessor
from tensor2robot.research.qtopt.network import GraspingNetwork
from tensor2robot.research.qtopt.pcgrad import PCGrad
from tensor2robot.research.qtopt.search import cross_entropy_search

__all__ = [
    "ClutterGraspEnv",
    "GlimpseNetwork",
    "GraspEnv",
    "Grasping44E2EOpenCloseTerminateGripperStatusHeightToBottom",
    "GraspingCritic",
    "GraspingNetwork",
    "MirroringPreprocessor",
    "PCGrad",
    "QTOptModel",
    "cross_entropy_search",
    "run_qtopt",
]
