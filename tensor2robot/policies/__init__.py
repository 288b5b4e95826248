"""Policies: from an observation to an action. They need only NumPy and a predictor."""

from typing import TYPE_CHECKING

from tensor2robot._lazy import lazy_exports

if TYPE_CHECKING:
    from tensor2robot.policies.cem import CEMPolicy, LSTMCEMPolicy
    from tensor2robot.policies.exploration import (
        OUExploreRegressionPolicy,
        PerEpisodeSwitchPolicy,
        ScheduledExplorationRegressionPolicy,
    )
    from tensor2robot.policies.policy import Policy, RandomPolicy
    from tensor2robot.policies.regression import RegressionPolicy
    from tensor2robot.policies.transitions import Transition

__all__ = [
    "CEMPolicy",
    "LSTMCEMPolicy",
    "OUExploreRegressionPolicy",
    "PerEpisodeSwitchPolicy",
    "Policy",
    "RandomPolicy",
    "RegressionPolicy",
    "ScheduledExplorationRegressionPolicy",
    "Transition",
]

__getattr__, __dir__ = lazy_exports(__name__)
