from .fixed_length import FixedLengthSequentialRegressionPolicy
from .maml_policies import (
    MAMLCEMPolicy,
    MAMLRegressionPolicy,
    ScheduledExplorationMAMLRegressionPolicy,
)
from .meta_policy import MetaLearningPolicy

__all__ = [
    "FixedLengthSequentialRegressionPolicy",
    "MAMLCEMPolicy",
    "MAMLRegressionPolicy",
    "MetaLearningPolicy",
    "ScheduledExplorationMAMLRegressionPolicy",
]
