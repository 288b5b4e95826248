"""Pictures of a data set: a sheet of its images, and the plot of one episode's actions."""

import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.data import pictures
from tensor2robot.data.importers.episode import Episode, Stream, copy_step, peek, value_of
from tensor2robot.data.importers.streams import find_white, holds_measurements
from tensor2robot.errors import ConfigError, DataError, did_you_mean
from tensor2robot.specs.description import Camera

EPISODES, RECORDS = 3, 24  # How many a sheet shows.
_COLUMNS, _TILE, _CAPTION, _GAP = 8, 128, 16, 4

Tile = tuple[str, Image.Image | None]  # A caption, and the image unless it is damaged.
Row = tuple[str, list[Tile]]


def write_contact_sheet(episodes: Iterable[Episode], out: PathLike) -> None:
    """Draws a row of steps for each camera of each episode, and single records side by side."""
    rows: list[Row] = []
    by_key: dict[str, list[Tile]] = {}
    for episode in episodes:
        for key in sorted(episode.steps):
            if tiles := _tiles(key, episode.steps[key]):
                rows.append((f"episode {episode.name}: {key}", tiles))
        if episode.steps:
            continue
        for key in sorted(episode.context):
            for _, image in _tiles(key, [episode.context[key]]):
                by_key.setdefault(key, []).append((f"record {episode.name}", image))
    for key, tiles in by_key.items():
        starts = range(0, len(tiles), _COLUMNS)
        rows += [("" if start else key, tiles[start : start + _COLUMNS]) for start in starts]
    if not rows:
        raise DataError(f"Cannot draw {out}: expected images in the data, found none")
    save_picture(_draw(rows), out)


def save_picture(image: Image.Image, out: PathLike) -> None:
    """Writes an image in the format that its name ends in."""
    buffer = io.BytesIO()
    buffer.name = fs.normalize(out)
    try:
        image.save(buffer)
        fs.write_bytes(out, buffer.getvalue())
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot write {out} as a picture, such as sheet.png: {error}") from error


def pick_evenly(total: int, count: int) -> list[int]:
    """At most `count` indices below `total`, from the first to the last."""
    return sorted({round(index) for index in np.linspace(0, total - 1, min(count, total))})


def _tiles(key: str, stream: Stream) -> list[Tile]:
    """Steps from across a stream of pictures. Any other stream has none."""
    try:
        head, stream = peek(stream)
        if not head or not _is_picture(key, head[0]):
            return []
        if isinstance(stream, Sequence | np.ndarray):
            steps = [(step, stream[step]) for step in pick_evenly(len(stream), _COLUMNS)]
        else:  # Its length is unknown, so keep ever fewer of its frames.
            steps, stride = [], 1
            for step, value in enumerate(stream):
                if step % stride == 0:
                    steps.append((step, copy_step(value)))
                if len(steps) > 4 * _COLUMNS:
                    steps, stride = steps[::2], 2 * stride
            steps = [steps[index] for index in pick_evenly(len(steps), _COLUMNS)]
    except DataError:  # The report says why.
        return []
    return [(f"step {step}", _thumbnail(key, value)) for step, value in steps]


def _is_picture(key: str, value: Any) -> bool:
    if isinstance(value, bytes):
        return pictures.peek_image(value) is not None
    array = np.asarray(value)
    if array.dtype.kind not in "fiu" or not pictures.has_picture_shape(array.shape):
        return False
    return array.dtype in (np.uint8, np.uint16) or array.ndim == 3 or "depth" in key.lower()


def _thumbnail(key: str, step: Any) -> Image.Image | None:
    try:
        value = value_of(step)
        pixels = (
            pictures.decode_frame(value)
            if isinstance(value, bytes)
            else pictures.to_channels_last(np.asarray(value))
        )
    except DataError:
        return None
    if pixels.dtype != np.uint8 or holds_measurements(key, pixels):  # Depth is dim.
        pixels = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
        white = find_white(key, pixels) or max(1e-9, pixels.max())
        pixels = (pixels / white * 255).clip(0, 255).astype(np.uint8)
    scale = _TILE / max(pixels.shape[:2])
    height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
    small = Camera((height, width), resize="stretch" if scale < 1 else "nearest").prepare(
        pixels, (height, width)
    )
    return Image.fromarray(np.broadcast_to(small, (height, width, 3)).copy())


def _draw(rows: list[Row]) -> Image.Image:
    pitch, most = _TILE + _GAP, len(rows) * (_TILE + 2 * _CAPTION + _GAP)
    sheet = Image.new("RGB", (_COLUMNS * pitch + _GAP, most + _GAP), (232, 232, 232))
    pen, top = ImageDraw.Draw(sheet), _GAP
    for title, tiles in rows:
        pen.text((_GAP, top), title, "black")
        if title:
            top += _CAPTION
        height = max((image.height for _, image in tiles if image), default=0)
        for column, (caption, image) in enumerate(tiles):
            left = _GAP + column * pitch
            if image:
                sheet.paste(image, (left, top))
            pen.text((left, top + height + 1), caption + ("" if image else ": none"), "dimgray")
        top += height + _CAPTION + _GAP
    return sheet.crop((0, 0, sheet.width, top))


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
