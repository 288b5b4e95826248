"""`teach`: the whole way from demonstrations to a saved task."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.errors import ConfigError, check_choice
from tensor2robot.export import formats
from tensor2robot.export.demonstrations import Demonstration
from tensor2robot.export.reading import check_nothing_is_lost
from tensor2robot.predictors import AbstractPredictor, load_predictor
from tensor2robot.predictors.demonstrations import Episodes, read_one_task
from tensor2robot.specs.description import Description
from tensor2robot.teaching import lerobot_folder
from tensor2robot.teaching.streams import (
    SIDE,
    Streams,
    find_picture_size,
    open_demonstrations,
    read_demonstrations,
)

_CONTROLS = {"absolute": "target", "relative": "change", None: None}


def teach(
    demonstrations: Episodes,
    out: PathLike | None = None,
    *,
    task: str | None = None,
    cameras: Sequence[str] | None = None,
    state: Sequence[str] | None = None,
    action: Sequence[str] | None = None,
    actions: str | None = None,
    description: Description | Mapping[str, Any] | None = None,
    base: PathLike | None = None,
    add_to: PathLike | None = None,
    lerobot: bool = False,
    overwrite: bool = False,
    seed: int = 0,
    verbose: bool = True,
) -> AbstractPredictor:
    """Returns a task that does what a few demonstrations did. Give it to a `RegressionPolicy`.

    >>> import numpy as np
    >>> ways = [goal * 0.8 ** np.arange(20)[:, None] for goal in np.eye(2)]
    >>> task = teach([{"to_goal": way, "action": way / 5} for way in ways], verbose=False)
    >>> round(task.predict({"to_goal": [0.5, 0]})["action"][0, 0].item(), 1)
    0.1

    Args:
      demonstrations: The path of recorded episodes or of any data set that `t2r import` reads, or
        one dict of [steps, ...] arrays for each episode.
      out: Where to save the task, with its demonstrations: a `.tflite` or `.onnx` file, or a folder
        for a SavedModel. A picture of what it looks at is written beside it.
      task: Which task's episodes to use, if they name several.
      cameras: The streams to look at. None: every 8-bit picture.
      state: The other streams to read. None: every observed vector.
      action: The streams to predict. None: `action`, or all that are under it.
      actions: "absolute" for targets or "relative" for changes, where the data does not say.
      description: What the streams mean, in place of what the data says.
      base: An export that adapts. The task is that model's, and nothing is fitted here.
      add_to: A saved task, which gains these demonstrations. It is also the default `out`.
      lerobot: Whether `out` is a folder for `lerobot-rollout --policy.path`.
      overwrite: Whether to discard demonstrations that the file at `out` has.
      seed: For the palettes of colours, and the relit copies.
      verbose: Whether to print what was found, and how well each demonstration is predicted.
    """
    say: Callable[[str], None] = print if verbose else lambda _: None
    chosen = {"cameras": cameras, "state": state, "action": action}
    chosen = {kind: [keys] if isinstance(keys, str) else keys for kind, keys in chosen.items()}
    check_choice("actions", actions, _CONTROLS)
    add_to, picture, config = add_to and lerobot_folder.find_task(add_to), None, None
    if lerobot and out is not None:
        out, config = lerobot_folder.choose_paths(out)
    if base or add_to:
        if any(value is not None for value in (*chosen.values(), actions, description)):
            raise ConfigError("With --base or --add_to, that model has chosen the streams already")
        taught, out = _adapt(demonstrations, task, base, add_to), out or add_to
        say(f"The task has {len(taught.demonstrations)} demonstrations.")
    else:
        with open_demonstrations(demonstrations, (SIDE, SIDE)) as episodes:
            found, streams = read_demonstrations(episodes, task, chosen)
        if out is not None and not overwrite:
            check_nothing_is_lost(out, {demonstration.digest for demonstration in found})
        found = [_add_meaning(own, description) for own in found]
        taught, picture = _fit(found, streams, _CONTROLS[actions], seed, out, verbose)
    if out is not None:
        say(f"Saved {taught.save(out, keep_demonstrations=True, overwrite=overwrite)}")
        if config:
            lerobot_folder.write_config(config, taught)
        if picture:
            fs.write_bytes(path := f"{fs.normalize(out)}.png", picture)
            say(f"What it looks at: {path}")
    return taught


def _fit(
    demonstrations: Sequence[Demonstration],
    streams: Streams,
    control: str | None,
    seed: int,
    out: PathLike | None,
    verbose: bool,
) -> tuple[AbstractPredictor, bytes | None]:
    """The task, in a form that can be saved at `out`, and a picture of what it looks at."""
    from tensor2robot.export import export_model
    from tensor2robot.teaching import report
    from tensor2robot.teaching.lesson import Lesson

    lesson = Lesson(demonstrations, streams, control, seed)
    if verbose:
        print(*report.describe_streams(lesson), *report.assess(lesson), sep="\n")
    is_litert = out is not None and formats.choose(None, out).name == formats.LITERT
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "learner.tflite" if is_litert else "learner")
        learner = load_predictor(export_model(lesson.create_model(), None, path))
    picture = report.draw_attention(lesson) if out is not None and streams.cameras else None
    return learner.adapt_to_demonstrations(demonstrations), picture


def _adapt(
    demonstrations: Episodes, task: str | None, base: PathLike | None, add_to: PathLike | None
) -> AbstractPredictor:
    """Fits nothing, and so needs no TensorFlow if the model is a LiteRT file."""
    learner = load_predictor(base or add_to or "")
    earlier = load_predictor(add_to) if base and add_to else learner
    if add_to and not earlier.demonstrations:
        raise ConfigError(f"{os.fspath(add_to)} holds no demonstrations to add to")
    manifest = dataclasses.replace(learner.adaptable_manifest, description=earlier.description)
    with open_demonstrations(demonstrations, find_picture_size(manifest)) as episodes:
        more = read_one_task(episodes, manifest, task)
    return learner.edit(more, task=earlier) if add_to else learner.adapt_to_demonstrations(more)


def _add_meaning(demonstration: Demonstration, told: Any) -> Demonstration:
    told = told if isinstance(told, Description) else Description(**(told or {}))
    return dataclasses.replace(demonstration, description=told.fill(demonstration.description))
