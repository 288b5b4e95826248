"""Finding a data set's files among what else collects in a folder."""

import filecmp
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tensor2robot.data.importers.notes import note, some
from tensor2robot.data.strays import is_litter, original_name
from tensor2robot.errors import DataError

Sources = Path | Sequence[Path]


def natural_order(name: object) -> list[Any]:
    """A sort key that puts demo_2 before demo_10."""
    parts = re.split(r"(\d+)", str(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def as_paths(sources: Sources) -> list[Path]:
    return [sources] if isinstance(sources, Path) else list(sources)


def is_in_litter(name: str) -> bool:
    """Whether a relative path is hidden, or an operating system's, or lies in such a folder."""
    return any(part.startswith(".") or is_litter(part) for part in name.split("/"))


def original_of(path: Path) -> Path | None:
    """What lies beside a path that is named like a copy of it, such as "a (1).bag"."""
    original = path.parent / original_name(path.name)
    return original if original not in (path, path.parent) and original.exists() else None


def _children(folder: Path) -> list[Path]:
    names = (name for name in os.listdir(folder) if not is_in_litter(name))
    return [folder / name for name in sorted(names, key=natural_order)]


def _is_same(copy: Path, original: Path) -> bool:
    if copy.is_dir():
        return all(_is_same(child, original / child.name) for child in _children(copy))
    return copy.is_file() and original.is_file() and filecmp.cmp(copy, original, shallow=False)


def walk(path: Path, is_whole: Callable[[Path], bool] = lambda _: False) -> Iterator[Path]:
    """Yields the files at every depth, in natural order, less litter and copies made by hand.

    A folder for which `is_whole` holds is yielded, and not entered.
    """
    if not path.is_dir() or is_whole(path):
        yield path
        return
    for child in _children(path):
        if (original := original_of(child)) and _is_same(child, original):
            note(f"left out {child} (a copy of {original.name})")
        elif not (child.is_symlink() and path.resolve().is_relative_to(child.resolve())):
            yield from walk(child, is_whole)


def find(sources: Sources, is_wanted: Callable[[Path], bool], what: str) -> dict[Path, str]:
    """Returns the wanted files or folders under the sources, each with a short name.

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
            raise DataError(f"{source}: expected {what}, found {some(names) or 'no files'}")
        if names:
            note(f"left out files of other kinds: {some(names)}")
        for path in wanted:
            name = path if len(paths) > 1 else path.relative_to(source)
            if path.resolve() in found:
                note(f"read {path} once, though it is named twice")
            found.setdefault(path.resolve(), (path, name.as_posix() if name.name else path.name))
    names_by_path = dict(found.values())
    return {path: names_by_path[path] for path in sorted(names_by_path, key=natural_order)}


def note_holes(names: Iterable[str]) -> None:
    """Notes the numbers that a series such as episode_0, episode_1, episode_3 skips."""
    series: dict[tuple[str, str], set[int]] = {}
    for name in names:
        if match := re.fullmatch(r"(.*?)(\d{1,5})(\.\w+)?", name):
            series.setdefault((match[1], match[3] or ""), set()).add(int(match[2]))
    for (start, end), numbers in series.items():
        holes = [n for n in range(min(numbers), max(numbers)) if n not in numbers]
        if 0 < len(holes) <= len(numbers):  # With more holes than that, these are not counts.
            note(f"the numbering skips {some([f'{start}{n}{end}' for n in holes])}")
