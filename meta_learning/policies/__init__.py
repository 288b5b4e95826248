"""Policies that adapt to a task. They need only NumPy and a predictor."""

from typing import TYPE_CHECKING

from tensor2robot._lazy import lazy_exports

if TYPE_CHECKING:
    from tensor2robot.meta_learning.policies.fixed_length import (
        FixedLengthSequentialRegressionPolicy,
    )
    from tensor2robot.meta_learning.policies.maml_policies import (
        MAMLCEMPolicy,
        MAMLRegressionPolicy,
        ScheduledExplorationMAMLRegressionPolicy,
    )
    from tensor2robot.meta_learning.policies.meta_policy import MetaLearningPolicy

__all__ = [
    "FixedLengthSequentialRegressionPolicy",
    "MAMLCEMPolicy",
    "MAMLRegressionPolicy",
    "MetaLearningPolicy",
    "ScheduledExplorationMAMLRegressionPolicy",
]

__getattr__, __dir__ = lazy_exports(__name__)
