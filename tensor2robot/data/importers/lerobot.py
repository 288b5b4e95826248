"""LeRobot data sets, as episodes."""

import collections
import functools
import io
import logging
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image
from tqdm import tqdm

from tensor2robot._files import PathLike
from tensor2robot.data import encoding
from tensor2robot.data.importers.destination import Destination, height_and_width
from tensor2robot.data.importers.lerobot_layout import Episode, Layout, read_table
from tensor2robot.data.importers.video import read_frames
from tensor2robot.data.limits import DataLimits
from tensor2robot.data.messages import fill
from tensor2robot.data.pictures import image_mismatch, jpeg_string, peek_image
from tensor2robot.data.schema import TASK
from tensor2robot.data.storage import list_dtype
from tensor2robot.errors import DataError, import_extra
from tensor2robot.specs import ExtendedTensorSpec
from tensor2robot.specs.array_spec import ArraySpec

# A stream's spec, and the entries of each step's list.
Stream = tuple[ExtendedTensorSpec, list[list[Any]]]


def import_lerobot(
    source: PathLike,
    out_dir: PathLike,
    size: int | Sequence[int] | None = None,
    jpeg_quality: int = 95,
) -> int:
    """Writes one SequenceExample for each episode, under LeRobot's keys, and returns how many.

    Of a partial copy it imports what is there, and logs what is not. An episode whose video is
    absent or damaged is written without that camera.

    Args:
      source: The folder that holds `meta/` and `data/`, in version 2.0, 2.1 or 3.0.
      out_dir: A new or empty folder.
      size: One side, or (height, width), to resize 8-bit cameras to with Lanczos.
      jpeg_quality: For video frames, and for images that are resized.
    """
    root = Path(source).expanduser()
    layout = Layout(root)
    converter = _Converter(layout, height_and_width(size), jpeg_quality)
    present = [episode for episode in layout.episodes if episode.table.exists()]
    absent = [episode.number for episode in layout.episodes if not episode.table.exists()]
    converter.gaps["no data"] += layout.unlisted + absent
    with Destination(out_dir, "episodes-") as destination:
        for episode in tqdm(present, "Importing", unit="episode", delay=1, disable=None):
            if example := converter.convert(episode):
                destination.write(example)
        missing = [
            f"{gap}: {_ranges(numbers)}" for gap, numbers in converter.gaps.items() if numbers
        ]
        if not converter.num_episodes:
            raise DataError("\n  ".join([f"{root}: expected episodes, found none.", *missing]))
        destination.finish(converter.final_specs(), fps=layout.fps, missing=missing)
    if layout.total_frames not in (None, converter.num_frames):
        missing.append(
            f"{converter.num_frames:,} frames, where info.json says {layout.total_frames}"
        )
    if missing:
        logging.getLogger("tensor2robot").warning(
            "\n  ".join([f"{root} is a partial copy. What is there was imported, but:", *missing])
        )
    return converter.num_episodes


