"""A camera policy that corrects its calibration from a few demonstrations."""

from tensor2robot.research.pose_env.environment import PoseToyEnv
from tensor2robot.research.pose_env.experiment import run_pose_env
from tensor2robot.research.pose_env.models import (
    PoseEnvContinuousMCModel,
    PoseEnvRegressionModel,
    PoseEnvRegressionModelMAML,
)

__all__ = [
    "PoseEnvContinuousMCModel",
    "PoseEnvRegressionModel",
    "PoseEnvRegressionModelMAML",
    "PoseToyEnv",
    "run_pose_env",
]
