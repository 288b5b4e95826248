"""The model contract, and bases for regression, classification and critics."""

from tensor2robot.models.abstract_model import AbstractT2RModel, Gradients, Mean
from tensor2robot.models.adaptive_model import AdaptiveT2RModel
from tensor2robot.models.classification_model import ClassificationModel
from tensor2robot.models.critic_model import CriticModel
from tensor2robot.models.general_regression_model import GeneralRegressionModel
from tensor2robot.models.losses import log_loss, mean_squared_error, weighted_mean
from tensor2robot.models.optimizers import default_create_optimizer_fn
from tensor2robot.models.regression_model import RegressionModel

__all__ = [
    "AbstractT2RModel",
    "AdaptiveT2RModel",
    "ClassificationModel",
    "CriticModel",
    "GeneralRegressionModel",
    "Gradients",
    "Mean",
    "RegressionModel",
    "default_create_optimizer_fn",
    "log_loss",
    "mean_squared_error",
    "weighted_mean",
]