class _Converter:
    def __init__(self, layout: Layout, sides: tuple[int, int] | None, jpeg_quality: int) -> None:
        self._layout, self._sides, self._jpeg_quality = layout, sides, jpeg_quality
        self._read_table = functools.lru_cache(1)(read_table)  # In v3, episodes share files.
        self._specs: dict[str, Any] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self.gaps: dict[str, list[int]] = collections.defaultdict(list)
        self.num_episodes = self.num_frames = 0

    def final_specs(self) -> dict[str, Any]:
        """The specs of what was written. A key that some episodes lack is optional."""
        steps = {
            key: spec.replace(is_sequence=True, is_optional=self._counts[key] < self.num_episodes)
            for key, spec in self._specs.items()
        }
        return {TASK: ExtendedTensorSpec((), tf.string), **steps}

    def convert(self, episode: Episode) -> Any:
        """Returns a SequenceExample, or None if the episode's rows are not there."""
        try:
            rows = self._rows(episode)
        except DataError as error:
            self.gaps[f"no data ({error})"].append(episode.number)
            return None
        example = tf.train.SequenceExample()
        has_index = "task_index" in rows.column_names
        task = self._layout.tasks.get(rows["task_index"][0].as_py()) if has_index else None
        example.context.feature[TASK].bytes_list.value.append((task or episode.task).encode())
        for key, feature in self._layout.features.items():
            try:
                spec, steps = self._stream(episode, rows, key, feature)
            except DataError as error:
                self.gaps[f"no {key} ({error})"].append(episode.number)
                continue
            if self._specs.setdefault(key, spec) != spec:
                raise DataError(
                    f"Episode {episode.number}, {key}: expected {self._specs[key].shape} as in "
                    f"earlier episodes, found {spec.shape}. For cameras, give --size."
                )
            self._counts[key] += 1
            dtype = list_dtype(ArraySpec.of(spec))
            for entries in steps:
                fill(example.feature_lists.feature_list[key].feature.add(), dtype, entries)
        if not example.feature_lists.feature_list:
            return None
        if example.ByteSize() > DataLimits().max_record_bytes:
            raise DataError(
                f"Episode {episode.number} takes {example.ByteSize():,} bytes, which is past "
                "DataLimits.max_record_bytes. Give --size, or a lower --jpeg_quality."
            )
        self.num_episodes, self.num_frames = self.num_episodes + 1, self.num_frames + len(rows)
        return example

    def _rows(self, episode: Episode) -> Any:
        rows = self._read_table(episode.table)
        if self._layout.version.startswith("v3.") and "episode_index" in rows.column_names:
            rows = rows.filter(rows["episode_index"].to_numpy() == episode.number)
        if not len(rows):
            raise DataError(f"no such rows in {episode.table}")
        if episode.length not in (None, len(rows)):
            self.gaps["another length than the metadata gives"].append(episode.number)
        return rows.sort_by("frame_index") if "frame_index" in rows.column_names else rows

    def _stream(self, episode: Episode, rows: Any, key: str, feature: dict[str, Any]) -> Stream:
        if feature["dtype"] == "video":
            path, start = episode.videos[key]
            if not path.exists():
                raise DataError("the video is missing")
            if (feature.get("info") or {}).get("video.is_depth_map"):
                raise DataError("depth video would lose its units")
            times = np.arange(len(rows)) / self._layout.fps
            times = rows["timestamp"].to_numpy() if "timestamp" in rows.column_names else times
            frames = read_frames(path, (times.astype(float) + start).tolist(), self._layout.fps)
            return _camera(map(self._to_jpeg, frames))
        if key not in rows.column_names or key == TASK:
            raise DataError("it has no column of its own")
        if feature["dtype"] == "image":
            return _camera(self._stored_image(cell) for cell in rows[key].to_pylist())
        return _numbers(rows[key], feature)

    def _to_jpeg(self, image: Image.Image) -> bytes:
        if self._sides:
            image = image.resize(self._sides[::-1], Image.Resampling.LANCZOS)
        return jpeg_string(image, self._jpeg_quality)

    def _stored_image(self, cell: Any) -> bytes:
        data = (cell.get("bytes") if isinstance(cell, dict) else None) or b""
        if (info := peek_image(data)) is None:
            raise DataError("expected JPEG or PNG bytes in its column")
        if problem := image_mismatch(data, ExtendedTensorSpec([None, None, 3], info.dtype)):
            raise DataError(problem)
        if not self._sides or info.dtype == np.uint16:
            return data
        try:
            return self._to_jpeg(Image.open(io.BytesIO(data)).convert("RGB"))
        except OSError as error:
            raise DataError(f"an image is damaged: {error}") from error


def _camera(frames: Iterable[bytes]) -> Stream:
    steps = [[frame] for frame in frames]
    # The pictures decide the shape: some metadata puts the channels first.
    data_format, shape, dtype = peek_image(steps[0][0])  # type: ignore[misc]
    return ExtendedTensorSpec(shape, dtype, data_format=data_format), steps


def _numbers(column: Any, feature: dict[str, Any]) -> Stream:
    if feature["dtype"] == "string":
        steps = [[str(text or "").encode()] for text in column.to_pylist()]
        return ExtendedTensorSpec((), tf.string), steps
    arrow = import_extra("pyarrow", "lerobot", "Importing a LeRobot data set")
    values = column.combine_chunks()
    values = values.storage if isinstance(values, arrow.ExtensionArray) else values
    shape: list[int] = []  # The rows decide. The metadata may only arrange their values.
    while hasattr(values, "value_lengths"):
        lengths = values.value_lengths().unique().to_pylist()
        if len(lengths) > 1 or None in lengths:
            raise DataError(f"expected rows of one length, found {lengths[:4]}")
        shape, values = [*shape, *lengths], values.flatten()
    shape = feature["shape"] if math.prod(shape) == math.prod(feature["shape"]) else shape
    try:
        array = values.to_numpy(zero_copy_only=False).reshape(len(column), *shape)
        array = array.astype(feature["dtype"], casting="same_kind")
        data_format = "raw" if array.dtype == np.float64 else None
        spec = ExtendedTensorSpec(shape, array.dtype, data_format=data_format)
    except (TypeError, ValueError) as error:
        raise DataError(f"expected {feature['dtype']}, found {values.type} or nulls") from error
    return spec, encoding.to_entries(ArraySpec.of(spec), array, 0)


def _ranges(numbers: list[int]) -> str:
    """Returns the likes of "episodes 0, 3-99"."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    words = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return f"episode{'s' * (len(numbers) > 1)} {', '.join(words)}"
