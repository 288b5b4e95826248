"""LeRobot's steps around the policy, and the check that the robot is the task's."""

import inspect
from typing import Any

from lerobot.processor import AddBatchDimensionProcessorStep, RenameObservationsProcessorStep
from lerobot.processor.factory import make_policy_processor_pipelines
from lerobot.utils.constants import OBS_STATE

from lerobot_policy_t2r.configuration_t2r import T2RConfig
from tensor2robot.errors import ConfigError
from tensor2robot.specs import Description


def make_t2r_pre_post_processors_from_pretrained(
    config: T2RConfig, preprocessor_overrides: dict[str, Any] | None = None, **_: Any
) -> Any:
    """A task normalises and resizes for itself, so these only rename and add a batch axis."""
    # LeRobot tells a policy neither the robot's joints nor the rate. Its rollout has both when it
    # calls this, and connects to the robot afterwards.
    for caller in inspect.stack(0):
        if caller.function == "build_rollout_context":
            found = caller.frame.f_locals
            check_robot(
                config, found["dataset_features"], found["cfg"].fps, found["cfg"].rename_map
            )
    renaming = (preprocessor_overrides or {}).get("rename_observations_processor", {})
    steps = [RenameObservationsProcessorStep(**renaming), AddBatchDimensionProcessorStep()]
    return make_policy_processor_pipelines(steps, [])


def check_robot(
    config: T2RConfig, features: dict[str, Any], fps: float, rename_map: dict[str, str]
) -> None:
    """Raises unless the robot has the task's rate, cameras, and joints in the task's order."""
    Description(fps=fps).column_orders(Description(fps=config.fps), "--fps")
    features = {rename_map.get(key, key): feature for key, feature in features.items()}
    if missing := sorted(config.input_features.keys() - features.keys()):
        raise ConfigError(
            f"The task needs {missing}, and the robot gives {sorted(features)}. Name its cameras "
            "as when you recorded, or use --rename_map."
        )
    joints = {"action": config.action_feature_names, OBS_STATE: config.state_feature_names}
    for key, wanted in joints.items():
        names = list(features.get(key, {}).get("names") or ())
        if wanted and names != wanted:
            raise ConfigError(
                f"Expected the robot's {key} to be {wanted}, found {names}. Use the kind of robot "
                "that recorded the demonstrations."
            )
