"""Records as episodes to draw, and the plot of one episode's actions."""

import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from tensor2robot._internal.fs import PathLike
from tensor2robot.data.contact_sheet import save_picture
from tensor2robot.data.importers.episode import Episode, value_of
from tensor2robot.errors import ConfigError, did_you_mean

_MAX_PANELS, _PANELS_ACROSS = 32, 4
_ACTION = re.compile(r"(?<![a-z])actions?(_dict)?($|[/.])")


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
    task = f" ({episode.task[:60]})" if episode.task else ""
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
    total = f" of {len(columns)}" if len(columns) > _MAX_PANELS else ""
    names = episode.columns.get(key) or [f"column {column}" for column in range(len(columns))]
    prefix = f"{key}: " if is_one_of_many else ""
    titles = [prefix + name + total for name in names[:_MAX_PANELS]]
    return list(zip(titles, columns, strict=False))


def _action_keys(episode: Episode) -> list[str]:
    """Every action, or else what is likeliest to be a command, or else the robot's own motion."""
    if keys := sorted(filter(_ACTION.search, episode.steps)):
        return keys
    for pattern in ("cmd|/in/", "command", "joint|pos|state"):
        if keys := sorted(key for key in episode.steps if re.search(pattern, key)):
            return keys[:1]
    raise ConfigError(f"--plot: found no actions among {list(episode.steps)}. Give --plot_key.")
