"""The steps that experiments share."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gin
from matplotlib.figure import Figure

from tensor2robot.errors import ConfigError
from tensor2robot.export import export_model
from tensor2robot.predictors import load_predictor
from tensor2robot.training import train_eval_model

Metrics = dict[str, dict[str, Any]]

_STREAMS = {"train": 0, "validation": 1, "test": 2}


def stream(subset: str) -> int:
    """A number to seed a subset's generated tasks with, so that no two subsets share any."""
    if subset not in _STREAMS:
        raise ConfigError(f"subset: expected one of {list(_STREAMS)}, found {subset!r}")
    return _STREAMS[subset]


@contextlib.contextmanager
def learner_scope(name: str) -> Iterator[None]:
    """Opens the gin scope of a learner, which must have settings: figures will bear its name."""
    try:
        gin.query_parameter(f"{name}/MAMLModel.inner_loop")
    except ValueError:
        raise ConfigError(
            f"The learner {name!r} has no settings. Bind {name}/MAMLModel.inner_loop."
        ) from None
    with gin.config_scope(name):
        yield


def train(model: Any, tasks: Any, folder: Path, seed: int) -> None:
    """Trains, or resumes, in `folder`. The other settings come from gin."""
    train_eval_model(model, input_generator_train=tasks, model_dir=folder / "model", seed=seed)


def exported(model: Any, folder: Path, name: str = "export") -> Any:
    """Exports what `train` left in `folder`, and loads it as a robot would."""
    return load_predictor(export_model(model, folder / "model", folder / name))


def new_figure(width: float, height: float) -> Figure:
    """A figure of that many inches, which needs no display."""
    return Figure((width, height), dpi=110, layout="constrained")
