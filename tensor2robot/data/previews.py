"""Records as episodes to draw, and the plot of one episode's actions."""

import contextlib
import io
import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from PIL import Image

from tensor2robot._files import PathLike
from tensor2robot.data import rlds, sidecars
from tensor2robot.data.contact_sheet import save_picture
from tensor2robot.data.framing import verified_records
from tensor2robot.data.importers.episode import Episode, is_action, value_of
from tensor2robot.data.inspection import values_of
from tensor2robot.data.messages import to_message
from tensor2robot.data.schema import TASK, Schema
from tensor2robot.data.sources import Patterns, find_record_files
from tensor2robot.errors import ConfigError, DataError, did_you_mean

_MAX_PANELS, _PANELS_ACROSS = 32, 4


def read_some(path: Patterns, numbers: Collection[int]) -> Iterator[Episode]:
    """Yields the records that have these numbers in the whole data set. Images stay encoded."""
    schema = Schema(find_record_files(path))
    details = sidecars.read_details(schema.files[0].folder)
    for number, record in enumerate(
        itertools.islice(_records(schema), max(numbers, default=-1) + 1)
    ):
        if number not in numbers or (message := to_message(record)) is None:
            continue
        steps, context = {}, {}
        for key, length, values in values_of(schema, message):
            declared, name = schema.find_declared(key), key.removeprefix(rlds.STEPS)
            if isinstance(values, np.ndarray) and length:
                with contextlib.suppress(ValueError, TypeError):  # Steps of unequal sizes.
                    steps[name] = values.reshape(length, -1)
                    steps[name] = (
                        values.reshape(length, *declared.shape) if declared else steps[name]
                    )
            elif length:
                steps[name] = values
            elif len(values):
                context[name] = values[0]
        task, columns = schema.first_value(message, TASK) or "", details.get("columns", {})
        yield Episode(
            steps, task, str(number), details.get("fps"), columns=columns, context=context
        )


def _records(schema: Schema) -> Iterator[bytes]:
    for file in schema.files:
        with contextlib.suppress(DataError):  # The report names the damage.
            yield from verified_records(file)


def write_plot(episode: Episode, key: str | None, out: PathLike) -> None:
    """Draws each number of a stream over time, in a panel of its own. None: the actions."""
    from matplotlib.figure import Figure

    key = _action_key(episode) if key is None else key.strip("/")
    if key not in episode.steps:
        raise ConfigError(
            f"--plot_key: episode {episode.name} has no {key!r}.{did_you_mean(key, episode.steps)}"
        )
    values = np.array([value_of(step) for step in episode.steps[key]])
    if values.dtype.kind not in "biuf" or not values.size:
        raise ConfigError(f"--plot_key: expected numbers under {key!r}, found none")
    values = values.reshape(len(values), -1)
    count = min(values.shape[1], _MAX_PANELS)
    names = episode.columns.get(key) or [f"column {column}" for column in range(count)]
    across = 1 if count <= 3 else 2 if count <= 8 else _PANELS_ACROSS
    down = -(-count // across)
    figure = Figure(figsize=(max(8, 3.2 * across), 1.0 + 1.4 * down), layout="constrained")
    plain: dict[str, Any] = {"parse_math": False}  # A "$" in a name is a "$".
    for column in range(count):
        axes = figure.add_subplot(down, across, column + 1)
        axes.plot(np.arange(len(values)) / (episode.fps or 1), values[:, column], linewidth=1.2)
        axes.set_title(names[column], fontsize=9, loc="left", **plain)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("seconds" if episode.fps else "step", fontsize=9)
    part = f", the first {count} of {values.shape[1]} columns" * (count < values.shape[1])
    task = f" ({episode.task[:60]})" * bool(episode.task)
    figure.suptitle(f"{key} in episode {episode.name}{task}{part}", fontsize=11, **plain)
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
    save_picture(Image.open(buffer).convert("RGB"), out)


def _action_key(episode: Episode) -> str:
    """The actions, or else what is likeliest to be a command, or else the robot's own motion."""
    keys = [key for key in episode.steps if is_action(key)]
    for pattern in ("action", "cmd|/in/", "command", "joint|pos|state"):
        keys += [key for key in episode.steps if re.search(pattern, key)]
    if not keys:
        raise ConfigError(f"--plot: found no actions among {list(episode.steps)}. Give --plot_key.")
    return keys[0]
