"""Policies: from an observation to an action. They need only NumPy and a predictor."""

from typing import TYPE_CHECKING

from tensor2robot._lazy import lazy_exports

if TYPE_CHECKING:
    from tensor2robot.policies.policy import Policy, RandomPolicy
    from tensor2robot.policies.regression import RegressionPolicy

__all__ = [
    "Policy",
    "RandomPolicy",
    "RegressionPolicy",
]

__getattr__, __dir__ = lazy_exports(__name__)
