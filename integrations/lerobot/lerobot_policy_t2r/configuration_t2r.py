"""The `config.json` of a task's folder, and the name of the strategy."""

import dataclasses
from typing import ClassVar, NoReturn

from lerobot.configs.policies import PreTrainedConfig
from lerobot.rollout.configs import RolloutStrategyConfig

from tensor2robot.errors import ConfigError

NO_TRAINING = "A t2r policy is not trained by LeRobot. Make one with `t2r teach`."


@PreTrainedConfig.register_subclass("t2r")
@dataclasses.dataclass
class T2RConfig(PreTrainedConfig):
    """Loading the policy fills in the features, the joints and the rate from the task itself.

    Args:
      source: The task's file in this folder, or the address of `t2r serve`.
      max_novelty: The policy holds its pose above this. None: the task's own limit.
      max_doubt: And above this.
    """

    source: str = "task.tflite"
    max_novelty: float | None = None
    max_doubt: float | None = None
    format_version: int = 1
    action_feature_names: list[str] | None = None
    state_feature_names: list[str] | None = None
    fps: float | None = None

    observation_delta_indices = action_delta_indices = reward_delta_indices = None

    def validate_features(self) -> None:
        if self.format_version > 1:
            raise ConfigError(
                f"{self.pretrained_path}: expected format version 1, found {self.format_version}. "
                "Update lerobot_policy_t2r."
            )

    def get_optimizer_preset(self) -> NoReturn:
        raise ConfigError(NO_TRAINING)

    def get_scheduler_preset(self) -> None:
        return None


@RolloutStrategyConfig.register_subclass("t2r")
@dataclasses.dataclass
class HandoverConfig(RolloutStrategyConfig):
    """Hands over when the policy is unsure, adds the correction to its task, and hands back."""

    requires_teleop: ClassVar[bool] = True
