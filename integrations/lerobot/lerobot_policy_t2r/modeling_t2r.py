"""LeRobot's batches of tensors, through one policy of ours for each environment."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.pretrained import PreTrainedPolicy
from lerobot.utils.constants import ACTION, OBS_STATE

from lerobot_policy_t2r.configuration_t2r import NO_TRAINING, T2RConfig
from tensor2robot import load_predictor
from tensor2robot.errors import ConfigError
from tensor2robot.policies import CorrectablePolicy, RegressionPolicy
from tensor2robot.teaching.lerobot_folder import list_features


class T2RPolicy(PreTrainedPolicy):
    """Has no PyTorch weights. It bounds its actions, and holds its pose when it is unsure.

    Attributes:
      path: The task's file, or None if it is served.
      policies: One for each environment.
    """

    config_class, name = T2RConfig, "t2r"

    def __init__(self, config: T2RConfig, **_: Any) -> None:
        super().__init__(config)
        config.validate_features()
        is_served = config.source.startswith(("ws://", "wss://"))
        self.path = None if is_served else Path(config.pretrained_path or "", config.source)
        self._task = load_predictor(self.path or config.source)
        self.policies: list[RegressionPolicy] = []
        for side, features in list_features(self._task).items():
            typed = {
                k: PolicyFeature(FeatureType(f["type"]), f["shape"]) for k, f in features.items()
            }
            setattr(config, side, typed)
        self._settings: dict[str, Any] = {
            "max_novelty": config.max_novelty,
            "max_doubt": config.max_doubt,
        }
        description = self._task.description
        config.action_feature_names = list(description.columns.get(ACTION, ())) or None
        config.state_feature_names = list(description.columns.get(OBS_STATE, ())) or None
        config.fps = description.fps

    @classmethod
    def from_pretrained(
        cls, pretrained_name_or_path: str | Path, *, config: Any = None, **_: Any
    ) -> "T2RPolicy":
        return cls(config or PreTrainedConfig.from_pretrained(pretrained_name_or_path))

    def take_corrections(self, person: Callable[[Any, bool], Any]) -> CorrectablePolicy:
        """From now on, the one robot does what `person` returns, and its task learns from that."""
        self.policies = [policy := CorrectablePolicy(self._task, person, **self._settings)]
        return policy

    def reset(self) -> None:
        for policy in self.policies:
            policy.reset()

    def drop_queued_actions(self) -> None:
        for policy in self.policies:
            policy.drop_plan()

    def select_action(self, batch: dict[str, Any], **_: Any) -> torch.Tensor:
        features = self.config.input_features
        if missing := sorted(features.keys() - batch.keys()):
            raise ConfigError(
                f"Expected the observations {missing}, found {sorted(batch)}. Use --rename_map."
            )
        arrays = {key: _to_array(batch[key], feature.type) for key, feature in features.items()}
        rows = [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]
        while len(self.policies) < len(rows):
            self.policies.append(RegressionPolicy(self._task, **self._settings))
        pairs = zip(self.policies, rows, strict=False)
        return torch.from_numpy(np.stack([policy.SelectAction(row) for policy, row in pairs]))

    def predict_action_chunk(self, batch: dict[str, Any], **_: Any) -> NoReturn:
        raise ConfigError(
            "A t2r policy checks each step, so use --inference.type=sync. To run the task on "
            "another machine, use `t2r serve` and --policy.source=ws://HOST:8000."
        )

    def forward(self, batch: dict[str, Any]) -> NoReturn:
        raise ConfigError(NO_TRAINING)

    def get_optim_params(self) -> NoReturn:
        raise ConfigError(NO_TRAINING)


def _to_array(values: torch.Tensor, kind: FeatureType) -> np.ndarray:
    """LeRobot's pictures have their channels first, and run from 0 to 1."""
    if kind is FeatureType.VISUAL:
        values = values if values.dtype == torch.uint8 else (255 * values).round().to(torch.uint8)
        values = values.permute(0, 2, 3, 1)
    return values.cpu().numpy()
