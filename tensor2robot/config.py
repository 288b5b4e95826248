"""Reading gin files and bindings, with errors that name the cause."""

import importlib
import inspect
import io
import os
import pkgutil
import re
from collections.abc import Iterable, Sequence
from typing import Any

import tensor2robot
from tensor2robot._internal import fs
from tensor2robot.errors import ConfigError, T2RError, did_you_mean

_PACKAGE_PARENT = os.path.dirname(os.path.dirname(tensor2robot.__file__))
_NOT_CONFIGURABLE = ("_internal", "bin", "research", "sweeps", "testing", "utils")


def parse_gin_config(
    files: fs.PathLike | Iterable[fs.PathLike] = (), bindings: str | Sequence[str] = ()
) -> None:
    """Registers every name of this package with gin, then reads the files and the bindings.

    A file, or an `include`, is looked for in the current folder, beside the files read so far, and,
    if it starts with `tensor2robot/`, in the installed package. A file may `import` a module in the
    current folder.

    Args:
      files: One or several. Later ones win.
      bindings: Lines of gin, which win over the files.

    Raises:
      ConfigError: If a file is missing, or a line is not valid or names something unknown.
    """
    import gin

    _register_names()
    names = [files] if isinstance(files, str | os.PathLike) else files
    paths = [path for name in names for path in _split(os.fspath(name))]
    reader = _Reader()
    gin.config._FILE_READERS.insert(0, (reader.open, lambda path: True))
    try:
        for path in paths:
            gin.parse_config_file(path)
        for binding in [bindings] if isinstance(bindings, str) else bindings:
            gin.parse_config(binding)
    except T2RError:
        raise
    except Exception as error:  # Gin raises ValueError, SyntaxError, ImportError, TokenError, ...
        raise ConfigError(_explain(error)) from error
    finally:
        gin.config._FILE_READERS.pop(0)
    for (_, selector), bound in gin.config._CONFIG.items():
        _check_parameters(gin.config._REGISTRY[selector].wrapped, bound)


def _check_parameters(target: Any, bound: Iterable[str]) -> None:
    """Gin lets any name through to a constructor that hands `**kwargs` to its base class."""
    known: set[str] = set()
    for base in target.__mro__[:-1] if inspect.isclass(target) else ():
        if "__init__" not in vars(base):
            continue
        parameters = inspect.signature(vars(base)["__init__"]).parameters
        known |= parameters.keys()
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            continue
        for name in set(bound) - known:
            raise ConfigError(
                f"{target.__name__} has no parameter {name!r}.{did_you_mean(name, known)}"
            )
        return


def _split(name: str) -> list[str]:
    return [name] if fs.exists(name) else [p.strip() for p in name.split(",") if p.strip()]


class _Reader:
    def __init__(self) -> None:
        self._folders = ["", _PACKAGE_PARENT]

    def open(self, name: str) -> io.StringIO:
        name = fs.normalize(name)
        folders = [""] if fs.is_remote(name) else self._folders
        candidates = (os.path.join(folder, name) for folder in folders)
        path = next((p for p in candidates if fs.exists(p) and not fs.is_dir(p)), name)
        self._folders.insert(1, os.path.dirname(path))
        text = io.StringIO(fs.read_text(path))
        text.name = path  # Gin's messages name the file by this.
        return text


def _register_names() -> None:
    for module in pkgutil.iter_modules(tensor2robot.__path__):
        if module.ispkg and module.name not in _NOT_CONFIGURABLE:
            package = importlib.import_module(f"tensor2robot.{module.name}")
            for name in package.__all__:
                getattr(package, name)


def _explain(error: Exception) -> str:
    """Gin's message, with the nearest known name if it is about an unknown one."""
    import gin

    message = str(error).strip()
    if isinstance(error, SyntaxError):
        where = f"{error.filename or 'A gin binding'}, line {error.lineno}"
        return f"{where}: {error.msg}\n    {(error.text or '').strip()}\n  Text needs quotes."
    first, _, rest = message.partition("\n")
    hint = ""
    if unknown := re.search(r"No configurable matching (?:reference )?'@?(?:.*/)?([\w.]+)", first):
        known = {selector.rsplit(".", 1)[-1] for selector, _ in gin.config._REGISTRY.items()}
        hint = did_you_mean(unknown[1], known) or " If it is yours, `import` its module first."
    elif unknown := re.search(
        r"Configurable '(.+?)' doesn't have a parameter named '(\w+)'", first
    ):
        target = gin.config._REGISTRY.get_match(unknown[1]).wrapped
        hint = did_you_mean(unknown[2], inspect.signature(target).parameters)
    return f"{first}{hint}\n{rest}".strip()
