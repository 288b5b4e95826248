"""The folder that LeRobot's `--policy.path` takes: a task, and a `config.json` beside it."""

import os
from typing import Any

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.errors import ConfigError
from tensor2robot.predictors import AbstractPredictor

_TASK, _CONFIG = "task.tflite", "config.json"


def find_task(path: PathLike) -> PathLike:
    """The task in such a folder, or else `path` itself."""
    inside = os.path.join(fs.normalize(path), _TASK)
    return inside if fs.exists(inside) else path


def choose_paths(folder: PathLike) -> tuple[str, str]:
    """Where to write the task and the config."""
    task, config = (os.path.join(fs.normalize(folder), name) for name in (_TASK, _CONFIG))
    if fs.exists(config) and not fs.exists(task):
        raise ConfigError(f"{config} is another policy's. Choose a new folder for --out.")
    return task, config


def write_config(path: str, task: AbstractPredictor) -> None:
    """LeRobot checks a simulator against these features before it loads the policy."""
    fields = {"type": "t2r", "source": _TASK, "device": "cpu", **list_features(task)}
    fs.write_json(path, fields, 1)


def list_features(task: AbstractPredictor) -> dict[str, dict[str, Any]]:
    """The task's `input_features` and `output_features`, as LeRobot spells them."""
    labels = {spec.name or key: spec for key, spec in task.label_specs.items()}
    if "action" not in labels:
        raise ConfigError(f"LeRobot expects a task that predicts 'action', found {list(labels)}")
    inputs = {}
    for key, spec in task.feature_specs.items():
        if camera := task.description.cameras.get(name := spec.name or key):
            inputs[name] = {"type": "VISUAL", "shape": (spec.shape[-1], *camera.size)}
        elif name.startswith("observation."):
            inputs[name] = {"type": "STATE", "shape": spec.shape[-1:]}
    action = {"type": "ACTION", "shape": labels["action"].shape[-1:]}
    return {"input_features": inputs, "output_features": {"action": action}}
