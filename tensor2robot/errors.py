"""The errors that a user can mend. Commands print them as a message, with no traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType
from typing import TypeVar

__all__ = [
    "CheckpointError",
    "ConfigError",
    "DataError",
    "ExportError",
    "MissingExtraError",
    "MissingKeyError",
    "NoActionError",
    "NonFiniteError",
    "RemoteError",
    "SpecError",
    "T2RError",
]

_Choice = TypeVar("_Choice")


class T2RError(Exception):
    """Says where, what was expected, what was found, and the fix when there is one."""


class SpecError(T2RError, ValueError):
    """A spec is invalid, or tensors do not match their specs."""


class MissingKeyError(T2RError, KeyError, AttributeError):
    """A struct has no such key, whether it was asked with `[]` or with a dot."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put the message in quotes.


class ConfigError(T2RError, ValueError):
    """An argument, a gin binding or a model's method is not usable as given."""


class DataError(T2RError, ValueError):
    """A data set is missing, damaged, or not what the specs describe."""


class CheckpointError(T2RError, ValueError):
    """A checkpoint or a model folder cannot be read, written or used."""


class ExportError(T2RError, ValueError):
    """An export cannot be written or loaded."""


class NonFiniteError(T2RError, ValueError):
    """A loss, an input or a prediction is NaN or infinite."""


class MissingExtraError(T2RError, ImportError):
    """An optional dependency is not installed."""


class RemoteError(T2RError, ConnectionError):
    """A policy server cannot be reached, does not answer in time, or fails."""


class NoActionError(T2RError, RuntimeError):
    """A policy has no action to give, and was not told how to hold still."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean 'x'?" for the closest to `name` in `known`, or "" if none is close."""
    by_lower_case = {str(choice).lower(): choice for choice in known}
    close = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]!r}?" if close else ""


def check_choice(where: str, value: _Choice, choices: Iterable[object]) -> _Choice:
    """Returns `value` if it is one of `choices`, or raises a `ConfigError` that says `where`."""
    if value not in (known := list(choices)):
        hint = did_you_mean(str(value), [name for name in known if isinstance(name, str)])
        raise ConfigError(f"{where}: expected one of {known}, found {value!r}.{hint}")
    return value


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional `module`, or says that `purpose` needs it and how to install `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        from importlib import metadata

        # Without its own extra, pip may take the Estimator's stack past its pins.
        if any(d.version.startswith("2.15.") for d in metadata.distributions(name="tensorflow")):
            extra = f"estimator,{extra}"
        raise MissingExtraError(
            f"{purpose} needs {module}, which does not import ({error}). "
            f'In the Tensor2Robot checkout, run: pip install ".[{extra}]"'
        ) from error
