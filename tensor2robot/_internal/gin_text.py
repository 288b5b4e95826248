"""Gin's text as data, read without importing or calling anything that it names."""

from collections.abc import Mapping
from typing import Any

from gin import config_parser


class Reference(str):
    """`@scope/name`, `@scope/name()` or `%macro`. Its `repr` is gin's, as a literal's is."""

    __repr__ = str.__str__


class _Delegate(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(f"@{scoped_configurable_name}{'()' * evaluate}")

    def macro(self, macro_name: str) -> Reference:
        return Reference(f"%{macro_name}")


def bindings(text: str) -> dict[str, Any]:
    """The values by `scope/name.parameter`, and macros' by their names. Later ones win."""
    found = {}
    for statement in config_parser.ConfigParser(text, _Delegate()):
        if isinstance(statement, config_parser.BindingStatement):
            scope, name, parameter, value, _ = statement
            found["/".join(filter(None, [scope, name])) + f".{parameter}" * bool(parameter)] = value
    return found


def changes(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    """An indented line for each binding, given as text, that differs from the stored `theirs`."""
    return "\n".join(
        f"  {name}: was {theirs.get(name, 'not set')}, now {ours.get(name, 'not set')}"
        for name in {**theirs, **ours}
        if ours.get(name) != theirs.get(name)
    )
