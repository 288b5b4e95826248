"""Finds export formats. Each public module here is one, as is each that a package declares.

A format has:

- `FILENAME`, the file by which a version's folder is known to hold it;
- `write(path, export)`, which writes that file from an `Export`, and may write others beside it;
- `load(path)`, which returns a `Runtime`;
- `SUFFIX`, if that one file is the whole export, and may stand alone under any such name;
- `ADAPTS = True`, if it also holds `adapt` and `act`.

Paths are local. Looking for an export imports formats, so they import their libraries late.
"""

import dataclasses
import functools
import importlib
import logging
import os
import pkgutil
from collections.abc import Iterator
from typing import Any

from tensor2robot._internal import fs, optional
from tensor2robot._internal.fs import PathLike
from tensor2robot.errors import ConfigError

GROUP = "tensor2robot.export_formats"
SAVED_MODEL, LITERT = "savedmodel", "litert"

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Format:
    """A format's module, under the name that found it."""

    name: str
    module: Any

    @property
    def adapts(self) -> bool:
        return bool(getattr(self.module, "ADAPTS", False))

    def names_a_file(self, path: PathLike) -> bool:
        """Whether `path` ends in this format's suffix."""
        return hasattr(self.module, "SUFFIX") and fs.has_suffix(path, self.module.SUFFIX)


_asked_for: dict[str, Format] = {}  # So that a process can load what it wrote by module:attribute.


def available() -> dict[str, str]:
    """Where each installed format is, by its name."""
    return optional.list_plugins(GROUP, __name__)


def get(name: str) -> Format:
    """The format with this name, or at this `module:attribute`."""
    name = str(name)
    if found := _ours().get(name.lower()) or _asked_for.get(name):
        return found
    _asked_for[name] = _checked(name, optional.load_plugin("format", name, available()))
    return _asked_for[name]


def register(module: Any) -> Format:
    """Makes a format that is not installed known to this process, under its own name."""
    name = getattr(module, "__name__", repr(module))
    _asked_for[name] = _checked(name, module)
    return _asked_for[name]


def _checked(name: str, module: Any) -> Format:
    if missing := [part for part in ("FILENAME", "write", "load") if not hasattr(module, part)]:
        raise ConfigError(f"format {name!r}: expected an export format, but it lacks {missing}")
    return Format(name, module)


@functools.cache
def _ours() -> dict[str, Format]:
    """Found without the packages' metadata, which would slow a robot's start."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]
    return {name: Format(name, importlib.import_module(f"{__name__}.{name}")) for name in names}


@functools.cache
def _others() -> list[Format]:
    known, formats = available(), []
    for name in sorted(known.keys() - _ours().keys()):
        try:
            formats.append(_checked(name, optional.load_plugin("format", name, known)))
        except Exception as error:  # Another package's fault must not stop a robot.
            _log.warning("Ignoring the export format %r: %s", name, error)
    return formats


def _all() -> Iterator[Format]:
    """Ours come first, so that loading one of them imports no other package's."""
    yield from _ours().values()
    yield from list(_asked_for.values())
    yield from _others()


def of_file_name(path: PathLike) -> Format | None:
    """The format whose suffix `path` ends in."""
    if "." not in os.path.basename(fs.normalize(path)):
        return None
    return next((format for format in _all() if format.names_a_file(path)), None)


def choose(name: str | None, path: PathLike, otherwise: str = SAVED_MODEL) -> Format:
    """The format to write: the one asked for, else that of the path's suffix, else `otherwise`."""
    asked = get(name) if name else None
    if asked and asked.names_a_file(path):
        return asked
    implied = of_file_name(path)
    if asked and implied:
        raise ConfigError(
            f"{path} names a file of another format than {asked.name}. Ask for "
            f'format="{implied.name}", or name a folder.'
        )
    return asked or implied or get(otherwise)


def check_format(format: str, path: PathLike) -> None:
    """Raises unless `format` is known and suits the name of `path`."""
    choose(format, path)


def in_folder(folder: str) -> Format | None:
    """The format of the export that `folder` itself is."""
    names = {name for name in fs.list_dir(folder) if not name.isdigit() and name[0] != "."}
    return next((f for f in _all() if f.module.FILENAME in names), None) if names else None


def find(path: str) -> Format | None:
    """The format of the one export that `path` is: a file, or a version's folder."""
    if fs.is_dir(path):
        return in_folder(path)
    if not fs.exists(path):
        return None
    return of_file_name(path) or (get(LITERT) if _starts_as_litert(path) else None)


def _starts_as_litert(path: str) -> bool:
    try:
        with fs.open_file(path) as file:
            return file.read(8)[4:] == b"TFL3"
    except OSError:
        return False
