"""Reading gin files and bindings, with errors that name the cause."""

import argparse
import importlib
import inspect
import io
import os
import pkgutil
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tensor2robot
from tensor2robot import _files
from tensor2robot.errors import ConfigError, T2RError, did_you_mean

_PACKAGE_PARENT = Path(tensor2robot.__file__).parent.parent
_NOT_CONFIGURABLE = ("bin", "research", "testing", "utils")


def add_gin_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds `--gin_configs` and `--gin_bindings`."""
    parser.add_argument(
        "--gin_configs",
        action="extend",
        nargs="+",
        default=[],
        metavar="FILE",
        help="gin files, separated by commas or spaces; later ones win",
    )
    parser.add_argument(
        "--gin_bindings",
        action="extend",
        nargs="+",
        default=[],
        metavar="BINDING",
        help="bindings applied after the files, such as 'train_eval_model.seed = 1'",
    )


def parse_gin_config(
    files: _files.PathLike | Iterable[_files.PathLike] = (), bindings: str | Sequence[str] = ()
) -> None:
    """Registers every name of this package with gin, then reads the files and the bindings.

    A file, or an `include`, is looked for in the current folder, beside the files read so far, and,
    if it starts with `tensor2robot/`, in the installed package. A file may `import` a module in the
    current folder.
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
    return [name] if os.path.exists(name) else [p.strip() for p in name.split(",") if p.strip()]


class _Reader:
    def __init__(self) -> None:
        self._folders = [Path(), _PACKAGE_PARENT]

    def open(self, name: str) -> io.StringIO:
        candidates = [folder / name for folder in self._folders]
        path = next((str(path) for path in candidates if path.is_file()), name)
        self._folders.insert(1, Path(path).parent)
        text = io.StringIO(_files.read_text(path))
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
