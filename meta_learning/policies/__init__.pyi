from .fixed_length import FixedLengthSequentialRegressionPolicy
from .meta_policy import (
    MAMLCEMPolicy,
    MAMLRegressionPolicy,
    MetaLearningPolicy,
    ScheduledExplorationMAMLRegressionPolicy,
)

__all__ = [
    "FixedLengthSequentialRegressionPolicy",
    "MAMLCEMPolicy",
    "MAMLRegressionPolicy",
    "MetaLearningPolicy",
    "ScheduledExplorationMAMLRegressionPolicy",
]
