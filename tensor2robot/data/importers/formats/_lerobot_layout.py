"""A LeRobot folder's metadata: its features, its tasks, and where each episode is."""

import bisect
import collections
import glob
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tensor2robot._internal.fs import read_json, read_text
from tensor2robot.data.importers import files
from tensor2robot.data.importers.episode import (
    note,
)
from tensor2robot.errors import DataError, import_extra


class Clip(NamedTuple):
    """The seconds of a video that are one episode's."""

    path: Path
    start: float = 0.0
    end: float = math.inf


class Entry(NamedTuple):
    """An episode's files, which need not exist."""

    number: int
    length: int | None
    task: str
    table: Path
    videos: dict[str, Clip]


def read_table(path: Path, columns: Sequence[str] | None = None) -> Any:
    """Reads a Parquet file, or those of some columns that it has."""
    parquet = import_extra("pyarrow.parquet", "lerobot", "Importing a LeRobot data set")
    try:
        return parquet.ParquetFile(path).read(columns, use_threads=columns is None)
    except (OSError, ValueError) as error:
        raise DataError(f"{path}: expected a whole Parquet file; {error}") from error


def _read_lines(path: Path) -> Iterator[dict[str, Any]]:
    lines = read_text(path, DataError).split("\n") if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield json.loads(line)
        except json.JSONDecodeError as error:
            raise DataError(f"{path}, line {number}: not valid JSON ({error.msg})") from error


