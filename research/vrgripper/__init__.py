"""One-shot imitation: MIL, domain-adaptive MIL, task-embedded control and Watch-Try-Learn."""

from tensor2robot.research.demonstrations import make_fixed_length
from tensor2robot.research.vrgripper.belt import BeltPushEnv
from tensor2robot.research.vrgripper.environment import BlockedPushEnv, PushEnv
from tensor2robot.research.vrgripper.episodes import DefaultVRGripperPreprocessor
from tensor2robot.research.vrgripper.experiment import run_daml, run_mil, run_tec
from tensor2robot.research.vrgripper.imitation import (
    VRGripperDomainAdaptiveModel,
    VRGripperEnvRegressionModelMAML,
    VRGripperRegressionModel,
)
from tensor2robot.research.vrgripper.lookalikes import HandPushEnv, LookalikePushEnv
from tensor2robot.research.vrgripper.rules import MatchingRule
from tensor2robot.research.vrgripper.tec import VRGripperEnvTecModel
from tensor2robot.research.vrgripper.wtl import (
    VRGripperEnvSimpleTrialModel,
    VRGripperEnvVisionTrialModel,
)
from tensor2robot.research.vrgripper.wtl_experiment import run_wtl

__all__ = [
    "BeltPushEnv",
    "BlockedPushEnv",
    "DefaultVRGripperPreprocessor",
    "HandPushEnv",
    "LookalikePushEnv",
    "MatchingRule",
    "PushEnv",
    "VRGripperDomainAdaptiveModel",
    "VRGripperEnvRegressionModelMAML",
    "VRGripperEnvSimpleTrialModel",
    "VRGripperEnvTecModel",
    "VRGripperEnvVisionTrialModel",
    "VRGripperRegressionModel",
    "make_fixed_length",
    "run_daml",
    "run_mil",
    "run_tec",
    "run_wtl",
]
