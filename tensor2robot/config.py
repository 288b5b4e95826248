"""Configuration: gin files and bindings, with errors that name the cause, and TensorFlow's setup.

Gin is imported where it is used, so that `t2r --help` is instant and runs on a robot.
"""

import argparse
import importlib
import importlib.util
import inspect
import io
import logging
import os
import pkgutil
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensor2robot
from tensor2robot._internal import fs, run_folder
from tensor2robot._internal.text import Verbatim
from tensor2robot.errors import ConfigError, T2RError, did_you_mean

_log = logging.getLogger(__name__)
_PACKAGE_PARENT = os.path.dirname(os.path.dirname(tensor2robot.__file__))
_NOT_CONFIGURABLE = ("_internal", "bin", "research", "testing", "utils")


def configure_tensorflow() -> None:
    """Sets TensorFlow up as the `t2r` command does. Call it before anything imports TensorFlow.

    It sets three environment variables, unless they are set already: TensorFlow's own log is
    silenced, and its CPU tensors come from a pool, which gives nothing back to the system.
    """
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Failures still come as exceptions.
    # Without the pool, malloc hands each step's large tensors back to the system, and a
    # convolutional step can spend half of its time in page faults.
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
    os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(2**22))  # By default it stops at 64 GB.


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
    files: fs.PathLike | Iterable[fs.PathLike] = (), bindings: str | Sequence[str] = ()
) -> None:
    """Registers every name of this package with gin, then reads the files and the bindings.

    A file, or an `include`, is looked for in the current folder, beside the files read so far, and,
    if it starts with `tensor2robot/`, in the installed package. A file may `import` a module in the
    current folder. A run's `operative_config-<step>.gin` opens even if it names modules, functions
    or parameters of this package that have since moved or gone.

    >>> import gin
    >>> parse_gin_config(bindings="train_eval_model.seed = 3")
    >>> gin.query_parameter("train_eval_model.seed")
    3
    >>> gin.clear_config()

    Args:
      files: One or several. Later ones win.
      bindings: Lines of gin, which win over the files.

    Raises:
      ConfigError: If a file is missing, or a line is not valid or names something unknown.
    """
    importlib.import_module("gin")  # A robot has none, which is no mistake in the files.
    for module in pkgutil.iter_modules(tensor2robot.__path__):
        if module.ispkg and module.name not in _NOT_CONFIGURABLE:
            _register(f"tensor2robot.{module.name}")
    names = [files] if isinstance(files, str | os.PathLike) else files
    folders = ["", _PACKAGE_PARENT]
    try:
        for name in names:
            for path in fs.split_paths(name):
                _parse_file(path, folders)
        for binding in [bindings] if isinstance(bindings, str) else bindings:
            _parse_text(binding, None, folders)
    except T2RError:
        raise
    except Exception as error:  # Gin raises ValueError, SyntaxError, ImportError, TokenError, ...
        raise ConfigError(_explain(error)) from error


def read_bindings(text: str) -> dict[str, Any]:
    """Gin's text as data, without importing or calling anything that it names.

    Returns:
      The values by `scope/name.parameter`, and macros' by their names. Later ones win. A reference
      or a macro in a value is a `Verbatim`, so the value's `repr` is gin again.
    """
    from gin.config_parser import BindingStatement

    found = {}
    for statement in _read_statements(text):
        if isinstance(statement, BindingStatement):
            scope, name, parameter, value, _ = statement
            key = f"{scope}/{name}" if scope else name
            found[f"{key}.{parameter}" if parameter else key] = value
    return found


def _read_statements(text: str, path: str | None = None) -> Iterator[Any]:
    from gin import config_parser

    class Delegate(config_parser.ParserDelegate):
        def configurable_reference(self, name: str, evaluate: bool) -> Verbatim:
            return Verbatim(f"@{name}()" if evaluate else f"@{name}")

        def macro(self, name: str) -> Verbatim:
            return Verbatim(f"%{name}")

    return iter(config_parser.ConfigParser(_as_file(text, path), Delegate()))


def _as_file(text: str, path: str | None) -> Any:
    """Gin's messages name a file by its `name`."""
    if path is None:
        return text
    file = io.StringIO(text)
    file.name = path
    return file


def _register(package_name: str) -> None:
    """Loads a package's public names, which is when gin hears of them."""
    package = importlib.import_module(package_name)
    for name in getattr(package, "__all__", ()):
        getattr(package, name)


