"""Zarr replay buffers, as Diffusion Policy and UMI write them."""

import collections
import contextlib
import json
import math
import posixpath
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tensor2robot.data.importers import files
from tensor2robot.data.importers.episode import Episode, fail_when_read, note
from tensor2robot.data.importers.files import Rows
from tensor2robot.data.importers.video import read_video
from tensor2robot.errors import DataError, import_extra

_ENDS = "meta/episode_ends"
_ABSENT = "a chunk is absent; if it held only the fill value, give --fill_absent_chunks"
_METADATA = (".zarray", "zarr.json")
_CHUNK = re.compile(r"(.*?)/(?:c[/.])?(\d+)(?:[/.]\d+)*")


def recognizes(path: Path) -> bool:
    return any(map(_is_store, files.walk(path, _is_store)))


def read_episodes(source: files.Sources, fill_absent_chunks: bool = False) -> Iterator[Episode]:
    """Zarr 2 or 3 with data/ and meta/episode_ends, as from Diffusion Policy or UMI.

    Args:
      source: Stores, each a folder or a zip, or folders of them.
      fill_absent_chunks: Reads an absent chunk as its array's fill value. That is right if the
        store is whole, since Zarr 3 writes no chunk that holds nothing else.
    """
    zarr = import_extra("zarr", "zarr", "Reading Zarr")
    what = f"a Zarr store with {_ENDS}, as a folder or a whole zip"
    found = files.find(source, _is_store, what, companions=(".mp4",))
    for path, task in files.name_tasks(found).items():
        prefix = f"{found[path]}:" if len(found) > 1 else ""
        with contextlib.ExitStack() as stack:
            for episode in _Store(zarr, path, stack).episodes(prefix, task, fill_absent_chunks):
                videos = path.parent / "videos"
                if path.name == "replay_buffer.zarr" and videos.is_dir():
                    episode = _add_videos(episode, videos / episode.name.removeprefix(prefix))
                yield episode


def _add_videos(episode: Episode, folder: Path) -> Episode:
    """Adds the cameras of Diffusion Policy's real robot, whose videos begin at the first step."""
    try:
        stamps = np.array(episode.steps["timestamp"], float).ravel()
    except (DataError, KeyError):
        note("no cameras (the videos need a timestamp for each step)", episode.name)
        return episode
    times = (stamps - stamps[:1]).tolist()
    paths = [path for path in files.walk(folder) if path.suffix.lower() == ".mp4"]
    cameras = {f"camera_{path.stem}": read_video(path, times=times) for path in paths}
    wait = np.median(np.diff(times)) if len(times) > 1 else 0
    fps = float(f"{1 / wait:.3g}") if wait > 0 else None
    return episode.replace(steps={**cameras, **episode.steps}, fps=fps)


def _is_store(path: Path) -> bool:
    if path.is_dir():
        return (path / _ENDS).is_dir()
    if path.suffix.lower() != ".zip" or not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(f"{_ENDS}/" in name for name in archive.namelist())


