"""Importers by name, and their keyword arguments as options."""

import collections.abc
import inspect
import re
import sys
import types
import typing
from pathlib import Path
from typing import Any, NamedTuple

from tensor2robot._internal import optional
from tensor2robot.errors import ConfigError

if typing.TYPE_CHECKING:  # `t2r import --help` lists the names, and should not wait for NumPy.
    from tensor2robot.data.importers.episode import Importer

FUNCTION = "read_episodes"
_PACKAGE = "tensor2robot.data.importers.formats"
_LISTS = (list, tuple, collections.abc.Sequence)


class Option(NamedTuple):
    """One argument of an importer. `kind` makes one value from text."""

    name: str
    kind: Any
    is_list: bool
    choices: tuple[Any, ...] | None
    default: Any
    help: str


def available() -> dict[str, str]:
    """Each importer's module, or `module:function`, by name."""
    return optional.list_plugins("tensor2robot.importers", _PACKAGE)


def load(importer: "str | Importer") -> "Importer":
    """Returns the function that a name stands for."""
    found = (
        optional.load_plugin("The format", importer, available())
        if isinstance(importer, str)
        else importer
    )
    function = getattr(found, FUNCTION, found)
    if not callable(function) or not inspect.signature(function).parameters:
        raise ConfigError(
            f"The format {importer!r}: expected a function that takes a path, or a module with one "
            f"named {FUNCTION}; found {found!r}"
        )
    return typing.cast("Importer", function)


def recognize(path: Path) -> str | None:
    """The name of the first importer whose module's `recognizes(path)` is true."""
    for name in available():
        try:
            module = sys.modules[load(name).__module__]
        except ConfigError:  # Another package's broken plugin need not stop the rest.
            continue
        if hasattr(module, "recognizes") and module.recognizes(path):
            return name
    return None


def locate(importer: "Importer", path: Path) -> Path:
    """Where the data of that name is, if the importer's module has a `locate_source(path)`."""
    module = sys.modules.get(importer.__module__)
    return module.locate_source(path) if module and hasattr(module, "locate_source") else path


def options_of(importer: "Importer") -> list[Option]:
    """The path and then the other arguments, from the signature and the docstring's `Args`."""
    text, options = inspect.getdoc(importer) or "", []
    for name, parameter in inspect.signature(importer, eval_str=True).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        hint, default = parameter.annotation, parameter.default
        hint = type(default) if hint is parameter.empty else hint
        is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        hints = [h for h in (typing.get_args(hint) if is_union else [hint]) if h is not type(None)]
        lists = [h for h in hints if (typing.get_origin(h) or h) in _LISTS]
        kind = (*(typing.get_args(lists[0]) if lists else hints), str)[0]
        choices = typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else None
        kind = type(choices[0]) if choices else kind if kind in (bool, int, float, Path) else str
        match = re.search(rf"^( +){name}(?: \(.*\))?: (.*(?:\n\1 +.*)*)", text, re.MULTILINE)
        words = " ".join(match[2].split()) if match else ""
        options.append(Option(name, kind, bool(lists), choices, default, words))
    return options
