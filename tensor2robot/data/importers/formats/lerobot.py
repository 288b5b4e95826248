"""LeRobot data sets, as episodes."""

import collections
import functools
import io
import json
import logging
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tensor2robot.data.importers.actions import name_targets
from tensor2robot.data.importers.episode import (
    TASK_TEXT,
    Episode,
    Stream,
    fail_when_read,
    note,
    value_of,
)
from tensor2robot.data.importers.formats._lerobot_layout import Clip, Entry, Layout, read_table
from tensor2robot.data.importers.video import read_video
from tensor2robot.data.pictures import peek_image, size_mismatch
from tensor2robot.data.storage import some
from tensor2robot.errors import DataError, import_extra
from tensor2robot.specs.array_spec import ArraySpec

_TOP_DEPTH_CODE = 4095
_INTERVENTION = "intervention"
_STATE = "observation.state"
_log = logging.getLogger(__name__)


def recognizes(path: Path) -> bool:
    return (_find_local(path) / "meta" / "info.json").is_file()


def is_hub_id(source: Path) -> bool:
    """Whether it is spelled as USER/NAME, and is no slip in the name of something in a folder."""
    is_spelled = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source.as_posix(), re.ASCII)
    return bool(is_spelled) and not source.parent.exists()


def locate_source(source: Path) -> Path:
    """A folder, or the one in which LeRobot keeps the data set of that id, or else its download."""
    if (local := _find_local(source)).exists() or not is_hub_id(source):
        return local
    hub = import_extra("huggingface_hub", "lerobot", "Downloading a LeRobot data set")
    _log.info("There is no folder %s, so it is taken from the Hugging Face Hub.", source)
    try:
        cache = _find_cache() / "hub"  # LeRobot's own downloads are there too.
        return Path(hub.snapshot_download(source.as_posix(), repo_type="dataset", cache_dir=cache))
    except Exception as error:  # Its HTTP client's errors have no base in common.
        raise DataError(
            f"{source}: expected a folder, or a data set in {_find_cache()} or on the Hub; found "
            f"none ({type(error).__name__}). Check the name. A private one needs `hf auth login`."
        ) from error


def _find_local(source: Path) -> Path:
    cached = _find_cache() / source
    return cached if not source.exists() and cached.exists() else source


def _find_cache() -> Path:
    hub = os.environ.get("HF_HOME", "~/.cache/huggingface")
    return Path(os.environ.get("HF_LEROBOT_HOME", f"{hub}/lerobot")).expanduser()


def read_episodes(source: Path, keep_policy_frames: bool = False) -> Iterator[Episode]:
    """A LeRobot folder (v2.0, v2.1 or v3.0).

    Args:
      source: The folder that holds meta/ and data/, or a Hub id. LeRobot's cache comes first.
      keep_policy_frames: Of a `dagger` recording, also the frames that the person did not drive.
    """
    source = locate_source(source)
    layout = Layout(source)
    tables, num_frames = _Tables(layout), 0
    for number in layout.unlisted:
        note("no data", number)
    for entry in layout.episodes:
        try:
            rows = tables.rows(entry)
        except DataError as error:
            note(f"no data ({error})" if entry.table.exists() else "no data", entry.number)
            continue
        num_frames += len(rows)
        is_whole = keep_policy_frames or _INTERVENTION not in rows.column_names
        for own in [rows] if is_whole else _split_corrections(rows, entry.number):
            yield _read_episode(source, layout, entry, own, tables.has_changing_tasks)
    if layout.total_frames not in (None, num_frames):
        note(f"a partial copy: {num_frames:,} frames, where info.json says {layout.total_frames}")


def _split_corrections(rows: Any, number: int) -> list[Any]:
    """Each run of frames that a person drove."""
    is_driven = np.array(rows[_INTERVENTION].to_pylist(), bool).reshape(len(rows))
    if not is_driven.all():
        note("left out the frames that the policy drove; --keep_policy_frames keeps them", number)
    edges = np.flatnonzero(np.diff(np.r_[0, is_driven, 0])).reshape(-1, 2)
    return [rows.slice(start, end - start) for start, end in edges.tolist()]


