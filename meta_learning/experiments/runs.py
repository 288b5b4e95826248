"""The steps that experiments share: seeds, collecting, training and exporting."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gin
import numpy as np
import tqdm
from matplotlib.figure import Figure

from tensor2robot.data import RecordWriter
from tensor2robot.errors import ConfigError, check_choice
from tensor2robot.export import export_model
from tensor2robot.predictors import load_predictor
from tensor2robot.rollouts import summarize
from tensor2robot.training import train_eval_model

Metrics = dict[str, dict[str, Any]]

_STREAMS = {"train": 0, "validation": 1, "test": 2}
_SHARD_SIZE = 200


def get_stream(subset: str) -> int:
    """A number to seed a subset's generated tasks with, so that no two subsets share any."""
    return _STREAMS[check_choice("subset", subset, _STREAMS)]


def derive_seed(seed: int, subset: str, *positions: int) -> int:
    """The seed of one task or episode of a run."""
    key = [seed, get_stream(subset), *positions]
    return int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0])


def progress(count: int, title: str) -> Iterable[int]:
    """Counts from 0, with a bar if there is a terminal."""
    return tqdm.trange(count, desc=title, disable=None)


def get_record_specs(preprocessor: Any) -> dict[str, Any]:
    """The features and labels of a training record, as one dict."""
    features = preprocessor.get_in_feature_specification("train")
    return {**features, **preprocessor.get_in_label_specification("train")}


def collect(
    folder: Path, specs: Any, count: int, make: Callable[[int], Iterable[Any]], name: str = "part"
) -> Path:
    """Writes the records of `make(0)` to `make(count − 1)` in shards, skipping those that exist."""
    for shard in progress(math.ceil(count / _SHARD_SIZE), f"Collecting {folder.name}"):
        if not (path := folder / f"{name}-{shard:05}.tfrecord").exists():
            with RecordWriter(path, specs) as writer:
                for number in range(count)[shard * _SHARD_SIZE :][:_SHARD_SIZE]:
                    for record in make(number):
                        writer.write(record)
    return folder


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


def train(model: Any, tasks: Any, folder: Path, seed: int, **settings: Any) -> None:
    """Trains, or resumes, in `folder`. The other settings come from gin."""
    train_eval_model(model, tasks, model_dir=folder / "model", seed=seed, **settings)


def export(model: Any, folder: Path, name: str = "export") -> Any:
    """Exports what `train` left in `folder`, and loads it as a robot would."""
    return load_predictor(export_model(model, folder / "model", folder / name))


def learn(model: Any, data: Any, folder: Path, seed: int, **settings: Any) -> Any:
    """Trains, exports, and returns the export's predictor."""
    train(model, data, folder, seed, **settings)
    return export(model, folder)


def summarize_results(results: Mapping[str, Iterable[Any]]) -> Metrics:
    """Each metric's mean and interval, from its value in each trial."""
    return {metric: summarize(values) for metric, values in results.items()}


def create_figure(width: float, height: float) -> Figure:
    """A figure of that many inches, which needs no display."""
    return Figure((width, height), dpi=110, layout="constrained")
