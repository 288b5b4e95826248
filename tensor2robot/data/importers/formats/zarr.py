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

from tensor2robot.data.importers import arrays, files
from tensor2robot.data.importers.arrays import Rows
from tensor2robot.data.importers.episode import Episode
from tensor2robot.data.importers.notes import note
from tensor2robot.data.strays import original_name
from tensor2robot.errors import DataError, import_extra

_ENDS = "meta/episode_ends"
_METADATA = (".zarray", "zarr.json")
_CHUNK = re.compile(r"(.*?)/(?:c[/.])?(\d+)(?:[/.]\d+)*")


def recognizes(path: Path) -> bool:
    return any(map(_is_store, files.walk(path, _is_store)))


def read_episodes(source: files.Sources) -> Iterator[Episode]:
    """Zarr 2 or 3 with data/ and meta/episode_ends, as from Diffusion Policy or UMI.

    Args:
      source: Stores, each a folder or a zip, or folders of them.
    """
    zarr = import_extra("zarr", "zarr", "Reading Zarr")
    found = files.find(source, _is_store, f"a Zarr store with {_ENDS}, as a folder or a whole zip")
    for path, name in found.items():
        with contextlib.ExitStack() as stack:
            yield from _Store(zarr, path, stack).episodes(f"{name}:" if len(found) > 1 else "")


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
        self._names = names
        self._documents = collections.defaultdict[str, list[str]](list)
        self._chunk_counts = collections.Counter[tuple[str, int]]()
        for name in sorted(names):
            folder, base = posixpath.split(name)
            if base in _METADATA and not files.is_in_litter(folder or "top"):
                self._documents[folder].append(name)
            elif match := _CHUNK.fullmatch(name):
                self._chunk_counts[match[1], int(match[2])] += 1

    def episodes(self, prefix: str) -> Iterator[Episode]:
        # A zip that was made of the store's folder has that folder at its top.
        roots = [name.removesuffix(_ENDS) for name in self._documents if name.endswith(_ENDS)]
        if len(roots) != 1:
            raise DataError(f"{self._path}: expected one array {_ENDS}, found {len(roots)}")
        (root,) = roots
        for name in {name for name, _ in self._chunk_counts} - set(self._documents):
            note(f"no {name.removeprefix(root)} (it has chunks, but no .zarray or zarr.json)")
        opened = {}
        for name in sorted(self._documents, key=files.natural_order):
            if self._is_copy(name):
                note(f"left out {name.removeprefix(root)} (a copy of the array beside it)")
                continue
            try:
                if (array := self._open(name)) is not None:
                    opened[name.removeprefix(root)] = array
            except DataError as error:
                if name == root + _ENDS:
                    raise DataError(f"{self._path}, {_ENDS}: {error}") from error
                note(f"no {name.removeprefix(root).removeprefix('data/')} ({error})")
        ends = np.array(Rows.of(opened.pop(_ENDS)))
        data = {k.removeprefix("data/"): v for k, v in opened.items() if k.startswith("data/")}
        meta = {}
        for key in (key for key in opened if not key.startswith("data/")):
            if key.startswith("meta/") and opened[key].shape[0] == len(ends):
                meta[key] = Rows.of(opened[key])
            else:
                note(f"no {key} (it is not under data/, and has no row for each episode)")
        streams = {key: Rows.of(array) for key, array in data.items()}
        task = re.sub(r"(\.zarr)?(\.zip)?$", "", self._path.absolute().name, flags=re.IGNORECASE)
        for rows, episode in arrays.split_at(streams, ends, prefix):
            for key in episode.steps:
                if self._lacks_chunks(f"{root}data/{key}", data[key], rows):
                    note(
                        f"{key} reads as {data[key].fill_value} where chunks are absent, which is "
                        "right only if they held nothing else",
                        episode.name,
                    )
            context = {
                key: values[int(episode.name.removeprefix(prefix))] for key, values in meta.items()
            }
            own_task = arrays.instruction({**episode.steps, **context})
            yield episode.replace(task=own_task or task, context=context)

    def _is_copy(self, name: str) -> bool:
        """Whether an array has the name and the bytes of a copy that was made by hand."""
        original = "/".join(map(original_name, name.split("/")))
        if original == name or original not in self._documents:
            return False
        twins = {n: original + n[len(name) :] for n in self._names if n.startswith(f"{name}/")}
        return all(b in self._names and self._read(a) == self._read(b) for a, b in twins.items())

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
