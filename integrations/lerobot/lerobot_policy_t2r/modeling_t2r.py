"""LeRobot's batches of tensors, through one `RegressionPolicy` for each environment."""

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
from tensor2robot.policies import RegressionPolicy


class T2RPolicy(PreTrainedPolicy):
    """Has no PyTorch weights. It bounds its actions, and holds its pose when it is unsure."""

    config_class, name = T2RConfig, "t2r"

    def __init__(self, config: T2RConfig, **_: Any) -> None:
        super().__init__(config)
        config.validate_features()
        is_served = config.source.startswith(("ws://", "wss://"))
        path = config.source if is_served else Path(config.pretrained_path or "", config.source)
        self._task = load_predictor(path)
        self._policies: list[RegressionPolicy] = []
        description = self._task.description
        labels = {spec.name or key: spec for key, spec in self._task.label_specs.items()}
        if ACTION not in labels:
            raise ConfigError(f"{path}: expected a task that predicts 'action', found {[*labels]}")
        size = labels[ACTION].shape[-1]
        config.output_features = {ACTION: PolicyFeature(FeatureType.ACTION, (size,))}
        config.input_features = {}
        for key, spec in self._task.feature_specs.items():
            if (name := spec.name or key) in description.cameras:
                shape = (spec.shape[-1], *description.cameras[name].size)
                config.input_features[name] = PolicyFeature(FeatureType.VISUAL, shape)
            elif name.startswith("observation."):
                config.input_features[name] = PolicyFeature(FeatureType.STATE, spec.shape[-1:])
        config.action_feature_names = list(description.columns.get(ACTION, ())) or None
        config.state_feature_names = list(description.columns.get(OBS_STATE, ())) or None
        config.fps = description.fps

    @classmethod
    def from_pretrained(
        cls, pretrained_name_or_path: str | Path, *, config: Any = None, **_: Any
    ) -> "T2RPolicy":
        return cls(config or PreTrainedConfig.from_pretrained(pretrained_name_or_path))

    def reset(self) -> None:
        for policy in self._policies:
            policy.reset()

    def drop_queued_actions(self) -> None:
        for policy in self._policies:
            policy.drop_plan()

    def select_action(self, batch: dict[str, Any], **_: Any) -> torch.Tensor:
        features = self.config.input_features
        if missing := sorted(features.keys() - batch.keys()):
            raise ConfigError(
                f"Expected the observations {missing}, found {sorted(batch)}. Use --rename_map."
            )
        arrays = {key: _to_array(batch[key], feature.type) for key, feature in features.items()}
        rows = [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]
        while len(self._policies) < len(rows):
            self._policies.append(RegressionPolicy(self._task, max_novelty=self.config.max_novelty))
        pairs = zip(self._policies, rows, strict=False)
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