class Layout:
    """A LeRobot folder's metadata.

    Attributes:
      features: Each key's `dtype` and `shape`.
      tasks: Each task's text, by its `task_index`.
      splits: The numbers of each split's episodes.
      episodes: Every episode that the metadata names.
    """

    def __init__(self, root: Path) -> None:
        self._root, info_path = root, root / "meta" / "info.json"
        if not info_path.exists():
            raise DataError(f"{root}: expected a LeRobot data set, found no meta/info.json")
        self._info = info = read_json(info_path, DataError)
        try:
            self.version = str(info["codebase_version"]).strip()
            if not self.version.startswith(("v2.", "v3.")):
                raise DataError(f"{info_path}: expected version v2 or v3, found {self.version!r}")
            self.fps, self.total_frames = float(info["fps"]), info.get("total_frames")
            if not 0 < self.fps < math.inf:
                raise DataError(f"{info_path}: expected an fps above 0, found {self.fps}")
            self.features = {key: _feature(feature) for key, feature in info["features"].items()}
            self.splits = _splits(info.get("splits") or {})
            self.cameras = [k for k, f in self.features.items() if f["dtype"] == "video"]
            is_v2 = self.version.startswith("v2.")
            self.tasks = self._v2_tasks() if is_v2 else self._v3_tasks()
            named = {e.number: e for e in (self._v2_episodes() if is_v2 else self._v3_episodes())}
            self.episodes = [named[number] for number in sorted(named)]
            if not is_v2:
                for camera in self.cameras:
                    self._separate_clips(camera)
            self.unlisted = [n for n in range(int(info.get("total_episodes", 0))) if n not in named]
        except DataError:
            raise
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            found = f"no {error}" if isinstance(error, KeyError) else f"a wrong value ({error})"
            raise DataError(f"{root / 'meta'}: expected LeRobot metadata, found {found}") from error

    def _path(self, kind: str, **fields: Any) -> Path:
        return self._root / str(self._info[f"{kind}_path"]).format(**fields)

    def find_files(self, kind: str, video_key: str = "") -> list[Path]:
        """The files of data or video that are there, and named as the metadata names them."""
        template = str(self._info[f"{kind}_path"]).replace("{video_key}", video_key)
        pieces = re.split(r"(?:\{[^}]*\})+", template)
        name = re.compile(r"\d+".join(map(re.escape, pieces)))
        paths = self._root.glob("*".join(map(glob.escape, pieces)))
        named = [path for path in paths if name.fullmatch(path.relative_to(self._root).as_posix())]
        return sorted(named, key=files.natural_order)

    def _separate_clips(self, camera: str) -> None:
        """Makes sure that no second of video belongs to two episodes."""
        clips = [episode.videos[camera] for episode in self.episodes]
        # LeRobot's converter to version 3 gave each file's first episode the file before it.
        paths = self.find_files("video", camera)
        after, begun, moved = dict(itertools.pairwise(paths)), set(), []
        for clip in clips:
            if not clip.start and clip.path in begun:
                if clip.path not in after:
                    moved = clips
                    break
                clip = clip._replace(path=after[clip.path])
            if not clip.start:
                begun.add(clip.path)
            moved.append(clip)
        starts = collections.defaultdict(list)
        for clip in sorted(moved):
            starts[clip.path].append(clip.start)
        for episode, clip, given in zip(self.episodes, moved, clips, strict=True):
            if clip != given:
                note(
                    f"{camera} was in the file after the one that the metadata names",
                    episode.number,
                )
            place = bisect.bisect_left(starts[clip.path], clip.start) + 1
            following = starts[clip.path][place : place + 1]
            end = clip.end + 1 / self.fps  # Some writers give the time of its last frame.
            episode.videos[camera] = clip._replace(end=min([end, *following]))

    def _v2_tasks(self) -> dict[int, str]:
        rows = _read_lines(self._root / "meta" / "tasks.jsonl")
        return {int(row["task_index"]): str(row["task"] or "") for row in rows}

    def _v3_tasks(self) -> dict[int, str]:
        path = self._root / "meta" / "tasks.parquet"
        rows = read_table(path).to_pylist() if path.exists() else []
        # The text is a pandas index, whose column has no fixed name.
        return {
            row["task_index"]: text
            for row in rows
            for text in [*row.values(), row.get("task")]
            if isinstance(text, str)
        }

    def _v2_episodes(self) -> Iterator[Entry]:
        lines = _read_lines(self._root / "meta" / "episodes.jsonl")
        rows = {int(row["episode_index"]): row for row in lines}
        for number in sorted({*rows, *range(int(self._info.get("total_episodes", 0)))}):
            chunk = number // int(self._info.get("chunks_size") or 1000)
            place = {"episode_chunk": chunk, "episode_index": number}
            videos = {k: Clip(self._path("video", video_key=k, **place)) for k in self.cameras}
            yield _make_entry(number, rows.get(number, {}), self._path("data", **place), videos)

    def _v3_episodes(self) -> Iterator[Entry]:
        def path(kind: str, row: dict[str, Any], prefix: str, **fields: Any) -> Path:
            chunk, file = row[f"{prefix}/chunk_index"], row[f"{prefix}/file_index"]
            return self._path(kind, chunk_index=chunk, file_index=file, **fields)

        folder = self._root / "meta" / "episodes"
        for file in files.walk(folder):
            if not re.fullmatch(
                r"([\w-]*\d/)*[\w-]*\d\.parquet", file.relative_to(folder).as_posix()
            ):
                continue
            table = read_table(file)
            columns = [name for name in table.column_names if not name.startswith("stats/")]
            for row in table.select(columns).to_pylist():
                videos = {
                    key: Clip(
                        path("video", row, f"videos/{key}", video_key=key),
                        float(row[f"videos/{key}/from_timestamp"]),
                        float(row.get(f"videos/{key}/to_timestamp", math.inf)),
                    )
                    for key in self.cameras
                }
                yield _make_entry(row["episode_index"], row, path("data", row, "data"), videos)


def _splits(spans: dict[str, Any]) -> dict[str, range]:
    matches = {name: re.fullmatch(r"(\d+):(\d+)", str(span)) for name, span in spans.items()}
    return {name: range(int(match[1]), int(match[2])) for name, match in matches.items() if match}


def _feature(fields: dict[str, Any]) -> dict[str, Any]:
    return {**fields, "dtype": str(fields["dtype"]), "shape": [int(n) for n in fields["shape"]]}


def _make_entry(number: int, row: dict[str, Any], table: Path, videos: Any) -> Entry:
    tasks = row.get("tasks") or [""]
    length = int(row["length"]) if row.get("length") is not None else None
    return Entry(number, length, tasks if isinstance(tasks, str) else str(tasks[0]), table, videos)
