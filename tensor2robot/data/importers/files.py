"""Finding a data set's files among what else collects in a folder."""

import filecmp
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tensor2robot.data.framing import is_ignored
from tensor2robot.data.importers.notes import note
from tensor2robot.data.storage import some
from tensor2robot.errors import DataError

Sources = Path | Sequence[Path]

# What UMI, Diffusion Policy and robosuite call every recording.
_TOOLS_NAMES = ("dataset", "replay_buffer", "demo")


def natural_order(name: object) -> list[Any]:
    """A sort key that puts demo_2 before demo_10."""
    parts = re.split(r"(\d+)", str(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def as_paths(sources: Sources) -> list[Path]:
    return [sources] if isinstance(sources, Path) else list(sources)


def is_hidden(name: str) -> bool:
    """Whether a relative path is hidden, a backup or unfinished, or lies in such a folder."""
    return any(map(is_ignored, name.split("/")))


def walk(path: Path, is_whole: Callable[[Path], bool] = lambda _: False) -> Iterator[Path]:
    """Yields the files at every depth that are not hidden, in natural order.

    A folder for which `is_whole` holds is yielded, and not entered.
    """
    if not path.is_dir() or is_whole(path):
        yield path
        return
    for child in sorted(path.iterdir(), key=natural_order):
        is_loop = child.is_symlink() and path.resolve().is_relative_to(child.resolve())
        if not is_loop and not is_ignored(child.name):
            yield from walk(child, is_whole)


def find(
    sources: Sources, is_wanted: Callable[[Path], bool], what: str, companions: tuple[str, ...] = ()
) -> dict[Path, str]:
    """Returns the wanted files or folders under the sources, each with a short name.

    Other files are noted, unless their names end in one of `companions`. Of files in one folder
    that have the same bytes, only the first is returned.

    Raises:
      DataError: If a source has none.
    """
    found: dict[Path, tuple[Path, str]] = {}
    paths = as_paths(sources)
    for source in paths:
        if not source.exists():
            raise DataError(f"{source}: expected {what}, found no such path")
        every = {path: is_wanted(path) for path in walk(source, is_wanted)}
        wanted = [path for path in every if every[path]]
        names = [path.name for path in every if not every[path]]
        if not wanted:
            raise DataError(f"{source}: expected {what}, found {some(names, str) or 'no files'}")
        if names := [name for name in names if not name.endswith(companions)]:
            note(f"left out files of other kinds: {some(names, str)}")
        for path in wanted:
            name = path if len(paths) > 1 else path.relative_to(source)
            if path.resolve() in found:
                note(f"read {path} once, though it is named twice")
            found.setdefault(path.resolve(), (path, name.as_posix() if name.name else path.name))
    names_by_path = dict(found.values())
    return {path: names_by_path[path] for path in _drop_copies(names_by_path)}


def _drop_copies(paths: Iterable[Path]) -> list[Path]:
    kept: dict[object, list[Path]] = {}
    for path in sorted(paths, key=lambda path: (len(path.name), natural_order(path))):
        alike = kept.setdefault((path.parent, path.stat().st_size) if path.is_file() else path, [])
        if first := next((p for p in alike if filecmp.cmp(p, path, shallow=False)), None):
            note(f"left out {path} (a copy of {first.name})")
        else:
            alike.append(path)
    return sorted((path for alike in kept.values() for path in alike), key=natural_order)


def name_tasks(paths: Iterable[Path]) -> dict[Path, str]:
    """Names a task for each file or store, with its folders where its own name does not tell."""
    parts = {}
    for path in paths:
        *folders, name = Path(os.path.abspath(path)).parts
        stem = re.sub(r"(\.(zarr|zip|hdf5?|h5))+$", "", name, flags=re.IGNORECASE)
        parts[path] = tuple(folders if stem in _TOOLS_NAMES else [*folders, stem])
    names = {}
    for path, own in parts.items():
        others, depth = set(parts.values()) - {own}, 1
        while others := {other for other in others if other[-depth:] == own[-depth:]}:
            depth += 1
        names[path] = "/".join(own[-depth:])
    return names


def note_holes(names: Iterable[str]) -> None:
    """Notes the numbers that a series such as episode_0, episode_1, episode_3 skips."""
    series: dict[tuple[str, str], set[int]] = {}
    for name in names:
        if match := re.fullmatch(r"(.*?)(\d{1,5})(\.\w+)?", name):
            series.setdefault((match[1], match[3] or ""), set()).add(int(match[2]))
    for (start, end), numbers in series.items():
        holes = [n for n in range(min(numbers), max(numbers)) if n not in numbers]
        if 0 < len(holes) <= len(numbers):  # With more holes than that, these are not counts.
            note(f"the numbering skips {some([f'{start}{n}{end}' for n in holes], str)}")