class _Tables:
    """Finds an episode's rows by what the files hold, since the metadata's index can be stale."""

    def __init__(self, layout: Layout) -> None:
        self._is_shared = layout.version.startswith("v3.")
        self._read = functools.lru_cache(1)(read_table)
        self._places = collections.defaultdict[int, dict[Path, np.ndarray]](dict)
        self.has_changing_tasks = False
        paths = layout.find_files("data")
        for path in paths:
            try:
                table = read_table(path, ["episode_index", "task_index"])
            except DataError:  # It is reported for the episodes that need it.
                continue
            numbers, tasks = (_read_integers(table, key) for key in ("episode_index", "task_index"))
            order = np.argsort(numbers, kind="stable")
            found, starts = np.unique(numbers[order], return_index=True)
            for number, rows in zip(found.tolist(), np.split(order, starts[1:]), strict=False):
                self._places[number][path] = rows
                self.has_changing_tasks |= len(set(tasks[rows])) > 1
        if self._is_shared:
            unlisted = set(self._places) - {-1, *(entry.number for entry in layout.episodes)}
            for number in sorted(unlisted):
                note("left out whole (it has rows, but the metadata does not name it)", number)
        elif others := set(paths) - {entry.table for entry in layout.episodes}:
            names = sorted(path.name for path in others)
            note(f"left out files that the metadata does not name: {some(names, str)}")

    def rows(self, entry: Entry) -> Any:
        places = self._places.get(entry.number, {})
        if not self._is_shared:
            places = {path: rows for path, rows in places.items() if path == entry.table}
        whole = [path for path, rows in places.items() if len(rows) == (entry.length or len(rows))]
        paths = [entry.table] if entry.table in whole else whole[:1] or list(places)
        if paths:
            parts = [_take(self._read(path), places[path]) for path in paths]
            rows = _arrow().concat_tables(parts)
        else:
            rows = self._read(entry.table)
            if "episode_index" in rows.column_names:
                if self._is_shared or not len(rows):
                    raise DataError(f"no such rows in {entry.table}")
                note("its rows carry the number of another episode", entry.number)
        if "frame_index" in rows.column_names:
            frames, first = np.unique(_read_integers(rows, "frame_index"), return_index=True)
            if len(frames) < len(rows):
                raise DataError("it has several rows for one frame")
            if len(frames) and frames[-1] - frames[0] >= len(frames):
                note("rows are missing from its middle", entry.number)
            rows = _take(rows, first)
        if entry.length not in (None, len(rows)):
            note("another length than the metadata gives", entry.number)
        return rows


def _arrow() -> Any:
    return import_extra("pyarrow", "lerobot", "Importing a LeRobot data set")


def _read_integers(table: Any, key: str) -> np.ndarray:
    """A column of whole numbers, which some writers put in lists of one. -1 where there is none."""
    values = table[key].to_pylist() if key in table.column_names else [None] * len(table)
    return np.array([-1 if value is None else value for value in values], int).reshape(len(table))


def _take(table: Any, rows: np.ndarray) -> Any:
    """Arrow's `take` costs as much as the whole table."""
    is_run = len(rows) and np.all(np.diff(rows) == 1)
    return table.slice(rows[0], len(rows)) if is_run else table.take(rows)


def _read_episode(root: Path, layout: Layout, entry: Entry, rows: Any, has_text: bool) -> Episode:
    steps: dict[str, Stream] = {}
    specs: dict[str, ArraySpec] = {}
    columns = {}
    for key, feature in layout.features.items():
        try:
            if feature["dtype"] == "video":
                steps[key] = _read_clip(key, entry.videos[key], rows, layout.fps, feature)
            elif key not in rows.column_names or key == "task":
                raise DataError("it has no column of its own")
            elif feature["dtype"] == "image":
                cells = rows[key].to_pylist()
                steps[key] = [functools.partial(_read_picture, root, cell) for cell in cells]
            elif feature["dtype"] == "string":
                steps[key] = [str(text or "") for text in rows[key].to_pylist()]
            elif feature["dtype"] == "language":
                cells = rows[key].to_pylist()  # Each is a list of messages.
                steps[key] = [json.dumps(c or [], ensure_ascii=False, default=str) for c in cells]
            else:
                steps[key] = array = _read_numbers(rows[key], feature)
                data_format = "raw" if array.dtype == np.float64 else None
                specs[key] = ArraySpec(array.shape[1:], array.dtype, data_format=data_format)
                names = _flatten_names(feature.get("names"))
                if len(names) > 1 and array.shape[1:] == (len(names),):
                    columns[key] = names
        except DataError as error:
            steps[key] = fail_when_read(error)
    texts = [
        layout.tasks.get(index) or entry.task
        for index in _read_integers(rows, "task_index").tolist()
    ]
    if has_text:
        steps[TASK_TEXT] = texts
        if len(set(texts)) > 1:
            note(
                f"the instruction changes: the first is the task; {TASK_TEXT} has each step's",
                entry.number,
            )
    task = texts[0] if texts else entry.task
    splits = [name for name, numbers in layout.splits.items() if entry.number in numbers]
    episode = Episode(steps, task, str(entry.number), layout.fps, splits, columns, specs=specs)
    # LeRobot's own robots name their joints so, and take the positions to go to.
    joints = [name for name in columns.get(_STATE, ()) if name.endswith(".pos")]
    if set(joints) & set(columns.get("action", ())):
        observed = [name if name in joints else "" for name in columns[_STATE]]
        parts = {"action": name_targets(columns["action"], _STATE, observed)}
        episode = episode.replace(parts=parts)
    return episode.replace(is_depth={k: True for k, f in layout.features.items() if _is_depth(f)})


