"""Records as episodes to draw, and the plot of one episode's actions."""

import contextlib
import io
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from tensor2robot._internal.fs import PathLike
from tensor2robot.data import rlds, sidecars
from tensor2robot.data.contact_sheet import save_picture
from tensor2robot.data.framing import verified_records
from tensor2robot.data.importers.episode import Episode, value_of
from tensor2robot.data.inspection import values_of
from tensor2robot.data.messages import to_message
from tensor2robot.data.schema import TASK, Schema
from tensor2robot.data.sources import Patterns, find_record_files
from tensor2robot.errors import ConfigError, DataError, did_you_mean

_MAX_PANELS, _PANELS_ACROSS = 32, 4
_ACTION = re.compile(r"(?<![a-z])actions?(_dict)?($|[/.])")


def read_some(path: Patterns, numbers: Collection[int]) -> Iterator[Episode]:
    """Yields the records that have these numbers in the whole data set. Images stay encoded."""
    schema = Schema(find_record_files(path))
    details = sidecars.read_details(schema.files[0].folder)
    for number, record in enumerate(
        itertools.islice(_records(schema), max(numbers, default=-1) + 1)
    ):
        if number not in numbers or (message := to_message(record)) is None:
            continue
        steps, context = dict[str, Any](), {}
        for key, length, values in values_of(schema, message):
            declared, name = schema.find_declared(key), key.removeprefix(rlds.STEPS)
            if isinstance(values, np.ndarray) and length:
                with contextlib.suppress(ValueError, TypeError):  # Steps of unequal sizes.
                    steps[name] = values.reshape(length, -1)
                    if declared:
                        steps[name] = values.reshape(length, *declared.shape)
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


def write_plot(episode: Episode, keys: Sequence[str], out: PathLike) -> None:
    """Draws each number of some streams over time, in a panel of its own. No keys: the actions."""
    from matplotlib.figure import Figure

    keys = [key.strip("/") for key in keys] or _action_keys(episode)
    panels = [panel for key in keys for panel in _panels(episode, key, len(keys) > 1)]
    across = 1 if len(panels) <= 3 else 2 if len(panels) <= 8 else _PANELS_ACROSS
    down = -(-len(panels) // across)
    figure = Figure(figsize=(max(8, 3.2 * across), 1.0 + 1.4 * down), layout="constrained")
    plain: dict[str, Any] = {"parse_math": False}  # A "$" in a name is a "$".
    for number, (title, values) in enumerate(panels, 1):
        axes = figure.add_subplot(down, across, number)
        axes.plot(np.arange(len(values)) / (episode.fps or 1), values, linewidth=1.2)
        axes.set_title(title, fontsize=9, loc="left", **plain)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("seconds" if episode.fps else "step", fontsize=9)
    what = f"{keys[0]} in episode" if len(keys) == 1 else "Episode"
    task = f" ({episode.task[:60]})" * bool(episode.task)
    figure.suptitle(f"{what} {episode.name}{task}", fontsize=11, **plain)
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
    save_picture(Image.open(buffer).convert("RGB"), out)


def _panels(episode: Episode, key: str, is_one_of_many: bool) -> list[tuple[str, np.ndarray]]:
    """The title and the values of each of a stream's first columns."""
    if key not in episode.steps:
        raise ConfigError(
            f"--plot_key: episode {episode.name} has no {key!r}.{did_you_mean(key, episode.steps)}"
        )
    values = np.array([value_of(step) for step in episode.steps[key]])
    if values.dtype.kind not in "biuf" or not values.size:
        raise ConfigError(f"--plot_key: expected numbers under {key!r}, found none")
    columns = values.reshape(len(values), -1).T
    total = f" of {len(columns)}" * (len(columns) > _MAX_PANELS)
    names = episode.columns.get(key) or [f"column {column}" for column in range(len(columns))]
    titles = [f"{key}: " * is_one_of_many + name + total for name in names[:_MAX_PANELS]]
    return list(zip(titles, columns, strict=False))


def _action_keys(episode: Episode) -> list[str]:
    """Every action, or else what is likeliest to be a command, or else the robot's own motion."""
    if keys := sorted(filter(_ACTION.search, episode.steps)):
        return keys
    for pattern in ("cmd|/in/", "command", "joint|pos|state"):
        if keys := sorted(key for key in episode.steps if re.search(pattern, key)):
            return keys[:1]
    raise ConfigError(f"--plot: found no actions among {list(episode.steps)}. Give --plot_key.")
