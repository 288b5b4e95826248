"""One-shot imitation: MIL, domain-adaptive MIL, task-embedded control and Watch-Try-Learn."""

from tensor2robot.meta_learning.experiments.imitation import make_fixed_length
from tensor2robot.research.vrgripper.embedding import (
    VRGripperEnvSimpleTrialModel,
    VRGripperEnvTecModel,
    VRGripperEnvVisionTrialModel,
)
from tensor2robot.research.vrgripper.environment import (
    BlockedPushEnv,
    PushEnv,
)
from tensor2robot.research.vrgripper.experiment import (
    MatchingRule,
    run_daml,
    run_mil,
    run_tec,
    run_wtl,
)
from tensor2robot.research.vrgripper.models import (
    VRGripperDomainAdaptiveModel,
    VRGripperEnvRegressionModelMAML,
    VRGripperRegressionModel,
)

__all__ = [
    "BlockedPushEnv",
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
