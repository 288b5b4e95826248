"""Finds importers and export formats by name: this package's, and those of other packages."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from tensor2robot.errors import ConfigError, did_you_mean


def available(group: str, package: str) -> dict[str, str]:
    """Lists the plugins of one kind without importing any.

    Args:
      group: The entry-point group under which other packages declare theirs.
      package: The package in which each public module is one of ours.

    Returns:
      Each plugin's `module` or `module:attribute`, by name.
    """
    from importlib import metadata  # Reading every distribution's metadata is slow.

    modules = pkgutil.iter_modules(pkgutil.resolve_name(package).__path__)
    ours = {m.name: f"{package}.{m.name}" for m in modules if not m.name.startswith("_")}
    return {point.name: point.value for point in metadata.entry_points(group=group)} | ours


def load(what: str, name: str, known: Mapping[str, str]) -> Any:
    """Imports a plugin.

    Args:
      what: Names the kind of plugin in errors.
      name: A key of `known`, or the `module:attribute` of one that is not installed.
      known: From `available`.

    Returns:
      The module or the attribute.

    Raises:
      ConfigError: If there is no such plugin.
    """
    if name not in known and ":" not in name:
        raise ConfigError(
            f"{what}: expected one of {sorted(known)}, or module:attribute, found {name!r}."
            + did_you_mean(name, known)
        )
    try:
        return pkgutil.resolve_name(known.get(name, name))
    except (ModuleNotFoundError, AttributeError, ValueError) as error:
        raise ConfigError(f"{what} {name!r} does not import: {error}") from error
