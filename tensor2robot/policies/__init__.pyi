from .cem import CEMPolicy, LSTMCEMPolicy
from .exploration import (
    OUExploreRegressionPolicy,
    PerEpisodeSwitchPolicy,
    ScheduledExplorationRegressionPolicy,
)
from .policy import Policy, RandomPolicy
from .regression import RegressionPolicy
from .transitions import Transition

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