class _Store:
    def __init__(self, zarr: Any, path: Path, stack: contextlib.ExitStack) -> None:
        self._zarr, self._path = zarr, path
        if path.is_dir():
            names = {f.relative_to(path).as_posix() for f in path.rglob("*") if f.is_file()}
            self._store, self._read = str(path), lambda name: (path / name).read_bytes()
        else:
            archive = stack.enter_context(zipfile.ZipFile(path))
            names = {name for name in archive.namelist() if not name.endswith("/")}
            self._read = archive.read
            self._store = zarr.storage.ZipStore(str(path), mode="r")
            stack.callback(self._store.close)
        self._documents = collections.defaultdict[str, list[str]](list)
        self._chunk_counts = collections.Counter[tuple[str, int]]()
        for name in sorted(names):
            folder, base = posixpath.split(name)
            if base in _METADATA and not files.is_hidden(folder or "top"):
                self._documents[folder].append(name)
        for match in filter(None, map(_CHUNK.fullmatch, names)):
            # Version 3 keeps an array's chunks under c/, but an array may be named c too.
            array = f"{match[1]}/c" if f"{match[1]}/c" in self._documents else match[1]
            self._chunk_counts[array, int(match[2])] += 1

    def episodes(self, prefix: str, task: str, fills: bool) -> Iterator[Episode]:
        # A zip that was made of the store's folder has that folder at its top.
        roots = [name.removesuffix(_ENDS) for name in self._documents if name.endswith(_ENDS)]
        if len(roots) != 1:
            raise DataError(f"{self._path}: expected one array {_ENDS}, found {len(roots)}")
        (root,) = roots
        for name in {name for name, _ in self._chunk_counts} - set(self._documents):
            note(f"no {name.removeprefix(root)} (it has chunks, but no .zarray or zarr.json)")
        opened = {}
        for name in sorted(self._documents, key=files.natural_order):
            try:
                if (array := self._open(name)) is not None:
                    opened[name.removeprefix(root)] = array
            except DataError as error:
                if name == root + _ENDS:
                    raise DataError(f"{self._path}, {_ENDS}: {error}") from error
                note(f"no {name.removeprefix(root).removeprefix('data/')} ({error})")
        if self._lacks_chunks(root + _ENDS, opened[_ENDS], range(opened[_ENDS].shape[0])):
            raise DataError(f"{self._path}, {_ENDS}: expected every chunk, found one absent")
        ends = np.array(Rows.of(opened.pop(_ENDS)))
        data = {k.removeprefix("data/"): v for k, v in opened.items() if k.startswith("data/")}
        meta = {}
        for key in (key for key in opened if not key.startswith("data/")):
            if key.startswith("meta/") and opened[key].shape[0] == len(ends):
                meta[key] = Rows.of(opened[key])
            else:
                note(f"no {key} (it is not under data/, and has no row for each episode)")
        streams = {key: Rows.of(array) for key, array in data.items()}
        attributes = self._read_attributes(root)
        for rows, episode in files.split_at(streams, ends, prefix):
            steps, number = dict(episode.steps), int(episode.name.removeprefix(prefix))
            context = {key: values[number] for key, values in meta.items()}
            own_task = files.find_instruction({**attributes, **steps, **context})
            for key in steps:
                if not fills and self._lacks_chunks(f"{root}data/{key}", data[key], rows):
                    steps[key] = fail_when_read(DataError(_ABSENT))
            yield episode.replace(steps=steps, task=own_task or task, context=context)

    def _read_attributes(self, root: str) -> dict[str, Any]:
        """The top group's attributes that are text."""
        for name in (".zattrs", "zarr.json"):
            with contextlib.suppress(OSError, KeyError, ValueError, AttributeError):
                document = json.loads(self._read(root + name))
                attributes = document.get("attributes", document)
                return {key: text for key, text in attributes.items() if isinstance(text, str)}
        return {}

    def _open(self, name: str) -> Any:
        """Returns an array, or None for a group. Its codecs are checked before Zarr makes any."""
        try:
            documents = [json.loads(self._read(file)) for file in self._documents[name]]
            if all(document.get("node_type") == "group" for document in documents):
                return None
        except (ValueError, AttributeError, zipfile.BadZipFile) as error:
            raise DataError(f"its metadata is damaged: {error}") from error
        text = json.dumps([{**document, "attributes": None} for document in documents]).lower()
        if "pickle" in text or ('|o"' in text and '"vlen-' not in text):
            raise DataError("it holds Python objects, which are never unpickled")
        if "imagecodecs_" in text:
            codecs = import_extra("imagecodecs.numcodecs", "zarr", "Reading compressed frames")
            codecs.register_codecs(re.findall(r"imagecodecs_\w+", text), verbose=False)
        try:
            array = self._zarr.open_array(store=self._store, path=name, mode="r")
        except Exception as error:  # Zarr and each codec have errors of their own.
            raise DataError(f"it cannot be opened: {error}") from error
        if not array.shape or array.dtype.names:
            raise DataError("it holds records, or a single value")
        return array

    def _lacks_chunks(self, name: str, array: Any, rows: range) -> bool:
        """Zarr reads an absent chunk as its fill value, and says nothing."""
        sides = getattr(array, "shards", None) or array.chunks
        across = math.prod(
            -(-size // side) for size, side in zip(array.shape[1:], sides[1:], strict=True)
        )
        chunks = range(rows.start // sides[0], -(-rows.stop // sides[0])) if rows else ()
        return any(self._chunk_counts[name, chunk] < across for chunk in chunks)