def _parse_file(name: str, folders: list[str]) -> None:
    """Reads the first file of this name in `folders`, and adds its own folder to them."""
    name = fs.normalize(name)
    candidates = [name] if fs.is_remote(name) else [os.path.join(f, name) for f in folders]
    path = next((p for p in candidates if fs.exists(p) and not fs.is_dir(p)), name)
    folders.insert(1, os.path.dirname(path))
    if run_folder.is_operative_config(path):
        _parse_stored(fs.read_text(path), path, folders)
    else:
        _parse_text(fs.read_text(path), path, folders)


def _parse_text(text: str, path: str | None, folders: list[str]) -> None:
    """Gives gin all but the includes, which it would open in the locale's encoding."""
    import gin

    lines, start = text.split("\n"), 0

    def parse_up_to(end: int) -> None:
        # The blank lines keep the line numbers of gin's messages true.
        gin.parse_config(_as_file("\n".join([""] * start + lines[start:end]), path))

    for statement in _read_statements(text, path):
        if isinstance(statement, gin.config_parser.IncludeStatement):
            parse_up_to(statement.location.line_num - 1)
            start = statement.location.line_num
            _parse_file(statement.filename, folders)
    parse_up_to(len(lines))
    for key in read_bindings(text):
        if problem := _find_unknown_parameter(key):
            raise ConfigError(problem)


def _parse_stored(text: str, path: str, folders: list[str]) -> None:
    """Reads a config that a trainer of any version wrote, without what no longer exists.

    A checkpoint checks its own settings, and a reference to a lost name fails once it is used.
    """
    import gin

    for statement in _read_statements(text, path):
        if isinstance(statement, gin.config_parser.IncludeStatement):
            _parse_file(statement.filename, folders)
        elif isinstance(statement, gin.config_parser.ImportStatement):
            _import_stored(statement.module)
    for key, value in read_bindings(text).items():
        name = key.rpartition("/")[2].rpartition(".")[0]
        is_unknown = name and not _gin_registry().get_all_matches(name)
        if is_unknown or _find_unknown_parameter(key):
            _log.warning("%s: leaving out %s, which nothing takes now", path, key)
        else:
            gin.parse_config(f"{key} = {value!r}", skip_unknown=True)


def _import_stored(module: str) -> None:
    """Imports a module. The names of one of ours that is gone are in the package above it."""
    import gin

    first, *rest = module.split(".")
    if first == "tensor2robot":
        found = first
        for part in rest:
            is_package = hasattr(importlib.import_module(found), "__path__")
            if not is_package or not importlib.util.find_spec(f"{found}.{part}"):
                _register("tensor2robot.testing")  # It has the mocks of `utils`.
                break
            found += f".{part}"
        _register(module := found)
    gin.parse_config(f"import {module}")  # By gin, so that a new operative config has it too.


def _find_unknown_parameter(key: str) -> str | None:
    """Says what is wrong with a binding's parameter, if anything is.

    Gin itself lets any name through to a constructor that hands `**kwargs` to its base class.
    """
    name, _, parameter = key.rpartition("/")[2].rpartition(".")
    if not name:  # A macro.
        return None
    if not (matches := _gin_registry().get_all_matches(name)):
        return None  # Gin says so itself.
    target = matches[0].wrapped
    functions = [target]
    if inspect.isclass(target):
        functions = [vars(c)["__init__"] for c in target.__mro__[:-1] if "__init__" in vars(c)]
    known: set[str] = set()
    for function in functions:
        parameters = inspect.signature(function).parameters
        known |= parameters.keys()
        if parameter in known:
            return None
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            return f"{name} has no parameter {parameter!r}.{did_you_mean(parameter, known)}"
    return None


def _gin_registry() -> Any:
    import gin

    return gin.config._REGISTRY  # Gin has no public list of its configurables.


def _explain(error: Exception) -> str:
    """Gin's message, with the nearest known name if it is about an unknown one."""
    if isinstance(error, SyntaxError):
        where = f"{error.filename or 'A gin binding'}, line {error.lineno}"
        return f"{where}: {error.msg}\n    {(error.text or '').strip()}\n  Text needs quotes."
    first, _, rest = str(error).strip().partition("\n")
    hint = ""
    if unknown := re.search(r"No configurable matching (?:reference )?'@?(?:.*/)?([\w.]+)", first):
        known = {selector.rpartition(".")[2] for selector, _ in _gin_registry().items()}
        hint = did_you_mean(unknown[1], known) or " If it is yours, `import` its module first."
    elif unknown := re.search(
        r"Configurable '(.+?)' doesn't have a parameter named '(\w+)'", first
    ):
        first = _find_unknown_parameter(f"{unknown[1]}.{unknown[2]}") or first
    return f"{first}{hint}\n{rest}".strip()
