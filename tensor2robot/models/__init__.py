"""The model contract; bases for regression, classification and critics; losses and optimizers."""

from tensor2robot.models.abstract_model import AbstractT2RModel
from tensor2robot.models.action_parts import ActionParts
from tensor2robot.models.adaptive_model import AdaptiveT2RModel
from tensor2robot.models.base_models import ClassificationModel, CriticModel, RegressionModel
from tensor2robot.models.general_regression_model import GeneralRegressionModel
from tensor2robot.models.losses import log_loss, mean_squared_error, weighted_mean
from tensor2robot.models.optimizers import (
    create_adam_optimizer,
    create_constant_learning_rate,
    create_exp_decaying_learning_rate,
    create_gradient_descent_optimizer,
    create_momentum_optimizer,
    create_moving_average_optimizer,
    default_create_optimizer_fn,
    exponential_decay,
    piecewise_linear,
)
from tensor2robot.models.pure_model import PureModel
from tensor2robot.models.results import Batch, Gradients, Mean, Outputs, TaskState, Weights
from tensor2robot.models.tpu_model_wrapper import TPUT2RModelWrapper

__all__ = [
    "AbstractT2RModel",
    "ActionParts",
    "AdaptiveT2RModel",
    "Batch",
    "ClassificationModel",
    "CriticModel",
    "GeneralRegressionModel",
    "Gradients",
    "Mean",
    "Outputs",
    "PureModel",
    "RegressionModel",
    "TPUT2RModelWrapper",
    "TaskState",
    "Weights",
    "create_adam_optimizer",
    "create_constant_learning_rate",
    "create_exp_decaying_learning_rate",
    "create_gradient_descent_optimizer",
    "create_momentum_optimizer",
    "create_moving_average_optimizer",
    "default_create_optimizer_fn",
    "exponential_decay",
    "log_loss",
    "mean_squared_error",
    "piecewise_linear",
    "weighted_mean",
]
