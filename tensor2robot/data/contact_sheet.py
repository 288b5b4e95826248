"""A picture of a data set's images, as a model would get them."""

import itertools
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image, ImageDraw

from tensor2robot._files import PathLike
from tensor2robot.data import rlds
from tensor2robot.data.framing import record_sizes, verified_records
from tensor2robot.data.images import decode_images
from tensor2robot.data.messages import entries_of, features_of, to_message
from tensor2robot.data.pictures import peek_image
from tensor2robot.data.schema import Schema
from tensor2robot.data.sources import Patterns, find_record_files
from tensor2robot.errors import DataError
from tensor2robot.specs import ExtendedTensorSpec

_COLUMNS, _TILE, _CAPTION, _GAP = 8, 128, 16, 4
_EPISODES, _RECORDS, _SEARCHED = 3, 24, 100_000

Row = tuple[str, list[tuple[str, bytes]]]  # A title, and each image's caption and bytes.


def write_contact_sheet(path: Patterns, out: PathLike) -> None:
    """Draws records from across a data set: for episodes, a row of steps for each camera."""
    schema = Schema(find_record_files(path))
    rows: list[Row] = []
    by_key: dict[str, list[tuple[str, bytes]]] = {}
    for number, message in _spread(schema, _EPISODES if schema.is_episodic else _RECORDS):
        for key, _, features in sorted(features_of(message), key=lambda item: item[0]):
            lists = map(entries_of, features)
            frames = [v for dtype, values in lists if dtype == np.object_ for v in values]
            if not frames or not peek_image(frames[0]):
                continue
            if schema.is_episodic:
                key = key.removeprefix(rlds.STEPS)
                steps = [(f"step {step}", frames[step]) for step in _evenly(len(frames), _COLUMNS)]
                rows.append((f"episode {number}: {key}", steps))
            else:
                by_key.setdefault(key, []).append((f"record {number}", frames[0]))
    for key, tiles in by_key.items():
        starts = range(0, len(tiles), _COLUMNS)
        rows += [("" if start else key, tiles[start : start + _COLUMNS]) for start in starts]
    if not rows:
        raise DataError(f"{path}: expected JPEG or PNG images to draw, found none")
    try:
        _draw(rows).save(out)
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot write {out} as a picture, such as sheet.png: {error}") from error


def _evenly(total: int, count: int) -> list[int]:
    return sorted({round(index) for index in np.linspace(0, total - 1, count)})


def _spread(schema: Schema, count: int) -> list[tuple[int, Any]]:
    """Evenly spaced records, with their numbers in the whole data set."""
    sizes = itertools.chain.from_iterable(map(record_sizes, schema.files))
    wanted = _evenly(sum(1 for _ in itertools.islice(sizes, _SEARCHED)), count)
    records = itertools.chain.from_iterable(map(verified_records, schema.files))
    numbered = enumerate(itertools.islice(records, wanted[-1] + 1))
    messages = [(number, to_message(record)) for number, record in numbered if number in wanted]
    return [(number, message) for number, message in messages if message is not None]


def _thumbnail(data: bytes) -> Image.Image | None:
    if (info := peek_image(data)) is None:
        return None
    try:
        pixels = decode_images(data, ExtendedTensorSpec([None, None, 3], info.dtype)).numpy()
    except tf.errors.OpError:
        return None
    if pixels.dtype == np.uint16:  # Depth fills little of its range.
        pixels = (pixels / max(1, pixels.max()) * 255).astype(np.uint8)
    image = Image.fromarray(pixels)
    scale = _TILE / max(image.size)
    width, height = (max(1, round(side * scale)) for side in image.size)
    method = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS
    return image.resize((width, height), method)


def _draw(rows: list[Row]) -> Image.Image:
    pitch, most = _TILE + _GAP, len(rows) * (_TILE + 2 * _CAPTION + _GAP)
    sheet = Image.new("RGB", (_COLUMNS * pitch + _GAP, most + _GAP), (232, 232, 232))
    pen, top = ImageDraw.Draw(sheet), _GAP
    for title, tiles in rows:
        pen.text((_GAP, top), title, "black")
        top += _CAPTION * bool(title)
        images = [_thumbnail(data) for _, data in tiles]
        height = max((image.height for image in images if image), default=0)
        for column, ((caption, _), image) in enumerate(zip(tiles, images, strict=True)):
            left = _GAP + column * pitch
            if image:
                sheet.paste(image, (left, top))
            pen.text((left, top + height + 1), caption + ("" if image else ": none"), "dimgray")
        top += height + _CAPTION + _GAP
    return sheet.crop((0, 0, sheet.width, top))
