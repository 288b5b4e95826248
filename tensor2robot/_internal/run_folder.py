"""The text files of a training folder, which can be read without TensorFlow.

| File                           | Holds                                                     |
|--------------------------------|-----------------------------------------------------------|
| `training.json`                | The settings that last trained it, and whether it ended.  |
| `operative_config-<step>.gin`  | The gin values of the call that started at that step.     |
| `eval[_<name>]/metrics-<step>.json` | An evaluation. JSON has no NaN, so that is null.     |
"""

import math
import os
import re
from collections.abc import Mapping
from typing import Any

from tensor2robot._internal import fs
from tensor2robot.errors import CheckpointError

DEFAULT_EVAL_NAME = "eval"

_FORMAT_VERSION = 1
_RECORD = "training.json"
_CONFIG = r"operative_config-(\d+)\.gin"


def is_training_folder(folder: str) -> bool:
    """Whether a trainer has written there."""
    pattern = rf"{_CONFIG}|model\.ckpt-\d+\.index"
    return any(re.fullmatch(pattern, name) for name in fs.list_dir(folder))


def _steps(folder: str, pattern: str) -> list[int]:
    matches = (re.fullmatch(pattern, name) for name in fs.list_dir(folder))
    return sorted(int(match[1]) for match in matches if match)


def read_record(folder: str) -> dict[str, Any]:
    """What `write_record` was given. A folder with no record gives {}."""
    return _read(os.path.join(folder, _RECORD))


def _read(path: str) -> dict[str, Any]:
    if not fs.exists(path):
        return {}
    try:
        return dict(fs.read_json(path, CheckpointError, _FORMAT_VERSION))
    except CheckpointError as error:
        raise CheckpointError(
            f"{error}\nNo checkpoint needs that file, so you may delete it."
        ) from error


def write_record(folder: str, record: Mapping[str, Any]) -> None:
    """Saves `settings`, `max_train_steps` and `finished_at`, which is a step or None."""
    fs.write_json(os.path.join(folder, _RECORD), record, _FORMAT_VERSION)


def config_path(folder: str, first_step: int) -> str:
    """Where the call that starts at a step saves its gin config."""
    return os.path.join(folder, f"operative_config-{first_step}.gin")


def is_operative_config(path: str) -> bool:
    """Whether a file has the name that `config_path` gives."""
    return bool(re.fullmatch(_CONFIG, os.path.basename(path)))


def find_config(folder: str, step: int) -> str | None:
    """The gin config of the call that trained up to `step`, if it is there."""
    starts = [s for s in _steps(folder, _CONFIG) if s < max(step, 1)]
    return config_path(folder, starts[-1]) if starts else None


def eval_dir(folder: str, name: str) -> str:
    """An evaluation set's folder."""
    return os.path.join(folder, name if name == DEFAULT_EVAL_NAME else f"eval_{name}")


def evaluated_steps(folder: str) -> dict[str, list[int]]:
    """The steps that have metrics, for each evaluation set that has any."""
    names = [n.removeprefix("eval_") for n in fs.list_dir(folder) if n.startswith("eval")]
    steps = {name: _steps(eval_dir(folder, name), r"metrics-(\d+)\.json") for name in names}
    return {name: found for name, found in steps.items() if found}


def read_metrics(folder: str, name: str, step: int) -> dict[str, float] | None:
    """A set's metrics at a step, if they were saved."""
    values = _read(os.path.join(eval_dir(folder, name), f"metrics-{step}.json")).get("metrics")
    if values is None:
        return None
    return {key: math.nan if value is None else value for key, value in values.items()}


def write_metrics(
    folder: str, name: str, step: int, values: Mapping[str, float], stem: str = "metrics"
) -> str:
    """Saves a set's metrics at a step, and returns the file."""
    path = os.path.join(eval_dir(folder, name), f"{stem}-{step}.json")
    finite = {key: value if math.isfinite(value) else None for key, value in values.items()}
    fs.write_json(path, {"step": step, "metrics": finite}, _FORMAT_VERSION)
    return path


def same_metrics(first: Mapping[str, float], second: Mapping[str, float]) -> bool:
    """Whether `second` has all of `first`, within what another machine's rounding would change."""
    return all(
        key in second
        and (
            math.isclose(value, second[key], rel_tol=1e-4, abs_tol=1e-9)
            or not (math.isfinite(value) or math.isfinite(second[key]))
        )
        for key, value in first.items()
    )


def describe_metrics(values: Mapping[str, float]) -> str:
    """One set's metrics on a line."""
    return ", ".join(f"{key} {value:.5g}" for key, value in values.items())
