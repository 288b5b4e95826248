from .cem import CEMPolicy, LSTMCEMPolicy
from .corrections import CorrectablePolicy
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
    "CorrectablePolicy",
    "LSTMCEMPolicy",
    "OUExploreRegressionPolicy",
    "PerEpisodeSwitchPolicy",
    "Policy",
    "RandomPolicy",
    "RegressionPolicy",
    "ScheduledExplorationRegressionPolicy",
    "Transition",
]