def _flatten_names(names: Any) -> list[str]:
    """Reads a list of names, also inside lists or `{"motors": [...]}`, or `{name: column}`."""
    if isinstance(names, dict):
        is_numbered = all(isinstance(value, int) for value in names.values())
        names = sorted(names, key=names.__getitem__) if is_numbered else list(names.values())
    if isinstance(names, list):
        return [name for inner in names for name in _flatten_names(inner)]
    return [] if names is None else [str(names)]


def _details(feature: Mapping[str, Any]) -> dict[str, Any]:
    """What LeRobot's versions put in `info` or `video_info`, with or without "video." first."""
    details = {**(feature.get("video_info") or {}), **(feature.get("info") or {})}
    marks = [v for d in (feature, details) for k, v in d.items() if k.endswith("is_depth_map")]
    return {k.removeprefix("video."): v for k, v in details.items()} | {"is_depth_map": any(marks)}


def _is_depth(feature: Mapping[str, Any]) -> bool:
    return bool(_details(feature)["is_depth_map"])


def _read_clip(key: str, clip: Clip, rows: Any, fps: float, feature: Mapping[str, Any]) -> Stream:
    if "timestamp" in rows.column_names:
        times = np.array(rows["timestamp"].to_pylist(), float).reshape(len(rows))
    elif "frame_index" in rows.column_names:
        times = _read_integers(rows, "frame_index") / fps
    else:
        times = np.arange(len(rows)) / fps
    is_outside = (times < -0.5 / fps) | (clip.start + times > clip.end - 0.5 / fps)
    if is_outside.any() and clip.path.exists():
        raise DataError(f"its part of the video has no frame at {times[is_outside][0]:.3f} s")
    details = _details(feature)
    frames = read_video(clip.path, times=(clip.start + times).tolist(), is_depth=_is_depth(feature))
    if not _is_depth(feature) or "depth_min" not in details or "depth_max" not in details:
        return frames
    # LeRobot spreads 12-bit codes evenly over the depth, or over the logarithm of depth + shift.
    low, high, shift = details["depth_min"], details["depth_max"], details.get("shift", 3.5)
    if details.get("use_log", True):
        metres = np.geomspace(low + shift, high + shift, _TOP_DEPTH_CODE + 1) - shift
    else:
        metres = np.linspace(low, high, _TOP_DEPTH_CODE + 1)
    unit, scale = ("millimetres", 1000) if details.get("depth_unit") == "mm" else ("metres", 1)
    note(f"{key} holds depth in {unit}, from the codes in its video")
    depths = (scale * metres).astype(np.float32)
    return (depths.take(codes, mode="clip") for codes in frames)


def _read_picture(root: Path, cell: Any) -> bytes | np.ndarray:
    """JPEG and PNG keep their bytes. Other formats, such as depth's TIFF, give their values."""
    cell = cell if isinstance(cell, dict) else {"bytes": cell}
    data = cell.get("bytes")
    try:
        if (
            not data
            and cell.get("path")
            and (root / cell["path"]).resolve().is_relative_to(root.resolve())
        ):
            data = (root / cell["path"]).read_bytes()
        if peek_image(data):
            return bytes(data)
        image = Image.open(io.BytesIO(data), formats=("TIFF", "BMP", "WEBP"))
        if problem := size_mismatch(image.height, image.width, "png"):
            raise ValueError(problem)
        return np.atleast_3d(value_of(image))
    except (OSError, ValueError, TypeError, AttributeError, Image.DecompressionBombError) as error:
        raise DataError("expected a whole JPEG, PNG or TIFF in each row of its column") from error


def _read_numbers(column: Any, feature: dict[str, Any]) -> np.ndarray:
    values = column.combine_chunks()
    values = values.storage if isinstance(values, _arrow().ExtensionArray) else values
    shape: list[int] = []  # The rows decide. The metadata may only arrange their values.
    while hasattr(values, "value_lengths"):
        lengths = values.value_lengths().unique().to_pylist()
        if len(lengths) > 1 or None in lengths:
            raise DataError(f"expected rows of one length, found {lengths[:4]}")
        shape, values = [*shape, *lengths], values.flatten()
    shape = feature["shape"] if math.prod(shape) == math.prod(feature["shape"]) else shape
    try:
        array = values.to_numpy(zero_copy_only=False).reshape(len(column), *shape)
        return np.asarray(array).astype(feature["dtype"], casting="same_kind")
    except (TypeError, ValueError) as error:
        raise DataError(f"expected {feature['dtype']}, found {values.type} or nulls") from error
